"""Finds out what a chat template supports, from what it makes of dummy conversations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tinsmith.chat.call_ids import CallIds
from tinsmith.chat.introspection.delimiters import find_delimiters
from tinsmith.chat.introspection.dummy_chats import (
    CALL,
    CALL_MESSAGE,
    MARK,
    MARKED_ANSWER,
    MARKED_QUESTION,
    PARAMETERS,
    QUESTION,
    RESULT_MARK,
    RESULT_MESSAGE,
    TOOL,
    DummyRenderer,
    before_mark,
)
from tinsmith.chat.introspection.input_form import InputForm
from tinsmith.chat.introspection.reasoning_format import ReasoningFormat, find_reasoning_format
from tinsmith.chat.introspection.turn_ends import TurnEnds, find_turn_ends


@dataclass(frozen=True)
class TemplateInfo:
    """What a chat template supports, and the markup that it writes."""

    # Every word in the template's source, which includes the variables and roles that it knows.
    source_words: frozenset[str]
    # Where the template takes an assistant's reasoning, or None if it has no place for it.
    reasoning: ReasoningFormat | None
    form: InputForm
    has_developer_role: bool
    shows_tools: bool
    shows_tool_calls: bool
    shows_tool_results: bool
    takes_one_call: bool
    takes_empty_reply: bool
    # Whether the template rejects a user's message after another, or after a tool's result.
    needs_reply_before_user: bool
    # A call to show the model, if the template writes calls and leaves the tools to the system
    # message, as DeepSeek-V3's does. Otherwise it is empty.
    example_call: str
    call_ids: CallIds
    needs_descriptions: bool
    # The text of each token that separates turns and roles, by token id.
    delimiters: Mapping[int, str]
    # Text with a delimiter that the model writes before its answer, such as a channel's name.
    answer_header: str
    # White space that the template writes before an answer, and that the model writes itself.
    answer_space: str
    # The opener of a turn, if the template writes it between a result and a finished reply, and not
    # in the prompt for that reply. The model never writes it.
    reopener: str
    ends: TurnEnds
    image_token: int | None

    @property
    def end_of_turn(self) -> int | None:
        """The token that the template writes after an answer, if it writes one."""
        return self.ends.end_of_turn

    def strip_header_and_footer(self, answer: str) -> str:
        """Removes a sampled answer's header and footer, which the template writes itself."""
        return answer.removeprefix(self.answer_header).removesuffix(self.ends.answer_footer)


def inspect_template(renderer: DummyRenderer) -> TemplateInfo:
    """Renders dummy conversations with a chat template, and returns what they reveal about it."""
    source = renderer.tokenizer.chat_template
    source_words = frozenset(re.findall(r"\w+", source))
    delimiters = find_delimiters(renderer)
    reasoning = find_reasoning_format(renderer, delimiters.keys())

    before_answer = _text_before_answer(renderer)
    has_header = any(token in delimiters for token in renderer.added_tokens_in(before_answer))
    tool_chat = renderer.render(QUESTION, CALL_MESSAGE, RESULT_MESSAGE, tools=[TOOL])
    developer_chat = renderer.render({**MARKED_QUESTION, "role": "developer"}, QUESTION)
    shows_tools = CALL.name in renderer.render(QUESTION, tools=[TOOL])
    shows_tool_calls = MARK in tool_chat.replace(RESULT_MARK, "")
    ends = find_turn_ends(renderer, reasoning, delimiters.keys())
    return TemplateInfo(
        source_words=source_words,
        reasoning=reasoning,
        form=renderer.form,
        has_developer_role="developer" in source_words and MARK in developer_chat,
        shows_tools=shows_tools,
        shows_tool_calls=shows_tool_calls,
        shows_tool_results=RESULT_MARK in tool_chat,
        takes_one_call=_takes_one_call(renderer),
        takes_empty_reply=bool(renderer.render(QUESTION, {**MARKED_ANSWER, "content": ""})),
        needs_reply_before_user=_needs_reply_before_user(renderer),
        example_call=_example_call(renderer, ends) if shows_tool_calls and not shows_tools else "",
        call_ids=_find_call_ids(renderer),
        needs_descriptions=_needs_descriptions(renderer),
        delimiters=delimiters,
        answer_header=before_answer if has_header else "",
        answer_space=before_answer if before_answer.isspace() else "",
        reopener=_find_reopener(renderer),
        ends=ends,
        image_token=_find_image_token(renderer),
    )


def _text_before_answer(renderer: DummyRenderer) -> str:
    """Returns what the template writes between the generation prompt and an answer."""
    prompt = renderer.render(QUESTION, add_generation_prompt=True)
    before_answer = before_mark(renderer.render(QUESTION, MARKED_ANSWER))
    return before_answer.removeprefix(prompt) if before_answer.startswith(prompt) else ""


def _find_reopener(renderer: DummyRenderer) -> str:
    question = renderer.render(QUESTION)
    opener = renderer.render(QUESTION, add_generation_prompt=True).removeprefix(question)
    chat = (QUESTION, CALL_MESSAGE, RESULT_MESSAGE)
    prompt = renderer.render(*chat, add_generation_prompt=True)
    return opener if renderer.render(*chat, MARKED_ANSWER).startswith(prompt + opener) else ""


def _takes_one_call(renderer: DummyRenderer) -> bool:
    """Returns whether the template shows a message's first call, and drops or rejects a second."""
    (call,) = CALL_MESSAGE["tool_calls"]
    second_call = {**call, "id": call["id"][::-1]}
    two_calls = {**CALL_MESSAGE, "tool_calls": [call, second_call]}
    shows_one = MARK in renderer.render(QUESTION, CALL_MESSAGE, tools=[TOOL])
    return shows_one and renderer.render(QUESTION, two_calls, tools=[TOOL]).count(MARK) < 2


def _find_call_ids(renderer: DummyRenderer) -> CallIds:
    """Returns which ids the template should be given for calls."""
    (call,) = CALL_MESSAGE["tool_calls"]
    long_id = f"call_{call['id']}"
    with_long_id = {**CALL_MESSAGE, "tool_calls": [{**call, "id": long_id}]}
    text = renderer.try_render(QUESTION, with_long_id, tools=[TOOL])
    if text is None:
        return "short"
    without_id = {
        **CALL_MESSAGE,
        "tool_calls": [{"type": "function", "function": call["function"]}],
    }
    is_optional = renderer.try_render(QUESTION, without_id, tools=[TOOL]) is not None
    return "as_given" if long_id in text and is_optional else "any"


def _needs_descriptions(renderer: DummyRenderer) -> bool:
    """Returns whether the template fails on a tool that has no description."""
    tool = {**TOOL, "function": {"name": CALL.name, "parameters": PARAMETERS}}
    return renderer.try_render(QUESTION, tools=[tool]) is None


def _needs_reply_before_user(renderer: DummyRenderer) -> bool:
    after_user = renderer.render(QUESTION, QUESTION)
    after_result = renderer.render(QUESTION, CALL_MESSAGE, RESULT_MESSAGE, QUESTION, tools=[TOOL])
    return not (after_user and after_result)


def _example_call(renderer: DummyRenderer, ends: TurnEnds) -> str:
    """Returns a call with placeholders as the template writes it, without the end of the turn."""
    (call,) = CALL_MESSAGE["tool_calls"]
    function = {"name": "tool_name", "arguments": {"parameter": "value"}}
    text = renderer.render_calls({**CALL_MESSAGE, "tool_calls": [{**call, "function": function}]})
    return ends.up_to_stop(renderer.tokenizer, text).strip()


def _find_image_token(renderer: DummyRenderer) -> int | None:
    """Returns the token that stands for an image, or None if the template writes none."""
    content = [{"type": "image"}, {"type": "text", "text": "Hello"}]
    with_image = renderer.added_tokens_in(renderer.render({"role": "user", "content": content}))
    without_image = renderer.added_tokens_in(renderer.render(QUESTION))
    image_tokens = [token for token in with_image if token not in without_image]
    # If the template puts tokens on both sides of an image, the middle one is the image itself.
    return image_tokens[len(image_tokens) // 2] if image_tokens else None
