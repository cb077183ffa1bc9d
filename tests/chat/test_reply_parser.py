"""A reply is split into reasoning, content and tool calls, however its text arrives."""

import itertools
import random

import pytest

from tinsmith.chat.reply_parser import BrokenCall, Content, Reasoning, ReplyFormat, ReplyParser
from tinsmith.chat.response_template import builtin_templates
from tinsmith.chat.tool_calls import ToolCall

HERMES = builtin_templates()["hermes"]
XML = builtin_templates()["qwen3_coder"]
FULL = ReplyFormat(HERMES)
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
F = ToolCall("f", {"x": 1})


def parse(pushes, reply_format=FULL, reason="stop"):
    """Pushes each text, and returns the parts with neighbouring pieces of text joined."""
    parser = ReplyParser(reply_format)
    parts = [part for text in pushes for part in parser.push(text)] + parser.push("", reason)
    joined = []
    for part in parts:
        continues = (
            joined and isinstance(part, Content | Reasoning) and type(part) is type(joined[-1])
        )
        joined.append(type(part)(joined.pop().text + part.text) if continues else part)
    return joined


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a < b <tool \n", [Content(" a < b <tool \n")]),
        ("\n", [Content("\n")]),
        (f"Sure.\n{CALL}\n{CALL}\n", [Content("Sure."), F, F]),
        (f"{CALL} Done.", [F, Content(" Done.")]),
        (CALL.removesuffix("</tool_call>"), [F]),
        ("\n<think>\nHm, so.\n</think>\n\nYes. ", [Reasoning("Hm, so."), Content("Yes. ")]),
        (f"<think>\n\n</think>\n\n{CALL}", [F]),
        (f"<think>{CALL}</think>No.", [Reasoning(CALL), Content("No.")]),
        ("<think>Not done </th", [Reasoning("Not done </th")]),
        ("Say <think>a</think>", [Content("Say <think>a</think>")]),
        ("<thin", [Content("<thin")]),
    ],
)
def test_a_reply_is_split_alike_whole_and_letter_by_letter(text, expected):
    assert parse([text]) == parse(text) == expected


def test_how_a_reply_is_cut_changes_nothing():
    rng = random.Random(0)
    words = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        CALL,
        "<",
        "<t",
        "</t",
        " ",
        "\n",
        "a",
    ]
    for _ in range(2000):
        text = "".join(rng.choices(words, k=rng.randint(0, 8)))
        reason = rng.choice(["stop", "length"])
        cuts = sorted(rng.choices(range(len(text) + 1), k=6))
        pushes = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        assert parse(pushes, reason=reason) == parse([text], reason=reason)


def test_markup_that_is_not_looked_for_is_content():
    text = f"<think>a</think> {CALL} "
    assert parse(text, ReplyFormat()) == [Content(text)]


def test_content_is_given_out_at_once_but_markup_never():
    parser = ReplyParser(FULL)
    pushes = ["Hi", " <tool", "_call>{", '"name": "f"}</tool_c', "all>"]
    assert [parser.push(text) for text in pushes] == [
        [Content("Hi")],
        [],
        [],
        [],
        [ToolCall("f", {})],
    ]


def test_the_prompt_may_have_opened_the_reply():
    assert parse("Hm.</think>Yes", ReplyFormat(HERMES, prefill="<think>")) == [
        Reasoning("Hm."),
        Content("Yes"),
    ]
    reply_format = ReplyFormat(HERMES, prefill='<tool_call>\n{"name": "f", "arguments":')
    assert parse(' {"x": 1}}\n</tool_call>', reply_format) == [F]


def test_an_unknown_tool_a_malformed_call_and_one_cut_short_can_be_told_apart():
    text = (
        '<tool_call>{"name": "shell"}</tool_call>\n<tool_call>{"name": f}</tool_call>\n'
        '<tool_call>{"name": "f"}'
    )
    unknown, malformed, cut_short = parse(text, reason="length")
    assert unknown == ToolCall("shell", {})
    assert (malformed.kind, malformed.text) == ("malformed", '\n<tool_call>{"name": f}</tool_call>')
    assert (cut_short.kind, cut_short.text) == ("cut_short", '\n<tool_call>{"name": "f"}')


@pytest.mark.parametrize(
    ("template", "body", "problem"),
    [
        (HERMES, "", "invalid JSON"),
        (HERMES, "[" * 5000, "invalid JSON"),
        (HERMES, '{"name": "f", "arguments": {"x": NaN}}', "invalid JSON"),
        (HERMES, '{"name": "f", "arguments": {"x": "\\ud800"}}', "invalid JSON"),
        (HERMES, '{"arguments": {}}', '"name"'),
        (HERMES, '{"name": "f", "arguments": [1]}', '"arguments"'),
        (HERMES, '{"name": "f", "args": {"x": 1}}', '"args"'),
        (XML, "<function=f><parameter=x>1</parameter>", "closing tag"),
        (XML, "<function=f><parameter=x>1</function>", 'from "<parameter=x>1</f'),
        (XML, "<function f></function>", "a tool's name"),
        (
            XML,
            "<function=f><parameter=x>1\n<parameter=y>2</parameter></function>",
            'from "<parameter=x>1',
        ),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_a_malformed_call_says_what_is_wrong(template, body, problem):
    text = f"<tool_call>{body}</tool_call>"
    (broken,) = parse([text], ReplyFormat(template))
    assert broken == BrokenCall(text, "malformed", broken.problem)
    assert problem in broken.problem


def test_json_arguments_may_be_quoted_or_hold_a_line_break():
    assert parse(['<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}']) == [F]
    with_break = '<tool_call>{"name": "f", "arguments": {"x": "a\nb"}}'
    assert parse([with_break]) == [ToolCall("f", {"x": "a\nb"})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "  a </parameter> </function>\n", "  a </parameter> </function>\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "12.0", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "12", 12),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "array"}, "[1, 'a', None]", [1, "a", None]),
        ({"type": "array"}, "[1, a]", "[1, a]"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/properties/x"}, "7", 7),
        (True, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_xml_argument_takes_its_type_from_the_schema(schema, text, value):
    schemas = {"f": {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}}}
    body = (
        f"\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n<parameter=y>\nz\n</parameter>\n"
        "</function>\n"
    )
    calls = parse([f"<tool_call>{body}</tool_call>"], ReplyFormat(XML, schemas))
    assert repr(calls) == repr([ToolCall("f", {"x": value, "y": "z"})])
