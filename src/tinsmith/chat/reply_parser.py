"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tinsmith.chat.detokenize import partial_match_start
from tinsmith.chat.tool_calls import CALL_END, CALL_START, CallFormat, ParameterSchemas, ToolCall
from tinsmith.core.sampling import StopReason

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class Reasoning:
    """Text from between a reply's think tags."""

    text: str


@dataclass(frozen=True)
class Content:
    """Text from outside a reply's reasoning and tool calls."""

    text: str


@dataclass(frozen=True)
class BrokenCall:
    """A tool call that could not be parsed."""

    text: str  # all that the model wrote for the call, markup included
    kind: Literal["malformed", "cut_short"]
    problem: str


Part: TypeAlias = Reasoning | Content | ToolCall | BrokenCall


@dataclass(frozen=True)
class ReplyFormat:
    """The markup that a `ReplyParser` looks for."""

    reasoning: bool = False  # whether the reply may begin with `<think>`
    calls: CallFormat | None = None
    schemas: ParameterSchemas = field(default_factory=dict)
    prefill: str = ""  # the start of the reply, if the prompt already ends with it


class ReplyParser:
    """An incremental parser of one reply.

    How the text is divided among calls of `push` changes only how reasoning and content are divided
    into parts. A tool call is held back until it ends, because only then is it known to be valid.
    Whitespace that only separates markup from text is dropped.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._state: Literal["start", "reasoning", "content", "call"] = "content"
        if reply_format.reasoning:
            self._state = "start"
        self._unparsed = reply_format.prefill
        self._call_pieces: list[str] = []
        # Trailing whitespace is held back, and is output only if more text follows it.
        self._pending_space: list[str] = []
        self._space_follows: Literal["text", "think_tag", "call"] = "text"

    def push(self, text: str, stop_reason: StopReason | None = None) -> list[Part]:
        """Returns the parts that this text makes final. Only the last has a `stop_reason`."""
        self._unparsed += text
        parts = list(self._parse(is_final=stop_reason is not None))
        if stop_reason is None:
            return parts
        if self._state == "call":
            parts.append(self._finish_call("", cut_short=stop_reason == "length"))
        elif self._state == "content" and self._space_follows == "text":
            trailing_space = self._take_pending_space()
            if trailing_space:
                parts.append(Content(trailing_space))
        return parts

    def _parse(self, *, is_final: bool) -> Iterator[Part]:
        """Yields parts until the unparsed text is used up, or may be the start of a tag."""
        if self._state == "start":
            self._parse_start(is_final=is_final)
        while self._state != "start":
            text, reached_tag = self._take_until(self._next_tag(), is_final=is_final)
            if self._state == "call":
                self._call_pieces.append(text)
            else:
                text = self._hold_back_space(text)
                if text:
                    yield Reasoning(text) if self._state == "reasoning" else Content(text)
            if not reached_tag:
                return
            if self._state == "call":
                yield self._finish_call(CALL_END, cut_short=False)
            elif self._state == "reasoning":
                self._pass_think_tag("content")
            else:
                self._state = "call"

    def _parse_start(self, *, is_final: bool) -> None:
        """Decides whether the reply has reasoning, which only its first word can open."""
        text = self._unparsed.lstrip()
        self._pending_space.append(self._unparsed.removesuffix(text))
        self._unparsed = text.removeprefix(THINK)
        if text.startswith(THINK):
            self._pass_think_tag("reasoning")
        elif is_final or not THINK.startswith(text):
            self._state = "content"

    def _next_tag(self) -> str:
        """Returns the tag that ends the current state, or "" if none does."""
        if self._state == "reasoning":
            return END_THINK
        if self._state == "call":
            return CALL_END
        return CALL_START if self._format.calls else ""

    def _take_until(self, tag: str, *, is_final: bool) -> tuple[str, bool]:
        """Consumes text up to and including the tag. Returns that text and whether the tag came.

        An ending that may be the start of the tag stays unparsed, unless the reply has ended.
        """
        unparsed = self._unparsed
        if tag and tag in unparsed:
            text, _, self._unparsed = unparsed.partition(tag)
            return text, True
        end = len(unparsed) if is_final else partial_match_start(unparsed, [tag])
        self._unparsed = unparsed[end:]
        return unparsed[:end], False

    def _pass_think_tag(self, next_state: Literal["reasoning", "content"]) -> None:
        self._state = next_state
        self._pending_space = []
        self._space_follows = "think_tag"

    def _hold_back_space(self, text: str) -> str:
        """Returns the text with the pending whitespace before it, and without that after it."""
        if self._space_follows == "think_tag":
            text = text.lstrip()
        stripped = text.rstrip()
        if not stripped:
            self._pending_space.append(text)
            return ""
        leading_space = self._take_pending_space()
        self._pending_space = [text[len(stripped) :]]
        self._space_follows = "text"
        return leading_space + stripped

    def _take_pending_space(self) -> str:
        space = "".join(self._pending_space)
        self._pending_space = []
        return space

    def _finish_call(self, end_tag: str, *, cut_short: bool) -> ToolCall | BrokenCall:
        """Parses the call that has just ended. `end_tag` is "" if the reply ended first."""
        assert self._format.calls
        body = "".join(self._call_pieces)
        self._call_pieces = []
        text = self._take_pending_space() + CALL_START + body + end_tag
        self._state = "content"
        self._space_follows = "text"
        if cut_short:
            problem = "the reply ran out of tokens before the call ended"
            return BrokenCall(text, "cut_short", problem)
        try:
            call = self._format.calls.parse(body, self._format.schemas)
        except ValueError as error:
            return BrokenCall(text, "malformed", str(error))
        self._space_follows = "call"
        return call
