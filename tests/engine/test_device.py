"""The order in which the device runs the units of its jobs."""

import asyncio
import contextlib
import threading

from tinsmith.engine.device import Device


def test_a_user_with_many_models_gets_no_more_turns_than_a_user_with_one():
    order, queued = [], threading.Event()

    def job(name):
        for _ in range(3):
            order.append(name)
            yield

    async def run():
        with contextlib.closing(Device(sampler=None)) as device:
            jobs = [device.call(queued.wait), *(device.run(job(number), "many") for number in range(10))]
            jobs.append(device.run(job("single"), "one"))
            queued.set()
            await asyncio.gather(*jobs)

    asyncio.run(run())
    assert order[:8] == [0, "single", 1, "single", 2, "single", 3, 4]
