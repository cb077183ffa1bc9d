"""Gives a chat template small conversations, from which we learn what it does."""

from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

MARK = "zqprobe"
SYSTEM = {"role": "system", "content": "Hello"}
QUESTION = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Hello"}
MARKED_QUESTION = {"role": "user", "content": MARK}
MARKED_ANSWER = {"role": "assistant", "content": MARK}

CALL = ToolCall("look_up", {"word": MARK})
SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "Any."}},
    "required": ["word"],
}
TOOL = {
    "type": "function",
    "function": {"name": CALL.name, "description": "Finds a word.", "parameters": SCHEMA},
}
_CALL_ID = "a1b2c3d4e"  # some templates insist on nine letters and digits
_PAST_CALL = {
    "id": _CALL_ID,
    "type": "function",
    "function": {"name": CALL.name, "arguments": CALL.arguments},
}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_PAST_CALL]}
RESULT_MARK = f"{MARK}result"
RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": CALL.name, "content": RESULT_MARK}


class Prober:
    """Renders messages whose content is a string, in whichever form the template reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.needs_parts = False
        self.needs_parts = MARK not in self.render(MARKED_QUESTION) and MARK in self.render(
            _as_parts(MARKED_QUESTION)
        )

    def render(self, *messages: Mapping[str, Any], **options: Any) -> str:
        """Returns the rendered conversation, or "" if the template refuses it."""
        return self.render_if_accepted(*messages, **options) or ""

    def render_if_accepted(
        self,
        *messages: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> str | None:
        given = [_as_parts(message) for message in messages] if self.needs_parts else messages
        try:
            return self.tokenizer.render_chat(
                given, tools=tools, variables=variables, add_generation_prompt=add_generation_prompt
            )
        except UserError:
            return None

    def added_tokens(self, text: str) -> list[int]:
        """Returns the ids of the added tokens in the text, in order."""
        return [
            token for token in self.tokenizer.encode(text) if self.tokenizer.is_added_token(token)
        ]


def _as_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message["content"]
    return (
        {**message, "content": [{"type": "text", "text": content}]}
        if isinstance(content, str)
        else message
    )
