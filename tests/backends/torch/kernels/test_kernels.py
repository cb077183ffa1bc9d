"""Each kernel against the plain implementation on the CPU in fp32, on seeded random shapes."""

import numpy as np
import pytest
import torch

from tests import tiny
from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.attention.paged import DeviceBatch, PagedAttention
from tinsmith.backends.torch.attention.tree import TreeAttention
from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.fused import ops
from tinsmith.backends.torch.inference.sampling import sample, sample_with_kernel
from tinsmith.backends.torch.lora.adapter import LoRAFactors
from tinsmith.backends.torch.lora.experts import GroupedLoRAFactors, grouped_linear
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.core.sampling import SamplingParams
from tinsmith.inference.paged_batch import plan_paged_batch
from tinsmith.inference.sampling_batch import SamplingBatch
from tinsmith.inference.sequence import Chunk, Sequence
from tinsmith.packing.prefix_tree import plan_packs

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")


class Case:
    """Seeded random inputs, in bf16 for an odd seed. Both sides get the same rounded values."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = torch.bfloat16 if seed % 2 else torch.float32

    def normal(self, *shape, std=1.0):
        return torch.tensor(self.rng.normal(0, std, shape)).to(self.dtype).float()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def attention(self, rows):
        kv_heads = self.pick(1, 2)
        group = self.pick(1, 3, 4)
        key_dim = self.pick(16, 24, 64, 128)
        q = self.normal(rows, kv_heads * group, key_dim, std=2)
        k = self.normal(rows, kv_heads, key_dim)
        v = self.normal(rows, kv_heads, self.pick(key_dim, key_dim, 12))
        return [q, k, v, *self.pick([], [self.normal(kv_heads * group) + 3])], self.pick(
            None, None, 1, 20, 150
        )

    def on_device(self, tensor):
        return tensor.detach().to(CUDA, self.dtype)

    def assert_close(self, actual, expected):
        tolerance = (2e-2 if self.dtype == torch.bfloat16 else 2e-5) * max(
            float(expected.abs().max()), 1
        )
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=tolerance)

    def assert_same_with_gradients(self, run, inputs):
        ours = [self.on_device(tensor).requires_grad_() for tensor in inputs]
        plain = [tensor.requires_grad_() for tensor in inputs]
        actual = run(True, *ours)
        expected = run(False, *plain)
        self.assert_close(actual.detach(), expected.detach())
        grad = self.normal(*expected.shape)
        gradients = (
            torch.autograd.grad(actual, ours, self.on_device(grad)),
            torch.autograd.grad(expected, plain, grad),
        )
        for pair in zip(*gradients, strict=True):
            self.assert_close(*pair)


@pytest.mark.parametrize("seed", range(10))
def test_tree_attention(seed):
    case = Case(seed)
    (pack,) = plan_packs(tiny.forest(case.rng, 5, longest=250 if seed % 2 else 60), 10_000)
    inputs, window = case.attention(len(pack.tokens))

    def run(use_kernel, q, k, v, *sinks):
        attention = TreeAttention(pack, q.device, use_kernel=use_kernel)
        return attention(None, q, k, v, AttentionOptions(q.shape[2] ** -0.5, window, *sinks))

    case.assert_same_with_gradients(run, inputs)


@pytest.mark.parametrize("seed", range(12))
def test_paged_attention(seed, limit_splits):
    """Unused slots hold NaN. Every third seed is a decoding step, with rows of padding."""
    from tinsmith.backends.torch.kernels.paged_attention import tile_sizes

    if seed not in (3, 6):  # These two keep the default, one in each dtype.
        limit_splits(3 if seed % 4 < 2 else 2)
    case = Case(seed)
    chunks = []
    free = iter(case.rng.permutation(3000).tolist())
    table = torch.zeros(12, 400, dtype=torch.int32)
    for _ in range(2):
        prompt = [next(free) for _ in range(case.pick(1, 70, 200))]
        for _ in range(case.pick(1, 2, 5)):
            count = case.pick(1, 1, 1, 2, 19) if seed % 3 else 1
            sequence = Sequence(None, 0, np.array(prompt), 1, generated=[0], table_row=len(chunks))
            sequence.set_slots(
                np.array(prompt + [next(free) for _ in range(count + case.pick(0, 5, 140))])
            )
            start = sequence.num_slots - count
            table[len(chunks), :start] = torch.tensor(sequence.slots[:start])
            chunks.append(Chunk(sequence, start, [0] * count, [], sequence.slots[start:].tolist()))
    rows = sum(len(chunk.tokens) for chunk in chunks)
    size = rows if seed % 3 else 16
    (q, k, v, *sinks), window = case.attention(size)
    keys, values = (case.normal(3001, *tensor.shape[1:]) for tensor in (k, v))
    keys[list(free)[:500]] = values[0 if 0 not in table else 3000] = torch.nan
    batch = plan_paged_batch(chunks, tile_sizes(q.shape[1] // k.shape[1], case.dtype))

    def run(place, batch, plain, size):
        caches = {None: (place(keys), place(values))}
        device = place(q).device
        attention = PagedAttention(
            caches, table.to(device), DeviceBatch(*upload_all(batch, device)), plain
        )
        options = AttentionOptions(q.shape[2] ** -0.5, window, *map(place, sinks))
        return attention(None, *(place(tensor[:size]) for tensor in (q, k, v)), options)

    actual = run(case.on_device, batch if seed % 3 else batch.padded(size, 3000, 11), None, size)
    case.assert_close(actual[:rows], run(torch.clone, batch, batch, rows))
    assert not actual[rows:].any()


@pytest.mark.parametrize("seed", range(6))
def test_norm_rope_and_swiglu_on_views_of_a_wider_matrix(seed):
    case = Case(seed)
    tokens = case.pick(1, 7)
    heads = case.pick(1, 5, 20)
    size = case.pick(8, 24, 128)
    wide = case.normal(tokens, 2 * heads * size)
    weight = case.normal(size)
    offset = case.pick(0.0, 1.0)
    cos, sin = case.normal(2, tokens, 1, size)[..., : size // 2]

    def run(use_kernel, wide, weight):
        gate, up = wide.chunk(2, 1)
        angles = (case.on_device(tensor) if use_kernel else tensor for tensor in (cos, sin))
        normed = ops.rms_norm(gate.unflatten(1, (heads, size)), weight, offset, 1e-2, use_kernel)
        rotated = ops.apply_rope(up.unflatten(1, (heads, size)), *angles, use_kernel)
        return torch.stack(
            [normed.flatten(1), rotated.flatten(1), ops.swiglu(gate, up, use_kernel)]
        )

    case.assert_same_with_gradients(run, [wide, weight])


@pytest.mark.parametrize("seed", range(8))
def test_grouped_products_with_lora(seed):
    case = Case(seed)
    rows = [1, 9, 200, 600][seed // 2]
    repeats = 2
    inputs = case.pick(7, 64, 600)
    outputs = case.pick(5, 130)
    group_ids = torch.tensor(case.rng.choice([1, 2, 4], rows * repeats, p=[0.8, 0.15, 0.05]))
    weight = case.pick(case.normal(6, outputs, inputs), case.normal(6, inputs, outputs).mT)
    frozen = [
        weight,
        case.normal(6, outputs),
        case.normal(6, 3, inputs),
        case.normal(6, outputs, 3),
    ]
    gradients = []

    def run(use_kernel, x):
        weight, bias, a, b = map(case.on_device, frozen) if use_kernel else frozen
        gradients.append([torch.ones_like(tensor, dtype=torch.float32) for tensor in (a, b)])
        groups = Groups(group_ids.to(x.device), 6, use_kernel=use_kernel)
        return grouped_linear(
            x,
            groups,
            weight,
            bias,
            GroupedLoRAFactors(groups, LoRAFactors(a, b, 0.5, *gradients[-1])),
            repeats,
        )

    case.assert_same_with_gradients(run, [case.normal(rows, inputs)])
    for pair in zip(*gradients, strict=True):
        case.assert_close(*pair)


@pytest.mark.parametrize("vocab_size", [5, 700, 9000])
def test_sampling(vocab_size):
    case = Case(vocab_size)
    params = [
        SamplingParams(
            1,
            case.pick(0, 1e-44, 0.5, 1, 2),
            case.pick(-1, -1, 1, 3, 10**6),
            case.pick(1, 1, 0.7, 1e-9),
        )
        for _ in range(24)
    ]
    batch = SamplingBatch.from_params(
        params, case.rng.integers(2**63, size=24), range(24), vocab_size
    )
    logits = case.normal(24, vocab_size, std=3)
    logits[0, 2], logits[1, :3] = torch.nan, -torch.inf
    tokens, logprobs = (
        tensor.cpu() for tensor in sample_with_kernel(logits.to(CUDA), upload_all(batch, CUDA))
    )
    expected_tokens, expected_logprobs = sample(logits, batch)
    assert tokens[1:].tolist() == expected_tokens[1:].tolist()
    assert 0 <= tokens[0] < vocab_size
    torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=1e-5, equal_nan=True)
