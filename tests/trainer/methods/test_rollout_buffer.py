"""How the rollout buffer bounds staleness, fills batches, and gives up on failing rollouts."""

import asyncio

import numpy as np
import pytest

from tinsmith import Row, Trajectory, Turn, UserError
from tinsmith.rollout.trajectory import Failure, Group
from tinsmith.trainer.algorithms.settings import AlgorithmSettings
from tinsmith.trainer.methods.rollout_buffer import RolloutBuffer

ONE = np.ones(1)
GOOD = Group(Row([]), [Trajectory([Turn(ONE, ONE, ONE, "stop")])])
FLAT = Group(GOOD.row, GOOD.trajectories)
FAILED = Group(GOOD.row, [], [Failure("ValueError: no grader")])


def group_with_rewards(*rewards):
    """Returns a group with these rewards. None is a reply that the grader raised on."""
    raised = Failure("ValueError: no number", left_out=False)
    trajectories = [
        Trajectory([Turn(ONE, ONE, ONE, "stop", reward)])
        if reward is not None
        else Trajectory([Turn(ONE, ONE, ONE, "stop")], graded=False, failure=raised)
        for reward in rewards
    ]
    return Group(GOOD.row, trajectories, [raised] * rewards.count(None))


def take_batches(outcome, *, batch_size, staleness, steps, first=0, started=0, batches=1, rng=None):
    """Runs a buffer whose groups come from `outcome`, which takes a row's index.

    Returns each step's batch with the number of groups started by then, and for each row the
    version at which its group really started.
    """
    start_versions = {}
    version = first

    async def sample(number):
        start_versions[number] = version
        for _ in range(rng.integers(30) if rng else 0):
            await asyncio.sleep(0)
        return outcome(number)

    async def run():
        nonlocal version
        buffer = RolloutBuffer(
            sample,
            lambda group: batches == 1 or group is GOOD,
            batch_size,
            staleness,
            batches,
            steps,
            started,
        )
        taken = []
        for version in range(first, steps):
            taken.append((await buffer.next_batch(version), len(start_versions)))
        await buffer.close()
        return taken

    return asyncio.run(run()), start_versions


@pytest.mark.parametrize("seed", range(60))
def test_no_group_is_older_than_the_bound_and_each_is_seen_once(seed):
    rng = np.random.default_rng(seed)
    staleness = int(rng.integers(4))
    size = int(rng.integers(1, 5))
    batches = int(rng.choice([1, 2, 3]))
    kinds = [
        FAILED if number % 3 == 0 and rng.random() < 0.5 else rng.choice([GOOD, FLAT])
        for number in range(999)
    ]
    taken, start_versions = take_batches(
        kinds.__getitem__, batch_size=size, staleness=staleness, steps=12, batches=batches, rng=rng
    )
    ages = [
        step - start_versions[each.row_index]
        for step, (batch, _) in enumerate(taken)
        for each in batch.sampled
    ]
    assert max(ages) <= staleness
    assert [each.row_index for batch, _ in taken for each in batch.sampled] == list(
        range(len(start_versions))
    )
    assert all(
        all(each.group.trajectories for each in batch.trained) and len(batch.trained) <= size
        for batch, _ in taken
    )


def test_sampling_runs_as_far_ahead_as_the_bound_allows():
    taken, _ = take_batches(lambda number: GOOD, batch_size=2, staleness=2, steps=6)
    assert [[each.version for each in batch.trained] for batch, _ in taken] == [
        [each] * 2 for each in (0, 0, 0, 1, 2, 3)
    ]


def test_a_resumed_run_admits_only_its_window():
    taken, start_versions = take_batches(
        lambda number: GOOD, batch_size=4, staleness=1, steps=20, first=10, started=40
    )
    assert (taken[0][1], min(start_versions)) == (8, 40)


def test_dynamic_sampling_samples_until_the_batch_is_full():
    ((batch, _),), _ = take_batches(
        lambda n: FLAT if n % 2 else GOOD, batch_size=3, staleness=0, steps=1, batches=5
    )
    assert ([each.row_index for each in batch.trained], len(batch.sampled)) == ([0, 2, 4], 5)


def test_dynamic_sampling_gives_up_on_a_constant_reward():
    ((batch, _),), _ = take_batches(
        lambda number: FLAT, batch_size=3, staleness=0, steps=1, batches=5
    )
    assert (len(batch.trained), len(batch.sampled)) == (0, 15)


def test_one_bad_row_does_not_end_a_run_whose_batch_is_one_row():
    taken, _ = take_batches(
        lambda number: FAILED if number == 1 else GOOD, batch_size=1, staleness=0, steps=3
    )
    assert [batch.trained[0].row_index for batch, _ in taken] == [0, 2, 3]


def test_a_run_in_which_all_fail_stops_with_the_cause():
    with pytest.raises(UserError, match=r"every rollout of step 1 failed.*no grader"):
        take_batches(lambda number: FAILED, batch_size=2, staleness=1, steps=9)


def test_a_run_in_which_most_fail_for_long_stops_too():
    mostly_failed = Group(GOOD.row, GOOD.trajectories, FAILED.failures * 4)
    take_batches(
        lambda number: GOOD if number == 4 else mostly_failed, batch_size=1, staleness=0, steps=9
    )
    with pytest.raises(UserError, match=r"failed for 5 steps.*no grader"):
        take_batches(lambda number: mostly_failed, batch_size=1, staleness=0, steps=9)


def test_replies_that_make_the_grader_raise_do_not_stop_a_run_in_which_it_can_read_a_few():
    def outcome(number):
        return group_with_rewards(1 if number % 20 == 19 else None, *[None] * 7)

    taken, _ = take_batches(outcome, batch_size=2, staleness=0, steps=12)
    assert [each.row_index for batch, _ in taken for each in batch.trained] == list(range(24))


def test_a_grader_that_raises_on_everything_stops_the_run():
    with pytest.raises(
        UserError, match=r"step 1 failed: 16 of 16: ValueError: no number. So did 256 more"
    ):
        take_batches(
            lambda number: group_with_rewards(*[None] * 8), batch_size=2, staleness=1, steps=9
        )


def test_dynamic_sampling_judges_a_group_by_the_rewards_that_its_failures_end_with():
    groups = [group_with_rewards(-1, None), group_with_rewards(0, None), group_with_rewards(-3, 1)]

    async def sample(number):
        return groups[number]

    keeps = AlgorithmSettings.parse({"dynamic_sampling": {"type": "filter"}}).keeps_group
    batch = asyncio.run(RolloutBuffer(sample, keeps, 2, 0, 5, 1).next_batch(0))
    assert [[each.reward for each in sampled.group.trajectories] for sampled in batch.trained] == [
        [0, -3],
        [-3, 1],
    ]
