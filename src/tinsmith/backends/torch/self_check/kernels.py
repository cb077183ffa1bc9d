"""The start-up checks of the Triton kernels, on the user's own device and in the model's own shapes.

Each kernel is compared with its plain twin, which gets the same inputs in fp32. That is one operation and not a whole
model, so rounding stays far below any real fault, even in bf16.
"""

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
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.inference.paged_batch import plan_batch
from tinsmith.inference.sampling_batch import SamplingBatch
from tinsmith.inference.sequence import Chunk, Sequence
from tinsmith.packing.prefix_tree import plan_packs

logger = logging.getLogger(__name__)

KernelName: TypeAlias = Literal[
    "elementwise", "grouped_matmul", "tree_attention", "paged_attention", "sampling"
]

# The most error in any one row, as a share of its norm. bf16 rounds each number by up to 0.4%.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.025}
_WINDOW = 37  # for a layer that has one, since its own may be longer than the check's sequences


class ModelShapes(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    hidden_size: int
    vocab_size: int
    attention: Collection[AttentionShape]  # empty for a model that keeps its own attention


class KernelChecks:
    """Says which kernels may be used. Each is checked once, when it is first asked about."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._reasons: dict[KernelName, str | None] = {}
        self.elementwise = self.grouped_matmul = (
            False  # the model's modules read these two as they run
        )

    def enable(self, shapes: ModelShapes) -> None:
        """Call it before `why_not`. Until then the model runs no kernel."""
        self._shapes = shapes
        self.elementwise = bool(shapes.attention) and not self.why_not("elementwise")
        self.grouped_matmul = not self.why_not("grouped_matmul")

    def why_not(self, kernel: KernelName) -> str | None:
        """Returns None if the kernel may be used."""
        if kernel not in self._reasons:
            self._reasons[kernel] = self._check(kernel)
        return self._reasons[kernel]

    def _check(self, kernel: KernelName) -> str | None:
        shapes = self._shapes
        if kernel.endswith("attention") and not shapes.attention:
            return "it takes the general path, and keeps its own attention"
        if shapes.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return "its kernel needs a CUDA device"
        try:
            with (
                device_guard(shapes.device),
                torch.enable_grad(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                _CHECKS[kernel](_Inputs(shapes))
        except Exception as error:  # Triton may be missing, or fail to compile in any way
            reason = f"the {kernel} kernel failed its start-up check ({first_line(error)})"
            logger.warning(
                "%s runs a SLOWER plain implementation, because %s.", self._model_name, reason
            )
            return reason
        return None


def first_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"


def check_rows_close(
    what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None
) -> None:
    """Raises `UserError` unless every row is close, for the dtype of `actual`. A small row counts as an average one."""
    norms = expected.float().norm(dim=-1)
    errors = (actual.float() - expected.float()).norm(dim=-1) / norms.clamp(min=1e-30).maximum(
        norms.mean()
    )
    worst = float(errors.max())
    if not worst <= _TOLERANCES[dtype or actual.dtype]:
        raise UserError(f"its {what} differ by {worst:.1%}")


class _Inputs:
    """Seeded random tensors on the device."""

    def __init__(self, shapes: ModelShapes) -> None:
        self.shapes = shapes
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = std * self.rng.standard_normal(shape, np.float32)
        return upload(values, self.shapes.device).to(self.shapes.dtype)

    def attention_cases(
        self, rows: int
    ) -> Iterator[tuple[AttentionShape, list[Tensor], AttentionOptions]]:
        """Yields q, k and v for each shape. Their scores are so unequal that one wrong key shows."""
        for shape in dict.fromkeys(
            each._replace(window=each.window and _WINDOW) for each in self.shapes.attention
        ):
            q = self.normal(rows, shape.heads, shape.key_dim, std=2)
            k, v = (
                self.normal(rows, shape.kv_heads, size) for size in (shape.key_dim, shape.value_dim)
            )
            sinks = self.normal(shape.heads) + 4 if shape.has_sinks else None
            yield shape, [q, k, v], AttentionOptions(shape.key_dim**-0.5, shape.window, sinks)

    def compare_with_gradients(
        self, what: str, run: Callable[..., Tensor], *inputs: Tensor
    ) -> None:
        """`run` takes the inputs, and `use_kernel`."""
        ours = [each.detach().requires_grad_() for each in inputs]
        wide = [each.detach().float().requires_grad_() for each in inputs]
        actual, expected = run(*ours, use_kernel=True), run(*wide, use_kernel=False)
        check_rows_close(
            f"{what} outputs", _by_token(actual.detach()), _by_token(expected.detach())
        )
        grad = self.normal(*actual.shape)
        for own, plain in zip(
            torch.autograd.grad(actual, ours, grad),
            torch.autograd.grad(expected, wide, grad.float()),
            strict=True,
        ):
            check_rows_close(f"{what} gradients", _by_token(own), _by_token(plain))


def _by_token(x: Tensor) -> Tensor:
    """Makes one row of all of a token's heads. In a single head, a sharp softmax can magnify rounding several times."""
    return x.flatten(1) if x.ndim == 3 else x


def _check_elementwise(inputs: _Inputs) -> None:
    size = inputs.shapes.hidden_size
    shape = next(iter(inputs.shapes.attention))
    heads = inputs.normal(5, shape.heads, shape.key_dim)
    for x in (inputs.normal(5, size, std=3), heads):

        def norm(x: Tensor, weight: Tensor, use_kernel: bool) -> Tensor:
            return ops.rms_norm(x + 1, weight, 0.5, 0.1, use_kernel)

        inputs.compare_with_gradients("norm's", norm, x, inputs.normal(x.shape[-1]))
    cos, sin = inputs.normal(2, 5, 1, shape.key_dim // 2)

    def rotate(x: Tensor, use_kernel: bool) -> Tensor:
        return ops.rotate(x, cos.to(x.dtype), sin.to(x.dtype), use_kernel)

    inputs.compare_with_gradients("RoPE's", rotate, heads)
    inputs.compare_with_gradients("SwiGLU's", ops.swiglu, *inputs.normal(2, 5, 1100))


def _check_grouped_matmul(inputs: _Inputs) -> None:
    device, dtype, size = inputs.shapes[:3]
    for rows in (21, 600):  # decoding, and a prompt
        group_ids = upload(inputs.rng.choice([0, 2, 3], 2 * rows, p=[0.7, 0.25, 0.05]), device)
        x, a, b = (
            inputs.normal(rows, size),
            inputs.normal(4, 16, size, std=size**-0.5),
            inputs.normal(4, 80, 16),
        )
        bias, low, scales = (
            inputs.normal(4, 80),
            inputs.normal(2 * rows, 16),
            inputs.normal(4).float() + 3,
        )
        results = []
        for use_kernel in (True, False):
            groups = Groups(group_ids, 4, use_kernel=use_kernel)
            own_x, own_a, own_b, own_bias, own_low = (
                t if use_kernel else t.float() for t in (x, a, b, bias, low)
            )
            output = groups.matmul(own_low, own_b, own_bias)
            groups.matmul(own_low, own_b, total=output, scale=scales)
            gradient = torch.ones_like(a, dtype=torch.float32)
            groups.add_outer(gradient, own_low, own_x, repeats=2, scale=0.5)
            results.append(
                [
                    groups.matmul(own_x, own_a, repeats=2),
                    output,
                    groups.matmul(own_low, own_a.mT),
                    gradient,
                ]
            )
        for actual, expected in zip(*results, strict=True):
            check_rows_close("products", actual, expected, dtype)


def _check_tree_attention(inputs: _Inputs) -> None:
    trunk = np.arange(270)
    branches = [
        np.r_[trunk[:shared], 1000 + np.arange(length)]
        for shared, length in ((200, 45), (3, 30), (0, 9))
    ]
    (pack,) = plan_packs([trunk, *branches], budget=1000)
    for _, tensors, options in inputs.attention_cases(len(pack.tokens)):

        def attend(
            q: Tensor, k: Tensor, v: Tensor, use_kernel: bool, options: AttentionOptions = options
        ) -> Tensor:
            return TreeAttention(pack, inputs.shapes.device, use_kernel=use_kernel)(
                nn.Module(), q, k, v, options
            )

        inputs.compare_with_gradients("attention's", attend, *tensors)


def _check_paged_attention(inputs: _Inputs) -> None:
    """Three sequences decode after one prompt, one decodes alone, and one has a part of its prompt."""
    from tinsmith.backends.torch.kernels.paged_attention import tile_sizes

    device, capacity = inputs.shapes.device, 800
    slots = iter(inputs.rng.permutation(capacity).tolist())
    prompt = [next(slots) for _ in range(70)]
    table = np.zeros((5, 256), np.int32)
    chunks: list[Chunk[Any]] = []
    for row, (shared, own, count) in enumerate(
        [(70, 1, 1), (70, 20, 1), (70, 150, 1), (0, 200, 1), (0, 110, 21)]
    ):
        sequence = Sequence(
            None, 0, np.zeros(shared or own, np.int64), 1, generated=[0], table_row=row
        )
        sequence.set_slots(np.array(prompt[:shared] + [next(slots) for _ in range(own)]))
        start = sequence.num_slots - count
        table[row, :start] = sequence.slots[:start]
        chunks.append(Chunk(sequence, start, [0] * count, [], sequence.slots[start:].tolist()))
    layer = nn.Module()
    for shape, tensors, options in inputs.attention_cases(
        sum(len(chunk.tokens) for chunk in chunks)
    ):
        batch = plan_batch(chunks, tile_sizes(shape.heads // shape.kv_heads, inputs.shapes.dtype))
        keys, values = (
            inputs.normal(capacity, shape.kv_heads, size)
            for size in (shape.key_dim, shape.value_dim)
        )
        results = []
        for dtype, plain in ((inputs.shapes.dtype, None), (torch.float32, batch)):
            caches = {layer: (keys.to(dtype, copy=True), values.to(dtype, copy=True))}
            attention = PagedAttention(
                caches, upload(table, device), DeviceBatch(*upload_all(batch, device)), plain
            )
            q, k, v = (each.to(dtype) for each in tensors)
            results.append(attention(layer, q, k, v, options))
        check_rows_close("outputs", results[0], results[1])


def _check_sampling(inputs: _Inputs) -> None:
    kinds: list[dict[str, Any]] = [
        {},
        {"temperature": 0},
        {"temperature": 0.6},
        {"temperature": 3, "top_k": 3},
    ]
    kinds += [{"top_p": 0.3}, {"temperature": 2, "top_k": 20, "top_p": 0.4}]
    params = [SamplingParams(**kind) for kind in kinds for _ in range(3)]
    batch = SamplingBatch.from_params(
        params, range(len(params)), range(len(params)), inputs.shapes.vocab_size
    )
    logits = upload(
        2 * inputs.rng.standard_normal((len(params), inputs.shapes.vocab_size), np.float32),
        inputs.shapes.device,
    )
    tokens, logprobs = sample_with_kernel(logits, upload_all(batch, logits.device))
    expected_tokens, expected_logprobs = sample(logits, batch)
    if not torch.equal(tokens, expected_tokens):
        raise UserError("its tokens differ")
    check_rows_close("log-probabilities", logprobs[:, None], expected_logprobs[:, None])


_CHECKS: dict[KernelName, Callable[[_Inputs], None]] = {
    "elementwise": _check_elementwise,
    "grouped_matmul": _check_grouped_matmul,
    "tree_attention": _check_tree_attention,
    "paged_attention": _check_paged_attention,
    "sampling": _check_sampling,
}
