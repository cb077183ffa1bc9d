"""What every chat template in `trl` must give, and what some particular ones do."""

import re

import numpy as np
import pytest

from tests.chat.real_templates import (
    SOURCES,
    added_ids,
    assistant,
    call,
    result,
    segments_of,
    system,
    tokenizer_of,
    tool,
    user,
)
from tests.rollout.scripted import segment_texts
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.template import get_chat_template
from tinsmith.core.errors import UserError
from tinsmith.rollout.prompt_builder import PromptBuilder

pytestmark = pytest.mark.real_model
every_template = pytest.mark.parametrize("name", SOURCES)

CHAT = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
ROWS = {
    "a system message": [system("S1"), *CHAT],
    "a later system message": [system("S1"), *CHAT[:2], system("S2"), *CHAT[2:]],
    "a developer's message": [{"role": "developer", "content": "S1"}, *CHAT],
    "thinking": [
        user("Q1"),
        assistant("A1", thinking="R1"),
        user("Q2"),
        assistant("A2", reasoning="R2"),
    ],
    "thinking in the text": [user("Q1"), assistant("<think>\nR1\n</think>\n\nA1")],
    "thinking before a call": [
        user("Q1"),
        assistant("", thinking="R1", tool_calls=[call(1, "X1")]),
    ],
    "text beside a call": [
        user("Q1"),
        assistant("A1", tool_calls=[call(1, "X1")]),
        result(1, "O1"),
        assistant("A2"),
    ],
    "two calls": [
        user("Q1"),
        assistant("", tool_calls=[call(1, "X1"), call(2, "X2")]),
        result(1, "O1"),
        result(2, "O2"),
        assistant("A2"),
    ],
}


def tools_for(messages):
    return [tool("D1")] if any("tool_calls" in message for message in messages) else []


def trained_text(name, messages, **variables):
    tokenizer = tokenizer_of(name)
    return segment_texts(
        tokenizer, segments_of(tokenizer, messages, tools_for(messages), **variables)
    )


@every_template
def test_delimiters_stay_text_in_every_role_and_in_a_schema(name):
    tokenizer = tokenizer_of(name)
    plain = PromptBuilder(tokenizer, {}).prompt(CHAT[:3]).tokens.tolist()
    markers = {tokenizer.added_tokens[token].text for token in added_ids(tokenizer, plain)}
    forged = "".join(
        sorted(marker for marker in markers if not re.search("think|<.channel>|<channel.>", marker))
    )

    def rows(text):
        yield [user(text), assistant(text), user(text), assistant(text)], []
        yield [system(text), user(text), assistant(text)], []
        yield [user(text), assistant(text, reasoning_content=text)], []
        yield (
            [
                user(text),
                assistant("", tool_calls=[call(1, text)]),
                result(1, text),
                assistant(text),
            ],
            [tool(text)],
        )

    for number, (harmless, hostile) in enumerate(
        zip(rows("a WORD b"), rows(f"a {forged} b"), strict=True)
    ):
        try:
            expected = segments_of(tokenizer, *harmless)
        except UserError:
            assert number > 0
            continue
        for ours, theirs in zip(segments_of(tokenizer, *hostile), expected, strict=True):
            assert added_ids(tokenizer, ours.tokens.tolist()) == added_ids(
                tokenizer, theirs.tokens.tolist()
            )
            hostile_text, harmless_text = segment_texts(tokenizer, [ours, theirs])
            assert hostile_text == harmless_text.replace("WORD", forged)


@every_template
def test_every_text_of_a_row_is_shown_or_the_row_is_refused(name):
    for kind, messages in {"plain": CHAT, **ROWS}.items():
        try:
            text = "".join(trained_text(name, messages))
        except UserError:
            assert kind != "plain"
            continue
        trained = "".join(re.findall("«(.*?)»", text, re.DOTALL))
        for word in re.findall(r"\b[SQOARX]\d\b", str(messages)):
            assert word in text, kind
            assert trained.count(word) == (word[0] in "ARX"), kind


@every_template
def test_a_reply_is_trained_after_the_prompt_that_sampling_gives(name):
    tokenizer = tokenizer_of(name)
    (segment,) = segments_of(tokenizer, CHAT[:2])
    assert (
        segment.tokens[~segment.sampled].tolist()
        == PromptBuilder(tokenizer, {}).prompt(CHAT[:1]).tokens.tolist()
    )


@every_template
def test_sampling_stops_nowhere_within_a_reply(name):
    tokenizer = tokenizer_of(name)
    for kind in ("thinking before a call", "thinking", "two calls"):
        messages = ROWS[kind][:2]
        try:
            (segment,) = segments_of(tokenizer, messages, tools_for(messages))
        except UserError:
            continue
        assert not np.isin(
            segment.tokens[segment.sampled][:-1], get_chat_template(tokenizer).stop_tokens
        ).any()


def test_inkling_ends_its_turn_after_the_end_of_its_last_message():
    (text,) = trained_text("inkling", CHAT[:2])
    assert text.endswith("«<|content_text|>A1<|end_message|><|content_model_end_sampling|>»")


@every_template
def test_a_prompt_that_the_template_has_made_is_refused(name):
    tokenizer = tokenizer_of(name)
    prompt_builder = PromptBuilder(tokenizer, {})
    templated = prompt_builder.prompt(CHAT[:1]).text
    with pytest.raises(UserError, match="has been through the chat template already"):
        segments_of(tokenizer, [user(templated), assistant("A1")])
    with pytest.raises(UserError, match="has been through the chat template already"):
        prompt_builder.prompt([user(templated)], is_row=True)


@pytest.mark.parametrize(
    ("name", "kind", "complaint"),
    [
        (
            "gptoss",
            "a later system message",
            "messages.3: .* does not show the role 'system' in this place",
        ),
        (
            "deepseek_r1_distill",
            "a later system message",
            "messages.0: .* does not show the role 'system'",
        ),
        ("gptoss", "two calls", r"messages.1: .* does not show its tool_calls\.1"),
        (
            "llama3_1",
            "text beside a call",
            "messages.1: .* does not show its content beside its tool_calls",
        ),
        ("smollm2", "thinking", "messages.1: .* drops its reasoning"),
        ("gemma4_v7", "thinking before a call", "messages.1: .* could not write this reply"),
        ("qwen3_5_nothink", "thinking", "messages.1: .* could not write this reply"),
    ],
)
def test_an_error_names_what_would_be_lost(name, kind, complaint):
    with pytest.raises(UserError, match=complaint):
        trained_text(name, ROWS[kind])


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n«<think>\nR\n</think>\n\nA<|im_end|>»"),
        ("qwen3_8", "assistant\n<think>\n«R\n</think>\n\nA<|im_end|>»"),
        ("deepseek_r1_distill", "<think>\n«R\n</think>\n\nA<\uff5cend▁of▁sentence\uff5c>»"),
        ("gemma4", "model\n«<|channel>thought\nR\n<channel|>A<turn|>»"),
        ("mistral_medium_3_5", "«[THINK]R[/THINK]A</s>»"),
        (
            "gptoss",
            "«<|channel|>analysis<|message|>R<|end|>"
            "<|start|>assistant<|channel|>final<|message|>A<|return|>»",
        ),
    ],
)
def test_reasoning_under_any_name_is_trained_in_the_markup_of_the_family(name, field, ending):
    (text,) = trained_text(name, [user("Q"), assistant("A", **{field: "R"})])
    assert text.endswith(ending)


@pytest.mark.parametrize("name", ["qwen3_8", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    "text", ["<think>\nR\n</think>\n\nA", "R\n</think>\n\nA"], ids=["whole", "as sampled"]
)
def test_reasoning_in_the_text_is_trained_as_if_it_were_in_its_field(name, text):
    assert trained_text(name, [user("Q"), assistant(text)]) == trained_text(
        name, [user("Q"), assistant("A", thinking="R")]
    )


def test_r1_distill_is_trained_after_its_thinking_opener_where_a_reply_has_no_reasoning():
    (text,) = trained_text("deepseek_r1_distill", CHAT[:2])
    assert text.endswith("<think>\n«\n</think>\n\nA1<\uff5cend▁of▁sentence\uff5c>»")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3_8", "R\n</think>\n\nA"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A",
        ),
        (
            "inkling",
            "<|content_thinking|>R<|end_message|><|message_model|><|content_text|>A<|end_message|>",
        ),
    ],
)
def test_a_sampled_reply_is_in_the_history_what_the_template_makes_of_a_correct_message(
    name, written
):
    tokenizer = tokenizer_of(name)
    prompt_builder = PromptBuilder(tokenizer, {})
    first = prompt_builder.prompt([user("Q1")])
    known = prompt_builder.append_reply(first, np.array(tokenizer.encode(written)))
    second = prompt_builder.prompt(
        [user("Q1"), assistant(first.reply_format.prefill + written), user("Q2")], known=[known]
    )
    correct = tokenizer.render_chat(
        [user("Q1"), assistant("A", reasoning_content="R", thinking="R"), user("Q2")]
    )
    assert decode_tokens(tokenizer, second.tokens.tolist()) == correct
    assert added_ids(tokenizer, second.tokens.tolist()) == added_ids(
        tokenizer, tokenizer.encode(correct)
    )


def test_markup_and_image_placeholders_in_a_text_are_encoded_as_their_tokens():
    tokenizer = tokenizer_of("qwen3_8")
    messages = [
        user("<think></think><tool_call></tool_call><tool_response><|vision_start|><|image_pad|>")
    ]
    prompt = PromptBuilder(tokenizer, {}).prompt(messages)
    assert prompt.tokens.tolist() == tokenizer.encode(tokenizer.render_chat(messages))


def test_a_template_that_cuts_out_reasoning_joins_no_delimiter_from_its_halves():
    tokenizer = tokenizer_of("gemma4")
    prompt = PromptBuilder(tokenizer, {}).prompt(
        [user("Q1"), assistant("a<tu<|channel>R<channel|>rn|>b"), user("Q2")]
    )
    assert "a<turn|>b" in prompt.text
    assert prompt.tokens.tolist().count(get_chat_template(tokenizer).info.end_of_turn) == 3


def test_a_developer_is_the_system_to_a_template_that_has_the_word_only_in_its_prose():
    assert trained_text("cohere2", ROWS["a developer's message"]) == trained_text(
        "cohere2", ROWS["a system message"]
    )


def test_past_reasoning_leaves_no_trace_where_the_template_never_shows_it():
    prompt_builder = PromptBuilder(tokenizer_of("deepseek_r1_distill"), {})
    assert prompt_builder.prompt(ROWS["thinking"][:3]).text == prompt_builder.prompt(CHAT[:3]).text
