"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tinsmith.chat.detokenize import undecided_from
from tinsmith.chat.tool_calls import CLOSE, OPEN, CallFormat, Schemas, ToolCall
from tinsmith.core.sampling import StopReason

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class BrokenCall:
    """`text` is all that the model wrote for it, markup included, and `problem` says what is wrong."""

    text: str
    kind: Literal["malformed", "cut_short"]
    problem: str


Part: TypeAlias = Reasoning | Content | ToolCall | BrokenCall


@dataclass(frozen=True)
class ReplyFormat:
    """The markup to look for. `opening` is the start of the reply, where the prompt already holds it."""

    reasoning: bool = False
    calls: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    opening: str = ""


class ReplyParser:
    """How the text is cut into pushes changes only how reasoning and content are cut into parts.

    A call is held back until it ends, since only then is it known to be one. White space that only sets markup apart is
    dropped.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._state: Literal["start", "reasoning", "content", "call"] = (
            "start" if form.reasoning else "content"
        )
        self._unread = form.opening
        self._space: list[str] = []  # kept only if text follows
        self._call: list[str] = []
        self._after: Literal["text", "thought", "call"] = "text"  # what the white space follows

    def push(self, text: str, stop_reason: StopReason | None = None) -> list[Part]:
        """The parts that this text makes certain. Only the last text has a `stop_reason`."""
        self._unread += text
        parts = list(self._read(final=stop_reason is not None))
        if stop_reason and self._state == "call":
            parts.append(self._end_call("", cut_short=stop_reason == "length"))
        elif (
            stop_reason
            and self._state == "content"
            and self._after == "text"
            and (space := self._take_space())
        ):
            parts.append(Content(space))
        return parts

    def _read(self, *, final: bool) -> Iterator[Part]:
        if self._state == "start":
            self._read_start(final=final)
        while self._state != "start":
            mark = {
                "reasoning": END_THINK,
                "content": OPEN if self._form.calls else "",
                "call": CLOSE,
            }[self._state]
            end = self._unread.find(mark) if mark else -1
            if not (found := end >= 0):
                end = len(self._unread) if final else undecided_from(self._unread, [mark])
            text, self._unread = self._unread[:end], self._unread[end + len(mark) * found :]
            if self._state == "call":
                self._call.append(text)
            elif text := self._spaced(text):
                yield Reasoning(text) if self._state == "reasoning" else Content(text)
            if not found:
                return
            if self._state == "call":
                yield self._end_call(CLOSE, cut_short=False)
            elif self._state == "reasoning":
                self._state, self._after, self._space = "content", "thought", []
            else:
                self._state = "call"

    def _read_start(self, *, final: bool) -> None:
        """Only a reply's first word can open its reasoning."""
        text = self._unread.lstrip()
        self._space.append(self._unread.removesuffix(text))
        self._unread = text.removeprefix(THINK)
        if text.startswith(THINK):
            self._state, self._after, self._space = "reasoning", "thought", []
        elif final or not THINK.startswith(text):
            self._state = "content"

    def _spaced(self, text: str) -> str:
        """The text with the white space before it, and without that after it."""
        if self._after == "thought":
            text = text.lstrip()
        if not (body := text.rstrip()):
            self._space.append(text)
            return ""
        before, self._space, self._after = self._take_space(), [text[len(body) :]], "text"
        return before + body

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _end_call(self, closing: str, *, cut_short: bool) -> ToolCall | BrokenCall:
        assert self._form.calls
        body, self._call = "".join(self._call), []
        text = self._take_space() + OPEN + body + closing
        self._state, self._after = "content", "text"
        if cut_short:
            return BrokenCall(
                text, "cut_short", "the reply ran out of tokens before the call ended"
            )
        try:
            call = self._form.calls.parse(body, self._form.schemas)
        except ValueError as error:
            return BrokenCall(text, "malformed", str(error))
        self._after = "call"
        return call
