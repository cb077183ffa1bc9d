"""reasoning-gym's problems and scorers, with the real package."""

import asyncio
import inspect
import json
import os
import re
import subprocess
import sys

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

from tests.data.sample_rows import load_examples, load_rows
from tinsmith.core.errors import UserError
from tinsmith.data.rl_rows import row_fields
from tinsmith.data.sources import DataSource
from tinsmith.envs.integrations.reasoning_gym import EVALUATE_FORMULAS, EVALUATE_LISTS, FORMAT
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings


def source(task, **options):
    return DataSource(source=f"reasoning-gym:{task}", options={"size": 1, **options})


def attempt(row, reply):
    async def play():
        environments = EnvironmentRegistry(EnvironmentSettings())
        await environments.check([row])
        episode = await environments.open(row)
        return episode, await episode.step(reply)

    return asyncio.run(play())


def reward(row, answer):
    return attempt(row, f"<think><answer>1</answer></think>So <answer>{answer}</answer>.")[1].reward


def test_rows_are_the_packages_problems():
    options = {"size": 3, "seed": 7, "max_terms": 3}
    expected = [
        (each["question"], each["answer"])
        for each in reasoning_gym.create_dataset("chain_sum", **options)
    ]
    rows = load_rows(source("chain_sum", **options))
    assert [
        (row.prompt[0]["content"], row.extras["reward_spec"]["ground_truth"]) for row in rows
    ] == expected
    examples = load_examples(source("chain_sum", **options))
    assert [tuple(message["content"] for message in each.messages) for each in examples] == expected
    episode, step = attempt(rows[0], expected[0][1])
    assert (episode.prompt[0]["content"], step.reward) == (f"{expected[0][0]}\n\n{FORMAT}", 1)


@pytest.mark.parametrize(
    "task", ["leg_counting", "rearc", "sudoku", *sorted(EVALUATE_FORMULAS | EVALUATE_LISTS)]
)
def test_a_saved_row_is_scored_as_the_task_scores_it(task):
    (row,) = load_rows(
        DataSource(source=[json.loads(json.dumps(row_fields(*load_rows(source(task)))))])
    )
    right = row.extras["reward_spec"]["ground_truth"]
    assert reward(row, right) == 1
    assert reward(row, "41") < 0.1
    if task in EVALUATE_FORMULAS:
        assert reward(row, f"({right})") == 1


def test_partial_credit_is_the_tasks_own():
    (row,) = load_rows(source("spiral_matrix"))
    dataset = reasoning_gym.create_dataset("spiral_matrix", size=1, seed=0)
    as_list = f"[{row.extras['answer'].replace(' ', ', ')}]"
    assert 0 < reward(row, as_list) == dataset.score_answer(as_list, dataset[0]) < 1


def test_a_scorer_that_raises_gives_nothing_and_is_counted():
    episode, step = attempt(*load_rows(source("prime_factorization")), "no idea")
    assert (step.reward, asyncio.run(episode.close())) == (0, {"scorer_raised": 1})


@pytest.mark.parametrize("task", sorted(EVALUATE_FORMULAS | EVALUATE_LISTS))
def test_no_scorer_runs_a_reply(task, tmp_path):
    (row,) = load_rows(source(task))
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    for answer in (
        code,
        f"[{code}]",
        f"sin({code!r})",
        f"3! + {code}",
        "9**9**9**9",
        "(9**999)**999",
    ):
        assert reward(row, answer) <= 0.01
    assert not (tmp_path / "ran").exists()


def test_every_scorer_that_evaluates_an_answer_is_known():
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    found = {
        task
        for task, (kind, _) in DATASETS.items()
        if evaluates.search(inspect.getsource(kind.score_answer))
    }
    assert found == EVALUATE_FORMULAS | EVALUATE_LISTS


def test_another_process_makes_the_same_problems():
    command = [
        sys.executable,
        "-m",
        "tinsmith",
        "data",
        "show",
        "reasoning-gym:ransom_note",
        "--json",
        "--limit",
        "6",
    ]
    printed = subprocess.run(
        command, capture_output=True, env={**os.environ, "PYTHONHASHSEED": "5"}, check=True
    ).stdout
    rows = load_rows(DataSource(source="reasoning-gym:ransom_note", limit=6))
    assert [json.loads(line) for line in printed.splitlines()] == [row_fields(row) for row in rows]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (source("count_down"), "Did you mean 'countdown'"),
        (source("chain_sum", max_term=3), "Did you mean 'max_terms'"),
        (source("chain_sum", min_terms=9, max_terms=3), "refuses the options .*max_terms"),
        (source("chain_sum", size=0), "options.size"),
    ],
)
def test_bad_tasks_and_options(given, message):
    with pytest.raises(UserError, match=message):
        load_rows(given)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"prompt": "1 + 1?"}, "its prompt is not the problem"), ({"extra_info": {}}, "only rows")],
)
def test_a_row_that_is_not_the_tasks_is_refused(change, message):
    (row,) = load_rows(DataSource(source=[row_fields(*load_rows(source("chain_sum"))) | change]))
    with pytest.raises(UserError, match=f"row 1 of the list: .*{message}"):
        reward(row, "2")
