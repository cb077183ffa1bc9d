"""Finds what a chat template leaves out of a conversation.

Templates trim, quote and rewrite texts, so looking for the texts themselves proves nothing. A conversation of the same
shape is rendered instead, with a distinct mark for each text. Most conversations share a few shapes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tinsmith.chat.introspection import dummy_chats

_MAX_SHAPES = 4096


class MessageShape(NamedTuple):
    role: str
    has_text: bool
    calls: int
    answers: (
        tuple[int, int] | None
    )  # for a result, the place of its call: a message, and a call within that


class Omission(NamedTuple):
    message: int | None  # None for a tool's schema
    what: str


class OmissionFinder:
    """Remembers what one template leaves out of each shape of conversation. Threads may share one."""

    def __init__(self, prober: dummy_chats.Prober) -> None:
        self._prober = prober
        self._found: dict[int, list[Omission]] = {}  # by a hash, since a shape may be large

    def find(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: int,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> list[Omission]:
        """Returns what is left out of these messages, as the template gets them, and of so many tools."""
        shapes = _shapes_of(messages)
        key = hash((shapes, tools, repr(variables), add_generation_prompt))
        found = self._found.get(key)
        if found is None:
            found = _render_shape(self._prober, shapes, tools, variables, add_generation_prompt)
            if len(self._found) >= _MAX_SHAPES:
                self._found.clear()
            self._found[key] = found
        return found


def _shapes_of(messages: Sequence[Mapping[str, Any]]) -> tuple[MessageShape, ...]:
    shapes = []
    call_places: dict[str | None, tuple[int, int]] = {}
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        for number, call in enumerate(calls):
            call_places[call.get("id")] = (index, number)
        content = message["content"]
        texts = (
            [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        )
        has_text = any(text and not text.isspace() for text in texts)
        answers = (
            call_places.get(message.get("tool_call_id")) if message["role"] == "tool" else None
        )
        shapes.append(MessageShape(message["role"], has_text, len(calls), answers))
    return tuple(shapes)


def _render_shape(
    prober: dummy_chats.Prober,
    shapes: Sequence[MessageShape],
    tools: int,
    variables: Mapping[str, Any],
    add_generation_prompt: bool,
) -> list[Omission]:
    expected: dict[str, Omission] = {}

    def mark(message: int | None, what: str) -> str:
        text = f"{dummy_chats.MARK}{len(expected)}x"
        expected[text] = Omission(message, what)
        return text

    messages = []
    for index, shape in enumerate(shapes):
        content = mark(index, _describe_text(shape)) if shape.has_text else ""
        message: dict[str, Any] = {"role": shape.role, "content": content}
        for number in range(shape.calls):
            function = {
                "name": dummy_chats.CALL.name,
                "arguments": {"word": mark(index, f"its tool_calls.{number}")},
            }
            call = {"id": _call_id(index, number), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if shape.role == "tool":
            message |= {
                "name": dummy_chats.CALL.name,
                "tool_call_id": _call_id(*shape.answers or (index, 0)),
            }
        messages.append(message)
    names = [mark(None, f"tools.{number} in this conversation") for number in range(tools)]
    functions = [
        {"name": name, "description": "Any.", "parameters": dummy_chats.SCHEMA} for name in names
    ]
    schemas = [{"type": "function", "function": function} for function in functions]

    text = prober.render_if_accepted(
        *messages, tools=schemas, variables=variables, add_generation_prompt=add_generation_prompt
    )
    if text is None:
        return []  # the template accepts only real texts, so nothing can be learned
    shown = {
        dummy_chats.MARK + piece.partition("x")[0] + "x"
        for piece in text.split(dummy_chats.MARK)[1:]
    }
    return [omission for text, omission in expected.items() if text not in shown]


def _describe_text(shape: MessageShape) -> str:
    if shape.calls:
        return "its content beside its tool_calls"
    return f"the role {shape.role[:80]!r} in this place"


def _call_id(message: int, number: int) -> str:
    return f"{message:06d}{number:03d}"
