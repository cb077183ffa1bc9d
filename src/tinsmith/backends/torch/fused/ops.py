"""RMSNorm, RoPE and SwiGLU, each as one autograd node.

With `use_kernel` each runs a Triton kernel, and otherwise a few plain operations.
"""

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


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, use_kernel: bool) -> Tensor:
    """Rotates [tokens, heads, head_dim] by `cos` and `sin`, which are [tokens, 1, head_dim / 2]."""
    if not torch.is_grad_enabled():
        return _rope(x, cos, sin, 1.0, use_kernel)
    output: Tensor = _RoPEFunction.apply(x, cos, sin, use_kernel)
    return output


def swiglu(gate: Tensor, up: Tensor, use_kernel: bool) -> Tensor:
    """Returns `silu(gate) * up`, for [tokens, intermediate_size]."""
    if not torch.is_grad_enabled():
        return _swiglu(gate, up, use_kernel)
    output: Tensor = _SwiGLUFunction.apply(gate, up, use_kernel)
    return output


def _as_heads(x: Tensor) -> Tensor:
    """Reshapes a norm's input to the [tokens, heads, size] that its kernel takes."""
    return x if x.ndim == 3 and len(x) > 1 else x.reshape(-1, 1, x.shape[-1])


def _rms_norm(
    x: Tensor, weight: Tensor, offset: float, eps: float, use_kernel: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and each row's inverse root mean square, which the kernel leaves None."""
    if use_kernel:
        from tinsmith.backends.torch.kernels import elementwise

        return elementwise.rms_norm(_as_heads(x), weight, offset, eps).view(x.shape), None
    x_fp32 = x.float()
    inverse_rms = _inverse_rms(x_fp32, eps)
    normed = x_fp32 * inverse_rms if x_fp32 is x else x_fp32.mul_(inverse_rms)
    return normed.mul_(_fp32_weight(weight, offset)).to(x.dtype), inverse_rms


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norms, eps).addcmul_(norms, norms, value=1 / x.shape[-1]).rsqrt_()


def _fp32_weight(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight.float()


def _rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float, use_kernel: bool) -> Tensor:
    """Applies RoPE if `direction` is 1. With -1 it applies the inverse, for the backward pass."""
    if use_kernel:
        from tinsmith.backends.torch.kernels import elementwise

        return elementwise.rope(x, cos[:, 0], sin[:, 0], direction)
    halves = x.unflatten(2, (2, -1))
    output = halves * cos.unsqueeze(2)
    x1, x2 = halves.unbind(2)
    output1, output2 = output.unbind(2)
    output1.addcmul_(x2, sin, value=-direction)
    output2.addcmul_(x1, sin, value=direction)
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
            x_fp32 = x.float()
            normed = x_fp32 * _inverse_rms(x_fp32, ctx.eps)
            grad_weight = normed.mul_(grad).flatten(0, -2).sum(0).to(weight.dtype)
        if inverse_rms is None:
            from tinsmith.backends.torch.kernels import elementwise

            grad_x = elementwise.rms_norm(_as_heads(x), weight, ctx.offset, ctx.eps, grad)
            grad_x = grad_x.view(x.shape)
        else:
            grad_x = _rms_norm_input_grad(grad, x, _fp32_weight(weight, ctx.offset), inverse_rms)
        return grad_x, grad_weight, None, None, None


def _rms_norm_input_grad(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
    """Returns the gradient of RMSNorm's input, given its fp32 `weight` with the offset added.

    It runs LayerNorm's fused backward kernel with a mean of zero, and then adds back the term that
    this kernel subtracts for the mean.
    """
    grad_x: Tensor = torch.ops.aten.native_layer_norm_backward.default(
        grad,
        x,
        weight.shape,
        torch.zeros_like(inverse_rms),
        inverse_rms,
        weight if x.is_cpu else weight.to(x.dtype),  # Only the CPU kernel takes an fp32 weight.
        None,  # There is no bias.
        [True, False, False],  # Only the input's gradient is wanted.
    )[0]
    mean_term = (grad @ weight.to(grad.dtype))[..., None] * inverse_rms
    grad_x.add_(mean_term.to(x.dtype), alpha=1 / len(weight))
    return grad_x


class _RoPEFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, use_kernel: bool) -> Tensor:
        ctx.cos = cos
        ctx.sin = sin
        ctx.use_kernel = use_kernel
        return _rope(x, cos, sin, 1.0, use_kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _rope(grad, ctx.cos, ctx.sin, -1.0, ctx.use_kernel), None, None, None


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
