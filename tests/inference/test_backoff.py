import itertools

import numpy as np

from tinsmith.inference.backoff import Backoff
from tinsmith.inference.sequence import Chunk, Sequence
from tinsmith.inference.static_batch import StaticBatchScheduler


def chunks(rows, tokens=1):
    return [Chunk(Sequence(None, 0, np.arange(tokens), 1), 0, range(tokens), [])] * rows


def test_larger_steps_are_tried_ever_less_often_until_they_fit():
    scheduler = StaticBatchScheduler(1000, 64, 512)
    backoff = Backoff(scheduler, splits_prompts=True)
    failures = []
    for step in range(1000):
        if scheduler.max_sequences > 16:
            failures.append(step)
            assert backoff.shrink(chunks(scheduler.max_sequences))
        backoff.advance()
    assert [later - step for step, later in itertools.pairwise(failures)] == [1, 64, 128, 256, 512]
    for _ in range(2048):
        backoff.advance()
    assert (scheduler.max_sequences, scheduler.prefill_tokens) == (64, 512)


def test_a_prompt_that_must_be_run_whole_is_given_up_once_it_has_failed_alone():
    scheduler = StaticBatchScheduler(1000, 64, 512)
    backoff = Backoff(scheduler, splits_prompts=False)
    assert [backoff.shrink(chunks(1, 100)) for _ in range(2)] == [True, False]
    assert (scheduler.max_sequences, scheduler.prefill_tokens) == (1, 512)
