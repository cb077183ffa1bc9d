"""Ten times the queued samples are ten times the work."""

import numpy as np
import pytest

from tests import work
from tinsmith.planning.cohorts import CohortScheduler
from tinsmith.planning.kv_cache import KVCache
from tinsmith.planning.scheduler import Lane, Scheduler


def drain(scheduler, count, users):
    for index in range(count):
        scheduler.add([Lane(None, index % 5, np.full(6, index), 2, users[index % len(users)])])
    while scheduler:
        chunks = scheduler.plan()
        scheduler.commit(chunks) if isinstance(scheduler, Scheduler) else scheduler.record(None, chunks)
        for lane in [lane for chunk in chunks for lane in chunk.drawing]:
            lane.generated.append(0)
            if len(lane.generated) == lane.max_tokens:
                scheduler.remove(lane, reusable=True)


@pytest.mark.parametrize(
    ("make", "users"),
    [
        (lambda: Scheduler(KVCache(4096), 8, 64), "a"),
        (lambda: Scheduler(KVCache(40), 16, 64), "ab"),
        (lambda: Scheduler(KVCache(4096), 64, 12), "a"),
        (lambda: CohortScheduler(4096, 4, 64, joins=True), "a"),
    ],
    ids=["batch is full", "cache is full", "prompt tokens run out", "general path"],
)
def test_planning_grows_in_proportion_to_the_queue(make, users):
    few, many = (work.calls(lambda count=count: drain(make(), count, users)) for count in (120, 1200))
    assert many < 13 * few
