"""The tool-using agent's loop, limits and summaries, and its tokens in training."""

import asyncio
import csv
import json
import re
import runpy

import pytest

import tinsmith
from tests.agents.tools.helpers import OVER, call, observed, played
from tests.chat.vocabularies import XML
from tests.envs.helpers import json_server
from tests.manual import pages
from tests.paths import ROOT
from tests.rollout.scripted import (
    CHATML,
    NEVER_SHOWS_THINKING,
    OPENS_THINKING,
    PLAIN,
    row,
    segment_texts,
    tokenizer_with,
)
from tinsmith.agents.tools.tool import Tool
from tinsmith.core.errors import UserError


def add(a: int, b: int):
    return a + b


def pad(n: int):
    return "x" * n


ADD = {"tools": [f"{__name__}:add"]}
SUM = call("add", a=40, b=2)


def trained(trajectory, template=CHATML):
    return [
        re.findall("«(.*?)»", text, re.DOTALL)
        for text in segment_texts(tokenizer_with(template), trajectory.segments)
    ]


def test_calls_and_the_answer_are_one_sequence_of_the_sampled_ids():
    odd = ['<tool_call> {"arguments":{"a":1,"b":1},"name":"add"}', "</tool_call>", SUM, OVER]
    answer = ["A", "n", "s", "w", "e", "r", ": 42", OVER]  # the tokenizer would join e and r
    episode = played(ADD, odd, answer)
    assert (episode.reward, observed(episode)) == (1, ["2", "42"])
    assert trained(episode) == [["".join(odd), "".join(answer)]]
    assert episode.metrics == {"tool_calls": 2, "tool_errors": 0, "hit_limit": 0}


@pytest.mark.parametrize(("template", "segments"), [(OPENS_THINKING, 1), (NEVER_SHOWS_THINKING, 2)])
def test_thinking_is_trained_whether_or_not_the_template_shows_it_again(template, segments):
    replies = [f"maybe {call('add', a=0, b=0)}</think>{SUM}", "Answer: 41?</think>42"]
    episode = played(ADD, *replies, template=template)
    assert (episode.reward, observed(episode), len(episode.segments)) == (1, ["42"], segments)
    assert [text for each in trained(episode, template) for text in each] == [
        each + OVER for each in replies
    ]


def test_an_unknown_tool_malformed_arguments_and_a_cut_call_differ_and_run_nothing():
    ran = []

    def note(text: str):
        ran.append(text)

    malformed = '<tool_call>{"name": "note", "arguments": {"text": }}</tool_call>'
    replies = [
        call("shell", command="ls"),
        malformed,
        call("note", text="x" * 200),
        call("note", txt="x"),
        "42",
    ]
    episode = played({"tools": [note]}, *replies, max_tokens=100)
    unknown, invalid, cut, unfit = observed(episode)
    assert unknown == "Error: unknown tool 'shell'. Known: note"
    assert "malformed, so nothing was run: invalid JSON: Expecting value" in invalid
    assert "ran out of tokens" in cut
    assert "text: Field required; txt: Extra inputs" in unfit
    assert (ran, episode.reward, episode.metrics["tool_errors"], len(episode.segments)) == (
        [],
        1,
        4,
        1,
    )


def test_finish_is_graded_by_the_rows_environment_and_ends_the_calls():
    agent = {"tools": [add, "finish"]}
    gsm8k = {"env_class": "gsm8k"}
    episode = played(agent, call("finish", answer="#### 42") + SUM, environment=gsm8k)
    assert (episode.reward, len(episode.turns), observed(episode)) == (1, 1, ["Submitted."])
    assert "####" in episode.messages[0]["content"]
    assert (
        played(agent, "#### 42" + call("finish", answer="#### 41"), environment=gsm8k).reward == 0
    )
    assert played(agent, call("finish", answer=42)).reward == 1


def test_an_environment_of_several_turns_may_reply_to_an_answer():
    environment = {"env_class": "gsm8k_multi_turn", "max_turns": 2}
    episode = played(ADD, "#### 41", SUM, "#### 42", environment=environment)
    assert [each["role"] for each in episode.messages[1:]] == [
        "assistant",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert episode.turns[-1].reward == 1


@pytest.mark.parametrize(("said", "reward"), [("Answer: 42\n", 1), ("", 0)])
def test_the_last_turn_is_graded_on_what_it_says_beside_its_calls(said, reward):
    episode = played(ADD | {"max_turns": 3}, said + call("add", a="Answer: 42\n"))
    assert (len(episode.turns), episode.reward, episode.metrics["hit_limit"]) == (3, reward, 1)


def test_the_limit_on_tokens_cuts_the_turn_that_reaches_it():
    graded = []
    environment = {"reward": lambda reply, row: graded.append(reply) or 0.5}
    one = len(tokenizer_with(CHATML).encode(SUM + OVER))
    episode = played(ADD | {"max_sampled_tokens": one + 3}, SUM, "123456", environment=environment)
    assert (len(episode), episode.truncated, episode.reward, graded) == (
        one + 3,
        True,
        0.5,
        ["123"],
    )
    assert len(played(ADD | {"max_sampled_tokens": 2 * one}, SUM).turns) == 2


async def wait(seconds: float):
    await asyncio.sleep(seconds)


@pytest.mark.parametrize(
    ("limit", "timeout"), [({"max_tool_seconds": 0.5}, 600), ({}, 2)], ids=["given", "default"]
)
def test_the_limit_on_time_stops_a_tool_and_the_episode_is_graded_with_the_earlier_results(
    limit, timeout
):
    episode = played(
        {"tools": [wait], **limit},
        "42" + call("wait", seconds=0) + call("wait", seconds=999),
        timeout=timeout,
    )
    assert (
        len(episode.turns),
        episode.reward,
        episode.metrics["hit_limit"],
        observed(episode),
    ) == (1, 1, 1, [""])


def test_a_limit_on_time_may_be_longer_than_the_rollouts():
    episode = played(
        {"tools": [wait], "max_tool_seconds": 60}, call("wait", seconds=1.1), "42", timeout=1
    )
    assert (episode.reward, episode.metrics["hit_limit"]) == (1, 0)


def test_an_answer_that_is_not_text_is_graded_as_json():
    def submit(n: int, context: tinsmith.ToolContext):
        context.answer = n

    assert played({"tools": [submit]}, call("submit", n=42)).reward == 1


def test_calls_in_xml_are_typed_by_the_schema_and_trained_as_sampled():
    arguments = "<parameter=a>\n40\n</parameter>\n<parameter=b>\n2\n</parameter>"
    xml = f"<tool_call>\n<function=add>\n{arguments}\n</function>\n</tool_call>"
    replies = [xml.replace("</function>", ""), xml, "42"]
    episode = played(ADD, *replies, template=XML)
    malformed, result = observed(episode)
    assert ("malformed" in malformed, result, episode.reward) == (True, "42", 1)
    assert trained(episode, XML) == [[each + OVER for each in replies]]


def test_a_full_context_ends_the_episode_unless_the_prompt_alone_fills_it():
    episode = played({"tools": [pad]}, "42" + call("pad", n=600), context=512)
    assert (episode.out_of_context, len(episode.turns), episode.reward) == (True, 1, 1)
    assert "no room" in played({"tools": [pad]}, "42", context=64).cause


@pytest.mark.parametrize("size", [170, 3000], ids=["nearly full", "overfilled"])
def test_a_summary_replaces_the_history_and_every_turn_is_trained(size):
    replies = [call("pad", n=1), call("pad", n=size), "It is 42.", call("pad", n=2), "42"]
    episode = played(
        {"tools": [pad], "summarize": True, "max_turns": 4}, *replies, context=600, max_tokens=64
    )
    assert (episode.reward, episode.metrics["summaries"], episode.truncated) == (1, 1, False)
    assert trained(episode) == [
        [each + OVER for each in part] for part in (replies[:3], replies[3:])
    ]
    before, after = segment_texts(tokenizer_with(CHATML), episode.segments)
    assert ("left out" in before) == (size == 3000)
    assert "user\nQ\n\nYou have begun already. Go on from your notes:\nIt is 42.<|over|>" in after
    assert "xxx" not in after


@pytest.mark.parametrize(
    "summary", ["</think>Next: " + call("pad", n=1), "t" * 400], ids=["a call", "only thinking"]
)
def test_the_end_of_the_history_stands_in_for_a_summary_with_no_notes(summary):
    def look():
        return "x" * 400 + " It is 42."

    agent = {"tools": [look], "summarize": True}
    replies = ["</think>" + call("look"), summary, "</think>42"]
    episode = played(agent, *replies, template=OPENS_THINKING, context=700, max_tokens=100)
    assert (episode.reward, episode.metrics["summaries"], len(episode.turns)) == (1, 1, 3)
    assert re.fullmatch(
        r"Q\n\nYou have .* notes:\nx{80,100} It is 42\.", episode.messages[-2]["content"]
    )


def test_a_long_prompt_does_not_call_for_a_summary_before_every_turn():
    agent = {"tools": [pad], "summarize": True}
    task = row("Q" * 1000, answer="42")
    episode = played(agent, *[call("pad", n=1)] * 3, "42", task=task, context=2000, max_tokens=500)
    assert (episode.reward, episode.metrics["summaries"]) == (1, 0)


def test_a_tool_changes_neither_the_row_of_another_episode_nor_its_state():
    def mark(context: tinsmith.ToolContext):
        context.row.extras["marks"].append(len(context.state))
        context.state["marked"] = True
        return context.row.extras["marks"]

    task = row("Q", answer="42", marks=[])
    assert observed(played({"tools": [mark]}, call("mark") * 2, "42", task=task)) == [
        "[0]",
        "[0, 1]",
    ]
    assert task.extras["marks"] == []


def test_search_reads_a_corpus(tmp_path):
    corpus = tmp_path / "corpus.csv"
    corpus.write_text("text\nTin melts at 232.\nLead melts at 327.\n")
    agent = {"tools": ["search"], "search": {"corpus_path": str(corpus), "topk": 1}}
    episode = played(agent, call("search", query="lead melts") + call("search", query="gold"), "42")
    assert observed(episode) == ["Doc 1: Lead melts at 327.", "Nothing was found."]


def test_a_retriever_that_is_down_fails_the_attempt():
    with json_server(
        lambda body: (200, {"result": []}) if body["query"] == "test" else (503, "busy")
    ) as (url, _):
        agent = {"tools": ["search"], "search": {"search_url": url, "max_retries": 0}}
        assert (
            "the retriever answered 503" in played(agent, call("search", query="tin"), "42").cause
        )


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({}, "the config lacks agent.tools"),
        ({"tools": ["pyhton"]}, "agent.tools: unknown tool 'pyhton'. Did you mean 'python'"),
        ({"tools": ["nowhere:f"]}, "agent.tools: cannot load 'nowhere:f'"),
        (
            {"tools": ["nowhere.py:f"]},
            "agent.tools: 'nowhere.py:f' names a file.*Write 'nowhere:f'",
        ),
        ({"tools": ["./code/nowhere.py:f"]}, "names a file.*Write 'nowhere:f'.*module_path"),
        ({"tools": ["search"]}, "needs agent.search.corpus_path"),
        (
            {"tools": ["search"], "search": {"corpus_path": "missing.csv"}},
            "agent.search: .*missing.csv",
        ),
        ({"tools": ["finish"], "search": {"corpus_path": "any.csv"}}, "search has no effect"),
        ({"tools": ["finish"], "memory_mb": 5}, "memory_mb has no effect unless tools has python"),
    ],
)
def test_settings_that_cannot_work_are_refused(agent, message):
    with pytest.raises(UserError, match=message):
        played(agent, "42")


def test_a_row_with_tools_of_its_own_is_refused():
    with pytest.raises(UserError, match="the row Q: its `tools` have no effect"):
        played(ADD, "42", task=row("Q", answer="42", tools=[Tool(pad).schema]))


def test_a_template_that_shows_no_tools_is_refused():
    with pytest.raises(UserError, match="does not show tools"):
        played(ADD, "42", template=PLAIN)


def test_the_manuals_tool_runs():
    scope = {}
    exec(pages.script("agents"), scope)
    task = row("Q", answer="42", prices={"tin": 21})
    assert observed(
        played({"tools": [scope["price"]]}, call("price", item="tin", count=2), "42", task=task)
    ) == ["42"]


def test_the_examples_warm_up_shows_its_tool_but_none_of_its_answers():
    tool = Tool(runpy.run_path(str(ROOT / "examples/tool_agent_tools.py"))["lookup"])
    warm_up_text = (ROOT / "examples/data/tool_calls.jsonl").read_text()
    assert all(json.loads(line)["tools"] == [tool.schema] for line in warm_up_text.splitlines())
    train, test = (
        list(csv.DictReader((ROOT / f"examples/data/people_{part}.csv").read_text().splitlines()))
        for part in ("train", "test")
    )
    assert not {each["name"] for each in train} & {each["name"] for each in test}
    assert not {each["answer"] for each in train + test} & set(re.findall(r"\w+", warm_up_text))


def test_the_trainer_agrees_with_the_sampler_over_calls_and_summaries(model_folder, tmp_path):
    """The tiny model first learns one call by heart. What it says after that is random."""
    template = tmp_path / "template.jinja"
    template.write_text(CHATML.replace("<|over|>", "<|end|>").replace("<|turn|>", "#"))
    common = {
        "model": str(model_folder),
        "device": "cpu",
        "chat_template": str(template),
        "lora": {"rank": 0},
    }
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": call("pad", n=200)},
    ]
    data = {"train": [{"messages": messages, "tools": [Tool(pad).schema]}]}
    warm_up = {
        "method": "sft",
        "steps": 50,
        "batch_size": 1,
        "data": data,
        "optimizer": {"learning_rate": 0.01},
    }
    start = tinsmith.train(
        common | warm_up, run_dir=tmp_path / "sft", checkpoints={"interval": 50}, progress=False
    )
    config = {
        "checkpoint": str(start.checkpoint),
        "data": {
            "train": [{"prompt": "Q" * 400}, {"prompt": "Q"}],
            "shuffle": False,
        },  # The first prompt would not fit beside the tools.
        "agent": {"name": "tools", "tools": [pad], "max_turns": 2, "summarize": True},
        "environment": {"reward": lambda reply, row: sum(reply.encode()) % 7},
        "rollout": {"n_samples_per_prompt": 4, "max_tokens": 80},
    }
    (step,) = tinsmith.train(
        common | config, run_dir=tmp_path / "rl", steps=1, batch_size=1, progress=False
    ).metrics
    assert step["env/tool_calls"] > step["env/tool_errors"]
    assert (step["env/summaries"] > 0, step["grad_norm"] > 0, step["rollouts/failed"]) == (
        True,
        True,
        0,
    )
    assert step["gap/max"] < 1e-4
