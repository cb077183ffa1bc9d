"""Ten times the queued samples are ten times the work."""

import numpy as np
import pytest

from tests import work
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.sequence import Sequence
from tinsmith.inference.static_batch import StaticBatchScheduler


def drain(scheduler, count, users):
    for index in range(count):
        scheduler.add([Sequence(None, index % 5, np.full(6, index), 2, users[index % len(users)])])
    while scheduler:
        chunks = scheduler.plan()
        if isinstance(scheduler, PagedScheduler):
            scheduler.commit(chunks)
        else:
            scheduler.record(None, chunks)
        for sequence in [sequence for chunk in chunks for sequence in chunk.sampling]:
            sequence.generated.append(0)
            if len(sequence.generated) == sequence.max_tokens:
                scheduler.remove(sequence, reusable=True)


@pytest.mark.parametrize(
    ("make", "users"),
    [
        (lambda: PagedScheduler(RadixCache(4096), 8, 64), "a"),
        (lambda: PagedScheduler(RadixCache(40), 16, 64), "ab"),
        (lambda: PagedScheduler(RadixCache(4096), 64, 12), "a"),
        (lambda: StaticBatchScheduler(4096, 4, 64, can_join_caches=True), "a"),
    ],
    ids=["batch is full", "cache is full", "prompt tokens run out", "static batches"],
)
def test_planning_grows_in_proportion_to_the_queue(make, users):
    few, many = (
        work.calls(lambda count=count: drain(make(), count, users)) for count in (120, 1200)
    )
    assert many < 13 * few
