"""Small dummy conversations, and a renderer that shows what a chat template makes of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

# No template contains this word, so finding it in the output shows where a message's text went.
MARK = "zqprobe"
RESULT_MARK = f"{MARK}result"

SYSTEM = {"role": "system", "content": "Hello"}
QUESTION = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Hello"}
MARKED_QUESTION = {"role": "user", "content": MARK}
MARKED_ANSWER = {"role": "assistant", "content": MARK}

CALL = ToolCall("look_up", {"word": MARK})
PARAMETERS = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "Any."}},
    "required": ["word"],
}
TOOL = {
    "type": "function",
    "function": {"name": CALL.name, "description": "Finds a word.", "parameters": PARAMETERS},
}
_CALL_ID = "a1b2c3d4e"  # Some templates insist on nine letters and digits.
CALL_MESSAGE = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": _CALL_ID,
            "type": "function",
            "function": {"name": CALL.name, "arguments": CALL.arguments},
        }
    ],
}
RESULT_MESSAGE = {
    "role": "tool",
    "tool_call_id": _CALL_ID,
    "name": CALL.name,
    "content": RESULT_MARK,
}


class DummyRenderer:
    """Renders dummy messages with a tokenizer's chat template.

    Callers give each message's content as a string. If the template reads content only as a list
    of parts, the renderer converts it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.needs_content_parts = False
        if MARK not in self.render(MARKED_QUESTION):
            self.needs_content_parts = MARK in self.render(_with_content_parts(MARKED_QUESTION))

    def render(self, *messages: Mapping[str, Any], **options: Any) -> str:
        """Returns the rendered conversation, or "" if the template rejects it."""
        return self.try_render(*messages, **options) or ""

    def try_render(
        self,
        *messages: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> str | None:
        """Returns the rendered conversation, or None if the template rejects it."""
        if self.needs_content_parts:
            messages = tuple(map(_with_content_parts, messages))
        try:
            return self.tokenizer.render_chat(
                messages,
                tools=tools,
                variables=variables,
                add_generation_prompt=add_generation_prompt,
            )
        except UserError:
            return None

    def added_tokens_in(self, text: str) -> list[int]:
        """Returns the ids of the added tokens in the text, in order."""
        tokens = self.tokenizer.encode(text)
        return [token for token in tokens if self.tokenizer.is_added_token(token)]


def before_mark(text: str) -> str:
    """Returns the text before the first `MARK`, or all of it if there is none."""
    return text.partition(MARK)[0]


def after_mark(text: str) -> str:
    """Returns the text after the first `MARK`, or "" if there is none."""
    return text.partition(MARK)[2]


def _with_content_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message["content"]
    if not isinstance(content, str):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}
