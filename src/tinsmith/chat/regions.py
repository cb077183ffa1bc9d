"""Runs `transformers`' streaming response parser, to find where each field of a reply lies.

This is the only module of `chat` that imports `transformers`, so it is imported on first use.
"""

import functools
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    ResponseTemplateField,
    load_response_template,
)

from tinsmith.chat.response_template import CONTENT, RegionEnd, RegionEvent, RegionStart

__all__ = ["RegionScanner", "load_response_template", "process_field"]

# Each marker that is found starts a search of all the text after it, so text is scanned in slices.
_SLICE_CHARACTERS = 1024
_LOOKBEHIND_CHARACTERS = 256


class RegionScanner(ResponseParser):
    """A `ResponseParser` that reports a reply's markers and text, and leaves values to its caller.

    The base class raises at a malformed value, drops the markup and any text outside the fields,
    and copies the whole reply at each token. None of that will do for a policy's replies.
    """

    def __init__(self, template: ResponseTemplate) -> None:
        super().__init__(template, prefix="")
        self._reported = 0  # where in the buffer the text of the last event ends
        self._unscanned: list[str] = []
        self._num_unscanned = 0
        self._empty_opener_at: int | None = None

    def scan(self, text: str, *, is_final: bool) -> list[RegionEvent]:
        """Returns the events that this text makes certain."""
        events: list[Any] = []
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[start : start + _SLICE_CHARACTERS]
            self._unscanned.append(piece)
            self._num_unscanned += len(piece)
            # What may begin a marker is scanned again each time, so the longer, the less often.
            num_held = len(self._buffer) - self._pos
            if num_held < _LOOKBEHIND_CHARACTERS or self._num_unscanned > num_held // 4:
                self._refill()
                self._process(events, eos=False)
        if is_final:
            self._refill()
            self._process(events, eos=True)
            self._accumulate(events, self._buffer[self._pos :])
        return events

    def _refill(self) -> None:
        """Moves the unscanned text into the buffer, and drops what lies far behind the position."""
        num_dropped = max(self._pos - _LOOKBEHIND_CHARACTERS, 0)
        self._buffer = self._buffer[num_dropped:] + "".join(self._unscanned)
        self._pos -= num_dropped
        self._reported -= num_dropped
        self._unscanned = []
        self._num_unscanned = 0
        self._empty_opener_at = None

    def _watchlist(self) -> list[tuple[str, ResponseTemplateField]]:
        watched = super()._watchlist()
        content = self._spec.fields.get(CONTENT)
        if self._current is None and content and content.close_re:
            # Text outside every field is content, whose opening marker the prompt may have had.
            watched.append(("close", content))
        if self._empty_opener_at == self._pos:
            # A region with no markers and no text would open again here, for ever.
            return [(kind, field) for kind, field in watched if kind == "close"]
        return watched

    def _can_grow(self, kind: str, field: ResponseTemplateField, m: Any) -> bool:
        """Also holds back a match whose optional ending has begun, as `ab` of `a(bc)?`."""
        if super()._can_grow(kind, field, m):
            return True
        return bool(_reaching_end(m.re).match(self._buffer, m.start(), partial=True))

    def _accumulate(self, events: list[Any], text: str) -> None:
        if text:
            events.append(text)
            self._opened = True
            self._reported = self._pos + len(text)

    def _open_explicit(self, events: list[Any], field: ResponseTemplateField, m: Any) -> None:
        super()._open_explicit([], field, m)
        events.append(RegionStart(field.name, m[0]))
        self._reported = self._pos
        self._empty_opener_at = None if m[0] else self._pos

    def _close_current(self, events: list[Any]) -> None:
        if self._current != self._implicit_name:
            marker = self._buffer[self._reported : self._pos]
            is_open_ended = not marker and self._pos == len(self._buffer)
            events.append(RegionEnd(marker, self._captures, is_open_ended))
        self._reset_to_implicit()


@functools.lru_cache(1024)
def _reaching_end(pattern: Any) -> Any:
    """Returns a pattern that never matches in full, and in part if `pattern` reads to the end."""
    end_of_comment = "\n" if pattern.flags & regex.VERBOSE else ""
    return regex.compile(f"(?>{pattern.pattern}{end_of_comment})(?!)", pattern.flags)
