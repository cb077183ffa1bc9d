"""How saves share a model's queue with its training."""

import asyncio
import contextlib
import threading

from tests.backends.torch import torch_helpers
from tests.engine.test_engine import ADAM, in_loop
from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.engine import Engine
from tinsmith.engine.registry import EngineRegistry
from tinsmith.store.store import Store


@in_loop
async def test_behind_a_slow_disk_a_model_trains_on_but_makes_no_second_copy_of_itself(
    tmp_path, monkeypatch
):
    released = threading.Event()
    model = torch_helpers.base()
    monkeypatch.setattr("tinsmith.system.files.fsync_path", lambda path: released.wait(60))
    with (
        contextlib.closing(Store(tmp_path)) as store,
        contextlib.closing(
            Engine(torch_helpers.backend(model), torch_helpers.sampler(model))
        ) as engine,
    ):
        await store.records.open_session("session", {})
        await store.records.add_run("run", "session", engine.info.name, ModelSpec(), {})
        checkpoints = CheckpointManager(EngineRegistry([engine]), store)
        saves = []
        steps = []
        for model_id in ("run", "other"):
            engine.create_model(model_id, ModelSpec())
        for name in "ab":
            saves.append(
                checkpoints.save(engine, CheckpointPath("run", "weights", name), SaveOptions())
            )
            steps.append(engine.optim_step("run", ADAM))
        await steps[0]
        for _ in range(10):
            await engine.optim_step("other", ADAM)
        held_back = not steps[1].done()
        released.set()
        assert held_back
        assert [path.name for path in await asyncio.gather(*saves)] == ["a", "b"]
        await steps[1]
