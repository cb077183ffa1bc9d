"""The kernels of attention over a tree, and passes that never wait for the device."""

import contextlib

import numpy as np
import pytest
import torch
from tinsmith.backends.torch.attention.flex import FlexTreeAttention, tile_mask
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.backends import driving
from tests.backends.driving import assert_same_tensors, pass_and_gradient, random_weights
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.torch import TorchSettings, tree_attention
from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.loading import adopt
from tinsmith.core.errors import UserError
from tinsmith.core.training import LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.packing.prefix_tree import plan_packs

CPU = torch.device("cpu")
WINDOWS = [None, 7, 300]


@pytest.fixture(scope="module")
def pack():
    rng = np.random.default_rng(0)
    trunk = tiny.tokens(rng, 390)
    branches = [np.concatenate([trunk[:kept], tiny.tokens(rng, 70)]) for kept in (20, 280, 390)]
    return next(plan_packs([*branches, *tiny.forest(rng, 8)], 10_000))


def by_definition(pack, q, k, v, window):
    """Each sequence alone, with a dense mask."""
    output = torch.zeros_like(q)
    for path in map(torch.tensor, pack.paths):
        distances = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q[path], k[path].repeat_interleave(2, 1))
        shares = scores.masked_fill((distances < 0) | (distances >= (window or len(path))), -torch.inf).softmax(2)
        output = output.index_copy(0, path, torch.einsum("hqk,khd->qhd", shares, v[path].repeat_interleave(2, 1)))
    return output


def assert_attends(kind, pack, window, device, *, backward=True):
    torch.manual_seed(0)
    q, k, v = (torch.randn(len(pack.tokens), heads, 16, requires_grad=backward) for heads in (4, 2, 2))
    actual = kind(pack, torch.device(device))(
        None, *(x.to(device) for x in (q, k, v)), AttentionOptions(0.3, window, False)
    )
    expected = by_definition(pack, q, k, v, window)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-5)
    if backward:
        slope = torch.randn_like(expected)
        gradients = (torch.autograd.grad(each, (q, k, v), slope) for each in (actual.cpu(), expected))
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("most_keys", [0, 512], ids=["fused", "strips"])
def test_blocks_attend_as_their_sequences_would(pack, most_keys, window, device, monkeypatch):
    monkeypatch.setattr(tree_attention, "MOST_KEYS", most_keys)
    monkeypatch.setattr(tree_attention, "_PIECE", 64)
    assert_attends(tree_attention.TreeAttention, pack, window, device)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("window", WINDOWS)
def test_flex_attention_attends_as_the_sequences_would(pack, window, device):
    """On the CPU it has only a forward pass, which reads the mask's function and not its tiles."""
    assert_attends(FlexTreeAttention, pack, window, device, backward=device == "cuda")


@pytest.mark.parametrize("window", WINDOWS)
def test_flex_attention_skips_and_unmasks_only_the_tiles_that_it_may(pack, window):
    ours = tile_mask(pack, CPU, window)
    theirs = create_block_mask(ours.mask_mod, None, None, *ours.seq_lengths, device="cpu")

    def tiles(counts, indices):
        return {(row, int(key)) for row, count in enumerate(counts[0, 0]) for key in indices[0, 0, row, :count]}

    whole, possible = (tiles(mask.full_kv_num_blocks, mask.full_kv_indices) for mask in (ours, theirs))
    masked, needed = (tiles(mask.kv_num_blocks, mask.kv_indices) for mask in (ours, theirs))
    assert whole == possible
    assert needed <= masked if window else needed == masked
    assert whole.isdisjoint(masked)


def test_flex_attention_is_refused_where_it_cannot_run():
    with pytest.raises(UserError, match="needs a CUDA device"):
        driving.backend(driving.base(), flex_attention=True)
    with pytest.raises(UserError, match="keeps its own attention"):
        driving.backend(driving.base("gemma2"), flex_attention=True)
    with pytest.raises(UserError, match="only by --backend torch"):
        FsdpSettings(flex_attention=True)
    with pytest.raises(UserError, match="true or false"):
        TorchSettings(flex_attention=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_flex_attention_trains_as_blocks_do(family, dtype, tolerance):
    torch.compiler.reset()  # or the earlier tests' kernels count towards the limit on compilations
    model, rng = adopt(tiny.model(family).to("cuda", dtype), family), np.random.default_rng(0)
    weights, data = random_weights(model), tiny.supervised(rng, tiny.forest(rng, 16, longest=200))
    blocks, expected = pass_and_gradient(model, weights, data)
    for recompute in (False, True):
        settings = {"flex_attention": True, "micro_batch_tokens": 500, "gradient_checkpointing": recompute}
        flex, gradient = pass_and_gradient(model, weights, data, **settings)
        np.testing.assert_allclose(np.concatenate(flex.logprobs), np.concatenate(blocks.logprobs), atol=tolerance)
        assert_same_tensors(gradient, expected, tolerance)


class NoReads(TorchFunctionMode):
    """With `NoHiddenReads`, it fails on the CPU where a GPU would be waited for."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("cpu", "numpy", "tolist")
        return function(*args, **kwargs or {})


class NoHiddenReads(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "_unique2", "masked_select")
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
    [("cpu", False), *(pytest.param("cuda", flex, marks=pytest.mark.gpu) for flex in (False, True))],
)
def test_a_pass_waits_for_the_device_only_at_its_end(device, flex, rank):
    model, rng = adopt(tiny.model().to(device, torch.bfloat16), "llama"), np.random.default_rng(0)
    trainer = driving.backend(model, micro_batch_tokens=100, flex_attention=flex, run_ahead=True)
    trainer.create("a", ModelSpec(rank))
    data, loss = tiny.supervised(rng, tiny.forest(rng, 10, longest=80)), LossSpec("ppo", {"entropy_loss_coef": 0.1})
    for datum in data:
        datum.inputs.update(advantages=datum.inputs["weights"], logprobs=np.full(len(datum.tokens), -6, np.float32))
    pauses = len(list(trainer.run_pass("a", data, loss, backward=True)))  # which also compiles
    assert pauses > 1

    running = trainer.run_pass("a", data, loss, backward=True)
    with never_waiting(device):
        for _ in range(pauses):
            next(running)
    assert np.isfinite(driving.finish(running).metrics["loss:sum"])


def test_running_ahead_changes_no_result(device):
    model, rng = driving.base(device=device), np.random.default_rng(0)
    weights, data = random_weights(model), tiny.supervised(rng, tiny.forest(rng, 10, longest=80))
    for datum in data:
        datum.inputs["weights"][:50] = 0
    usual, expected = pass_and_gradient(model, weights, data, micro_batch_tokens=100)
    ahead, gradient = pass_and_gradient(model, weights, data, micro_batch_tokens=100, run_ahead=True)
    np.testing.assert_allclose(np.concatenate(ahead.logprobs), np.concatenate(usual.logprobs), rtol=0, atol=1e-5)
    assert ahead.metrics == pytest.approx(usual.metrics)
    assert_same_tensors(gradient, expected)
