"""A `GroupLock` keeps its groups apart, and is fair to groups and to users."""

import asyncio
import collections
import random

import pytest

from tinsmith.backends.vllm.group_lock import GroupLock


@pytest.mark.parametrize("seed", range(5))
def test_groups_never_overlap_and_all_work_ends_whatever_is_cancelled(seed):
    rng = random.Random(seed)
    lock = GroupLock(3)
    running = collections.Counter()

    async def work(group):
        async with lock.hold(group, rng.choice("uv")):
            running[group] += 1
            try:
                assert (+running).keys() == {group}
                assert running[group] <= 3
                for _ in range(rng.randrange(8)):
                    await asyncio.sleep(0)
            finally:
                running[group] -= 1

    async def run():
        tasks = []
        for _ in range(300):
            tasks.append(asyncio.create_task(work(rng.choice("aabc"))))
            await asyncio.sleep(0)
            if rng.random() < 0.3:
                rng.choice(tasks[-20:]).cancel()
        await asyncio.wait(tasks, timeout=60)
        assert all(task.cancelled() or task.result() is None for task in tasks)

    asyncio.run(run())
    assert (lock.load, lock.has_other_group("d")) == (0, False)


def test_no_group_starves_and_users_share_the_slots():
    async def order_of(lock, *arrivals):
        order = []

        async def work(group, user):
            async with lock.hold(group, user):
                order.append(group + user)
                await asyncio.sleep(0)

        await asyncio.gather(*(work(*each) for each in arrivals))
        return order

    assert asyncio.run(order_of(GroupLock(), "au", "bu", "av", "bv", "aw")) == [
        "au",
        "bu",
        "bv",
        "av",
        "aw",
    ]
    assert asyncio.run(order_of(GroupLock(2), *["au"] * 6, "av", "av"))[2:6].count("av") == 2
