"""Small dummy conversations, and a renderer that shows what a chat template makes of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.chat.introspection.input_form import HERMES_CALL_START, CallsForm, InputForm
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
CALL_MESSAGE: dict[str, Any] = {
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

    Callers give each message's content as a string, and a call's arguments as an object. The
    renderer converts them to the `form` that the template reads.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.form = InputForm()
        if MARK not in self.render(MARKED_QUESTION):
            as_parts = InputForm(content_parts=True).convert(MARKED_QUESTION)
            self.form = InputForm(content_parts=MARK in self.render(as_parts))
        self.form = dataclasses.replace(self.form, calls=self._find_calls_form())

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
        try:
            return self.tokenizer.render_chat(
                [self.form.convert(message) for message in messages],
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

    def _find_calls_form(self) -> CallsForm:
        """Returns the form in which the template shows a call, or the usual one if none helps."""
        if MARK in self.render(QUESTION, CALL_MESSAGE, tools=[TOOL]):
            return "objects"
        with_json_arguments = InputForm(calls="json_arguments").convert(CALL_MESSAGE)
        if MARK in self.render(QUESTION, with_json_arguments, tools=[TOOL]):
            return "json_arguments"
        # SmolLM3's template asks the model for Hermes JSON, and leaves it to us to write it back.
        instructions = self.render(QUESTION, tools=[TOOL])
        asks_for_hermes = HERMES_CALL_START in instructions and '"arguments"' in instructions
        return "in_text" if asks_for_hermes else "objects"


def before_mark(text: str) -> str:
    """Returns the text before the first `MARK`, or all of it if there is none."""
    return text.partition(MARK)[0]


def after_mark(text: str) -> str:
    """Returns the text after the first `MARK`, or "" if there is none."""
    return text.partition(MARK)[2]
