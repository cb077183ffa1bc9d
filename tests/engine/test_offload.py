"""More models than fit in memory."""

import asyncio
import contextlib
import tracemalloc

import pytest

from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors
from tests.engine.test_engine import ADAM, data, in_loop
from tinsmith.core.errors import MemoryBudgetError, UserError
from tinsmith.core.weights import ModelSpec, ModelState, Weights
from tinsmith.engine.engine import Engine
from tinsmith.engine.model_queue import OffloadPool
from tinsmith.store.scratch import ScratchSpace


class SmallDeviceBackend:
    """A real backend whose device holds two models, counting other backends' in `resident`."""

    def __init__(self, backend, resident):
        self._backend = backend
        self._resident = resident

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def create(self, model_id, spec):
        self._admit(model_id, spec, lambda: self._backend.create(model_id, spec))

    def restore(self, model_id, state):
        self._admit(model_id, state.weights.spec, lambda: self._backend.restore(model_id, state))

    def remove(self, model_id):
        self._backend.remove(model_id)
        self._resident.discard(model_id)

    def _admit(self, model_id, spec, create):
        if len(self._resident) >= 2 or spec.rank > 32:
            raise MemoryBudgetError("out of memory", shortfall=1e12 if spec.rank > 32 else 1)
        create()
        self._resident.add(model_id)


@pytest.fixture
def resident():
    return set()


@pytest.fixture
def engines(tmp_path, resident):
    """Two engines that share a small device, and one with enough memory."""
    with contextlib.ExitStack() as stack:
        pool = OffloadPool(
            stack.enter_context(contextlib.closing(ScratchSpace(tmp_path / "scratch"))), 600
        )
        created = []
        for shared in (True, True, False):
            model = torch_helpers.base()
            backend = (
                SmallDeviceBackend(torch_helpers.backend(model), resident)
                if shared
                else torch_helpers.backend(model)
            )
            engine = Engine(backend, torch_helpers.sampler(model), pool if shared else None)
            created.append(stack.enter_context(contextlib.closing(engine)))
        yield created


async def train(engine, name, seed):
    engine.create_model(name, ModelSpec(rank=2, seed=seed))
    for count in (1, 2):
        engine.forward_backward(name, data(count), CROSS_ENTROPY, backward=True)
        engine.optim_step(name, ADAM)
    return (await engine.publish(name)).tensors


@in_loop
async def test_the_model_that_was_used_longest_ago_is_offloaded_whichever_engine_has_it(
    engines, resident
):
    first, second, _ = engines
    for name in "ab":
        await first.create_model(name, ModelSpec())
    await first.publish("a")
    await second.create_model("c", ModelSpec())
    assert resident == {"a", "c"}
    await first.publish("b")
    assert resident == {"b", "c"}


@in_loop
async def test_busy_models_are_swapped_and_train_as_if_they_did_not(engines):
    small, _, spacious = engines
    crowded = await asyncio.gather(*(train(small, f"m{seed}", seed) for seed in range(6)))
    for seed, tensors in enumerate(crowded):
        assert_same_tensors(tensors, await train(spacious, f"m{seed}", seed), 0)


@in_loop
async def test_a_model_that_can_never_fit_or_a_full_disk_is_an_error_that_costs_the_others_nothing(
    engines, resident, monkeypatch
):
    def full_disk(path):
        raise OSError("No space left on device")

    engine = engines[0]
    trained = {name: await train(engine, name, 0) for name in "ab"}
    with monkeypatch.context() as patch:
        patch.setattr("tinsmith.system.files.fsync_path", full_disk)
        with pytest.raises(MemoryBudgetError):
            await engine.create_model("third", ModelSpec())
    with pytest.raises(MemoryBudgetError):
        await engine.create_model("huge", ModelSpec(rank=64))
    assert resident == {"a", "b"}
    for name, tensors in trained.items():
        assert_same_tensors((await engine.publish(name)).tensors, tensors, 0)


@in_loop
async def test_a_state_is_replaced_without_memory_for_both_and_survives_a_bad_replacement(engines):
    async def state_of(tensors):
        return ModelState(Weights(ModelSpec(rank=2), tensors))

    engine = engines[0]
    kept = await train(engine, "a", 0)
    other = await train(engine, "b", 1)
    with pytest.raises(UserError, match="lacks the tensor"):
        await engine.replace_model("a", state_of({}))
    assert_same_tensors((await engine.publish("a")).tensors, kept, 0)
    await engine.replace_model("a", state_of(other))
    assert_same_tensors((await engine.publish("a")).tensors, other, 0)


@in_loop
async def test_a_state_goes_to_disk_and_comes_back_without_a_second_copy(engines):
    engine = engines[0]
    await engine.create_model("a", ModelSpec(rank=0))
    await engine.forward_backward("a", data(1), CROSS_ENTROPY, backward=True)
    await engine.optim_step("a", ADAM)
    state_bytes = 3 * engine._backend._states["a"].weights.nbytes
    tracemalloc.start()  # which sees numpy's memory
    try:
        await engine.offload_model("a")
        offload_peak = tracemalloc.get_traced_memory()[1]
        await engine.optim_step("a", ADAM)
        reload_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert offload_peak < state_bytes / 3
    assert state_bytes < reload_peak < 1.5 * state_bytes
