"""The metrics of an evaluation and of a step, and how failed attempts count in them."""

import asyncio
import itertools

import numpy as np
import pytest

import tinsmith
from tests.rollout.scripted import (
    CHATML,
    ScriptedEnvironments,
    ScriptedSampler,
    make_text_runner,
    row,
    tokenizer_with,
)
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.envs.base import Episode, StepResult
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings
from tinsmith.rollout.trajectory import Failure, Group, Trajectory, Turn
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.trainer.evaluation import evaluate, pass_at_k, summarise
from tinsmith.trainer.failures import log_failures
from tinsmith.trainer.tracking.display import evaluation_table

DOWN = "down"


class ScriptedRewards(Episode):
    """An episode that gives the row's next reward, or a list of them turn by turn.

    None stands for a broken grader, and DOWN for a service that is down.
    """

    def __init__(self, row):
        next_reward = row.extras["rewards"].pop(0)
        self.rewards = next_reward if isinstance(next_reward, list) else [next_reward]
        super().__init__(row.prompt, max_turns=len(self.rewards))

    async def act(self, action):
        if self.rewards[self.turns - 1] == DOWN:
            raise GraderError("the judge is down")
        return StepResult(reward=self.rewards[self.turns - 1], done=False)


def evaluate_rows(*rows, **options):
    sampler = ScriptedSampler(tokenizer_with(CHATML), "ab<|over|>")
    runner = make_text_runner(
        ScriptedEnvironments(ScriptedRewards), n_samples_per_prompt=len(rows[0].extras["rewards"])
    )
    metrics, groups = asyncio.run(evaluate(runner, rows, sampler, [0], **options))
    assert [group.row for group in groups] == list(rows)
    assert len({params.seed for _, params in sampler.calls}) == len(sampler.calls)
    return metrics


def graded_by(environment, answer, *replies, **options):
    """The overall metrics of one row with these replies."""
    environments = EnvironmentRegistry(EnvironmentSettings.parse(environment))
    sampler = ScriptedSampler(tokenizer_with(CHATML), *(f"{reply}<|over|>" for reply in replies))
    runner = make_text_runner(environments, context=4096, n_samples_per_prompt=len(replies))
    try:
        metrics, _ = asyncio.run(evaluate(runner, [row(answer=answer)], sampler, [0], **options))
    finally:
        environments.close()
    return {name.removeprefix("eval/all/"): value for name, value in metrics.items()}


def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass():
    for passes, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at_k(6, passes, k) == pytest.approx(
            np.mean([min(subset) < passes for subset in subsets])
        )


def test_metrics_are_by_source_and_over_all_and_no_failure_is_a_pass():
    metrics = evaluate_rows(
        row(rewards=[1, 0, 0], data_source="a"),
        row(rewards=[None, None, 0], data_source="a"),
        row(rewards=[DOWN, 1, 0], data_source="b"),
        row(rewards=[DOWN] * 3, data_source="all"),
    )
    expected = {
        "a": {
            "reward": 1 / 6,
            "pass@1": 1 / 6,
            "pass@2": 1 / 3,
            "pass@3": 1 / 2,
            "failed": 2,
            "left_out": 0,
        },
        "b": {
            "reward": 1 / 2,
            "pass@1": 1 / 3,
            "pass@2": 2 / 3,
            "pass@3": 1,
            "failed": 1,
            "left_out": 1,
        },
        "all_": {"reward": None, "pass@1": 0, "failed": 3, "timed_out": 0},
        "all": {
            "reward": 5 / 18,
            "pass@1": 1 / 6,
            "pass@2": 1 / 3,
            "pass@3": 1 / 2,
            "failed": 6,
            "length/mean": 3,
        },
    }
    for source, values in expected.items():
        assert {name: metrics.get(f"eval/{source}/{name}") for name in values} == pytest.approx(
            values
        )


def test_replies_that_hang_a_built_in_get_its_own_reward_for_a_wrong_answer():
    environment = {"env_class": "aime", "config": {"aime": {"timeout": 2}}}
    metrics = graded_by(environment, "4", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{4}")
    assert [metrics[name] for name in ("reward", "pass@1", "failed", "timed_out", "left_out")] == [
        0,
        0.5,
        1,
        1,
        0,
    ]


def test_replies_that_a_reward_cannot_read_count_as_wrong():
    metrics = graded_by({"reward": lambda reply, row: int(reply) == 4}, "4", "4", "four", "IV", "")
    assert (metrics["reward"], metrics["pass@1"], metrics["pass@4"]) == (0.25, 0.25, 1)


@pytest.mark.parametrize(("before", "mean"), [(0, -1), (-5, -1.75)])
def test_a_failure_earns_the_lowest_reward_of_the_run(before, mean):
    metrics = evaluate_rows(
        row(rewards=[None, -2]), row(rewards=[1, -1]), record=RewardRecord(lowest=before)
    )
    assert metrics["eval/all/reward"] == mean


@pytest.mark.parametrize(
    "rewards", [[1, 2], [1, 0.5], [1, -1], [[1, 0], [0, 1]], [[0.5, 0.5], [0, 0]]], ids=str
)
def test_there_is_no_pass_rate_for_a_reward_that_is_not_0_or_1(rewards):
    metrics = evaluate_rows(row(rewards=rewards))
    assert "eval/all/reward" in metrics
    assert not [name for name in metrics if "pass@" in name]


def test_format_points_are_no_pass_once_training_has_seen_more_than_1():
    assert "eval/all/pass@1" not in evaluate_rows(
        row(rewards=[1, 0]), record=RewardRecord(non_binary=("",))
    )


@pytest.mark.parametrize(
    ("rewards", "passed"), [(1, 0), (2, 1), (3, 1), ([1, 1], 1), (sum([0.1] * 19) + 0.1, 1)]
)
def test_the_threshold_is_for_an_attempts_total(rewards, passed):
    assert evaluate_rows(row(rewards=[rewards]), pass_threshold=2)["eval/all/pass@1"] == passed


def test_a_failure_is_no_pass_though_its_reward_reaches_the_threshold():
    assert evaluate_rows(row(rewards=[None, 0]), pass_threshold=0)["eval/all/pass@1"] == 0.5


@pytest.mark.parametrize(
    ("reply", "threshold", "passed"), [("#### 3", None, 0), ("#### 4", None, 1), ("#### 4", 2, 1)]
)
def test_a_built_in_passes_only_its_right_answer(reply, threshold, passed):
    metrics = graded_by({"env_class": "gsm8k_multi_turn"}, "4", reply, pass_threshold=threshold)
    assert (metrics["pass@1"], metrics["reward"] > 0) == (passed, True)


def test_there_is_no_pass_rate_where_nothing_is_graded():
    assert "pass@1" not in graded_by({"reward": "none"}, "4", "4")


def test_a_row_that_is_too_long_to_try_is_no_pass():
    metrics = evaluate_rows(row(rewards=[1]), dropped=[row()] * 3)
    assert (metrics["eval/all/pass@1"], metrics["eval/all/dropped_rows"]) == (0.25, 3)


def test_an_environments_metric_has_0_for_an_attempt_that_it_did_not_grade():
    class Reports(ScriptedRewards):
        async def act(self, action):
            self.metrics["correct"] = int(action) == 4
            return StepResult(reward=self.metrics["correct"])

    sampler = ScriptedSampler(tokenizer_with(CHATML), "4<|over|>", "four<|over|>")
    runner = make_text_runner(ScriptedEnvironments(Reports), n_samples_per_prompt=2)
    metrics, _ = asyncio.run(evaluate(runner, [row(rewards=[0, 0])], sampler, [0]))
    assert metrics["eval/all/env/correct"] == 0.5


def test_the_log_counts_failures_out_of_all_attempts(caplog):
    runner = make_text_runner(ScriptedEnvironments(ScriptedRewards), n_samples_per_prompt=8)
    rewards = [None, None, DOWN, 0, 0, 1, 1, 1]
    group = asyncio.run(
        runner.group(
            row(rewards=rewards), ScriptedSampler(tokenizer_with(CHATML), "ab<|over|>"), [0]
        )
    )
    log_failures([group], "Step 3")
    wrong, left_out = caplog.messages
    assert wrong.startswith("Step 3 counts failed rollouts as wrong: 2 of 8, first at the row hi: ")
    assert left_out.startswith(
        "Step 3 leaves out failed rollouts: 1 of 8, first at the row hi: GraderError: the judge"
    )


def test_the_table_has_a_column_for_each_source_though_its_name_has_a_slash():
    metrics = evaluate_rows(
        row(rewards=[1], data_source="org/a"), row(rewards=[0], data_source="org/b")
    )
    columns = {each.header: list(each.cells)[:3] for each in evaluation_table(metrics, "").columns}
    assert columns == {
        "": ["reward", "pass@1", "length/mean"],
        "all": ["0.5", "0.5", "3"],
        "org/a": ["1", "1", "3"],
        "org/b": ["0", "0", "3"],
    }


def test_an_evaluation_in_which_all_fail_stops_with_the_cause():
    with pytest.raises(
        UserError, match=r"every episode .* 2 of 2, first at the row hi: .*finite number, not None"
    ):
        evaluate_rows(row(rewards=[None, None]))


def test_a_steps_summary():
    def turn(prompt_length, reply_length, reward, reason="stop"):
        return Turn(
            np.zeros(prompt_length), np.zeros(reply_length), np.zeros(reply_length), reason, reward
        )

    two_turns = Trajectory([turn(10, 2, 1), turn(20, 5, 2)], metrics={"calls": 4, "rare": 1})
    cut = Trajectory([turn(4, 3, -1, "length")], metrics={"calls": 1})
    failed = Group(row(), [], [Failure("x"), Failure("y", timed_out=True)])
    assert summarise([failed]) == {
        "rollouts/failed": 2,
        "rollouts/timed_out": 1,
        "rollouts/left_out": 2,
    }
    assert summarise([Group(row(), [two_turns]), Group(row(), [cut]), failed]) == summarise(
        [failed]
    ) | {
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


def summed(reply, row):
    """Training earns more than format points, and a penalty.

    The held-out rows earn format points, or raise.
    """
    return {"0": 3, "1": -2, "held out": 1}[row.answer]


def test_an_evaluation_alone_goes_by_the_rewards_that_its_run_has_seen(config):
    held_out = [{"question": answer, "answer": answer} for answer in ("held out", "unreadable")]
    config |= {
        "steps": 1,
        "environment": {"reward": f"{__name__}:summed"},
        "eval": {"data": held_out},
    }
    run = tinsmith.train(config)
    elsewhere = config | {"run_dir": None, "checkpoint": str(run.checkpoint)}
    for metrics in (run.evaluations[-1], *map(tinsmith.evaluate, (run.run_dir, config, elsewhere))):
        assert metrics["eval/all/reward"] == (1 - 2) / 2
        assert "eval/all/pass@1" not in metrics
    assert "eval/all/pass@1" in tinsmith.evaluate(
        run.run_dir, environment={"reward": f"{__name__}:is_empty"}
    )


def is_empty(reply, row):
    return not reply
