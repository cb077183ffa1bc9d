"""Finds the messages, tool calls and tools that a chat template drops from a conversation.

Templates trim, quote and rewrite texts, so searching the output for the real texts proves nothing.
Instead a dummy conversation of the same shape is rendered, with a distinct mark for each text.
Most conversations share a few shapes, so the results are cached.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cachetools

from tinsmith.chat.call_ids import positional_call_id
from tinsmith.chat.introspection.dummy_chats import CALL, MARK, PARAMETERS, DummyRenderer

_MAX_CACHED_SHAPES = 4096
_MARK_END = "x"  # follows a mark's number, so that mark 1 is no prefix of mark 10


class _MessageShape(NamedTuple):
    """All that matters about a message for whether a template shows it."""

    role: str
    has_text: bool
    num_calls: int
    # For a tool result, the index of the message with its call, and of the call in that message.
    answered_call: tuple[int, int] | None


class DroppedContent(NamedTuple):
    """A piece of a conversation that the template does not show to the model."""

    message_index: int | None  # None for a tool's schema
    description: str


class DroppedContentFinder:
    """Finds what one template drops, once for each shape of conversation. It is thread-safe."""

    def __init__(self, renderer: DummyRenderer) -> None:
        self._renderer = renderer
        # The key is a hash, because a shape may be large.
        self._cache = cachetools.LRUCache[int, list[DroppedContent]](_MAX_CACHED_SHAPES)
        self._cache_lock = threading.Lock()

    def find(
        self,
        messages: Sequence[Mapping[str, Any]],
        num_tools: int,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> list[DroppedContent]:
        """Returns what is dropped of the tools and of `messages`, in the template's form."""
        shapes = _message_shapes(messages)
        key = hash((shapes, num_tools, repr(variables), add_generation_prompt))
        with self._cache_lock:
            dropped = self._cache.get(key)
        if dropped is None:
            dropped = self._render_shape(shapes, num_tools, variables, add_generation_prompt)
            with self._cache_lock:
                self._cache[key] = dropped
        return dropped

    def _render_shape(
        self,
        shapes: Sequence[_MessageShape],
        num_tools: int,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> list[DroppedContent]:
        chat = _MarkedChat()
        messages = [chat.message(index, shape) for index, shape in enumerate(shapes)]
        tools = [chat.tool(index) for index in range(num_tools)]
        text = self._renderer.try_render(
            *messages, tools=tools, variables=variables, add_generation_prompt=add_generation_prompt
        )
        if text is None:
            return []  # The template accepts only real texts, so nothing can be learned.
        return chat.missing_from(text)


class _MarkedChat:
    """Makes dummy messages and tools in which every text is a numbered mark."""

    def __init__(self) -> None:
        self._marked: list[DroppedContent] = []  # what each mark stands for, by its number

    def message(self, index: int, shape: _MessageShape) -> dict[str, Any]:
        """Returns a dummy message of this shape, for position `index` in the conversation."""
        content = self._new_mark(index, _describe_text(shape)) if shape.has_text else ""
        message: dict[str, Any] = {"role": shape.role, "content": content}
        if shape.num_calls:
            message["tool_calls"] = [self._call(index, each) for each in range(shape.num_calls)]
        if shape.role == "tool":
            answered_call = shape.answered_call or (index, 0)
            message["name"] = CALL.name
            message["tool_call_id"] = positional_call_id(*answered_call)
        return message

    def tool(self, index: int) -> dict[str, Any]:
        name = self._new_mark(None, f"tools.{index} in this conversation")
        function = {"name": name, "description": "Any.", "parameters": PARAMETERS}
        return {"type": "function", "function": function}

    def missing_from(self, text: str) -> list[DroppedContent]:
        """Returns what the marks that are not in the rendered text stand for."""
        shown = {piece.partition(_MARK_END)[0] for piece in text.split(MARK)[1:]}
        return [each for number, each in enumerate(self._marked) if str(number) not in shown]

    def _call(self, message_index: int, call_index: int) -> dict[str, Any]:
        mark = self._new_mark(message_index, f"its tool_calls.{call_index}")
        function = {"name": CALL.name, "arguments": {"word": mark}}
        call_id = positional_call_id(message_index, call_index)
        return {"id": call_id, "type": "function", "function": function}

    def _new_mark(self, message_index: int | None, description: str) -> str:
        number = len(self._marked)
        self._marked.append(DroppedContent(message_index, description))
        return f"{MARK}{number}{_MARK_END}"


def _message_shapes(messages: Sequence[Mapping[str, Any]]) -> tuple[_MessageShape, ...]:
    shapes = []
    calls_by_id: dict[str | None, tuple[int, int]] = {}
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        for call_index, call in enumerate(calls):
            calls_by_id[call.get("id")] = (index, call_index)
        content = message["content"]
        texts = (
            [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        )
        has_text = any(text and not text.isspace() for text in texts)
        is_result = message["role"] == "tool"
        answered_call = calls_by_id.get(message.get("tool_call_id")) if is_result else None
        shapes.append(_MessageShape(message["role"], has_text, len(calls), answered_call))
    return tuple(shapes)


def _describe_text(shape: _MessageShape) -> str:
    if shape.num_calls:
        return "its content beside its tool_calls"
    return f"the role {shape.role[:80]!r} in this place"
