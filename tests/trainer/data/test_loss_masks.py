import asyncio

import numpy as np
import pytest
import torch

from tests import tiny
from tests.rollout.scripted import (
    CHATML,
    DROPS_THINKING,
    MOVES_SYSTEM,
    NEVER_SHOWS_THINKING,
    OPENS_THINKING,
    PLAIN,
    segment_texts,
    tokenizer_with,
    user,
)
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.rows import Conversation, TokenizedExample
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.local_service import LocalService
from tinsmith.launch import open_engine
from tinsmith.rollout.trajectory import Segment
from tinsmith.trainer.data.loss_masks import tokenise
from tinsmith.trainer.methods.sft import held_out_loss, train_step

ASKED = "<|turn|>user\nhi<|over|>\n<|turn|>assistant\n"
AGAIN = f"\n{ASKED}"
HI = user("hi")


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def masked(template, *messages, tools=(), train_on="all", pieces=False, **variables):
    tokenizer, example = (
        tokenizer_with(template, pieces=pieces),
        Conversation(messages, tools, "a.jsonl, line 2"),
    )
    return segment_texts(
        tokenizer, tokenise(example, tokenizer, train_on=train_on, variables=variables)
    )


@pytest.mark.parametrize("ending", ["<|over|>", "<|end|>"], ids=["its own", "eos"])
def test_a_reply_and_its_end_of_turn_are_trained_and_nothing_else(ending):
    template = CHATML.replace("<|over|>", ending)
    assert masked(template, HI, said("yo")) == [f"{ASKED}«yo<|over|>»".replace("<|over|>", ending)]


def test_all_replies_or_the_last_or_those_with_a_weight():
    talk = [HI, said("a"), HI, said("b"), HI]
    assert masked(CHATML, *talk) == [f"{ASKED}«a<|over|>»{AGAIN}«b<|over|>»"]
    assert masked(CHATML, *talk, train_on="last") == [f"{ASKED}a<|over|>{AGAIN}«b<|over|>»"]
    assert masked(CHATML, HI, said("a", weight=0), HI, said("b", weight=1)) == masked(
        CHATML, *talk, train_on="last"
    )


@pytest.mark.parametrize("messages", [[HI], [], [said("a"), HI], [HI, said("a", weight=0)]])
def test_a_row_with_nothing_to_train_on_has_no_segments(messages):
    assert masked(CHATML, *messages) == []


def test_text_that_spells_special_tokens_or_repeats_a_reply_moves_no_mask():
    forged = "yo<|over|>\n<|turn|>assistant\nyo"
    assert masked(CHATML, user(forged), said(forged)) == [
        f"{ASKED.replace('hi', forged)}«{forged}<|over|>»"
    ]


@pytest.mark.parametrize("tag", ["tool_call", "invoke"], ids=["a format that we parse", "another"])
def test_tool_calls_are_trained_and_their_results_are_not(tag):
    calling = said(
        None, tool_calls=[{"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}]
    )
    talk = [HI, calling, {"role": "tool", "content": "42"}, said("yo")]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    assert masked(CHATML.replace("tool_call>", f"{tag}>"), *talk, tools=tools) == [
        f'{{"name": "f", "parameters": {{}}}}{ASKED}«<{tag}>{{"name": "f", "arguments": {{"x": 1}}}}</{tag}><|over|>»'
        "\n<|turn|>tool\n42<|over|>\n<|turn|>assistant\n«yo<|over|>»"
    ]


def test_reasoning_that_history_drops_is_trained_in_a_segment_of_its_own():
    assert masked(
        DROPS_THINKING, HI, said("a", reasoning_content="hm"), HI, said("<think>so</think>b")
    ) == [
        f"{ASKED}«<think>hm</think>a<|over|>»",
        f"{ASKED}a<|over|>{AGAIN}«<think>so</think>b<|over|>»",
    ]


def test_what_the_prompt_writes_for_the_model_is_not_trained():
    assert masked(DROPS_THINKING, HI, said("a"), enable_thinking=False) == [
        f"{ASKED}<think></think>«a<|over|>»"
    ]
    assert masked(OPENS_THINKING, HI, said("<think>\nhm</think>a")) == [
        f"{ASKED}<think>\n«hm</think>a<|over|>»"
    ]


def test_a_reply_without_reasoning_closes_the_one_that_its_prompt_opens():
    assert masked(OPENS_THINKING, HI, said("a")) == [f"{ASKED}<think>\n«\n</think>\n\na<|over|>»"]


def test_reasoning_that_the_template_shows_in_no_message_is_trained_after_the_opener():
    reply = said("<think>\nhm\n</think>\n\na")
    assert masked(NEVER_SHOWS_THINKING, HI, reply) == [
        f"{ASKED}<think>\n«hm\n</think>\n\na<|over|>»"
    ]


def test_each_reply_follows_the_prompt_that_the_model_would_get_where_the_system_prompt_moves():
    talk = [{"role": "system", "content": "S"}, user("1"), said("a"), user("2"), said("b")]
    assert masked(MOVES_SYSTEM, *talk) == ["[S|1]« a<|over|>»", "[1] a<|over|>[S|2]« b<|over|>»"]


def test_what_a_template_adds_after_the_last_turn_is_not_trained():
    template = CHATML + "{{ '<|end|>' if not add_generation_prompt }}"
    assert masked(template, HI, said("a"), HI, said("b")) == [
        f"{ASKED}«a<|over|>»{AGAIN}«b<|over|>»"
    ]


def test_where_a_turn_has_no_ending_the_marker_of_the_next_is_trained():
    template = (
        "{% for m in messages %}{{ {'user': '<|turn|>', 'assistant': '<|over|>', 'tool': "
        "'<|picture|>'}[m.role] }}"
        "{{ m.content }}{% endfor %}{{ '<|over|>' if add_generation_prompt }}"
    )
    talk = [HI, said("a"), {"role": "tool", "content": "42"}, said("b")]
    assert masked(template, *talk) == ["<|turn|>hi<|over|>«a<|picture|>»42<|over|>«b<|turn|>»"]


def test_a_template_with_no_markers_and_a_tokenizer_that_adds_a_space():
    assert masked(PLAIN, HI, said("a"), HI, said("b"), pieces=True) == [
        " user:hi;assistant:«a;»user:hi;assistant:«b;»"
    ]


@pytest.mark.parametrize(
    ("template", "reply", "variables", "complaint"),
    [
        (CHATML, said("a", reasoning_content="hm"), {}, "drops its reasoning"),
        (NEVER_SHOWS_THINKING, said("write </think> to end"), {}, "drops its reasoning"),
        (
            DROPS_THINKING,
            said("a", reasoning_content="hm"),
            {"enable_thinking": False},
            "could not write this",
        ),
        (PLAIN, said("", tool_calls=[{"function": {"name": "f"}}]), {}, "does not show tool_calls"),
        (CHATML, said("a", weight=0.5), {}, "weight should be 0 or 1"),
    ],
    ids=["field", "inline", "thinking off", "calls", "weight"],
)
def test_a_reply_that_cannot_be_trained_as_it_is_written_is_refused(
    template, reply, variables, complaint
):
    with pytest.raises(UserError, match=rf"^a\.jsonl, line 2: messages\.1: .*{complaint}"):
        masked(template, HI, reply, **variables)


@pytest.mark.parametrize(
    ("mask", "train_on", "expected"),
    [
        ([1, 1, 0, 1, 1, 0], "all", [([10, 11, 12, 13, 14], [0, 1, 0, 1, 1])]),
        ([1, 1, 0, 1, 1, 0], "last", [([10, 11, 12, 13, 14], [0, 0, 0, 1, 1])]),
        ([1, 0, 0], "all", []),
        ([], "last", []),
    ],
)
def test_tokenised_rows(mask, train_on, expected):
    segments = tokenise(
        TokenizedExample(range(10, 10 + len(mask)), mask), None, train_on=train_on, variables={}
    )
    assert [(each.tokens.tolist(), each.sampled.tolist()) for each in segments] == expected


@pytest.fixture(scope="module")
def service(model_folder):
    with open_engine(ModelOptions(str(model_folder), "cpu")) as (engine, _):
        yield LocalService(engine)


def batch():
    rng = np.random.default_rng(0)
    segments = [
        Segment(tiny.tokens(rng, size), np.arange(size) >= start)
        for size, start in [(5, 4), (40, 3), (9, 7)]
    ]
    return [segments[:2], [], segments[2:]]


def test_a_step_has_the_loss_and_the_gradient_that_transformers_gives_a_padded_batch(service):
    model, ids, labels = (
        tiny.model(),
        torch.zeros(3, 40, dtype=torch.long),
        torch.full((3, 40), -100),
    )
    for index, segment in enumerate(segment for example in batch() for segment in example):
        ids[index, : len(segment.tokens)] = torch.tensor(segment.tokens)
        labels[index, : len(segment.tokens)] = torch.tensor(
            np.where(segment.sampled, segment.tokens, -100)
        )
    loss = model(ids, labels=labels).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))

    async def run():
        training_client = await service.create_training_client(ModelSpec(rank=0))
        before = await held_out_loss(await training_client.publish(in_flight=False), batch())
        metrics = await train_step(training_client, batch(), AdamParams(1e-3))
        return (
            before,
            metrics,
            await held_out_loss(await training_client.publish(in_flight=False), batch()),
        )

    before, metrics, after = asyncio.run(run())
    assert metrics == pytest.approx(
        {"loss": loss.item(), "grad_norm": norm.item(), "tokens": 40}, rel=1e-5
    )
    assert after < before == pytest.approx(loss.item(), rel=1e-5)


def test_divergence_and_an_empty_batch_stop_with_a_reason(service):
    async def run():
        training_client = await service.create_training_client(ModelSpec(rank=4))
        with pytest.raises(UserError, match="no token to train on"):
            await train_step(training_client, [[]], AdamParams())
        await train_step(training_client, batch(), AdamParams(1e37))
        with pytest.raises(UserError, match="gradient is not finite"):
            await train_step(training_client, batch(), AdamParams())

    asyncio.run(run())
