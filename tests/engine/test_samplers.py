"""Which weights a sampler stands for, while others are published and checkpoints change."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import assert_same_tensors
from tests.engine.test_engine import in_loop
from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.weights import ModelState
from tinsmith.engine.engine import Engine
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.engine.samplers import SamplerRegistry
from tinsmith.store.checkpoints import files
from tinsmith.store.store import Store


@pytest.fixture
def parts(tmp_path):
    model = torch_helpers.base()
    with (
        contextlib.closing(Store(tmp_path)) as store,
        contextlib.closing(
            Engine(torch_helpers.backend(model), torch_helpers.sampler(model))
        ) as engine,
    ):
        samplers = SamplerRegistry(
            EngineRegistry([engine]), store, SamplerWeightsCache(store.scratch, 10**9, 10**9)
        )
        yield (
            samplers,
            engine,
            store,
            [torch_helpers.random_weights(model, seed) for seed in range(2)],
        )


@in_loop
async def test_an_in_flight_sample_moves_to_newer_weights_as_it_runs_and_a_frozen_one_does_not(
    parts,
):
    samplers, engine, _, (old, new) = parts
    request = SampleRequest(np.arange(5), SamplingParams(20, stop_at_eos=False))
    begun = asyncio.Event()
    republished = threading.Event()
    step = engine._sampler.step

    def step_unless_waiting_for_new_weights():
        if engine._sampler.stats.generated_tokens >= 6:
            republished.wait(60)
        return step()

    engine._sampler.step = step_unless_waiting_for_new_weights
    for name in ("moving", "frozen"):
        samplers.publish(engine, "model", name, old, in_flight=name == "moving")
    moving, frozen = (samplers.find_published(name, ["model"]) for name in ("moving", "frozen"))
    running = asyncio.gather(
        samplers.sample(moving, request, lambda _: begun.set()),
        samplers.sample(frozen, request, None),
    )
    await begun.wait()
    samplers.publish(engine, "model", "later", new, in_flight=True)
    republished.set()
    versions = [result.samples[0].versions[[0, -1]].tolist() for result in await running]
    assert versions == [[old.version, new.version], [old.version, old.version]]


@in_loop
async def test_an_overwrite_during_a_read_leaves_each_sampler_its_own_weights(parts, monkeypatch):
    samplers, engine, store, (old, new) = parts
    path = CheckpointPath("run", "weights", "latest")
    read = files.read_checkpoint
    reading = threading.Event()
    overwritten = threading.Event()

    def slow_read(folder, optimizer):
        reading.set()
        overwritten.wait(60)
        return read(folder, optimizer=optimizer)

    await store.records.open_session("session", {})
    await store.records.add_run("run", "session", engine.info.name, old.spec, {})
    await store.save(path, engine.info.name, ModelState(old), SaveOptions())
    monkeypatch.setattr(files, "read_checkpoint", slow_read)
    finding = asyncio.create_task(samplers.open(None, path))
    await asyncio.to_thread(reading.wait, 60)
    await store.save(path, engine.info.name, ModelState(new), SaveOptions(overwrite=True))
    overwritten.set()
    for sampler, weights in [(await finding, old), (await samplers.open(None, path), new)]:
        assert_same_tensors((await samplers._policy(sampler)).tensors, weights.tensors, 0)


@in_loop
async def test_in_flight_weights_are_freed_with_the_last_sampler_of_them(parts, monkeypatch):
    monkeypatch.setattr("tinsmith.engine.samplers.MAX_SAMPLERS_PER_MODEL", 2)
    samplers, engine, _, (weights, _) = parts
    is_cached = []
    for number, in_flight in enumerate([True, True, False, False]):
        samplers.publish(engine, "model", f"sampler-{number}", weights, in_flight=in_flight)
        is_cached.append("model" in samplers._cache)
    assert is_cached == [True, True, True, False]
