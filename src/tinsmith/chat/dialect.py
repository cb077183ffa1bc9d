"""Finds out what a chat template can do, by giving it small conversations and reading what it makes of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.chat.reply import END_THINK, THINK
from tinsmith.chat.tool_calls import CLOSE, FORMATS, OPEN, CallFormat, ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

_MARK = "zqprobe"
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hello"}
_CALL = ToolCall("look_up", {"word": _MARK})
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": ["word"]}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": "Finds a word.", "parameters": _SCHEMA}}
_CALL_ID = "a1b2c3d4e"  # some templates insist on nine letters and digits


@dataclass(frozen=True)
class Dialect:
    words: frozenset[str]  # those of its source, which include the variables and roles that it knows
    reasons: bool
    needs_parts: bool  # it reads content only as a list
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    calls: CallFormat | None
    end_of_turn: int | None
    image_token: int | None


def find_dialect(tokenizer: Tokenizer) -> Dialect:
    def as_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
        content = message["content"]
        return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message

    def render(*messages: Mapping[str, Any], tools: Sequence[Mapping[str, Any]] = ()) -> str:
        try:
            return tokenizer.render_chat(
                [*map(as_parts, messages)] if needs_parts else messages, tools=tools, open_turn=False
            )
        except UserError:
            return ""

    def markers(text: str) -> list[int]:
        return [token for token in tokenizer.encode(text) if tokenizer.is_marker(token)]

    needs_parts = False
    marked = {"role": "user", "content": _MARK}
    needs_parts = _MARK not in render(marked) and _MARK in render(as_parts(marked))

    call = {"id": _CALL_ID, "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": _CALL_ID, "name": _CALL.name, "content": f"{_MARK}result"}
    exchange = render(_QUESTION, calling, result, tools=[_TOOL])

    after_reply = render(_QUESTION, {"role": "assistant", "content": _MARK}).partition(_MARK)[2]
    ending = next((token for token in tokenizer.encode(after_reply) if tokenizer.token_bytes(token).strip()), None)

    # Where a template puts tokens on both sides of an image, the middle one stands for the image itself.
    plain = markers(render(_QUESTION))
    pictured = render({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]})
    image = [token for token in markers(pictured) if token not in plain]

    source = tokenizer.chat_template
    return Dialect(
        words=frozenset(re.findall(r"\w+", source)),
        reasons=THINK in source or END_THINK in source,
        needs_parts=needs_parts,
        shows_tools=_CALL.name in render(_QUESTION, tools=[_TOOL]),
        shows_calls=_MARK in exchange.replace(f"{_MARK}result", ""),
        shows_results=f"{_MARK}result" in exchange,
        calls=next((form for form in FORMATS if _reads_the_call(form, exchange)), None),
        end_of_turn=ending if ending is not None and tokenizer.is_marker(ending) else None,
        image_token=image[len(image) // 2] if image else None,
    )


def shows_role(tokenizer: Tokenizer, role: str) -> bool:
    """Many templates pass over a role that they do not know."""
    return _MARK in tokenizer.render_chat([_QUESTION, _ANSWER, {"role": role, "content": _MARK}])


def _reads_the_call(form: CallFormat, exchange: str) -> bool:
    try:
        return form.parse(exchange.rpartition(OPEN)[2].partition(CLOSE)[0], {_CALL.name: _SCHEMA}) == _CALL
    except ValueError:
        return False
