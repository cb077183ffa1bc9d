"""Time slices at a shared device, on a clock that jumps to the next timer, so no test waits."""

import asyncio
import contextlib
import itertools
import random
import selectors

import numpy as np
import pytest

from tests.backends.torch import torch_helpers
from tests.engine.test_engine import ADAM, data
from tinsmith.core.sampling import PromptScores, SampleRequest, SampleResult, SamplingParams
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.colocation import Colocation
from tinsmith.engine.engine import Engine
from tinsmith.engine.model_queue import OffloadPool
from tinsmith.store.scratch import ScratchSpace
from tinsmith.system.futures import resolved

HANDOVER = 0.5  # So a time slice is 10 s, and may be idle for 1 s.


def simulate(main):
    class Clock(selectors.DefaultSelector):
        now = 0.0

        def select(self, timeout=None):
            assert timeout is not None, "everything is waiting"
            self.now += timeout
            return super().select(0)

    clock = Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main)


class Memory:
    """Records each handover, and any use by the side that does not own the memory."""

    def __init__(self):
        self.owner = "sampler"
        self.users = 0
        self.handovers = []
        self.faults = []
        self.used = {"trainer": 0.0, "sampler": 0.0}
        self.colocation = Colocation(self.hand_to)

    async def hand_to(self, side):
        if self.users or self.owner in (side, None):
            self.faults.append(f"handed from {self.owner} to {side} with {self.users} at work")
        self.owner = None
        await asyncio.sleep(HANDOVER)
        self.owner = side
        self.handovers.append(side)

    async def work(self, side, seconds, after=0):
        """Returns when it began."""
        await asyncio.sleep(after)
        async with self.colocation.use_memory(side):
            began = asyncio.get_running_loop().time()
            assert self.owner == side
            self.users += 1
            try:
                await asyncio.sleep(seconds)
            finally:
                self.users -= 1
            self.used[side] += seconds
            return began

    async def keep_busy(self, side, seconds, gap, until):
        while asyncio.get_running_loop().time() < until:
            await self.work(side, seconds, gap)


async def together(*work):
    return await asyncio.gather(*work)


def test_work_in_progress_ends_first_and_later_work_waits():
    memory = Memory()
    work = (
        memory.work("sampler", 30),
        memory.work("trainer", 2, after=1),
        memory.work("sampler", 1, after=2),
    )
    # The trainer's slice ends when it has been idle for what handovers have cost so far.
    assert simulate(together(*work)) == pytest.approx([0, 30 + HANDOVER, 32 + 3 * HANDOVER])


def test_the_memory_stays_where_it_is_until_the_other_side_asks():
    memory = Memory()
    simulate(together(*(memory.work("trainer", 1, after=100 * index) for index in range(5))))
    assert memory.handovers == ["trainer"]


def test_small_requests_on_both_sides_share_the_device_in_long_slices():
    memory = Memory()
    simulate(
        together(*(memory.keep_busy(side, 0.1, 0.01, until=210) for side in ("trainer", "sampler")))
    )
    # 210 s in slices of 10.5 s, where there were 1,800 requests
    assert 19 <= len(memory.handovers) <= 23
    assert memory.used["trainer"] == pytest.approx(memory.used["sampler"], rel=0.1)


def test_short_passes_get_as_much_time_as_long_samples():
    memory = Memory()
    simulate(
        together(
            memory.keep_busy("sampler", 100, 0, until=2000),
            memory.keep_busy("trainer", 1, 0, until=2000),
        )
    )
    assert memory.used["trainer"] == pytest.approx(memory.used["sampler"], rel=0.2)


def test_overlapping_samples_do_not_starve_the_trainer():
    memory = Memory()
    samples = (memory.work("sampler", 3, after=index) for index in range(100))
    assert simulate(together(memory.work("trainer", 1, after=10.5), *samples))[0] == pytest.approx(
        13 + HANDOVER
    )


def test_a_slice_opens_again_when_the_other_side_gives_up():
    memory = Memory()

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(memory.work("trainer", 1, after=1), 5)

    assert (
        simulate(
            together(memory.work("sampler", 1, after=2), memory.work("sampler", 30), give_up())
        )[0]
        == 5
    )
    assert not memory.handovers


def test_a_failed_handover_leaves_nobody_waiting(caplog):
    async def fail(side):
        raise OSError("no answer")

    async def main():
        colocation = Colocation(fail)
        for side in ("trainer", "sampler"):
            async with colocation.use_memory(side):
                assert f"could not be freed for the {side}" in caplog.text

    simulate(main())


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_work_and_cancellations_ends_with_the_sides_apart(seed):
    rng = random.Random(seed)
    memory = Memory()

    async def one():
        after = rng.randrange(200) / 2
        timeout = rng.choice([None, None, rng.randrange(20) / 2])
        await asyncio.sleep(after)
        try:
            await asyncio.wait_for(
                memory.work(rng.choice(["trainer", "sampler"]), rng.choice([0, 0.5, 7])), timeout
            )
        except TimeoutError:
            assert timeout is not None

    simulate(together(*(one() for _ in range(60))))
    assert not memory.faults
    assert memory.handovers
    assert all(first != second for first, second in itertools.pairwise(memory.handovers))


class CallRecorder:
    """A real backend and a colocated sampler in one, which lists the calls that it gets."""

    capacity = 100

    def __init__(self):
        self.backend = torch_helpers.backend(torch_helpers.base())
        self.calls = []

    def __getattr__(self, name):
        if name in ("create", "restore", "forward_backward", "step", "export", "release_memory"):
            self.calls.append(name)
        return getattr(self.backend, name)

    async def sample(self, policy, request, on_token=None):
        self.calls.append("sample")
        return SampleResult([], PromptScores(), 0)

    async def sleep(self):
        self.calls.append("sleep")

    async def wake(self):
        self.calls.append("wake")


def test_the_engine_has_the_sampler_sleep_for_just_the_calls_that_take_memory(tmp_path):
    recorder = CallRecorder()
    request = SampleRequest(np.array([1, 2]), SamplingParams(1))

    async def main(engine):
        async def between_samples(call):
            await engine.sample(None, request)
            recorder.calls.clear()
            result = await call()
            await engine.sample(None, request)
            return result, " ".join(recorder.calls)

        async def offload_and_export():
            await engine.offload_model("a")
            await engine.export("a", optimizer=False)

        calls_around = "sleep {} release_memory wake sample".format
        assert (await between_samples(lambda: engine.create_model("a", ModelSpec(rank=2))))[
            1
        ] == calls_around("create")
        state, calls = await between_samples(lambda: engine.export("a", optimizer=True))
        assert calls == "export sample"
        for call, expected in [
            (
                lambda: engine.forward_backward(
                    "a", data(2), torch_helpers.CROSS_ENTROPY, backward=True
                ),
                "forward_backward",
            ),
            (lambda: engine.optim_step("a", ADAM), "step"),
            (lambda: engine.restore_model("b", state), "restore"),
            (lambda: engine.replace_model("a", resolved(state)), "restore"),
            (offload_and_export, "restore export"),
        ]:
            assert (await between_samples(call))[1] == calls_around(expected)

    with (
        contextlib.closing(ScratchSpace(tmp_path / "scratch")) as scratch,
        contextlib.closing(
            Engine(recorder, recorder, OffloadPool(scratch, 600), colocated=recorder)
        ) as engine,
    ):
        asyncio.run(main(engine))
