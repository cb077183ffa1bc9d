"""Schemas from signatures, and what the model is told of each kind of call."""

import asyncio
import functools
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from tests.rollout.scripted import row
from tinsmith.agents.tools.tool import Tool, Toolbox, ToolContext, ToolError, call_metrics
from tinsmith.chat.reply_parser import Content
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.sandbox.base import SandboxError


def answers(function, *arguments, context=None, **settings):
    tool = Tool(function)
    parts = [Content("so"), *(ToolCall(tool.name, each) for each in arguments)]
    messages = asyncio.run(
        Toolbox([tool], **settings).run_calls(parts, context or ToolContext(row()))
    )
    assert all(message["role"] == "tool" for message in messages)
    return [message["content"] for message in messages]


def weather(
    city: str,
    context: ToolContext,
    days: Annotated[int, pydantic.Field(ge=1, description="How far ahead.")] = 1,
    *,
    schema: "Literal['C', 'F']" = "C",
):
    """The forecast.

    Args:
        city (str): Its name,
            in English.
        schema: The unit.

    Returns:
        Degrees.
    """
    context.state["asked"] = context.state.get("asked", 0) + 1
    return {
        "city": city,
        "days": days,
        "unit": schema,
        "asked": context.state["asked"],
        **context.row.extras,
    }


def test_the_schema_comes_from_the_signature_and_the_docstring():
    properties = {
        "city": {"type": "string", "description": "Its name, in English."},
        "days": {"type": "integer", "minimum": 1, "default": 1, "description": "How far ahead."},
        "schema": {
            "type": "string",
            "enum": ["C", "F"],
            "default": "C",
            "description": "The unit.",
        },
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "weather", "description": "The forecast.", "parameters": parameters}
    assert Tool(weather).schema == {"type": "function", "function": function}


def test_an_async_partial_with_a_sphinx_docstring_and_a_model_for_an_argument():
    class Point(pydantic.BaseModel):
        x: int

    async def scale(point: Point, by):
        """Scales.

        :param point: Where.
        """
        return Point(x=point.x * by)

    tripled = functools.partial(scale, by=3)
    properties = Tool(tripled).schema["function"]["parameters"]["properties"]
    assert properties == {"point": {"$ref": "#/$defs/Point", "description": "Where."}}
    assert answers(tripled, {"point": {"x": 2}}) == ['{"x": 6}']


def test_a_tool_gets_the_row_and_keeps_state_and_is_not_run_on_arguments_that_do_not_fit():
    context = ToolContext(row(sky="grey"))
    first, wrong, second = answers(
        weather,
        {"city": "Köln"},
        {"days": 0, "context": 1},
        {"city": "Rome", "days": "2"},
        context=context,
    )
    assert first == '{"city": "Köln", "days": 1, "unit": "C", "asked": 1, "sky": "grey"}'
    assert second == '{"city": "Rome", "days": 2, "unit": "C", "asked": 2, "sky": "grey"}'
    for problem in (
        "city: Field required",
        "days: Input should be greater than or equal to 1",
        "context: Extra",
    ):
        assert problem in wrong
    assert call_metrics(context) == {"tool_calls": 3, "tool_errors": 1}


@pytest.mark.parametrize(
    "hint", [ToolContext | None, Annotated[ToolContext, "ours"], Annotated[ToolContext | None, 1]]
)
def test_the_context_is_given_and_hidden_however_its_type_is_wrapped(hint):
    def sky(context: hint = None):
        return context.row.extras["sky"]

    assert Tool(sky).schema["function"]["parameters"]["properties"] == {}
    assert answers(sky, {}, context=ToolContext(row(sky="grey"))) == ["grey"]


def test_arrays_are_shown_as_numbers():
    def measure():
        return {"all": np.arange(3), "count": np.int64(3), "other": range}

    assert answers(measure, {}) == [
        """{"all": [0, 1, 2], "count": 3, "other": "<class 'range'>"}"""
    ]


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "shown"),
    [(KeyError("k"), "Error: KeyError: 'k'"), (ToolError("no such city"), "Error: no such city")],
)
def test_the_model_is_shown_what_a_tool_raises(error, shown):
    assert answers(raising(error), {}) == [shown]


@pytest.mark.parametrize("fault", [SandboxError, GraderError])
def test_a_fault_of_what_a_tool_stands_on_is_not_the_models(fault):
    with pytest.raises(fault):
        answers(raising(fault("down")), {})


def test_long_output_keeps_its_ends_and_is_always_text_that_can_be_encoded():
    def echo(text: str):
        return text

    shown = answers(
        echo, {"text": "abcdefghij"}, {"text": "abcde"}, {"text": "\udc80"}, max_output=5
    )
    assert shown == ["abc\n[5 characters are left out]\nij", "abcde", "?"]


def untyped(x): ...
def starred(*x: int): ...
def opaque(x: asyncio.Lock): ...


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (untyped, "x has no type"),
        (starred, "given by name"),
        (opaque, "Lock"),
        (lambda: 1, "has no name"),
    ],
)
def test_a_function_with_no_schema_is_refused_by_name(function, cause):
    with pytest.raises(UserError, match=rf"agent\.tools: tests.* cannot be a tool: .*{cause}"):
        Tool(function)


def test_two_tools_cannot_share_a_name():
    with pytest.raises(UserError, match="two tools are called weather"):
        Toolbox([Tool(weather), Tool(weather)])
