"""The order in which the device runs the units of its jobs."""

import asyncio
import contextlib
import threading
import types

from tinsmith.core.sampling import SamplerStats
from tinsmith.engine import device_loop as device_module
from tinsmith.engine.device_loop import DeviceLoop


def test_a_user_with_many_models_gets_no_more_units_than_a_user_with_one():
    order = []
    queued = threading.Event()

    def job(name):
        for _ in range(3):
            order.append(name)
            yield

    async def run():
        with contextlib.closing(DeviceLoop(sampler=None)) as device:
            jobs = [
                device.call(queued.wait),
                *(device.run(job(number), "many") for number in range(10)),
            ]
            jobs.append(device.run(job("single"), "one"))
            queued.set()
            await asyncio.gather(*jobs)

    asyncio.run(run())
    assert order[:8] == [0, "single", 1, "single", 2, "single", 3, 4]


class QueueingDevice:
    """A sampler on a device that runs work after it is queued, as a GPU does.

    Its clock is its own.
    """

    def __init__(self):
        self.stats = SamplerStats()
        self.now = self.queued = 0.0

    def add(self, *_):
        pass

    def cancel(self, _):
        pass

    def wait_for_device(self):
        self.now += self.queued
        self.queued = 0.0

    def step(self):
        self.queued += 1
        self.wait_for_device()
        self.stats.steps += 1
        return {}


def test_the_sampler_has_half_of_a_device_on_which_a_pass_only_queues_its_layers(monkeypatch):
    sampler = QueueingDevice()
    monkeypatch.setattr(device_module, "time", types.SimpleNamespace(monotonic=lambda: sampler.now))

    def train(device):
        before = sampler.stats.steps
        for _ in range(20):
            sampler.now += 0.01
            sampler.queued += 5
            device.pause()
        return sampler.stats.steps - before

    async def run():
        with contextlib.closing(DeviceLoop(sampler)) as device:
            device.sample(None, None, None)
            return await device.call(lambda: train(device))

    assert 99 <= asyncio.run(run()) <= 101
