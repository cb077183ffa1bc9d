"""Messages in other trainers' forms are read into OpenAI's, and a field that would be lost is
refused by name.
"""

import json

import pytest

from tests.data.sample_rows import HI, YO, examples, rows
from tinsmith.core.errors import UserError

SCHEMA = {
    "name": "weigh",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}},
}
FUNCTION = {"name": "weigh", "arguments": {"item": "ingot"}}
CALL = {"type": "function", "function": FUNCTION}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "9"}


def read(*messages, **keys):
    return examples([{"messages": [HI, *messages]}], **keys)[0]["messages"][1:]


@pytest.mark.parametrize(
    "name", ["weight", "loss", "train", "training", "trainable", "loss_mask", "step_loss_mask"]
)
@pytest.mark.parametrize("off", [False, 0, "false"])
def test_a_turn_marked_not_to_train_has_weight_0(name, off):
    skipped, _, kept = read({**YO, name: off}, {**HI, name: off}, {**YO, name: True})
    assert skipped == {**YO, "weight": 0}
    assert kept.get("weight", 1) == 1


def test_masked_means_the_opposite():
    assert read({**YO, "masked": True}, HI, {**YO, "masked": False}) == [
        {**YO, "weight": 0},
        HI,
        YO,
    ]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{**YO, "thinking": "hm"}], [{**YO, "reasoning_content": "hm"}]),
        (
            [{**YO, "reasoning": "hm", "reasoning_content": "hm"}],
            [{**YO, "reasoning_content": "hm"}],
        ),
        (
            [{"role": "assistant", "function_call": FUNCTION}, {**RESULT, "role": "function"}],
            [CALLING, RESULT],
        ),
        (
            [
                {"from": "function_call", "value": json.dumps(FUNCTION)},
                {"from": "observation", "value": 9},
            ],
            [CALLING, RESULT],
        ),
        (
            [{"from": "function_call", "value": json.dumps([FUNCTION] * 2)}],
            [{**CALLING, "tool_calls": [CALL] * 2}],
        ),
        (
            [YO, *[{"role": "tool_call", "content": FUNCTION}] * 2],
            [{**YO, "tool_calls": [CALL] * 2}],
        ),
        ([{"role": "assistant", "tool_calls": json.dumps([CALL])}], [CALLING]),
        ([{"role": "ai", "tool_calls": [{"name": "weigh", "args": {"item": "ingot"}}]}], [CALLING]),
        (
            [
                {
                    **CALLING,
                    "tool_calls": [{"name": "weigh", "arguments": json.dumps('{"item": "ingot"}')}],
                }
            ],
            [CALLING],
        ),
        (
            [CALLING, {"role": "tool", "content": {"kg": 9}}],
            [CALLING, {"role": "tool", "content": '{"kg": 9}'}],
        ),
        (
            [{"role": "model", "content": [{"type": "output_text", "value": "y"}, "o"]}],
            [
                {
                    "role": "assistant",
                    "content": [{"type": "text", "text": "y"}, {"type": "text", "text": "o"}],
                }
            ],
        ),
        (
            [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "hm"},
                        {
                            "type": "tool_use",
                            "id": "1",
                            "name": "weigh",
                            "input": {"item": "ingot"},
                        },
                    ],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "1", "content": "9"}],
                },
            ],
            [
                {**CALLING, "tool_calls": [{"id": "1", **CALL}], "reasoning_content": "hm"},
                {**RESULT, "tool_call_id": "1"},
            ],
        ),
    ],
)
def test_other_forms_of_messages(messages, expected):
    assert read(*messages) == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"functions": [SCHEMA]},
        {"functions": json.dumps([SCHEMA]), "tools": []},
        {"tools": [{"type": "function", **SCHEMA}]},
        {"tools": [json.dumps(SCHEMA)]},
        {"tools": [{"name": "weigh", "input_schema": SCHEMA["parameters"]}]},
        {"tools": [{"name": "weigh", "parameters": json.dumps(SCHEMA["parameters"])}]},
    ],
)
@pytest.mark.parametrize("load", [rows, examples])
def test_other_forms_of_tools(load, columns):
    assert load([{"prompt": "hi", "answer": "yo", **columns}])[0]["tools"] == [
        {"type": "function", "function": SCHEMA}
    ]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            {**YO, "mood": "glad"},
            r"has the field 'mood'.*message_fields.ignore = \[.mood.\].*to_template",
        ),
        ({**YO, "weight": 0.5}, "its 'weight' should be 0 or 1"),
        ({**YO, "weight": 1, "loss": False}, "'weight' and 'loss' disagree"),
        ({**HI, "train": True}, "only the assistant's messages are trained"),
        ({**YO, "thinking": "a", "reasoning": "b"}, "its 'thinking' and its 'reasoning' differ"),
        ({**HI, "images": ["a.png"]}, "the field 'images', and the trainer takes only text"),
        (
            {**HI, "content": [{"type": "image"}]},
            "a part with 'image', and the trainer takes only text$",
        ),
        (
            {**HI, "content": [{"type": "input_audio", "input_audio": {}}]},
            "'input_audio', and the trainer takes only",
        ),
        (
            {**YO, "content": [{"type": "text", "text": "a", "weight": 0}]},
            "has the field 'weight', which is not read",
        ),
        (
            {**YO, "tool_calls": [{"name": "f", "arguments": "[1]"}]},
            "call of 'f' should be a JSON object",
        ),
        (
            {**YO, "tool_calls": [{"function": {"arguments": {}}}]},
            "messages.1.tool_calls.0.function: it has no 'name'",
        ),
        ({**YO, "name": 7}, "messages.1.name: it should be text, not 7"),
        ({**YO, "thinking": "\ud83d"}, "half of a character"),
    ],
)
def test_what_the_trainer_could_not_use_is_refused_in_plain_words(message, cause):
    with pytest.raises(UserError, match=f"row 1 of the list: .*{cause}"):
        read(message)


def test_the_source_passes_a_field_on_or_ignores_it():
    fields = {"to_template": ["channel"], "ignore": ["id", "thinking"]}
    assert read({**YO, "channel": "final", "id": 1, "thinking": "hm"}, message_fields=fields) == [
        {**YO, "channel": "final"}
    ]
    with pytest.raises(UserError, match="has the field 'id'"):
        rows([{"prompt": [{**HI, "id": 1}]}])
