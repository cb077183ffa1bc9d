"""Order and fairness, judged by what finishes before what and never by a clock."""

import asyncio
import contextlib
import functools
import os
import threading

import numpy as np
import pytest

from tests import tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Datum
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.engine import Engine
from tinsmith.engine.model_queue import OffloadPool
from tinsmith.store.scratch import ScratchSpace

ADAM = AdamParams(1e-2, eps=1e-3)


@pytest.fixture
def engine():
    """An engine in which a model id such as "ada/1" belongs to the user "ada"."""
    model = torch_helpers.base()
    backend = torch_helpers.backend(model, micro_batch_tokens=16)
    engine = Engine(backend, torch_helpers.sampler(model), user_of=os.path.dirname)
    with contextlib.closing(engine):
        yield engine


def in_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def data(count):
    rng = np.random.default_rng(count)
    return tiny.supervised(rng, [tiny.tokens(rng, 16) for _ in range(count)])


def sample(engine, max_tokens, count=1):
    return engine.sample(
        None, SampleRequest(np.arange(5), SamplingParams(max_tokens, stop_at_eos=False), count)
    )


@in_loop
async def test_calls_run_in_the_order_they_were_made_though_none_is_awaited(engine):
    def calls(name):
        yield engine.create_model(name, ModelSpec())
        for count in (20, 1, 5):
            yield engine.forward_backward(name, data(count), CROSS_ENTROPY, backward=True)
            yield engine.optim_step(name, ADAM)

    for call in calls("awaited"):
        await call
    list(calls("queued"))
    assert_same_tensors(
        (await engine.publish("queued")).tensors, (await engine.publish("awaited")).tensors, 0
    )


@in_loop
async def test_short_work_of_any_kind_finishes_during_long_work_of_every_kind(engine):
    await asyncio.gather(
        engine.create_model("long", ModelSpec()), engine.create_model("short", ModelSpec())
    )
    long = [
        engine.forward_backward("long", data(1000), CROSS_ENTROPY, backward=True),
        sample(engine, 500, count=200),
    ]
    for _ in range(3):
        await sample(engine, 3)
        await engine.forward_backward("short", data(2), CROSS_ENTROPY, backward=True)
    assert not any(future.done() for future in long)


@in_loop
async def test_a_sample_gets_through_a_unit_of_training_that_lasts_until_it_has(engine):
    begun = threading.Event()
    sampled = threading.Event()

    def endless():
        begun.set()
        while not sampled.wait(0.001):
            engine._device.pause()

    unit = engine._device.call(endless)
    await asyncio.to_thread(begun.wait)
    await asyncio.wait_for(sample(engine, 20), 60)
    sampled.set()
    await unit


@in_loop
async def test_bad_input_is_reported_ahead_of_the_queue_and_counted_in_its_place(engine):
    await engine.create_model("a", ModelSpec())
    long = engine.forward_backward("a", data(100), CROSS_ENTROPY, backward=True)
    first = engine.optim_step("a", ADAM)
    with pytest.raises(UserError, match="datum 2: model_input is empty"):
        await engine.forward_backward(
            "a", [*data(2), Datum(np.array([]), {})], CROSS_ENTROPY, backward=True
        )
    assert not long.done()

    second = await engine.optim_step("a", ADAM)
    assert (await first).failed_passes == 0
    assert second.failed_passes == 1
    assert not second.had_gradient


@in_loop
async def test_a_caller_that_stops_waiting_does_not_disturb_the_queue(engine):
    await engine.create_model("a", ModelSpec())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(
            engine.forward_backward("a", data(50), CROSS_ENTROPY, backward=True), 0.01
        )
    assert (await engine.optim_step("a", ADAM)).had_gradient


@in_loop
async def test_a_cancelled_sample_stops(engine):
    long = sample(engine, 500, count=200)
    await sample(engine, 2)
    long.cancel()
    await asyncio.sleep(0)
    await sample(engine, 1)
    assert not engine._sampler.scheduler


@in_loop
async def test_a_removed_model_finishes_what_it_had_accepted(engine):
    engine.create_model("a", ModelSpec())
    accepted = engine.forward_backward("a", data(10), CROSS_ENTROPY, backward=False)
    await engine.remove_model("a")
    assert len((await accepted).logprobs) == 10
    with pytest.raises(NotFoundError):
        engine.optim_step("a", ADAM)


@in_loop
async def test_an_idle_model_waits_on_disk_and_carries_on_as_if_it_had_not(engine, tmp_path):
    model = torch_helpers.base()
    backend = torch_helpers.backend(model, micro_batch_tokens=16)

    async def train(service, pause):
        await service.create_model("a", ModelSpec())
        for count in (1, 2, 3):
            await pause()
            await service.forward_backward("a", data(count), CROSS_ENTROPY, backward=True)
            await pause()
            await service.optim_step("a", ADAM)
        return (await service.publish("a")).tensors

    async def until_offloaded():
        while backend._states:
            await asyncio.sleep(0.01)

    with contextlib.closing(
        Engine(backend, torch_helpers.sampler(model), OffloadPool(ScratchSpace(tmp_path / "s"), 0))
    ) as offloading:
        assert_same_tensors(
            await train(offloading, until_offloaded),
            await train(engine, lambda: asyncio.sleep(0)),
            0,
        )
        await until_offloaded()
        await offloading.remove_model("a")
        offloading._offload_pool.scratch._threads.shutdown()
    assert list((tmp_path / "s").iterdir()) == []


@in_loop
async def test_a_users_one_model_finishes_before_the_many_that_another_user_started_first(
    engine,
):
    names = [*(f"a/{number}" for number in range(8)), "b/0"]
    finished = []
    for name in names:
        await engine.create_model(name, ModelSpec())

    async def train(name):
        await engine.forward_backward(
            name, data(20 if name == "b/0" else 10), CROSS_ENTROPY, backward=True
        )
        finished.append(name)

    await asyncio.gather(*map(train, names))
    assert finished[0] == "b/0"
