"""A request becomes a prompt, and what the template would drop is refused."""

import base64

import pytest

from tests.chat.vocabularies import HERMES, XML, byte_level, save_and_load
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.chat.reply_parser import ReplyParser
from tinsmith.chat.template import ChatTemplate
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.images import Image

PLAIN = "{% for m in messages if m.role != 'tool' %}{{ m.role + ':' + m.content }}\n{% endfor %}"
HI = {"role": "user", "content": "Hi"}
CALLING = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"x": "é"}'}}],
}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "42"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def picture(data):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"},
    }


@pytest.fixture
def prompt(tmp_path):
    def make(template, messages, tools=(), **options):
        tokenizer = save_and_load(byte_level(template), tmp_path)
        messages = [*map(Message.model_validate, messages)]
        tools = [*map(ToolSchema.model_validate, tools)]
        chat_prompt = ChatTemplate(tokenizer).prompt(messages, tools, **options)
        return tokenizer.decode(chat_prompt.tokens, special=True), chat_prompt

    return make


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (HERMES, '{"name": "f", "arguments": {"x": "é"}}'),
        (XML, "<function=f>\n<parameter=x>\né\n</parameter>\n</function>"),
    ],
    ids=["json", "xml"],
)
def test_past_calls_reach_the_template_as_objects_and_replies_are_read_in_its_format(
    prompt, template, call
):
    text, chat_prompt = prompt(template, [HI, CALLING, RESULT], TOOLS)
    turns = [
        "user Hi<|over|>",
        f"assistant <tool_call>\n{call}\n</tool_call><|over|>",
        "tool 42<|over|>",
        "assistant ",
    ]
    assert text == "<|turn|>".join(["f[]g[]", *turns])
    parts = ReplyParser(chat_prompt.reply_format).push(f"<tool_call>{call}</tool_call>", "stop")
    assert parts == [ToolCall("f", {"x": "é"})]
    assert chat_prompt.stop_tokens == tuple(byte_level().encode("<|over|>"))


def test_a_schema_reaches_the_template_as_it_was_given(prompt):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"z": None, "a": 1}, "strict": None},
    }
    text, _ = prompt("{{ tools | tojson }}" + HERMES.partition("{% endfor %}")[2], [HI], [tool])
    assert text.startswith(
        '[{"type": "function", "function": {"name": "f", "parameters": {"z": null, "a": 1}}}]'
    )


def test_parts_and_the_developer_role_become_what_the_template_knows(prompt):
    message = {
        "role": "developer",
        "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
    }
    text, chat_prompt = prompt(PLAIN, [message])
    assert (text, chat_prompt.stop_tokens) == ("system:a\nb\n", ())
    assert prompt("{# developer #}" + PLAIN, [message])[0] == "developer:a\nb\n"
    only_parts = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert prompt(only_parts, [HI])[0] == "Hi"


@pytest.mark.parametrize(
    ("template", "options", "prefill"),
    [
        (HERMES, {"must_call": True}, '<tool_call>\n{"name": "'),
        (XML, {"must_call": "g"}, "<tool_call>\n<function=g>\n"),
        (
            XML,
            {"must_call": True, "variables": {"ponder": 1}},
            "<think>\n\n</think>\n\n<tool_call>\n<function",
        ),
    ],
    ids=["any", "named", "after reasoning"],
)
def test_a_required_call_is_started_for_the_model(prompt, template, options, prefill):
    text, chat_prompt = prompt(template, [HI], TOOLS, **options)
    assert text.endswith(f"assistant {prefill}")
    assert chat_prompt.reply_format.prefill.split() == prefill.split()


def test_an_image_takes_the_place_of_its_token(prompt):
    content = [picture(b"one"), {"type": "text", "text": "&"}, picture(b"two")]
    wrapped = HERMES.replace("<|picture|>", "<think><|picture|></think>").replace(
        "'<think>\n'", "''"
    )
    text, chat_prompt = prompt(wrapped, [{"role": "user", "content": content}])
    assert text == "<|turn|>user <think></think>&<think></think><|over|><|turn|>assistant "
    assert chat_prompt.images == [Image(6, b"one"), Image(9, b"two")]


@pytest.mark.parametrize(
    ("template", "messages", "options", "complaint"),
    [
        (None, [HI], {}, "has no chat template"),
        (PLAIN, [HI], {"tools": TOOLS}, "does not show tools"),
        (
            HERMES.replace("tool_call>", "invoke>"),
            [HI],
            {"tools": TOOLS},
            "in no format that is known. Describe its format in a response template",
        ),
        (PLAIN, [HI, CALLING], {}, "messages.1: .* does not show tool_calls"),
        (PLAIN, [HI, RESULT], {}, "messages.1: .* does not show tool results"),
        (PLAIN, [{"role": "user", "content": [picture(b"x")]}], {}, "no place for an image_url"),
        (
            HERMES,
            [{"role": "user", "content": [picture(b"x")]}, HI | {"content": "<|picture|>"}],
            {},
            "2 image tokens",
        ),
        (HERMES, [HI], {"variables": {"pondre": True}}, "no variable 'pondre'"),
        (HERMES, [HI], {"variables": {"messages": []}}, "'messages' cannot be set"),
        (
            "{# chat_template #}" + HERMES,
            [HI],
            {"variables": {"chat_template": "x"}},
            "cannot be set",
        ),
        (HERMES, [HI], {"must_call": True}, "there are no tools"),
        (HERMES, [HI], {"tools": TOOLS, "must_call": "h"}, "'h', which is not among the tools"),
        ("{{ raise_exception('Roles must alternate') }}", [HI], {}, "Roles must alternate"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_the_template_would_drop_is_refused(prompt, template, messages, options, complaint):
    with pytest.raises(UserError, match=complaint):
        prompt(template, messages, **options)
