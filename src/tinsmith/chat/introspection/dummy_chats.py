"""Small dummy conversations, and a renderer that shows what a chat template makes of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.chat.detokenize import shared_start
from tinsmith.chat.introspection.input_form import (
    HERMES_CALL_START,
    CallsForm,
    InputForm,
    with_system_in_last_question,
)
from tinsmith.chat.introspection.preamble import PreambleFormat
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

_INSTRUCTION = "zqinstruction"
_PREAMBLE = "zqpreamble"
_HARMONY_REASONING = "<|channel|>analysis<|message|>"
_HARMONY_PREAMBLE = ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant")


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
        self.form = dataclasses.replace(self.form, preamble=self._find_preamble_format())
        self.form = dataclasses.replace(self.form, system_in_last_question=self._loses_system())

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
            return self.form.render(
                self.tokenizer,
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

    def leading_added_token(self, text: str) -> int | None:
        """Returns the added token that the text begins with, or None if it begins otherwise."""
        added_tokens = self.tokenizer.added_tokens
        first_tokens = self.added_tokens_in(text)[:1]
        leading = [token for token in first_tokens if text.startswith(added_tokens[token].text)]
        return leading[0] if leading else None

    def render_calls(self, message: Mapping[str, Any]) -> str:
        """Returns the text of a message with calls, from where an answer would begin."""
        answered = self.render(QUESTION, MARKED_ANSWER, tools=[TOOL])
        called = self.render(QUESTION, message, tools=[TOOL])
        return called.removeprefix(shared_start(answered, called))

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

    def _find_preamble_format(self) -> PreambleFormat | None:
        """Returns how to write the text before a call, or None if that is left to the template."""
        with_preamble = {**CALL_MESSAGE, "content": _PREAMBLE}
        chat = self.render(QUESTION, with_preamble, RESULT_MESSAGE, tools=[TOOL])
        opener, has_call, _ = self.render_calls(CALL_MESSAGE).partition(CALL.name)
        if not has_call or RESULT_MARK not in chat:
            return None
        if _HARMONY_REASONING + _PREAMBLE in chat:
            return PreambleFormat(opener, *_HARMONY_PREAMBLE)
        if _PREAMBLE in chat.partition(RESULT_MARK)[0]:
            return None
        # Only a token of its own tells a call from the text before it. Llama's calls have none.
        if self.leading_added_token(opener) is None:
            return None
        has_space = before_mark(self.render(QUESTION, MARKED_ANSWER)).endswith(" ")
        return PreambleFormat(opener, before=" " if has_space else "")

    def _loses_system(self) -> bool:
        """Returns whether the system message is part of the question until a result follows."""
        chat = [{**SYSTEM, "content": _INSTRUCTION}, QUESTION]
        with_result = self.render(*chat, CALL_MESSAGE, RESULT_MESSAGE, tools=[TOOL])
        if not with_result or _INSTRUCTION in with_result:
            return False
        return self.render(*chat) == self.render(*with_system_in_last_question(chat))


def before_mark(text: str) -> str:
    """Returns the text before the first `MARK`, or all of it if there is none."""
    return text.partition(MARK)[0]


def after_mark(text: str) -> str:
    """Returns the text after the first `MARK`, or "" if there is none."""
    return text.partition(MARK)[2]
