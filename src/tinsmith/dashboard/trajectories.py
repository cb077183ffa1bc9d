"""Reads one step's trajectory file, and pairs each attempt's sampled turns with its messages."""

import codecs
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tinsmith.chat.reply_parser import BrokenCall, ReplyFormat, ReplyParser
from tinsmith.chat.response_template import ResponseTemplate, builtin_templates
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import NotFoundError, translate_os_errors
from tinsmith.dashboard.metrics_log import describe_damaged_lines

_PREVIEW_CHARACTERS = 160


class _StoredTurn(BaseModel):
    """A turn in a trajectory file. Earlier releases wrote only the first three fields."""

    tokens: int = 0
    stop: str = ""
    reward: float = 0
    pieces: list[str] = []  # the text of each token
    logprobs: list[float] = []
    masked: list[int] = []

    def prefill_in(self, reply: str) -> str | None:
        """Returns a reply's text before this turn's tokens, or None unless it ends in them."""
        endings = ["".join(self.pieces)]
        if self.stop != "length":
            # The last token may only end the turn, and its piece may hold an incomplete character.
            without_last = "".join(self.pieces[:-1])
            endings += [without_last + "\ufffd", without_last]
        for ending in endings:
            if reply.endswith(ending):
                return reply.removesuffix(ending)
        return None


class _StoredAttempt(BaseModel):
    """One line of a trajectory file."""

    row: int
    origin: Any = None
    data_source: Any = None
    answer: Any = None
    reward: float | None = None
    failure: str | None = None
    trained: bool = False  # whether the attempt's group was in the update
    advantage: float | None = None  # None if the attempt had no loss
    messages: list[dict[str, Any]] = []
    turns: list[_StoredTurn] = []
    metrics: dict[str, Any] = {}

    @property
    def has_loss(self) -> bool:
        if "advantage" not in self.model_fields_set:  # Earlier releases did not write it.
            return self.trained
        return self.advantage is not None


@dataclass(frozen=True)
class StepTrajectories:
    """The attempts of one step, grouped by their row's number."""

    groups: Mapping[int, Sequence[_StoredAttempt]]
    problems: list[str]

    def overview(self) -> dict[str, Any]:
        """Returns each group's prompt preview and rewards, and the rows that had a failure."""
        groups = []
        failed_rows = []
        for row, attempts in self.groups.items():
            rewards = [attempt.reward for attempt in attempts]
            groups.append({"row": row, "prompt": _preview(attempts), "rewards": rewards})
            if any(attempt.failure for attempt in attempts):
                failed_rows.append(row)
        return {"groups": groups, "failed": failed_rows, "problems": self.problems}

    def group(self, row: int) -> dict[str, Any]:
        """Returns a group's transcripts, with the messages that all begin with as its `prompt`."""
        attempts = self.groups.get(row)
        if not attempts:
            raise NotFoundError(f"this step has no group {row}")
        template = _likeliest_template(attempts)
        transcripts = [_transcript(attempt, template) for attempt in attempts]
        prompt = _shared_prompt(transcripts)
        entries = []
        for attempt, transcript in zip(attempts, transcripts, strict=True):
            entry = attempt.model_dump(include={"reward", "failure", "advantage", "metrics"})
            entry["trained"] = attempt.has_loss
            entry["messages"] = transcript[len(prompt) :]
            entries.append(entry)
        row_fields = attempts[0].model_dump(include={"row", "origin", "data_source", "answer"})
        return row_fields | {"prompt": prompt, "attempts": entries}


def read_step(file: Path) -> StepTrajectories:
    """Reads a trajectory file, or raises `NotFoundError`. Damaged lines become `problems`."""
    with translate_os_errors(f"{file.name} cannot be read", NotFoundError):
        return _read_cached(file, file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _read_cached(file: Path, modified_ns: int) -> StepTrajectories:
    """Parses the file. `modified_ns` is only part of the cache's key."""
    lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    groups: dict[int, list[_StoredAttempt]] = {}
    damaged_lines = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            attempt = _StoredAttempt.model_validate_json(_replace_lone_surrogates(line))
        except (ValueError, RecursionError):
            damaged_lines.append(number)
        else:
            groups.setdefault(attempt.row, []).append(attempt)
    return StepTrajectories(groups, describe_damaged_lines(file.name, damaged_lines, "a rollout"))


def _replace_lone_surrogates(line: bytes) -> bytes:
    """Replaces halves of surrogate pairs, which the trainer writes but pydantic rejects."""
    if b"\\ud" not in line:
        return line
    return json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")


def _preview(attempts: Sequence[_StoredAttempt]) -> str:
    """Returns the start of the question, which tells groups apart better than a system prompt."""
    for attempt in attempts:
        first_reply_index = min(_match_turns(attempt).values(), default=None)
        prompt = attempt.messages[:first_reply_index]
        if prompt:
            user_messages = [message for message in prompt if message.get("role") == "user"]
            question = (user_messages or prompt)[-1]
            return _message_text(question)[:_PREVIEW_CHARACTERS]
    return str(attempts[0].origin or "")


def _shared_prompt(transcripts: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Returns the messages that all non-empty transcripts begin with, before any sampled turn."""
    prompt = []
    for first, *others in zip(*filter(None, transcripts), strict=False):
        if "turn" in first or any(message != first for message in others):
            break
        prompt.append(first)
    return prompt


def _transcript(attempt: _StoredAttempt, template: ResponseTemplate) -> list[dict[str, Any]]:
    """Returns an attempt's messages for the page, each with the `turn` that wrote it, if any.

    A turn that is in no message, such as one that a harness threw away, comes last.
    """
    transcript = [_transcript_entry(message, template) for message in attempt.messages]
    message_indices = _match_turns(attempt)
    for turn_index, turn in enumerate(attempt.turns):
        if turn_index in message_indices:
            entry = transcript[message_indices[turn_index]]
        else:
            entry = {"role": "assistant, not in the conversation", "text": "", "calls": []}
            transcript.append(entry)
        prefill = turn.prefill_in(entry["text"])
        entry["turn"] = turn.model_dump() | {"number": turn_index + 1, "opening": prefill}
    return transcript


def _transcript_entry(message: Mapping[str, Any], template: ResponseTemplate) -> dict[str, Any]:
    role = str(message.get("role", ""))
    return {"role": role, "text": _message_text(message), "calls": _tool_calls(message, template)}


def _match_turns(attempt: _StoredAttempt) -> dict[int, int]:
    """Returns the index of each turn's message, by the turn's index.

    They are paired from the end, because a prompt may have assistant messages of its own.
    """
    replies = [
        (index, _message_text(message))
        for index, message in enumerate(attempt.messages)
        if message.get("role") == "assistant"
    ]
    message_indices = {}
    for turn_index in reversed(range(len(attempt.turns))):
        for position in reversed(range(len(replies))):
            message_index, text = replies[position]
            if attempt.turns[turn_index].prefill_in(text) is not None:
                message_indices[turn_index] = message_index
                del replies[position:]
                break
    return message_indices


def _message_text(message: Mapping[str, Any]) -> str:
    """Returns a message's text. Content that is not text is shown as JSON."""
    content = message.get("content") or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        value = part.get("text", part) if isinstance(part, dict) else part
        texts.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return "".join(texts)


def _tool_calls(message: Mapping[str, Any], template: ResponseTemplate) -> list[Any]:
    """Returns a message's calls, which are a field in a prompt, and text in a sampled reply."""
    calls = message.get("tool_calls")
    if isinstance(calls, list):
        return [call.get("function") or call for call in calls if isinstance(call, dict)]
    return [
        {name: value for name, value in vars(call).items() if name != "id"}
        for call in _written_calls(message, template)
    ]


def _written_calls(
    message: Mapping[str, Any], template: ResponseTemplate
) -> list[ToolCall | BrokenCall]:
    if message.get("role") != "assistant":
        return []
    parts = ReplyParser(ReplyFormat(template)).push(_message_text(message), "stop")
    return [part for part in parts if isinstance(part, ToolCall | BrokenCall)]


def _likeliest_template(attempts: Sequence[_StoredAttempt]) -> ResponseTemplate:
    """Returns the response template that reads a group's calls best, since none was recorded."""
    messages = [message for attempt in attempts for message in attempt.messages]

    def count_calls(template: ResponseTemplate) -> tuple[int, int, int]:
        calls = [call for message in messages for call in _written_calls(message, template)]
        valid_calls = [call for call in calls if isinstance(call, ToolCall)]
        # A call without arguments proves least: in GLM's format, any word between the tags is one.
        return sum(bool(call.arguments) for call in valid_calls), len(valid_calls), len(calls)

    return max(builtin_templates().values(), key=count_calls)
