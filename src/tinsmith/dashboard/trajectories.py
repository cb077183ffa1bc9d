"""Reads one step's trajectory file as groups, and lays each attempt's turns over its messages."""

import codecs
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tinsmith.chat.reply_parser import BrokenCall, ReplyFormat, ReplyParser
from tinsmith.chat.tool_calls import FORMATS, OPEN, ToolCall
from tinsmith.core.errors import NotFoundError
from tinsmith.dashboard.metrics_log import left_out

_PREVIEW_CHARACTERS = 160


class _Turn(BaseModel):
    """Earlier releases wrote only the first three."""

    tokens: int = 0
    stop: str = ""
    reward: float = 0
    pieces: list[str] = []
    logprobs: list[float] = []
    masked: list[int] = []

    def opening(self, reply: str) -> str | None:
        """The start of the reply, if the prompt held one. None if this turn did not write the reply."""
        endings = ["".join(self.pieces)]
        if (
            self.stop != "length"
        ):  # the last token may only end the turn, and its piece hold an unfinished character
            body = "".join(self.pieces[:-1])
            endings += [body + "\ufffd", body]
        return next((reply.removesuffix(each) for each in endings if reply.endswith(each)), None)


class _Attempt(BaseModel):
    row: int
    origin: Any = None
    data_source: Any = None
    answer: Any = None
    reward: float | None = None
    failure: str | None = None
    trained: bool = False  # whether its group was in the update
    advantage: float | None = None  # None if it had no loss. Earlier releases did not say.
    messages: list[dict[str, Any]] = []
    turns: list[_Turn] = []
    metrics: dict[str, Any] = {}

    @property
    def has_loss(self) -> bool:
        return self.advantage is not None if "advantage" in self.model_fields_set else self.trained


@dataclass(frozen=True)
class Step:
    groups: Mapping[int, Sequence[_Attempt]]
    problems: list[str]

    def overview(self) -> dict[str, Any]:
        groups = [
            {
                "row": row,
                "prompt": _preview(attempts),
                "rewards": [each.reward for each in attempts],
            }
            for row, attempts in self.groups.items()
        ]
        failed = [
            row for row, attempts in self.groups.items() if any(each.failure for each in attempts)
        ]
        return {"groups": groups, "failed": failed, "problems": self.problems}

    def group(self, row: int) -> dict[str, Any]:
        """`prompt` has the messages that every attempt begins with."""
        if not (attempts := self.groups.get(row)):
            raise NotFoundError(f"this step has no group {row}")
        transcripts = list(map(_transcript, attempts))
        alike = itertools.takewhile(
            lambda same: all(each == same[0] and "turn" not in each for each in same),
            zip(*filter(None, transcripts), strict=False),
        )
        prompt = [same[0] for same in alike]
        described = [
            each.model_dump(include={"reward", "failure", "advantage", "metrics"})
            | {"trained": each.has_loss, "messages": messages[len(prompt) :]}
            for each, messages in zip(attempts, transcripts, strict=True)
        ]
        about = attempts[0].model_dump(include={"row", "origin", "data_source", "answer"})
        return about | {"prompt": prompt, "attempts": described}


def read_step(file: Path) -> Step:
    try:
        return _read(file, file.stat().st_mtime_ns)
    except OSError as error:
        raise NotFoundError(f"{file.name} cannot be read: {error.strerror}") from None


@functools.lru_cache(maxsize=2)
def _read(file: Path, modified: int) -> Step:
    groups: dict[int, list[_Attempt]] = {}
    damaged = []
    for number, line in enumerate(file.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n"), 1):
        try:
            if line.strip():
                attempt = _Attempt.model_validate_json(_well_formed(line))
                groups.setdefault(attempt.row, []).append(attempt)
        except (ValueError, RecursionError):
            damaged.append(number)
    return Step(groups, left_out(file.name, damaged, "a rollout"))


def _well_formed(line: bytes) -> bytes:
    """The trainer keeps half of a surrogate pair, which pydantic refuses."""
    return (
        json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")
        if b"\\ud" in line
        else line
    )


def _preview(attempts: Sequence[_Attempt]) -> str:
    """The question tells groups apart better than a system prompt does."""
    for attempt in attempts:
        before = attempt.messages[: min(_places(attempt).values(), default=None)]
        if asked := [each for each in before if each.get("role") == "user"] or before:
            return _text(asked[-1])[:_PREVIEW_CHARACTERS]
    return str(attempts[0].origin or "")


def _transcript(attempt: _Attempt) -> list[dict[str, Any]]:
    """A turn that is in no message, such as one that a harness threw away, comes last."""
    shown: list[dict[str, Any]] = [
        {"role": str(each.get("role", "")), "text": _text(each), "calls": _calls(each)}
        for each in attempt.messages
    ]
    places = _places(attempt)
    for index, turn in enumerate(attempt.turns):
        if index not in places:
            places[index] = len(shown)
            shown.append({"role": "assistant, not in the conversation", "text": "", "calls": []})
        message = shown[places[index]]
        message["turn"] = turn.model_dump() | {
            "number": index + 1,
            "opening": turn.opening(message["text"]),
        }
    return shown


def _places(attempt: _Attempt) -> dict[int, int]:
    """Each turn's message. They are paired from the end, because a prompt may have replies of its own."""
    replies = [
        (at, _text(each))
        for at, each in enumerate(attempt.messages)
        if each.get("role") == "assistant"
    ]
    places = {}
    for index, turn in reversed(list(enumerate(attempt.turns))):
        for found in reversed(range(len(replies))):
            if turn.opening(replies[found][1]) is not None:
                places[index], replies = replies[found][0], replies[:found]
                break
    return places


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = (each.get("text", each) if isinstance(each, dict) else each for each in parts)
    return "".join(
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in texts
    )


def _calls(message: Mapping[str, Any]) -> list[Any]:
    """Those in a prompt are fields, and those that the model wrote are text, in a format that was not recorded."""
    if isinstance(given := message.get("tool_calls"), list):
        return [each.get("function") or each for each in given if isinstance(each, dict)]
    if message.get("role") != "assistant" or OPEN not in (text := _text(message)):
        return []
    readings = (
        ReplyParser(ReplyFormat(reasoning=True, calls=form)).push(text, "stop") for form in FORMATS
    )
    parts = max(readings, key=lambda parts: sum(isinstance(part, ToolCall) for part in parts))
    return [vars(part) for part in parts if isinstance(part, ToolCall | BrokenCall)]
