"""Turns a conversation into a prompt, and refuses whatever the chat template would drop."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cachetools

from tinsmith.chat.detokenize import any_of_pattern
from tinsmith.chat.escaping import Escaper, RenderedText
from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.introspection.dropped_content import DroppedContentFinder
from tinsmith.chat.introspection.reply_syntax import find_reply_syntax
from tinsmith.chat.introspection.template_info import inspect_template
from tinsmith.chat.length_check import (
    TooLongError,
    check_length,
    max_unchecked_bytes,
    overflowing_prefix_length,
)
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.chat.pretemplated import PretemplatedDetector, check_templated, is_templated
from tinsmith.chat.reply_parser import ReplyFormat
from tinsmith.chat.template_input import (
    map_strings,
    template_messages,
    template_tools,
    with_tools_described,
)
from tinsmith.core.errors import UserError
from tinsmith.core.images import Image
from tinsmith.core.protocols import Tokenizer

_TEMPLATE_OPTIONS = (
    "--chat-template for a server, chat_template in a run's config; chatml is built in"
)
_USE_ANOTHER_TEMPLATE = f"Name a Jinja file that does ({_TEMPLATE_OPTIONS})"
_USE_RESPONSE_TEMPLATE = (
    "Describe its format in a response template "
    "(--response-template for a server, response_template in a run's config)"
)
_DUMMY_QUESTION = Message.model_validate(dummy_chats.QUESTION)
_DUMMY_ANSWER = Message.model_validate(dummy_chats.MARKED_ANSWER)


@dataclass(frozen=True)
class ChatPrompt:
    """An encoded conversation, with what is needed to stop and to parse the reply to it."""

    tokens: list[int]
    images: Sequence[Image]
    # The tokens that end a turn in the template, which a model's config does not always list.
    stop_tokens: tuple[int, ...]
    reply_format: ReplyFormat


class ChatTemplate:
    """A tokenizer's chat template, together with the checks and the escaping around it.

    It is thread-safe. Creating one and rendering are both slow, so keep them off an event loop.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        renderer = dummy_chats.DummyRenderer(tokenizer)
        self.info = inspect_template(renderer)
        self.reply_syntax = find_reply_syntax(renderer, self.info)
        self.escaper = Escaper(tokenizer, self.info.delimiters)
        self.pretemplated_detector = PretemplatedDetector(renderer, self.info.delimiters.values())
        self.stop_tokens = self.info.ends.stop_tokens
        stop_texts = [tokenizer.added_tokens[token].text for token in self.stop_tokens]
        self._stop_pattern = re.compile(any_of_pattern(stop_texts))
        self._dropped_content = DroppedContentFinder(renderer)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        *,
        must_call: bool | str = False,
        variables: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
    ) -> ChatPrompt:
        """Renders and encodes a client's request.

        The `variables` come from the client too, so delimiters in them are escaped like those in
        messages. `must_call` forces a tool call, as in `tool_call_prefill`.
        """
        variables = {
            name: map_strings(value, self.escaper.escape)
            for name, value in (variables or {}).items()
        }
        rendered = self.render(messages, tools, variables=variables, max_tokens=max_tokens)
        call_prefill = self.tool_call_prefill(rendered.text, tools, must_call)
        prefill = self.reasoning_prefill(rendered.text) + call_prefill.text
        tokens = self.escaper.encode(rendered + call_prefill)
        image_files = [file for message in messages for file in message.images]
        tokens, images = self._extract_images(tokens, image_files)
        return ChatPrompt(tokens, images, self.stop_tokens, self.reply_format(tools, prefill))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        *,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        max_tokens: int | None = None,
        already_shown: Collection[int] = (),
    ) -> RenderedText:
        """Renders a conversation as text.

        Raises `TooLongError` if the text surely has more than `max_tokens` tokens. Raises
        `UserError` if the template drops a tool or any part of a message, except of the messages
        whose indices are in `already_shown`.
        """
        variables = variables or {}
        if max_tokens is not None and len(messages) + len(tools) > max_tokens:
            raise TooLongError(max_tokens)
        if any(map(is_templated, messages)):
            check_templated(messages, tools)
            return self._continue_templated(messages, variables, max_tokens)

        self._check_messages(messages, tools)
        self.check_variables(variables)
        inputs = template_messages(with_tools_described(messages, tools, self.info), self.info)
        schemas = template_tools(tools, self.info)
        if max_tokens is not None:
            self._check_length_early(inputs, schemas, variables, add_generation_prompt, max_tokens)
        rendered = self._render_escaped(inputs, schemas, variables, add_generation_prompt)
        check_length(self._tokenizer, rendered.text, max_tokens)

        num_tools = len(tools) if self.info.shows_tools else 0
        dropped = self._dropped_content.find(inputs, num_tools, variables, add_generation_prompt)
        num_added = len(inputs) - len(messages)  # a system message that describes the tools
        for input_index, description in dropped:
            if input_index is None or input_index < num_added:
                raise _not_shown_error("tools", description)
            if input_index - num_added not in already_shown:
                raise _not_shown_error(f"messages.{input_index - num_added}", description)
        return rendered

    def reasoning_prefill(self, prompt: str) -> str:
        """Returns the opener of reasoning, such as `<think>`, that a prompt ends with, or ""."""
        template = self.reply_syntax.without_tools
        return template.opened_reasoning(prompt) if template else ""

    def end_of_reasoning(self) -> str:
        """Returns the text that closes open reasoning, with the chat template's own whitespace."""
        template = self.reply_syntax.without_tools
        assert template
        written = self.info.reasoning.after if self.info.reasoning else ""
        return written if template.closes_reasoning(written) else template.reasoning_closer

    def tool_call_prefill(
        self, prompt: str, tools: Sequence[ToolSchema], must_call: bool | str
    ) -> RenderedText:
        """Returns the text to append to a prompt so that the reply is a tool call.

        `must_call` is the name of the tool to call, True for any tool, or False to force nothing.
        """
        schemas = self.reply_format(tools).schemas
        if not must_call:
            return RenderedText("")
        if not schemas:
            raise UserError("tool_choice asks for a call, but there are no tools")
        if isinstance(must_call, str) and must_call not in schemas:
            raise UserError(f"tool_choice names {must_call[:80]!r}, which is not among the tools")
        markup = self.reply_syntax.call_markup
        if isinstance(must_call, str) or len(schemas) == 1:
            name = must_call if isinstance(must_call, str) else next(iter(schemas))
            has_arguments = bool(schemas[name].get("required"))
            start = markup.prefill(self.escaper.escape(name), has_arguments=has_arguments)
        else:
            start = markup.prefill(None)
        if not start:
            raise UserError(
                "tool_choice: this model's chat template shows no text that begins only such a "
                'call, so it cannot be forced. Use "auto"'
            )
        end_of_reasoning = self.end_of_reasoning() if self.reasoning_prefill(prompt) else ""
        return self.escaper.unescape(end_of_reasoning + start)

    def reply_format(self, tools: Sequence[ToolSchema], prefill: str = "") -> ReplyFormat:
        """Returns how to parse a reply, or raises `UserError` if its calls could not be parsed."""
        syntax = self.reply_syntax
        if tools and not syntax.reads_calls:
            raise UserError(
                "tools: this model's chat template writes calls in no format that is known. "
                f"{_USE_RESPONSE_TEMPLATE}"
            )
        schemas = {tool.function.name: tool.function.parameters for tool in tools}
        template = syntax.with_tools if tools else syntax.without_tools
        return ReplyFormat(template, schemas, prefill, syntax.special_markers)

    def find_end_of_turn(self, rendered: RenderedText, start: int) -> int | None:
        """Returns the offset of the first stop token that the template wrote from `start` on."""
        escaped = frozenset(rendered.escaped)
        matches = self._stop_pattern.finditer(rendered.text, start)
        return next((match.start() for match in matches if match.start() not in escaped), None)

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """Raises `UserError` if the model has no template, or its template lacks a variable."""
        self._require_template()
        for name, value in variables.items():
            # Turning thinking off is honoured by a template that never thinks.
            turns_thinking_off = name == "enable_thinking" and value is False
            is_default = turns_thinking_off and not self.reply_syntax.reads_reasoning
            if name not in self.info.source_words and not is_default:
                raise UserError(f"this model's chat template has no variable {name[:80]!r}")

    def _require_template(self) -> None:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"this model has no chat template. Name a Jinja file ({_TEMPLATE_OPTIONS})"
            )

    def _check_messages(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> None:
        """Raises `UserError` for a kind of content that the template never shows."""
        self._require_template()
        info = self.info
        if tools and not (info.shows_tools or info.example_call):
            raise _not_shown_error("tools", "tools to the model")
        for index, message in enumerate(messages):
            if info.reasoning is None and (message.reasoning_content or "").strip():
                raise UserError(
                    f"messages.{index}: this model's chat template drops its reasoning "
                    "(reasoning_content, reasoning or thinking). Take it out, or name a Jinja file "
                    f"that shows it ({_TEMPLATE_OPTIONS})"
                )
            if message.tool_calls and not info.shows_tool_calls:
                raise _not_shown_error(f"messages.{index}", "tool_calls")
            if len(message.tool_calls) > 1 and info.takes_one_call:
                description = "its tool_calls.1, since it takes one call in a message"
                raise _not_shown_error(f"messages.{index}", description)
            if message.role == "tool" and not info.shows_tool_results:
                raise _not_shown_error(f"messages.{index}", "tool results")
            if message.images and info.image_token is None:
                raise UserError(
                    f"messages.{index}: this model's chat template has no place for an image_url"
                )

    def _render_escaped(
        self,
        messages: list[Any],
        tools: list[Any],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> RenderedText:
        """Runs the template so that delimiters in the messages and tools stay ordinary text."""
        messages = map_strings(messages, self.escaper.escape)
        tools = map_strings(tools, self.escaper.escape)
        for message in messages:
            if not isinstance(message["content"], list):
                continue
            # The template may join neighbouring parts, and with them two halves of a delimiter.
            for part in message["content"][:-1]:
                if "text" in part:
                    part["text"] = self.escaper.escape_ending(part["text"])
        try:
            text = self.info.form.render(
                self._tokenizer,
                messages,
                tools=tools,
                variables=variables,
                add_generation_prompt=add_generation_prompt,
            )
        except UserError as error:
            raise UserError(self.escaper.unescape(str(error)).text) from error
        return self.escaper.unescape(text)

    def _check_length_early(
        self,
        messages: list[Any],
        tools: list[Any],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        max_tokens: int,
    ) -> None:
        """Raises `TooLongError` for a huge conversation before rendering makes copies of it.

        Only rendered text can be judged, because the template may trim or drop a text. So a large
        conversation is rendered without escaping and with its longest texts truncated.
        """
        reasoning_end = self.info.reasoning.after.strip() if self.info.reasoning else ""
        total_characters = 0

        def truncate(text: str) -> str:
            nonlocal total_characters
            total_characters += len(text)
            length = overflowing_prefix_length(self._tokenizer, text, max_tokens)
            if length is None:
                return text
            answer_start = text.rfind(reasoning_end) if reasoning_end else -1
            if answer_start < 0:
                return text[:length]
            # The template may drop the reasoning, so the start of the answer is kept too.
            return text[: min(length, answer_start)] + text[answer_start : answer_start + length]

        messages = map_strings(messages, truncate)
        tools = map_strings(tools, truncate)
        if total_characters > max_unchecked_bytes(max_tokens):
            text = self.info.form.render(
                self._tokenizer,
                messages,
                tools=tools,
                variables=variables,
                add_generation_prompt=add_generation_prompt,
            )
            check_length(self._tokenizer, text, max_tokens)

    def _continue_templated(
        self, messages: Sequence[Message], variables: Mapping[str, Any], max_tokens: int | None
    ) -> RenderedText:
        """Renders a conversation whose first message is a whole, already templated prompt.

        The first reply is appended as it is, and the template writes only what follows that.
        """
        rendered = RenderedText(messages[0].text)
        if len(messages) > 1:
            reply = messages[1].text.removeprefix(self.reasoning_prefill(rendered.text))
            reply = reply.removesuffix(self.info.ends.answer_footer)
            dummy_chat = [_DUMMY_QUESTION, _DUMMY_ANSWER, *messages[2:]]
            with_dummies = self.render(dummy_chat, variables=variables, max_tokens=max_tokens)
            reply_end = with_dummies.text.index(dummy_chats.MARK) + len(dummy_chats.MARK)
            rendered += self.escaper.as_text(reply) + with_dummies.after(reply_end)
        check_length(self._tokenizer, rendered.text, max_tokens)
        return rendered

    def _extract_images(
        self, tokens: list[int], files: Sequence[bytes]
    ) -> tuple[list[int], list[Image]]:
        """Returns the tokens without image tokens, and each image with its position among them."""
        if not files:
            return tokens, []
        image_token = self.info.image_token
        positions = [index for index, token in enumerate(tokens) if token == image_token]
        if len(positions) != len(files):
            raise UserError(
                f"the messages have {len(files)} images, but their prompt has {len(positions)} "
                "image tokens: a text holds that token, or the chat template drops the images of "
                "some role"
            )
        # Each earlier image token that is removed moves the position down by one.
        images = [Image(positions[index] - index, file) for index, file in enumerate(files)]
        return [token for token in tokens if token != image_token], images


@cachetools.cached(cache={})
def get_chat_template(tokenizer: Tokenizer) -> ChatTemplate:
    """Returns the tokenizer's `ChatTemplate`. The first call for a tokenizer is slow."""
    return ChatTemplate(tokenizer)


def _not_shown_error(place: str, description: str) -> UserError:
    return UserError(
        f"{place}: this model's chat template does not show {description}. {_USE_ANOTHER_TEMPLATE}"
    )
