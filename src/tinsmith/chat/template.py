"""Makes a prompt of a conversation, and refuses whatever the model's chat template would drop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.chat.dialect import find_dialect, shows_role
from tinsmith.chat.messages import ROLES, Message, TextPart, Tool
from tinsmith.chat.reply import END_THINK, THINK, ReplyFormat
from tinsmith.core.errors import UserError
from tinsmith.core.images import Image
from tinsmith.core.protocols import Tokenizer

_WHERE = "--chat-template for a server, chat_template in a run's config"
_ADVICE = f"Name a Jinja file that does ({_WHERE})"


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    images: Sequence[Image]
    stop_tokens: tuple[int, ...]  # the template's end of turn, which a model's config does not always list
    reply: ReplyFormat


class ChatTemplate:
    """Making one and using it both take time, so keep them off an event loop. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.dialect = find_dialect(tokenizer)
        self.stop_tokens = () if self.dialect.end_of_turn is None else (self.dialect.end_of_turn,)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        must_call: bool | str = False,
        variables: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """`must_call` starts the reply for the model with a call: of the tool that it names, or of any if true."""
        text = self.render(messages, tools, variables=variables)
        start = self.call_start(text, tools, must_call)
        opening = self.opening(text).rstrip() + start
        pictures = [data for each in messages for data in each.images]
        tokens, images = self._place(self._tokenizer.encode(text + start), pictures)
        return ChatPrompt(tokens, images, self.stop_tokens, self.reply_format(tools, opening))

    def call_start(self, prompt: str, tools: Sequence[Tool], must_call: bool | str) -> str:
        """What to put after the prompt, so that the reply is a call."""
        names = list(self.reply_format(tools).schemas)
        if not must_call:
            return ""
        return (f"\n{END_THINK}\n\n" if self.opening(prompt) else "") + self._call_opening(must_call, names)

    def reply_format(self, tools: Sequence[Tool], opening: str = "") -> ReplyFormat:
        if tools and not self.dialect.calls:
            raise UserError(f"tools: this model's chat template does not use Hermes JSON or Qwen3-Coder XML. {_ADVICE}")
        schemas = {tool.function.name: tool.function.parameters for tool in tools}
        return ReplyFormat(self.dialect.reasons, self.dialect.calls if tools else None, schemas, opening)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        variables: Mapping[str, Any] | None = None,
        open_turn: bool = True,
    ) -> str:
        self.check(messages, tools, variables or {})
        return self._tokenizer.render_chat(
            [self._plain(message) for message in messages],
            tools=[tool.model_dump(exclude_none=True) for tool in tools],
            variables=variables,
            open_turn=open_turn,
        )

    def opening(self, prompt: str) -> str:
        """The start of the reply, where the prompt has opened the reasoning for the model."""
        return prompt[prompt.rindex(THINK) :] if self.dialect.reasons and prompt.rstrip().endswith(THINK) else ""

    def check(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> None:
        dialect = self.dialect
        if not self._tokenizer.chat_template:
            raise UserError(f"this model has no chat template. Name a Jinja file ({_WHERE})")
        if tools and not dialect.shows_tools:
            raise UserError(f"tools: this model's chat template does not show tools to the model. {_ADVICE}")
        for index, message in enumerate(messages):
            if message.role not in ROLES and not shows_role(self._tokenizer, message.role):
                role = f"the role {message.role[:80]!r}"
                raise UserError(f"messages.{index}: this model's chat template does not show {role}. {_ADVICE}")
            if message.tool_calls and not dialect.shows_calls:
                raise UserError(f"messages.{index}: this model's chat template does not show tool_calls. {_ADVICE}")
            if message.role == "tool" and not dialect.shows_results:
                raise UserError(f"messages.{index}: this model's chat template does not show tool results. {_ADVICE}")
            if message.images and dialect.image_token is None:
                raise UserError(f"messages.{index}: this model's chat template has no place for an image_url")
        for name, value in variables.items():
            already_so = name == "enable_thinking" and value is False and not dialect.reasons
            if name not in dialect.words and not already_so:
                raise UserError(f"this model's chat template has no variable {name[:80]!r}")

    def _plain(self, message: Message) -> dict[str, Any]:
        """As templates expect it: no empty fields, arguments as objects, and content as a string if it is all text."""
        plain = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        if message.role == "developer" and "developer" not in self.dialect.words:
            plain["role"] = "system"
        if message.tool_calls:
            plain["tool_calls"] = [call.model_dump(exclude_none=True) for call in message.tool_calls]
        if message.images:
            parts = [part.model_dump() if isinstance(part, TextPart) else {"type": "image"} for part in message.content]
            return plain | {"content": parts}
        text = message.text
        return plain | {"content": [{"type": "text", "text": text}] if self.dialect.needs_parts else text}

    def _call_opening(self, wanted: bool | str, names: Sequence[str]) -> str:
        if not names or not self.dialect.calls:
            raise UserError("tool_choice asks for a call, but there are no tools")
        if not isinstance(wanted, str):
            return self.dialect.calls.opening(names[0] if len(names) == 1 else None)
        if wanted not in names:
            raise UserError(f"tool_choice names {wanted[:80]!r}, which is not among the tools")
        return self.dialect.calls.opening(wanted)

    def _place(self, tokens: list[int], images: Sequence[bytes]) -> tuple[list[int], list[Image]]:
        """Takes each image's token out, and notes where it was."""
        if not images:
            return tokens, []
        places = [index for index, token in enumerate(tokens) if token == self.dialect.image_token]
        if len(places) != len(images):
            raise UserError(
                f"the messages have {len(images)} images, but their prompt has {len(places)} image tokens: "
                "a text holds that token, or the chat template drops the images of some role"
            )
        placed = [Image(place - count, data) for count, (place, data) in enumerate(zip(places, images, strict=True))]
        return [token for token in tokens if token != self.dialect.image_token], placed


_templates: dict[Tokenizer, ChatTemplate] = {}


def template_of(tokenizer: Tokenizer) -> ChatTemplate:
    """Slow the first time."""
    if tokenizer not in _templates:
        _templates[tokenizer] = ChatTemplate(tokenizer)
    return _templates[tokenizer]
