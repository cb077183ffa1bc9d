"""Tree attention in plain PyTorch, the tiles that its kernel visits, and micro_batches ahead."""

import contextlib

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import (
    assert_same_tensors,
    pass_and_gradient,
    random_weights,
)
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.torch.attention import strips, tree
from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.training import LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.packing.prefix_tree import plan_packs
from tinsmith.packing.tile_mask import tile_lists

WINDOWS = [None, 7, 300]


@pytest.fixture(scope="module")
def pack():
    rng = np.random.default_rng(0)
    trunk = tiny.tokens(rng, 390)
    branches = [np.concatenate([trunk[:kept], tiny.tokens(rng, 70)]) for kept in (20, 280, 390)]
    return next(plan_packs([*branches, *tiny.forest(rng, 8)], 10_000))


def by_definition(pack, window, q, k, v, sinks=None):
    """Returns the attention of each sequence by itself, with a dense mask."""
    output = q.new_zeros(*q.shape[:2], v.shape[2])
    for path in map(torch.tensor, pack.paths):
        distances = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q[path], k[path].repeat_interleave(2, 1))
        scores = scores.masked_fill(
            (distances < 0) | (distances >= (window or len(path))), -torch.inf
        )
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(path), 1)], 2)
        probabilities = scores.softmax(2)[..., : len(path)]
        output = output.index_copy(
            0, path, torch.einsum("hqk,khd->qhd", probabilities, v[path].repeat_interleave(2, 1))
        )
    return output


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("max_keys", "value_dim", "has_sinks"),
    [(512, 16, False), (0, 16, False), (0, 16, True), (0, 12, True)],
    ids=["strips", "fused", "sinks", "unfused"],
)
def test_blocks_attend_as_their_sequences_would(
    pack, max_keys, value_dim, has_sinks, window, device, monkeypatch
):
    monkeypatch.setattr(strips, "_MAX_KEYS", max_keys)
    monkeypatch.setattr(tree, "_MAX_MASKED_QUERIES", 64)
    monkeypatch.setattr(tree, "_MAX_MASKED_KEYS", 100)
    torch.manual_seed(0)
    shapes = [(len(pack.tokens), *shape) for shape in [(4, 16), (2, 16), (2, value_dim)]] + [
        (4,)
    ] * has_sinks
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    q, k, v, *sinks = (tensor.to(device) for tensor in inputs)
    actual = tree.TreeAttention(pack, torch.device(device))(
        None, q, k, v, AttentionOptions(0.3, window, *sinks)
    ).cpu()
    expected = by_definition(pack, window, *inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)
    grad = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, grad) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("by_key", [False, True])
def test_the_kernel_skips_and_unmasks_only_the_tiles_that_it_may(pack, window, by_key):
    size = len(pack.tokens) + -len(pack.tokens) % 64
    visible = np.zeros((size, size), bool)
    for block in pack.blocks:
        visible[block.start : block.stop, pack.keys(block)] = pack.visible(block, window)
    tiles = (visible.T if by_key else visible).reshape(-1, 64, size // 32, 32)
    bounds, listed = tile_lists(pack, window, 64, 32, by_key=by_key)
    for tile in range(len(bounds) // 2):
        whole, masked = (
            set(listed[bounds[at] : bounds[at + 1]]) for at in (2 * tile, 2 * tile + 1)
        )
        needed, possible = (
            set(np.flatnonzero(reduce(tiles[tile], axis=(0, 2)))) for reduce in (np.any, np.all)
        )
        assert whole == possible
        assert needed <= whole | masked if window else needed == whole | masked
        assert whole.isdisjoint(masked)


def test_flex_attention_is_refused_where_it_cannot_run():
    with pytest.raises(UserError, match="needs a CUDA device"):
        torch_helpers.backend(torch_helpers.base(), flex_attention=True)
    with pytest.raises(UserError, match="keeps its own attention"):
        torch_helpers.backend(torch_helpers.base("gemma2"), flex_attention=True)
    with pytest.raises(UserError, match="only by --backend torch"):
        FsdpSettings.from_mapping({"run_ahead": True})
    with pytest.raises(UserError, match="should be a valid boolean"):
        TorchSettings.from_mapping({"flex_attention": 1})


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_flex_attention_trains_as_blocks_do(family, dtype, tolerance):
    model = wrap_model(tiny.model(family).to("cuda", dtype), family)
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    data = tiny.supervised(rng, tiny.forest(rng, 16, longest=200))
    blocks, expected = pass_and_gradient(model, weights, data, flex_attention=False)
    for recompute in (False, True):
        settings = {
            "flex_attention": True,
            "micro_batch_tokens": 500,
            "gradient_checkpointing": recompute,
        }
        flex, gradient = pass_and_gradient(model, weights, data, **settings)
        np.testing.assert_allclose(
            np.concatenate(flex.logprobs), np.concatenate(blocks.logprobs), atol=tolerance
        )
        assert_same_tensors(gradient, expected, tolerance)


class NoReads(TorchFunctionMode):
    """With `NoHiddenReads`, fails on the CPU wherever the host would wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # An upload fills its staging buffer through `numpy`.
        is_staging = function.__name__ == "numpy" and args[0].dtype == torch.int64
        assert is_staging or function.__name__ not in ("cpu", "numpy", "tolist")
        return function(*args, **kwargs or {})


class NoHiddenReads(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in (
            "_local_scalar_dense",
            "nonzero",
            "_unique2",
            "masked_select",
        )
        return operation(*args, **kwargs or {})


@contextlib.contextmanager
def never_waiting(device):
    if device == "cpu":
        with NoReads(), NoHiddenReads():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize(
    ("device", "flex"),
    [
        ("cpu", False),
        *(pytest.param("cuda", flex, marks=pytest.mark.gpu) for flex in (False, True)),
    ],
)
def test_a_pass_waits_for_the_device_only_at_its_end(device, flex, rank):
    model = wrap_model(tiny.model().to(device, torch.bfloat16), "llama")
    rng = np.random.default_rng(0)
    trainer = torch_helpers.backend(
        model, micro_batch_tokens=100, flex_attention=flex, run_ahead=True
    )
    trainer.create("a", ModelSpec(rank))
    data = tiny.supervised(rng, tiny.forest(rng, 10, longest=80))
    loss = LossSpec("ppo", {"entropy_loss_coef": 0.1})
    for datum in data:
        datum.inputs.update(
            advantages=datum.inputs["weights"], logprobs=np.full(len(datum.tokens), -6, np.float32)
        )
    # This first request also compiles the kernels.
    pauses = len(list(trainer.forward_backward("a", data, loss, backward=True)))
    assert pauses > 1

    micro_batches = trainer.forward_backward("a", data, loss, backward=True)
    with never_waiting(device):
        for _ in range(pauses):
            next(micro_batches)
    assert np.isfinite(torch_helpers.finish(micro_batches).metrics["loss:sum"])


def test_running_ahead_changes_no_result(device):
    model = torch_helpers.base(device=device)
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    data = tiny.supervised(rng, tiny.forest(rng, 10, longest=80))
    for datum in data:
        datum.inputs["weights"][:50] = 0
    usual, expected = pass_and_gradient(
        model, weights, data, micro_batch_tokens=100, run_ahead=False
    )
    ahead, gradient = pass_and_gradient(
        model, weights, data, micro_batch_tokens=100, run_ahead=True
    )
    np.testing.assert_allclose(
        np.concatenate(ahead.logprobs), np.concatenate(usual.logprobs), rtol=0, atol=1e-5
    )
    assert ahead.metrics == pytest.approx(usual.metrics)
    assert_same_tensors(gradient, expected)
