"""One conversation with reasoning, text and two calls, through every chat template in `trl`."""

import asyncio
import itertools
import json
import re

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.real_templates import ALL_SOURCES, SOURCES, added_ids, segments_of, tokenizer_of
from tests.rollout.scripted import ScriptedSampler, make_runner, row
from tinsmith.chat import template_input
from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.reply_parser import Reasoning
from tinsmith.chat.template import get_chat_template
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.rollout.trajectory import Trajectory

# isort: split
# These need `trl`, without which `real_templates` has skipped the file.
from manual import chat_formats
from manual.chat_formats import SYSTEM, TOOLS, exchange, support_of
from manual.trl_templates import bos_and_eos

pytestmark = pytest.mark.real_model

# The tokens with which each family's models end an answer and a call, by their own documents.
ENDS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "deepseek": ("<\uff5cend▁of▁sentence\uff5c>",) * 2,
    "gemma4_v[26]": ("<turn|>", "<turn|>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "llama3": ("<|eot_id|>", "<|eot_id|>"),
    "mistral": ("</s>", "</s>"),
    "nemotron|qwen|smollm": ("<|im_end|>", "<|im_end|>"),
}
NEVER_SHOW_REASONING = re.compile(r"(deepseek_r1_distill|deepseekv3|gemma4)(_v\d)?")
PREAMBLE = "I will look."
# These templates drop or misplace the text before a call. Each has that text as its model writes
# it, and the start of the call that follows.
PREAMBLES = {
    "diffusion_gemma|gemma4(?!_v[26])": (PREAMBLE, "<|tool_call>"),
    "gptoss": (f"<|channel|>commentary<|message|>{PREAMBLE}<|end|><|start|>assistant", " to="),
    "mistral_7b_v0_3": (f" {PREAMBLE}", "[TOOL_CALLS]"),
    "mistral_nemo": (PREAMBLE, "[TOOL_CALLS]"),
}


def for_family(table, name):
    return next((value for family, value in table.items() if re.match(family, name)), None)


def without_preamble(name, text):
    """Takes out a preamble that the template cannot write, if it stands just before its call."""
    preamble, call_start = for_family(PREAMBLES, name) or ("", "")
    return text.replace(preamble + call_start, call_start)


def fullest_conversation(name):
    """Returns three replies around a question, with all that the template is not refused for."""
    support = support_of(name)

    def thought(text):
        return "" if support.reasoning else text

    messages = exchange(reasoning=thought("First thought."), text="Yes.")
    if not support.tools:
        messages = exchange(
            reasoning=thought("First thought."),
            text="" if support.text_beside_call else PREAMBLE,
            calls=1 if support.two_calls else 2,
        )
        messages += exchange(reasoning=thought("Second thought."), text="It is calm.")[1:]
    messages.append({"role": "user", "content": "And tomorrow?"})
    messages += exchange(reasoning=thought("Last thought."), text="Windy.")[1:]
    return messages if support.tools else [SYSTEM, *messages]


def turns_of(segments):
    """Returns the context and the trained tokens of each reply, in order."""
    turns = {}
    for segment in segments:
        edges = np.flatnonzero(np.diff(segment.sampled, append=False)) + 1
        for turn, (start, end) in zip(segment.turns, edges.reshape(-1, 2), strict=True):
            turns[turn] = (segment.tokens[:start].tolist(), segment.tokens[start:end].tolist())
    return [turns[index] for index in range(len(turns))]


def as_its_users_write(name, message):
    """Returns a message as a program would give it to this template by itself."""
    message = dict(message)
    source = ALL_SOURCES[name]
    if for_family(PREAMBLES, name) and "tool_calls" in message:
        message["content"] = ""
    reasoning = message.get("reasoning_content")
    if reasoning and re.search(r"""reasoning_content|\.thinking\b|['"]reasoning['"]""", source):
        message |= {"reasoning": reasoning, "thinking": reasoning}
    elif reasoning and not NEVER_SHOW_REASONING.fullmatch(name):
        # TRL's variants for DeepSeek-V3.1 write the opening tag themselves.
        markup = "%s</think>" if re.match("deepseekv3_v[56]", name) else "<think>\n%s\n</think>\n\n"
        message["content"] = markup % reasoning + message["content"]
    calls = message.get("tool_calls", [])
    if calls and name.startswith("deepseekv3") and "_training" not in name:
        message["tool_calls"] = [dict(call, function=dict(call["function"])) for call in calls]
        for function in (call["function"] for call in message["tool_calls"]):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if name.startswith("smollm3"):
        for call in calls:
            call_json = json.dumps(call["function"], ensure_ascii=False)
            message["content"] += f"\n<tool_call>\n{call_json}\n</tool_call>"
    if re.match("idefics|llava|smolvlm", name):
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def with_tools_described(name, messages, tools):
    """Returns the messages with Tinsmith's system message, whose text another test checks."""
    info = get_chat_template(tokenizer_of(name)).info
    system, *_ = template_input.with_tools_described(*parse_conversation(messages, tools), info)
    return [{"role": "system", "content": system.text}, *messages[1:]]


def by_transformers(name, messages, tools, **options):
    """Returns the text that `transformers` renders, and the spans that it marks as generated."""
    bos, eos = bos_and_eos(name)
    if tools and name.startswith("deepseekv3"):
        messages = with_tools_described(name, messages, tools)
    if tools and re.match("mistral_(7b_v0_3|nemo)", name) and messages[-1]["role"] != "user":
        # The template would drop the system message, which Mistral's own library puts here.
        system, *messages = messages
        last = max(index for index, each in enumerate(messages) if each["role"] == "user")
        content = f"{system['content']}\n\n{messages[last]['content']}"
        messages[last] = {"role": "user", "content": content}
    (text,), spans = render_jinja_template(
        [[as_its_users_write(name, message) for message in messages]],
        tools=tools or None,
        chat_template=ALL_SOURCES[name],
        bos_token=bos,
        eos_token=eos,
        **support_of(name).variables,
        **options,
    )
    return text, list(itertools.chain(*spans))


def assert_is_what_trl_marks(name, messages, tools, prompt, trained):
    """Compares the last reply's trained text with the mask of a `_training` template."""
    text, spans = by_transformers(name, messages, tools, return_assistant_tokens_mask=True)
    start = len(prompt)
    reply = messages[-1]
    if not text.startswith(prompt) or reply.get("reasoning_content", "") not in text[start:]:
        # The template rewrites the prompt or drops the reasoning, so it can judge only the rest.
        start = text.rindex(reply["content"])
        trained = trained[trained.rindex(reply["content"]) :]
    marked = "".join(text[max(begin, start) : end] for begin, end in spans)
    assert marked[: len(trained)] == trained
    # TRL also marks any white space or EOS after the token at which sampling stops.
    assert marked[len(trained) :].strip() in ("", bos_and_eos(name)[1])


def replay(name, messages, tools, replies):
    """Runs a rollout in which the model samples these tokens. Returns its replies and segments."""
    tokenizer = tokenizer_of(name)
    sampled = []

    async def rollout(_, policy):
        history = []
        for message in messages:
            if message["role"] == "assistant":
                sampled.append(await policy(history, tools))
                history.append(sampled[-1].message)
            else:  # An agent gives a result no id and no name.
                history.append({"role": message["role"], "content": message["content"]})
        return Trajectory(policy.turns)

    variables = dict(support_of(name).variables)
    runner = make_runner(rollout, tokenizer, 8192, chat_template_kwargs=variables)
    group = asyncio.run(runner.group(row(), ScriptedSampler(tokenizer, *replies), [0]))
    assert not group.failures
    return sampled, group.trajectories[0].segments


@pytest.mark.parametrize("name", ALL_SOURCES)
def test_a_conversation_is_trained_read_back_and_continued_exactly(name):
    tokenizer = tokenizer_of(name)
    support = support_of(name)
    messages = fullest_conversation(name)
    tools = [] if support.tools else TOOLS
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    turns = turns_of(segments_of(tokenizer, messages, tools, **support.variables))

    # Each reply is trained once, after the template's own prompt, up to the end of its turn.
    stop_tokens = get_chat_template(tokenizer).stop_tokens
    ends = for_family(ENDS, name)
    for index, (context, reply) in zip(indices, turns, strict=True):
        prompt, _ = by_transformers(name, messages[:index], tools, add_generation_prompt=True)
        assert without_preamble(name, decode_tokens(tokenizer, context)) == prompt
        assert [token in stop_tokens for token in reply] == [False] * (len(reply) - 1) + [True]
        if ends:
            assert decode_tokens(tokenizer, reply[-1:]) == ends["tool_calls" in messages[index]]
        if "_training" in name:
            trained = without_preamble(name, decode_tokens(tokenizer, reply))
            assert_is_what_trl_marks(name, messages[: index + 1], tools, prompt, trained)
    if tools and support.reading_calls:
        return

    # A model that samples those tokens has written the same messages, and gets the same prompts.
    sampled, rollout_segments = replay(name, messages, tools, [reply for _, reply in turns])
    for index, reply in zip(indices, sampled, strict=True):
        message = messages[index]
        reasoning = "".join(part.text for part in reply.parts if isinstance(part, Reasoning))
        calls = [ToolCall(**call["function"]) for call in message.get("tool_calls", [])]
        assert reasoning == message.get("reasoning_content", "")
        assert reply.content.strip() == message["content"]
        assert [part for part in reply.parts if isinstance(part, ToolCall)] == calls
    rollout_turns = turns_of(rollout_segments)
    for (context, reply), (expected, trained) in zip(rollout_turns, turns, strict=True):
        assert decode_tokens(tokenizer, context) == decode_tokens(tokenizer, expected)
        assert added_ids(tokenizer, context) == added_ids(tokenizer, expected)
        assert reply == trained
    # Wherever the template leaves a turn as it is, the next goes on from its very tokens.
    for (context, reply), (next_context, _) in itertools.pairwise(rollout_turns):
        turn = context + reply
        if decode_tokens(tokenizer, next_context).startswith(decode_tokens(tokenizer, turn)):
            assert next_context[: len(turn)] == turn


@pytest.mark.parametrize(
    ("names", "reasoning", "text_beside_call", "two_calls"),
    [
        ("llama3_[12]", False, False, False),
        ("mistral_(7b_v0_3|nemo)", False, True, True),
        (r"mistral_(large|medium).*", True, True, True),
        ("gptoss", True, True, False),
        (r"(glm|gemma4|smollm3|nemotron|deepseekv4).*|deepseekv3(_v[256])?", True, True, True),
        (r"qwen3(_v2|_\d.*|_thinking.*)?", True, True, True),
        (r"qwen2_5(_v2|_base)?|qwen3_(coder.*|vl|instruct_2507)", False, True, True),
    ],
)
def test_no_major_family_is_refused_what_its_template_can_do(
    names, reasoning, text_beside_call, two_calls
):
    supports = [support_of(name) for name in SOURCES if re.fullmatch(names, name)]
    assert supports
    for support in supports:
        assert (support.tools, support.reading_calls) == ("", "")
        refusals = (support.reasoning, support.text_beside_call, support.two_calls)
        assert [not refusal for refusal in refusals] == [reasoning, text_beside_call, two_calls]


@pytest.mark.parametrize("name", SOURCES)
def test_a_refusal_names_what_the_template_cannot_do(name):
    support = support_of(name)
    expected = {"reasoning": "its reasoning|enable_thinking", "tools": "tools|tool_calls"}
    if not support.tools:
        expected["text_beside_call"] = "its content beside its tool_calls"
        expected["two_calls"] = "one call in a message"
        expected["reading_calls"] = "^tools: "
    for feature, words in expected.items():
        refusal = getattr(support, feature)
        assert not refusal or re.search(words, refusal), feature


def test_the_table_in_the_manual_is_up_to_date():
    assert chat_formats.table() in chat_formats.PAGE.read_text(), (
        "run python -m manual.chat_formats"
    )
