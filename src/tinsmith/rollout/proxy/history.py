"""Knows our own replies when a harness sends them back, and puts what the model wrote in their place."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.chat.messages import Message
from tinsmith.chat.reply_parser import END_THINK, THINK
from tinsmith.core.rows import Messages
from tinsmith.rollout.recorder import Reply


@dataclass(frozen=True, eq=False)
class Said:
    reply: Reply
    message: Message  # as the harness got it

    @classmethod
    def of(cls, reply: Reply, sent: Mapping[str, Any]) -> "Said":
        return cls(reply, Message.model_validate({"role": "assistant", "content": "", **sent}))

    def matches(self, message: Message) -> bool:
        """A harness may drop the reasoning, trim the text, write the arguments anew, and put the stop string back."""
        forms = [(_reasoning(self.message), self.message.text)]
        # Where the template knows no reasoning, it is sent as text, and litellm takes it out by itself.
        if thought := re.fullmatch(
            r"\s*<(think|thinking)>(.*?)</\1>(.*)", self.message.text, re.DOTALL
        ):
            forms.append((thought[2].strip(), thought[3]))
        return _calls(message) == _calls(self.message) and any(
            _reasoning(message) in ("", reasoning) and message.text.strip() == (text + stop).strip()
            for reasoning, text in forms
            for stop in ("", *self.reply.params.stop_strings)
        )


class History:
    """A reply is known by the messages before it, or by the id of a call, which survives their compaction."""

    def __init__(self) -> None:
        self.transcript: list[Mapping[str, Any]] = []  # each message once, as it first appeared
        self._after: dict[bytes, list[Said]] = {}  # by the digest of the messages before
        self._by_call: dict[str | None, Said] = {}
        self._shown: set[bytes] = set()

    def add(self, messages: Sequence[Message], replies: Sequence[Said]) -> None:
        digests = list(_digests(messages))
        for message, before, digest in zip(messages, digests, digests[1:], strict=False):
            if digest not in self._shown and not self._find(message, before):
                self.transcript.append(_plain(message))
        self._shown.update(digests)
        for said in replies:
            self.transcript.append(said.reply.message)
            self._after.setdefault(digests[-1], []).append(said)
            self._by_call.update((call.id, said) for call in said.message.tool_calls)

    def restored(self, messages: Sequence[Message], *, reasoning_as_text: bool) -> Messages:
        """With `reasoning_as_text`, reasoning that a harness took out of an edited reply goes back into its text."""
        unknown = _with_reasoning_as_text if reasoning_as_text else _plain
        found = map(self._find, messages, _digests(messages))
        return [
            said.reply.message if said else unknown(each)
            for each, said in zip(messages, found, strict=True)
        ]

    def _find(self, message: Message, before: bytes) -> Said | None:
        if message.role != "assistant":
            return None
        named = [self._by_call[call.id] for call in message.tool_calls if call.id in self._by_call]
        fitting = [
            said
            for said in (*named, *reversed(self._after.get(before, ())))
            if said.matches(message)
        ]
        return max(
            fitting,
            key=lambda said: said in named or said.message.text == message.text,
            default=None,
        )


def _digests(messages: Sequence[Message]) -> Iterator[bytes]:
    """Of each prefix, from the empty one on. They pass over what harnesses change in a message as it gets older."""
    yield (digest := b"")
    for message in messages:
        gist = json.dumps([message.role, message.text.strip(), _calls(message)], sort_keys=True)
        yield (digest := hashlib.sha256(digest + gist.encode()).digest())


def _plain(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    return {name: value for name, value in fields.items() if value} | {"content": message.text}


def _with_reasoning_as_text(message: Message) -> dict[str, Any]:
    plain = _plain(message)
    reasoning = plain.pop("reasoning_content", None)
    return (
        plain | {"content": f"{THINK}{reasoning}{END_THINK}{message.text}"} if reasoning else plain
    )


def _reasoning(message: Message) -> str:
    return (message.reasoning_content or "").strip()


def _calls(message: Message) -> list[tuple[str, dict[str, Any]]]:
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]
