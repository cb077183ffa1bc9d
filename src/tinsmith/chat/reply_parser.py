"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tinsmith.chat.messages import REASONING_FIELDS
from tinsmith.chat.response_template import (
    CONTENT,
    ESCAPE,
    TOOL_CALLS,
    RegionEnd,
    RegionStart,
    ResponseTemplate,
)
from tinsmith.chat.special_markers import SpecialMarkers, SpellingEscaper
from tinsmith.chat.tool_calls import ParameterSchemas, ToolCall
from tinsmith.core.sampling import StopReason

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class Reasoning:
    """Text from a reply's reasoning."""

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

    template: ResponseTemplate | None = None  # With none, a reply is all content.
    schemas: ParameterSchemas = field(default_factory=dict)
    prefill: str = ""  # the start of the reply, if the prompt already ends with it
    special_markers: SpecialMarkers | None = None


class ReplyParser:
    """An incremental parser of one reply, which never raises, whatever the model wrote.

    How the text is divided among calls of `push` changes only how reasoning and content are divided
    into parts. A tool call is held back until it ends, because only then is it known to be valid.
    Whitespace that only separates markup from text is dropped.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._scanner = reply_format.template.scanner() if reply_format.template else None
        markers = reply_format.special_markers
        self._escaper = SpellingEscaper(markers) if markers else None
        self._prefill = reply_format.prefill
        self._field = CONTENT  # the field that the next text belongs to
        self._fields_with_text: set[str] = set()
        self._separator = ""  # what joins the next text to an earlier region of its field
        self._call_pieces: list[str] = []  # the opening marker, and then the text
        # Trailing whitespace is held back, and is output only if more text follows it.
        self._pending_space: list[str] = []
        self._space_follows: Literal["text", "reasoning_marker", "call"] = "text"
        self._num_read = -len(reply_format.prefill)
        self.first_call_end: int | None = None  # an offset in the pushed text, once it is known

    def push(
        self, text: str, stop_reason: StopReason | None = None, tokens: Sequence[int] = ()
    ) -> list[Part]:
        """Returns the parts that this text makes final. Only the last has a `stop_reason`.

        If the `tokens` are given too, each no later than its text, then a special token's
        characters are a marker only where the model sampled that token.
        """
        if self._escaper:
            text = self._escaper.escape(text, tokens)
        text = self._prefill + text
        self._prefill = ""
        is_final = stop_reason is not None
        parts: list[Part] = []
        for event in self._scanner.scan(text, is_final=is_final) if self._scanner else [text]:
            self._num_read += _length(event if isinstance(event, str) else event.marker)
            if isinstance(event, RegionStart):
                self._open(event)
            elif isinstance(event, RegionEnd):
                parts += self._close(event, stop_reason)
            elif self._field == TOOL_CALLS:
                self._call_pieces.append(event)
            else:
                parts += self._add_text(event.replace(ESCAPE, ""))
        if is_final and self._space_follows == "text":
            trailing_space = self._take_pending_space()
            if trailing_space:
                parts.append(Content(trailing_space))
        return parts

    def _open(self, start: RegionStart) -> None:
        assert self._format.template
        self._field = start.field
        if start.field == TOOL_CALLS:
            self._call_pieces = [start.marker]
            return
        if start.field in self._fields_with_text:
            self._separator = self._format.template.separator(start.field)
        if start.field in REASONING_FIELDS:
            self._pass_reasoning_marker()

    def _close(self, end: RegionEnd, stop_reason: StopReason | None) -> Sequence[Part]:
        closed_field = self._field
        self._field = CONTENT
        self._separator = ""
        if closed_field == TOOL_CALLS:
            return self._finish_call(end, cut_short=end.is_open_ended and stop_reason == "length")
        if closed_field in REASONING_FIELDS:
            self._pass_reasoning_marker()
        return []

    def _pass_reasoning_marker(self) -> None:
        self._pending_space = []
        self._space_follows = "reasoning_marker"

    def _add_text(self, text: str) -> list[Part]:
        """Returns the text with the pending whitespace before it, and without that after it."""
        if self._space_follows == "reasoning_marker":
            text = text.lstrip()
        stripped = text.rstrip()
        if not stripped:
            self._pending_space.append(text)
            return []
        shown = self._separator + self._take_pending_space() + stripped
        self._separator = ""
        self._pending_space = [text[len(stripped) :]]
        self._space_follows = "text"
        self._fields_with_text.add(self._field)
        return [Content(shown) if self._field == CONTENT else Reasoning(shown)]

    def _take_pending_space(self) -> str:
        space = "".join(self._pending_space)
        self._pending_space = []
        return space

    def _finish_call(self, end: RegionEnd, *, cut_short: bool) -> Sequence[Part]:
        """Parses the region that has just ended, which in some formats holds several calls."""
        template = self._format.template
        assert template
        opener, *pieces = self._call_pieces
        body = "".join(pieces)
        if self.first_call_end is None:
            after_first_call = body[template.end_of_first_call(body) :]
            num_after = _length(after_first_call + end.marker) if after_first_call else 0
            self.first_call_end = self._num_read - num_after
        text = (self._take_pending_space() + opener + body + end.marker).replace(ESCAPE, "")
        self._space_follows = "text"
        calls_end = template.end_of_calls(body)
        content = body[calls_end:].replace(ESCAPE, "")
        if cut_short and not content.strip():
            problem = "the reply ran out of tokens before the call ended"
            return [BrokenCall(text, "cut_short", problem)]
        try:
            calls = template.parse_calls(body[:calls_end], end.captures, self._format.schemas)
        except ValueError as error:
            return [BrokenCall(text, "malformed", str(error))]
        self._space_follows = "call"
        return [*calls, *self._add_text(content)]


def _length(text: str) -> int:
    """Returns the length that a text had before it was escaped."""
    return len(text) - text.count(ESCAPE)
