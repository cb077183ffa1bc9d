"""Checks the GPU kernels on the user's own device, in the model's own shapes.

Each kernel is compared with its plain PyTorch implementation, which gets the same inputs in fp32.
A check covers one operation and not a whole model, so even in bf16 rounding is far below any fault.
"""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import AttentionOptions, AttentionShape
from tinsmith.backends.torch.attention.paged import DeviceBatch, PagedAttention
from tinsmith.backends.torch.attention.tree import TreeAttention
from tinsmith.backends.torch.device import device_guard, upload, upload_all
from tinsmith.backends.torch.fused import ops
from tinsmith.backends.torch.inference.sampling import sample, sample_with_kernel
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.backends.torch.quantization.weight import MAX_FUSED_ROWS, QuantizedWeight, quantize
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import plan_paged_batch
from tinsmith.inference.sampling_batch import SamplingBatch
from tinsmith.inference.sequence import Chunk, Sequence
from tinsmith.packing.prefix_tree import plan_packs

logger = logging.getLogger(__name__)

KernelName: TypeAlias = Literal[
    "elementwise", "grouped_matmul", "tree_attention", "paged_attention", "sampling", "bitsandbytes"
]

# The error allowed in any one row, as a fraction of its norm. bf16 rounds a number by up to 0.4%.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.025}
_WINDOW = 37  # This replaces a layer's own window, which may be longer than the check's sequences.


class ModelShapes(NamedTuple):
    """The sizes at which a model would launch the kernels."""

    device: torch.device
    dtype: torch.dtype
    hidden_size: int
    vocab_size: int
    attention: Collection[AttentionShape]  # Empty for a model that keeps its own attention.
    has_four_bit_experts: bool = False
    four_bit_matrices: Collection[QuantizedWeight] = ()


class KernelChecks:
    """Says which kernels a model may use. Each is checked once, when it is first asked about."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._reasons: dict[KernelName, str | None] = {}
        # The model's modules read these two as they run.
        self.elementwise = False
        self.grouped_matmul = False

    def enable(self, shapes: ModelShapes) -> None:
        """Turns on the kernels that pass. It must be called before `why_not`."""
        self._shapes = shapes
        self.elementwise = bool(shapes.attention) and not self.why_not("elementwise")
        self.grouped_matmul = not self.why_not("grouped_matmul")

    def why_not(self, kernel: KernelName) -> str | None:
        """Returns why the model cannot use a kernel, or None if it can."""
        if kernel not in self._reasons:
            self._reasons[kernel] = self._check(kernel)
        return self._reasons[kernel]

    def can_multiply(self, matrices: Collection[QuantizedWeight]) -> bool:
        """Returns whether bitsandbytes' fused product is right for all of these matrices."""
        self._shapes = self._shapes._replace(four_bit_matrices=matrices)
        return not self._check("bitsandbytes")

    def _check(self, kernel: KernelName) -> str | None:
        shapes = self._shapes
        if kernel.endswith("attention") and not shapes.attention:
            return "it takes the fallback path, and keeps its own attention"
        if shapes.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return "its kernel needs a CUDA device"
        try:
            with (
                device_guard(shapes.device),
                torch.enable_grad(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                _CHECKS[kernel](_RandomInputs(shapes))
        except Exception as error:  # Triton may be missing, or fail to compile in any way.
            reason = f"the {kernel} kernel failed its start-up check ({first_line(error)})"
            logger.warning(
                "%s runs a SLOWER plain implementation, because %s.", self._model_name, reason
            )
            return reason
        return None


def first_line(error: Exception) -> str:
    """Returns the first line of an error's message, after its type unless it is a `UserError`."""
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"


def check_rows_close(
    what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None
) -> None:
    """Raises `UserError` unless every row is within the tolerance of `dtype`, or of `actual`'s.

    A row's error is relative to its own norm, or to the mean norm if that is larger.
    """
    norms = expected.float().norm(dim=-1)
    absolute_errors = (actual.float() - expected.float()).norm(dim=-1)
    errors = absolute_errors / norms.clamp(min=1e-30).maximum(norms.mean())
    worst = float(errors.max())
    if not worst <= _TOLERANCES[dtype or actual.dtype]:
        raise UserError(f"its {what} differ by {worst:.1%}")


class _AttentionCase(NamedTuple):
    shape: AttentionShape
    qkv: list[Tensor]
    options: AttentionOptions


class _RandomInputs:
    """Makes seeded random tensors on the model's device, in its dtype."""

    def __init__(self, shapes: ModelShapes) -> None:
        self.shapes = shapes
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = std * self.rng.standard_normal(shape, np.float32)
        return upload(values, self.shapes.device).to(self.shapes.dtype)

    def attention_cases(self, rows: int) -> Iterator[_AttentionCase]:
        """Yields inputs for each kind of layer, with scores so uneven that one wrong key shows."""
        shapes = [
            shape._replace(window=shape.window and _WINDOW) for shape in self.shapes.attention
        ]
        for shape in dict.fromkeys(shapes):
            q = self.normal(rows, shape.heads, shape.key_dim, std=2)
            k = self.normal(rows, shape.kv_heads, shape.key_dim)
            v = self.normal(rows, shape.kv_heads, shape.value_dim)
            sinks = self.normal(shape.heads) + 4 if shape.has_sinks else None
            options = AttentionOptions(shape.key_dim**-0.5, shape.window, sinks)
            yield _AttentionCase(shape, [q, k, v], options)

    def compare_with_gradients(
        self, what: str, run: Callable[..., Tensor], *inputs: Tensor
    ) -> None:
        """Compares the outputs and gradients of `run(*inputs, use_kernel=...)` in its two modes."""
        kernel_inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        plain_inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]
        actual = run(*kernel_inputs, use_kernel=True)
        expected = run(*plain_inputs, use_kernel=False)
        what_outputs = f"{what} outputs"
        check_rows_close(what_outputs, _by_token(actual.detach()), _by_token(expected.detach()))
        grad = self.normal(*actual.shape)
        kernel_grads = torch.autograd.grad(actual, kernel_inputs, grad)
        plain_grads = torch.autograd.grad(expected, plain_inputs, grad.float())
        for kernel_grad, plain_grad in zip(kernel_grads, plain_grads, strict=True):
            check_rows_close(f"{what} gradients", _by_token(kernel_grad), _by_token(plain_grad))


def _by_token(x: Tensor) -> Tensor:
    """Flattens a token's heads into one row. In one head, a sharp softmax magnifies rounding."""
    return x.flatten(1) if x.ndim == 3 else x


def _check_elementwise(inputs: _RandomInputs) -> None:
    def norm(x: Tensor, weight: Tensor, use_kernel: bool) -> Tensor:
        return ops.rms_norm(x + 1, weight, 0.5, 0.1, use_kernel)

    shape = next(iter(inputs.shapes.attention))
    heads = inputs.normal(5, shape.heads, shape.key_dim)
    hidden = inputs.normal(5, inputs.shapes.hidden_size, std=3)
    for x in (hidden, heads):
        inputs.compare_with_gradients("norm's", norm, x, inputs.normal(x.shape[-1]))

    cos, sin = inputs.normal(2, 5, 1, shape.key_dim // 2)

    def rope(x: Tensor, use_kernel: bool) -> Tensor:
        return ops.apply_rope(x, cos.to(x.dtype), sin.to(x.dtype), use_kernel)

    inputs.compare_with_gradients("RoPE's", rope, heads)

    gate, up = inputs.normal(2, 5, 1100)
    inputs.compare_with_gradients("SwiGLU's", ops.swiglu, gate, up)


def _check_grouped_matmul(inputs: _RandomInputs) -> None:
    """Checks a decoding step's size and a prompt's, with uneven groups of which one is empty."""
    hidden_size = inputs.shapes.hidden_size
    for rows in (21, 600):
        group_ids = inputs.rng.choice([0, 2, 3], 2 * rows, p=[0.7, 0.25, 0.05])
        device_ids = upload(group_ids, inputs.shapes.device)
        operands = {
            "x": inputs.normal(rows, hidden_size),
            "a": inputs.normal(4, 16, hidden_size, std=hidden_size**-0.5),
            "b": inputs.normal(4, 80, 16),
            "bias": inputs.normal(4, 80),
            "low_rank": inputs.normal(2 * rows, 16),
        }
        scales = inputs.normal(4).float() + 3
        fp32_operands = {name: tensor.float() for name, tensor in operands.items()}
        actual = _grouped_products(Groups(device_ids, 4, use_kernel=True), scales, **operands)
        plain_groups = Groups(device_ids, 4, use_kernel=False)
        expected = _grouped_products(plain_groups, scales, **fp32_operands)
        for kernel_result, plain_result in zip(actual, expected, strict=True):
            check_rows_close("products", kernel_result, plain_result, inputs.shapes.dtype)
    if inputs.shapes.has_four_bit_experts:
        _check_four_bit_experts(inputs)


def _check_four_bit_experts(inputs: _RandomInputs) -> None:
    """Checks a decoding step's product, in which the kernel dequantises the weight itself."""
    shapes = inputs.shapes
    group_ids = upload(inputs.rng.choice([0, 2, 3], 21), shapes.device)
    x = inputs.normal(21, shapes.hidden_size)
    weight = quantize(inputs.normal(4, 80, shapes.hidden_size), shapes.dtype, shapes.device)
    actual = Groups(group_ids, 4, use_kernel=True).matmul(x, weight)
    expected = Groups(group_ids, 4, use_kernel=False).matmul(x.float(), weight.dequantize().float())
    check_rows_close("4-bit products", actual, expected)


def _check_bitsandbytes(inputs: _RandomInputs) -> None:
    """Checks each shape on several numbers of rows, by which bitsandbytes picks its kernel."""
    matrices = inputs.shapes.four_bit_matrices
    distinct = {(each.shape, each.quant_type, each.block_size): each for each in matrices}
    for weight in distinct.values():
        num_outputs, num_inputs = weight.shape
        x = inputs.normal(MAX_FUSED_ROWS, num_inputs)
        expected = weight.linear(x, None)
        # A bias that is larger than the product would hide a fault in that.
        bias = inputs.normal(num_outputs) * expected.std()
        for rows in (1, 4, 7, 8, 23, 48, 128, 256, MAX_FUSED_ROWS):
            product = weight.linear(x[:rows], None, use_kernel=True)
            check_rows_close("4-bit products", product, expected[:rows])
            biased = weight.linear(x[:rows], bias, use_kernel=True)
            check_rows_close("4-bit products", biased, expected[:rows] + bias)


def _grouped_products(
    groups: Groups, scales: Tensor, x: Tensor, a: Tensor, b: Tensor, bias: Tensor, low_rank: Tensor
) -> list[Tensor]:
    """Returns one of each kind of product that LoRA and the experts take."""
    output = groups.matmul(low_rank, b, bias)
    groups.matmul(low_rank, b, total=output, scale=scales)
    gradient = torch.ones_like(a, dtype=torch.float32)
    groups.add_outer(gradient, low_rank, x, repeats=2, scale=0.5)
    return [groups.matmul(x, a, repeats=2), output, groups.matmul(low_rank, a.mT), gradient]


def _check_tree_attention(inputs: _RandomInputs) -> None:
    trunk = np.arange(270)
    branches = [
        np.r_[trunk[:shared], 1000 + np.arange(length)]
        for shared, length in ((200, 45), (3, 30), (0, 9))
    ]
    [pack] = plan_packs([trunk, *branches], budget=1000)

    def attend(
        options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, use_kernel: bool
    ) -> Tensor:
        attention = TreeAttention(pack, inputs.shapes.device, use_kernel=use_kernel)
        return attention(nn.Module(), q, k, v, options)

    for case in inputs.attention_cases(len(pack.tokens)):
        run = functools.partial(attend, case.options)
        inputs.compare_with_gradients("attention's", run, *case.qkv)


def _check_paged_attention(inputs: _RandomInputs) -> None:
    from tinsmith.backends.torch.kernels.paged_attention import tile_sizes

    device = inputs.shapes.device
    model_dtype = inputs.shapes.dtype
    capacity = 800
    chunks, table = _mixed_step(iter(inputs.rng.permutation(capacity).tolist()))
    layer = nn.Module()
    for shape, qkv, options in inputs.attention_cases(sum(len(chunk.tokens) for chunk in chunks)):
        batch = plan_paged_batch(chunks, tile_sizes(shape.heads // shape.kv_heads, model_dtype))
        keys = inputs.normal(capacity, shape.kv_heads, shape.key_dim)
        values = inputs.normal(capacity, shape.kv_heads, shape.value_dim)
        outputs = []
        # The first run uses the kernel, and the second the plain implementation.
        for dtype, host_batch in ((model_dtype, None), (torch.float32, batch)):
            caches = {layer: (keys.to(dtype, copy=True), values.to(dtype, copy=True))}
            device_batch = DeviceBatch(*upload_all(batch, device))
            attention = PagedAttention(caches, upload(table, device), device_batch, host_batch)
            q, k, v = (tensor.to(dtype) for tensor in qkv)
            outputs.append(attention(layer, q, k, v, options))
        check_rows_close("outputs", outputs[0], outputs[1])


def _mixed_step(free_slots: Iterator[int]) -> tuple[list[Chunk[Any]], Array]:
    """Returns the chunks of a sampling step, and its table of slots.

    Three sequences decode after a shared prompt, one decodes alone, and one is in its prefill.
    """
    prompt_slots = list(itertools.islice(free_slots, 70))
    table = np.zeros((5, 256), np.int32)
    chunks: list[Chunk[Any]] = []
    sizes = [(70, 1, 1), (70, 20, 1), (70, 150, 1), (0, 200, 1), (0, 110, 21)]
    for row, (num_shared, num_private, num_new) in enumerate(sizes):
        prompt = np.zeros(num_shared or num_private, np.int64)
        sequence = Sequence(None, 0, prompt, 1, generated=[0], table_row=row)
        private_slots = list(itertools.islice(free_slots, num_private))
        sequence.set_slots(np.array(prompt_slots[:num_shared] + private_slots))
        start = sequence.num_slots - num_new
        table[row, :start] = sequence.slots[:start]
        chunks.append(Chunk(sequence, start, [0] * num_new, [], sequence.slots[start:].tolist()))
    return chunks, table


def _check_sampling(inputs: _RandomInputs) -> None:
    cases: list[dict[str, Any]] = [
        {},
        {"temperature": 0},
        {"temperature": 0.6},
        {"temperature": 3, "top_k": 3},
        {"top_p": 0.3},
        {"temperature": 2, "top_k": 20, "top_p": 0.4},
    ]
    params = [SamplingParams(**case) for case in cases for _ in range(3)]
    rows = range(len(params))
    vocab_size = inputs.shapes.vocab_size
    batch = SamplingBatch.from_params(params, rows, rows, vocab_size)
    host_logits = 2 * inputs.rng.standard_normal((len(params), vocab_size), np.float32)
    logits = upload(host_logits, inputs.shapes.device)
    tokens, logprobs = sample_with_kernel(logits, upload_all(batch, logits.device))
    expected_tokens, expected_logprobs = sample(logits, batch)
    if not torch.equal(tokens, expected_tokens):
        raise UserError("its tokens differ")
    check_rows_close("log-probabilities", logprobs[:, None], expected_logprobs[:, None])


_CHECKS: dict[KernelName, Callable[[_RandomInputs], None]] = {
    "elementwise": _check_elementwise,
    "grouped_matmul": _check_grouped_matmul,
    "tree_attention": _check_tree_attention,
    "paged_attention": _check_paged_attention,
    "sampling": _check_sampling,
    "bitsandbytes": _check_bitsandbytes,
}
