"""Makes a prompt of a conversation, and refuses whatever the model's chat template would drop."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.chat.escaping import Escaper, RenderedText
from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.introspection.dropped_content import OmissionFinder
from tinsmith.chat.introspection.template_info import find_dialect
from tinsmith.chat.length_check import (
    TooLongError,
    check_length,
    max_unchecked_bytes,
    overflowing_prefix_length,
)
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.chat.pretemplated import Openers, check_templated, is_templated
from tinsmith.chat.reply_parser import END_THINK, THINK, ReplyFormat
from tinsmith.chat.template_input import as_template_input, map_strings
from tinsmith.core.errors import UserError
from tinsmith.core.images import Image
from tinsmith.core.protocols import Tokenizer

_WHERE = "--chat-template for a server, chat_template in a run's config"
_ADVICE = f"Name a Jinja file that does ({_WHERE})"
_QUESTION = Message.model_validate(dummy_chats.QUESTION)
_MARKED_ANSWER = Message.model_validate(dummy_chats.MARKED_ANSWER)


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    images: Sequence[Image]
    stop_tokens: tuple[
        int, ...
    ]  # the template's end of turn, which a model's config does not always list
    reply: ReplyFormat


class ChatTemplate:
    """Making one and using it both take time, so keep them off an event loop. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        prober = dummy_chats.Prober(tokenizer)
        self.info = find_dialect(prober)
        self.escaper = Escaper(tokenizer, self.info.delimiters)
        self.pretemplated_detector = Openers(prober, self.info.delimiters.values())
        self._omissions = OmissionFinder(prober)
        self.stop_tokens = () if self.info.end_of_turn is None else (self.info.end_of_turn,)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        *,
        must_call: bool | str = False,
        variables: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
    ) -> ChatPrompt:
        """Makes the prompt of a client's request, whose variables are text like its messages.

        `must_call` starts the reply for the model with a call: of the tool that it names, or of any if true.
        """
        variables = {
            name: map_strings(value, self.escaper.escape)
            for name, value in (variables or {}).items()
        }
        rendered = self.render(messages, tools, variables=variables, max_tokens=max_tokens)
        start = self.call_start(rendered.text, tools, must_call)
        opening = self.reasoning_prefill(rendered.text).rstrip() + start
        pictures = [data for each in messages for data in each.images]
        tokens, images = self._place(
            self.escaper.encode(rendered + self.escaper.as_text(start)), pictures
        )
        return ChatPrompt(tokens, images, self.stop_tokens, self.reply_format(tools, opening))

    def call_start(self, prompt: str, tools: Sequence[ToolSchema], must_call: bool | str) -> str:
        """What to put after the prompt, so that the reply is a call."""
        names = list(self.reply_format(tools).schemas)
        if not must_call:
            return ""
        return (
            f"\n{END_THINK}\n\n" if self.reasoning_prefill(prompt) else ""
        ) + self._call_opening(must_call, names)

    def reply_format(self, tools: Sequence[ToolSchema], opening: str = "") -> ReplyFormat:
        if tools and not self.info.calls:
            raise UserError(
                "tools: this model's chat template does not use Hermes JSON or Qwen3-Coder XML. "
                f"{_ADVICE}"
            )
        schemas = {tool.function.name: tool.function.parameters for tool in tools}
        return ReplyFormat(self.info.reasons, self.info.calls if tools else None, schemas, opening)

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
        """Renders the conversation, or raises `TooLongError` if it surely has more than `max_tokens` tokens.

        The template may leave out parts of the messages whose places are `already_shown`, and of no other.
        """
        variables = variables or {}
        if max_tokens is not None and len(messages) + len(tools) > max_tokens:
            raise TooLongError(max_tokens)
        if any(map(is_templated, messages)):
            check_templated(messages, tools)
            return self._continue_templated(messages, variables, max_tokens)
        self.check(messages, tools, variables)
        given = [as_template_input(message, self.info) for message in messages]
        schemas = [tool.model_dump(exclude_none=True) for tool in tools]
        if max_tokens is not None:
            self._refuse_if_far_too_long(
                given, schemas, variables, add_generation_prompt, max_tokens
            )
        rendered = self._render_escaped(given, schemas, variables, add_generation_prompt)
        check_length(self._tokenizer, rendered.text, max_tokens)
        for omission in self._omissions.find(given, len(tools), variables, add_generation_prompt):
            if omission.message not in already_shown:
                place = "tools" if omission.message is None else f"messages.{omission.message}"
                raise UserError(
                    f"{place}: this model's chat template does not show {omission.what}. {_ADVICE}"
                )
        return rendered

    def reasoning_prefill(self, prompt: str) -> str:
        """The start of the reply, where the prompt has opened the reasoning for the model."""
        return (
            prompt[prompt.rindex(THINK) :]
            if self.info.reasons and prompt.rstrip().endswith(THINK)
            else ""
        )

    def check(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], variables: Mapping[str, Any]
    ) -> None:
        dialect = self.info
        if not self._tokenizer.chat_template:
            raise UserError(f"this model has no chat template. Name a Jinja file ({_WHERE})")
        if tools and not dialect.shows_tools:
            raise UserError(
                f"tools: this model's chat template does not show tools to the model. {_ADVICE}"
            )
        for index, message in enumerate(messages):
            if dialect.reasoning is None and (message.reasoning_content or "").strip():
                raise UserError(
                    f"messages.{index}: this model's chat template drops its reasoning "
                    "(reasoning_content, reasoning "
                    f"or thinking). Take it out, or name a Jinja file that shows it ({_WHERE})"
                )
            if message.tool_calls and not dialect.shows_calls:
                raise UserError(
                    f"messages.{index}: this model's chat template does not show tool_calls. "
                    f"{_ADVICE}"
                )
            if message.role == "tool" and not dialect.shows_results:
                raise UserError(
                    f"messages.{index}: this model's chat template does not show tool results. "
                    f"{_ADVICE}"
                )
            if message.images and dialect.image_token is None:
                raise UserError(
                    f"messages.{index}: this model's chat template has no place for an image_url"
                )
        for name, value in variables.items():
            already_so = name == "enable_thinking" and value is False and not dialect.reasons
            if name not in dialect.words and not already_so:
                raise UserError(f"this model's chat template has no variable {name[:80]!r}")

    def _render_escaped(
        self,
        messages: list[Any],
        tools: list[Any],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> RenderedText:
        messages = map_strings(messages, self.escaper.escape)
        tools = map_strings(tools, self.escaper.escape)
        for message in messages:
            parts = message["content"][:-1] if isinstance(message["content"], list) else ()
            for part in (each for each in parts if "text" in each):
                part["text"] = self.escaper.escape_ending(part["text"])
        try:
            text = self._tokenizer.render_chat(
                messages,
                tools=tools,
                variables=variables,
                add_generation_prompt=add_generation_prompt,
            )
        except UserError as error:
            raise UserError(self.escaper.unescape(str(error)).text) from error
        return self.escaper.unescape(text)

    def _refuse_if_far_too_long(
        self,
        messages: list[Any],
        tools: list[Any],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        max_tokens: int,
    ) -> None:
        """Tries a large conversation unescaped and with its longest texts cut, since rendering makes several copies.

        Only the rendered text can be judged, because the template may trim or drop a text.
        """
        reasoning_end = self.info.reasoning.after.strip() if self.info.reasoning else ""
        size = 0

        def shortened(text: str) -> str:
            nonlocal size
            size += len(text)
            length = overflowing_prefix_length(self._tokenizer, text, max_tokens)
            if length is None:
                return text
            answer_start = (
                text.rfind(reasoning_end) if reasoning_end else -1
            )  # a template may drop what is before it
            if answer_start < 0:
                return text[:length]
            return text[: min(length, answer_start)] + text[answer_start : answer_start + length]

        messages, tools = map_strings([messages, tools], shortened)
        if size > max_unchecked_bytes(max_tokens):
            text = self._tokenizer.render_chat(
                messages,
                tools=tools,
                variables=variables,
                add_generation_prompt=add_generation_prompt,
            )
            check_length(self._tokenizer, text, max_tokens)

    def _continue_templated(
        self, messages: Sequence[Message], variables: Mapping[str, Any], max_tokens: int | None
    ) -> RenderedText:
        """Takes the first message as the whole first prompt. The template writes only what follows its reply."""
        rendered = RenderedText(messages[0].text)
        if len(messages) > 1:
            reply = (
                messages[1]
                .text.removeprefix(self.reasoning_prefill(rendered.text))
                .removesuffix(self.info.answer_footer)
            )
            stand_in = [_QUESTION, _MARKED_ANSWER, *messages[2:]]
            later = self.render(stand_in, variables=variables, max_tokens=max_tokens)
            rendered += self.escaper.as_text(reply) + later.after(
                later.text.index(dummy_chats.MARK) + len(dummy_chats.MARK)
            )
        check_length(self._tokenizer, rendered.text, max_tokens)
        return rendered

    def _call_opening(self, wanted: bool | str, names: Sequence[str]) -> str:
        if not names or not self.info.calls:
            raise UserError("tool_choice asks for a call, but there are no tools")
        if not isinstance(wanted, str):
            return self.info.calls.opening(names[0] if len(names) == 1 else None)
        if wanted not in names:
            raise UserError(f"tool_choice names {wanted[:80]!r}, which is not among the tools")
        return self.info.calls.opening(wanted)

    def _place(self, tokens: list[int], images: Sequence[bytes]) -> tuple[list[int], list[Image]]:
        """Takes each image's token out, and notes where it was."""
        if not images:
            return tokens, []
        places = [index for index, token in enumerate(tokens) if token == self.info.image_token]
        if len(places) != len(images):
            raise UserError(
                f"the messages have {len(images)} images, "
                f"but their prompt has {len(places)} image tokens: "
                "a text holds that token, or the chat template drops the images of some role"
            )
        placed = [
            Image(place - count, data)
            for count, (place, data) in enumerate(zip(places, images, strict=True))
        ]
        return [token for token in tokens if token != self.info.image_token], placed


_templates: dict[Tokenizer, ChatTemplate] = {}


def get_chat_template(tokenizer: Tokenizer) -> ChatTemplate:
    """Slow the first time."""
    if tokenizer not in _templates:
        _templates[tokenizer] = ChatTemplate(tokenizer)
    return _templates[tokenizer]
