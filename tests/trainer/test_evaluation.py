import asyncio
import itertools

import numpy as np
import pytest

from tests.rollout.scripted import CHATML, Opens, Says, rollouts, row, tokenizer_with
from tinsmith.core.errors import UserError
from tinsmith.envs.base import Episode, Step
from tinsmith.rollout.trajectory import Failure, Group, Trajectory, Turn
from tinsmith.trainer.display import evaluation_table
from tinsmith.trainer.evaluation import evaluate, pass_at_k, summarise


class Pays(Episode):
    """Pays the row's next reward, or a list of them turn by turn. None is a broken grader."""

    def __init__(self, row):
        given = row.extras["rewards"].pop(0)
        self.rewards = given if isinstance(given, list) else [given]
        super().__init__(row.prompt, max_turns=len(self.rewards))

    async def act(self, action):
        return Step(reward=self.rewards[self.turns - 1], done=False)


def evaluated(*rows):
    source = Says(tokenizer_with(CHATML), "ab<|over|>")
    runner = rollouts(Opens(Pays), n_samples_per_prompt=len(rows[0].extras["rewards"]))
    metrics, groups = asyncio.run(evaluate(runner, rows, source, [0]))
    assert [group.row for group in groups] == list(rows)
    assert len({params.seed for _, params in source.calls}) == len(source.calls)
    return metrics


def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass():
    for passes, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at_k(6, passes, k) == pytest.approx(np.mean([min(subset) < passes for subset in subsets]))


def test_metrics_are_by_source_and_over_all_with_failures_apart():
    metrics = evaluated(
        row(rewards=[1, 0, 0], data_source="a"),
        row(rewards=[0.9, 0.9, -1.2], data_source="a"),
        row(rewards=[None, 1, 0], data_source="b"),
        row(rewards=[None] * 3, data_source="all"),
    )
    expected = {
        "a": {"reward": 4 / 15, "pass@1": 1 / 6, "pass@2": 1 / 3, "pass@3": 1 / 2, "failed": 0},
        "b": {"reward": 1 / 2, "pass@1": 1 / 2, "pass@2": 1, "pass@3": None, "failed": 1},
        "all_": {"reward": None, "failed": 3, "timed_out": 0},
        "all": {"reward": 31 / 90, "pass@1": 5 / 18, "pass@2": 5 / 9, "pass@3": 1 / 2, "failed": 4, "length/mean": 3},
    }
    for source, values in expected.items():
        assert {name: metrics.get(f"eval/{source}/{name}") for name in values} == pytest.approx(values)


@pytest.mark.parametrize(("rewards", "passed"), [([0.5, 0.5, 0.5], 0), ([-0.1, 1], 1), (sum([0.1] * 10), 1), (0.99, 0)])
def test_only_full_marks_on_the_last_turn_are_a_pass(rewards, passed):
    assert evaluated(row(rewards=[rewards]))["eval/default/pass@1"] == passed


def test_the_table_has_a_column_for_each_source_though_its_name_has_a_slash():
    metrics = evaluated(row(rewards=[1], data_source="org/a"), row(rewards=[0], data_source="org/b"))
    columns = {each.header: list(each.cells)[:3] for each in evaluation_table(metrics, "").columns}
    assert columns == {
        "": ["reward", "pass@1", "length/mean"],
        "all": ["0.5", "0.5", "3"],
        "org/a": ["1", "1", "3"],
        "org/b": ["0", "0", "3"],
    }


def test_an_evaluation_in_which_all_fail_stops_with_the_cause():
    with pytest.raises(UserError, match=r"every episode .* 2 of 2, first at the row hi: .*finite number, not None"):
        evaluated(row(rewards=[None, None]))


def test_a_steps_summary():
    def turn(seen, drawn, reward, reason="stop"):
        return Turn(np.zeros(seen), np.zeros(drawn), np.zeros(drawn), reason, reward)

    two_turns = Trajectory([turn(10, 2, 1), turn(20, 5, 2)], metrics={"calls": 4, "rare": 1})
    cut = Trajectory([turn(4, 3, -1, "length")], metrics={"calls": 1})
    failed = Group(row(), [], [Failure("x"), Failure("y", timed_out=True)])
    assert summarise([failed]) == {"rollouts/failed": 2, "rollouts/timed_out": 1}
    assert summarise([Group(row(), [two_turns]), Group(row(), [cut]), failed]) == summarise([failed]) | {
        "reward/mean": 1,
        "reward/std": 2,
        "length/mean": 5,
        "length/max": 7,
        "length/prompt": 7,
        "turns/mean": 1.5,
        "truncated": 0.5,
        "env/calls": 2.5,
        "env/rare": 1,
    }
