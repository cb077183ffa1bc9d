"""RMSNorm, RoPE and SwiGLU as one step of autograd each: a Triton kernel, or else a few plain operations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor, offset: float, eps: float, use_kernel: bool) -> Tensor:
    """Normalises the last axis, and multiplies it by `offset + weight`."""
    if not torch.is_grad_enabled():
        return _rms_norm(x, weight, offset, eps, use_kernel)[0]
    output: Tensor = _RMSNormFunction.apply(x, weight, offset, eps, use_kernel)
    return output


def rotate(x: Tensor, cos: Tensor, sin: Tensor, use_kernel: bool) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim]. `cos` and `sin` are [tokens, 1, head_dim / 2]."""
    if not torch.is_grad_enabled():
        return _rotate(x, cos, sin, 1.0, use_kernel)
    output: Tensor = _RotateFunction.apply(x, cos, sin, use_kernel)
    return output


def swiglu(gate: Tensor, up: Tensor, use_kernel: bool) -> Tensor:
    """Returns `silu(gate) * up`, for [tokens, intermediate_size]."""
    if not torch.is_grad_enabled():
        return _swiglu(gate, up, use_kernel)
    output: Tensor = _SwiGLUFunction.apply(gate, up, use_kernel)
    return output


def _by_heads(x: Tensor) -> Tensor:
    """Returns [tokens, heads, size] for a norm's kernel."""
    return x if x.ndim == 3 and len(x) > 1 else x.reshape(-1, 1, x.shape[-1])


def _rms_norm(
    x: Tensor, weight: Tensor, offset: float, eps: float, use_kernel: bool
) -> tuple[Tensor, Tensor | None]:
    """Also returns the inverse of each row's root mean square, unless the kernel is used."""
    if use_kernel:
        from tinsmith.backends.torch.kernels import elementwise

        return elementwise.rms_norm(_by_heads(x), weight, offset, eps).view(x.shape), None
    wide = x.float()
    inverse_rms = _inverse_rms(wide, eps)
    normed = wide * inverse_rms if wide is x else wide.mul_(inverse_rms)
    return normed.mul_(_wide_weight(weight, offset)).to(x.dtype), inverse_rms


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norms, eps).addcmul_(norms, norms, value=1 / x.shape[-1]).rsqrt_()


def _wide_weight(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight.float()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float, use_kernel: bool) -> Tensor:
    if use_kernel:
        from tinsmith.backends.torch.kernels import elementwise

        return elementwise.rotate(x, cos[:, 0], sin[:, 0], direction)
    halves = x.unflatten(2, (2, -1))
    output = halves * cos.unsqueeze(2)
    (low, high), (output_low, output_high) = halves.unbind(2), output.unbind(2)
    output_low.addcmul_(high, sin, value=-direction)
    output_high.addcmul_(low, sin, value=direction)
    rotated: Tensor = output.flatten(2)
    return rotated


def _swiglu(gate: Tensor, up: Tensor, use_kernel: bool) -> Tensor:
    if use_kernel:
        from tinsmith.backends.torch.kernels import elementwise

        return elementwise.swiglu(gate, up)
    return functional.silu(gate).mul_(up)


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offset: float, eps: float, use_kernel: bool
    ) -> Tensor:
        output, inverse_rms = _rms_norm(x, weight, offset, eps, use_kernel)
        ctx.offset = offset
        ctx.eps = eps
        ctx.save_for_backward(x, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad_weight = None
        if ctx.needs_input_grad[1]:
            wide = x.float()
            normed = wide * _inverse_rms(wide, ctx.eps)
            grad_weight = normed.mul_(grad).flatten(0, -2).sum(0).to(weight.dtype)
        if inverse_rms is None:
            from tinsmith.backends.torch.kernels import elementwise

            grad_x = elementwise.rms_norm(_by_heads(x), weight, ctx.offset, ctx.eps, grad).view(
                x.shape
            )
            return grad_x, grad_weight, None, None, None
        # A layer norm's fused kernel, told that the mean is zero. The term that it takes off for the mean is put back.
        wide_weight = _wide_weight(weight, ctx.offset)
        grad_x, _, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad,
            x,
            weight.shape,
            torch.zeros_like(inverse_rms),
            inverse_rms,
            *_layer_norm_weight(x, wide_weight),
        )
        mean_term = (grad @ wide_weight.to(grad.dtype))[..., None] * inverse_rms
        return (
            grad_x.add_(mean_term.to(x.dtype), alpha=1 / len(weight)),
            grad_weight,
            None,
            None,
            None,
        )


def _layer_norm_weight(x: Tensor, weight: Tensor) -> tuple[Tensor, None, list[bool]]:
    """Returns the last arguments of a layer norm's backward pass. A CPU wants an fp32 weight, and a GPU that of `x`."""
    return weight if x.is_cpu else weight.to(x.dtype), None, [True, False, False]


class _RotateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, use_kernel: bool) -> Tensor:
        ctx.arguments = cos, sin, -1.0, use_kernel
        return _rotate(x, cos, sin, 1.0, use_kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _rotate(grad, *ctx.arguments), None, None, None


class _SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, use_kernel: bool) -> Tensor:
        ctx.use_kernel = use_kernel
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up, use_kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        if ctx.use_kernel:
            from tinsmith.backends.torch.kernels import elementwise

            return *elementwise.swiglu_backward(grad, gate, up), None
        grad_gate = grad * up
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, functional.silu(gate).mul_(grad), None
