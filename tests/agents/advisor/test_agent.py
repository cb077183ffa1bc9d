"""The advisor loop, with a scripted advisor and a scripted solver on loopback."""

import asyncio

import pytest

from tests.chat.vocabularies import HERMES, XML
from tests.envs.helpers import chat_response, json_server
from tests.rollout.scripted import (
    PLAIN,
    ScriptedSampler,
    make_runner,
    row,
    segment_texts,
    tokenizer_with,
)
from tinsmith.agents.advisor.task import AdvisorTask, Score
from tinsmith.agents.registry import open_agent
from tinsmith.core.errors import UserError
from tinsmith.envs import endpoint
from tinsmith.envs.registry import EnvironmentSettings
from tinsmith.sandbox.base import Ran

CALLS = {
    HERMES: '<tool_call>\n{"name": "get_call_code", "arguments": {"attempt": NUMBER}}\n'
    "</tool_call>",
    XML: "<tool_call>\n<function=get_call_code>\n<parameter=attempt>\nNUMBER\n</parameter>\n"
    "</function>\n</tool_call>",
}


class NumberTask(AdvisorTask):
    """A task in which a program is just the number that it scores."""

    async def score(self, program, row):
        if program.strip() == "hang":
            await asyncio.Event().wait()
        return Score(1, None) if program.strip() == "no note" else Score(float(program))


class UnusedSandbox:
    """A sandbox for a task that runs nothing."""

    def __init__(self, limits):
        pass

    async def run(self, command, *, stdin, **_):
        return Ran(0, stdin, "")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.001)


def program_response(program):
    return chat_response(f"Here it is.\n```python\n{program}\n```")


def advised(
    advice,
    answers=None,
    *,
    base=(),
    template=HERMES,
    one=None,
    groups=1,
    rollout=(),
    solver=(),
    **agent,
):
    """Plays an advisor that gives the `advice`, and returns its groups and the solver's calls.

    The solver is an endpoint that gives the `answers`, or else the base model, which says `base`.
    """
    tokenizer = tokenizer_with(template)
    one = one or row("Score well.")
    script = iter([chat_response("OK"), *(answers or ())])
    source = ScriptedSampler(tokenizer, *(f"{reply}<|over|>" for reply in advice))
    frozen = ScriptedSampler(tokenizer, *(f"{reply}<|over|>" for reply in base))

    async def run(solver):
        table = {
            "name": "advisor",
            "task": NumberTask,
            "sandbox": UnusedSandbox,
            "rounds": len(advice),
            "solver": solver,
        }
        async with open_agent(table | agent, EnvironmentSettings(), [one]) as advisor:
            rollouts = make_runner(advisor, tokenizer, 4096, frozen, **dict(rollout))
            advisor.check_template(rollouts.prompt_builder)
            return [await rollouts.group(one, source, [number]) for number in range(groups)]

    if answers is None:
        return asyncio.run(run(dict(solver))), frozen.calls
    with json_server(lambda body: next(script)) as (url, requests):
        made = asyncio.run(run({"base_url": f"{url}/v1", "model": "solver", **dict(solver)}))
    return made, [body for _, _, body in requests[1:]]


def only(groups):
    ((trajectory,),) = (group.trajectories for group in groups)
    return trajectory


def rewards(trajectory):
    return [turn.reward for turn in trajectory.turns]


def test_each_round_earns_its_gain_over_the_best_so_far():
    answers = [
        program_response(2),
        program_response(5),
        program_response(3),
        chat_response("No."),
        chat_response("```\n9\n```\nOr:\n```\n8", "length"),
        program_response(6),
    ]
    groups, asked = advised(["a", "b", "c", "d", "e"], answers, solver={"max_tokens": 9})
    episode = only(groups)
    assert rewards(episode) == [3, 0, 0, 0, 1]
    counts = {"attempts": 5, "programs": 3, "tool_calls": 0, "tool_errors": 0}
    assert episode.metrics == {"start_score": 2, "best_score": 6, **counts}
    (seen,) = segment_texts(tokenizer_with(HERMES), episode.segments)
    for text in (
        "Score well.",
        "Attempt 0 scored 2.",
        "Attempt 2 scored 3.",
        "Attempt 3 scored 0 (the reply has no",
    ):
        assert text in seen
    assert (asked[0]["model"], asked[0]["temperature"], asked[0]["max_tokens"]) == ("solver", 0, 9)
    assert "Advice" not in asked[0]["messages"][0]["content"]
    assert "scored 5:\n```python\n5\n```\n\nAdvice: c\n" in asked[3]["messages"][0]["content"]


def test_a_rows_episodes_share_their_baseline():
    groups, asked = advised(
        ["a"],
        [program_response(2), *[program_response(3)] * 6],
        groups=2,
        rollout={"n_samples_per_prompt": 3},
    )
    assert [each.reward for group in groups for each in group.trajectories] == [1] * 6
    assert len(asked) == 7


def test_a_row_may_bring_the_baseline():
    groups, asked = advised(["a"], [program_response(7)], one=row(program="4"))
    assert (only(groups).reward, len(asked)) == (3, 1)


@pytest.mark.parametrize("template", CALLS, ids=["json", "xml"])
def test_the_advisor_reads_source_and_only_its_own_tokens_are_trained(template):
    wrong, right = (CALLS[template].replace("NUMBER", number) for number in ("-1", "0"))
    advice = [wrong, right, "<think>hush</think>Go higher."]
    groups, calls = advised(
        advice, base=["```\n0.125\n```", "```\n1\n```"], template=template, rounds=1
    )
    episode = only(groups)
    tokenizer = tokenizer_with(template)
    assert (rewards(episode), episode.metrics["tool_calls"], episode.metrics["tool_errors"]) == (
        [0, 0, 0.875],
        2,
        1,
    )
    (text,) = segment_texts(tokenizer, episode.segments)
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == [
        f"{each}<|over|>" for each in advice
    ]
    assert "tool Error: there is no attempt -1" in text
    assert "tool 0.125\n<|over|>" in text
    request = b"".join(map(tokenizer.token_bytes, calls[1][0].tolist())).decode()
    assert ("Advice: Go higher.\n" in request, "hush" in request, calls[1][1].temperature) == (
        True,
        False,
        0,
    )


@pytest.mark.parametrize(
    "reply", ["", "<think>Still thinking", CALLS[HERMES].replace("NUMBER", "0")]
)
def test_without_advice_the_solver_gets_no_chance_to_be_lucky(reply):
    groups, asked = advised([reply], [program_response(1)], rounds=2, turns_per_round=2)
    assert (only(groups).reward, len(asked)) == (0, 1)


def test_a_full_context_ends_the_episode_with_what_it_earned():
    groups, _ = advised(
        ["a" * 200],
        [program_response(1), program_response(2)],
        rounds=2,
        rollout={"max_context": 450},
    )
    assert (rewards(only(groups)), only(groups).out_of_context) == ([1], True)


def test_a_busy_solver_is_asked_again_and_its_time_is_not_the_episodes():
    answers = [
        None,
        program_response(1),
        (429, "", ("Retry-After", "0")),
        (503, ""),
        program_response(3),
        program_response(3),
    ]
    rollout = {"timeout": 1, "n_samples_per_prompt": 2}
    (group,), _ = advised(["a"], answers, solver={"timeout": 1.1}, rollout=rollout)
    assert ([each.reward for each in group.trajectories], group.failures) == ([2, 2], [])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((500, "down"), "the solver answered 500: down"),
        ((400, "no such model"), "the solver answered 400"),
        ((200, {"error": "quota"}), "not answer with a chat completion"),
        (chat_response("```python\n", "error"), "broke off its reply"),
        (chat_response("```\n3\n```", "content_filter"), "broke off its reply"),
        (chat_response(None), "answered with no content"),
        (chat_response(None, "length"), "cut short before any text"),
    ],
)
def test_a_failed_call_is_not_bad_advice(answer, cause):
    (group,), _ = advised(
        ["a", "b"], [program_response(1), program_response(2), answer], solver={"max_retries": 0}
    )
    assert (group.trajectories, cause in group.failures[0].cause) == ([], True)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, "This model's maximum context length is 8 tokens"), "the solver answered 400"),
        ((413, "no"), "the solver answered 413"),
        (program_response("no note"), f"note should be text, not None ({__file__}, line"),
        (program_response("nan"), "a score should be a finite number"),
        (program_response("-1"), "of at least 0"),
        (program_response("oops"), "ValueError"),
    ],
)
def test_advice_that_is_too_long_or_leads_to_a_failed_scoring_is_wrong(answer, cause):
    (group,), _ = advised(
        ["a", "b"], [program_response(1), program_response(2), answer], solver={"max_retries": 0}
    )
    (trajectory,) = group.trajectories
    assert (trajectory.reward, cause in trajectory.failure.cause) == (0, True)


@pytest.mark.parametrize(
    "answer",
    [(400, "no"), program_response("hang"), chat_response("")],
    ids=["refused", "hung", "empty"],
)
def test_a_failed_baseline_is_made_again_by_an_episode_that_waited(answer):
    rollout = {"n_samples_per_prompt": 3, "timeout": 1}
    (group,), _ = advised(
        ["a"],
        [answer, program_response(1), program_response(2), program_response(2)],
        rollout=rollout,
    )
    assert (len(group.failures), [each.reward for each in group.trajectories]) == (1, [1, 1])


def test_advice_that_silences_the_solver_earns_0():
    groups, _ = advised(["Say nothing."], [program_response(1), chat_response("")])
    assert rewards(only(groups)) == [0]


def test_advice_that_leaves_the_base_model_no_room_earns_0():
    one = row(program="0" * 300)
    rollout = {"max_context": 600}
    groups, calls = advised(
        ["a" * 300], base=["```\n1\n```"], one=one, rollout=rollout, turns_per_round=1
    )
    assert (rewards(only(groups)), calls) == ([0], [])


def test_the_base_models_draft_is_not_scored_if_its_reply_is_cut_short():
    base = ["```\n9\n```" + " or rather" * 9]
    groups, _ = advised(["a"], base=base, one=row(program="1"), solver={"max_tokens": 20})
    assert "Attempt 1 scored 0 (the reply was cut short)" in only(groups).messages[-1]["content"]


def test_a_fault_of_the_base_model_ends_the_run():
    with pytest.raises(ZeroDivisionError):  # The scripted base model has no replies.
        advised(["a"], base=[])


def test_the_budget_counts_the_calls_that_are_made():
    """The calls are the check, the baseline, and the two rounds that have advice."""
    advice = ["a", "", "b"]
    answers = [program_response(1), program_response(2), program_response(3)]
    assert only(advised(advice, answers, solver={"max_calls": 4})[0]).reward == 2
    with pytest.raises(UserError, match="the budget of 3 calls of the solver is spent"):
        advised(advice, answers, solver={"max_calls": 3})


def test_one_turn_a_round_needs_no_tools():
    groups, _ = advised(
        ["a"], [program_response(1), program_response(2)], template=PLAIN, turns_per_round=1
    )
    assert only(groups).reward == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"template": PLAIN}, "does not show tools.*agent.turns_per_round = 1"),
        ({"task": "binary-search"}, "Did you mean 'binary_search'.*module:name"),
        ({"task": "json:loads"}, "should be a subclass"),
        ({"task": AdvisorTask}, "with a method score"),
        ({"task": "binary_search"}, "the row Score well.: it needs a column n"),
        ({"one": row(program=3)}, "the row hi: its program should be text"),
        ({"solver": {"model": "big"}}, "model has no effect unless base_url is set"),
        ({"solver": {"timeout": 5}}, "timeout has no effect unless base_url is set"),
        ({"solver": {"base_url": "http://127.0.0.1:1"}}, "base_url needs a model"),
        ({"answers": [], "solver": {"extra_body": {"temperature": 1}}}, "has a key of its own"),
    ],
)
def test_a_bad_config_is_refused_at_the_start(config, message):
    with pytest.raises(UserError, match=message):
        advised(["a"], **config)
