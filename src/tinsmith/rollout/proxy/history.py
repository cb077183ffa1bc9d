"""Recognises our own replies when a harness sends them back, and restores their exact text.

A harness gets a reply parsed into content, reasoning and tool calls. Rendering those again would
seldom give the text that the model wrote, and the sampled tokens could then not be reused.
"""

import bisect
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.messages import Message
from tinsmith.chat.openai.chat_choice import ChatChoiceBuilder
from tinsmith.chat.reply_parser import END_THINK, THINK
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Messages
from tinsmith.rollout.recorder import Reply
from tinsmith.rollout.trajectory import Turn

_INLINE_REASONING = re.compile(
    r"\s*<(?P<tag>think|thinking)>(?P<reasoning>.*?)</(?P=tag)>(?P<answer>.*)", re.DOTALL
)


@dataclass(frozen=True, eq=False)
class SentReply:
    """A reply of the model, and the message that the harness was sent for it."""

    reply: Reply
    message: Message

    @classmethod
    def from_choice(
        cls, reply: Reply, choice: ChatChoiceBuilder, tokenizer: Tokenizer
    ) -> "SentReply":
        """Pairs a reply with the message of its choice, and drops what the choice left out."""
        message = Message.model_validate(
            {"role": "assistant", "content": "", **choice.last_message}
        )
        if choice.cut_at is not None:
            # The text may have been cut within a list of calls, so later prompts get the fields.
            turn = _cut_turn(reply.turn, choice.cut_at, tokenizer)
            reply = replace(reply, turn=turn, message=_to_dict(message))
        return cls(reply, message)

    def matches(self, message: Message) -> bool:
        """Returns whether a message is this reply, after the changes that harnesses often make.

        They drop the reasoning, trim the text, serialise arguments anew, and add the stop string.
        """
        if _tool_calls(message) != _tool_calls(self.message):
            return False
        if self._matches_text(message, _reasoning(self.message), self.message.text):
            return True
        # If the template has no format for reasoning, the harness gets the reasoning as part of the
        # text. A harness that uses litellm splits it off by itself.
        inline = _INLINE_REASONING.fullmatch(self.message.text)
        if inline is None:
            return False
        return self._matches_text(message, inline["reasoning"].strip(), inline["answer"])

    def _matches_text(self, message: Message, reasoning: str, answer: str) -> bool:
        if _reasoning(message) not in ("", reasoning):
            return False
        endings = ("", *self.reply.params.stop_strings)
        return any(message.text.strip() == (answer + ending).strip() for ending in endings)


class ReplyHistory:
    """The replies of one episode, indexed so that they can be found in later requests.

    A reply is found by the messages before it, or by the id of one of its tool calls. The id still
    works after a harness has compacted those messages.
    """

    def __init__(self) -> None:
        self.transcript: list[Mapping[str, Any]] = []  # each message once, as it first appeared
        self._replies_by_prefix: dict[bytes, list[SentReply]] = {}
        self._replies_by_call_id: dict[str | None, SentReply] = {}
        self._seen_prefixes: set[bytes] = set()

    def add(self, messages: Sequence[Message], replies: Sequence[SentReply]) -> None:
        """Records a request's messages, and the replies that were sent for it."""
        digests = _prefix_digests(messages)
        for index, message in enumerate(messages):
            is_new = digests[index + 1] not in self._seen_prefixes
            if is_new and not self._find(message, digests[index]):
                self.transcript.append(_to_dict(message))
        self._seen_prefixes.update(digests)
        for sent in replies:
            self.transcript.append(sent.reply.message)
            self._replies_by_prefix.setdefault(digests[-1], []).append(sent)
            for call in sent.message.tool_calls:
                self._replies_by_call_id[call.id] = sent

    def restore(self, messages: Sequence[Message], *, reasoning_as_text: bool) -> Messages:
        """Returns the messages with each of our replies as the model wrote it.

        With `reasoning_as_text`, any other message's reasoning is moved into its text.
        """
        convert = _to_dict_with_inline_reasoning if reasoning_as_text else _to_dict
        digests = _prefix_digests(messages)
        restored = []
        tool_names: dict[str | None, str] = {}
        for index, message in enumerate(messages):
            sent = self._find(message, digests[index])
            if sent:
                restored.append(sent.reply.message)
                tool_names = {call.id: call.function.name for call in message.tool_calls if call.id}
            elif message.tool_call_id in tool_names:
                # The reply's text lacks the ids that the harness was sent.
                restored.append({"name": tool_names[message.tool_call_id], **convert(message)})
            else:
                restored.append(convert(message))
        return restored

    def _find(self, message: Message, prefix_digest: bytes) -> SentReply | None:
        """Returns the reply that a message stands for, given the digest of the messages before it.

        A reply with the same call id or exactly the same text is preferred, and then the latest.
        """
        if message.role != "assistant":
            return None
        call_ids = [call.id for call in message.tool_calls if call.id in self._replies_by_call_id]
        by_call_id = [self._replies_by_call_id[call_id] for call_id in call_ids]
        by_prefix = self._replies_by_prefix.get(prefix_digest, [])
        matching = [sent for sent in (*by_call_id, *reversed(by_prefix)) if sent.matches(message)]
        for sent in matching:
            if sent in by_call_id or sent.message.text == message.text:
                return sent
        return matching[0] if matching else None


def _cut_turn(turn: Turn, num_characters: int, tokenizer: Tokenizer) -> Turn:
    """Returns the turn as if sampling had stopped once its text had so many characters."""
    tokens = turn.tokens.tolist()

    def text_length(num_tokens: int) -> int:
        return len(decode_tokens(tokenizer, tokens[:num_tokens]))

    end = bisect.bisect_left(range(len(tokens)), num_characters, key=text_length)
    return replace(turn, tokens=turn.tokens[:end], logprobs=turn.logprobs[:end], stop_reason="stop")


def _prefix_digests(messages: Sequence[Message]) -> list[bytes]:
    """Returns a digest of `messages[:n]` for each n from 0 to `len(messages)`.

    The digests ignore what harnesses change in a message as it gets older, such as its reasoning.
    """
    digests = [b""]
    for message in messages:
        stable_fields = [message.role, message.text.strip(), _tool_calls(message)]
        encoded = json.dumps(stable_fields, sort_keys=True).encode()
        digests.append(hashlib.sha256(digests[-1] + encoded).digest())
    return digests


def _to_dict(message: Message) -> dict[str, Any]:
    """Returns a message's fields that are not empty, with its content as a string."""
    fields = message.model_dump(exclude_none=True)
    return {name: value for name, value in fields.items() if value} | {"content": message.text}


def _to_dict_with_inline_reasoning(message: Message) -> dict[str, Any]:
    fields = _to_dict(message)
    reasoning = fields.pop("reasoning_content", None)
    if reasoning:
        fields["content"] = f"{THINK}{reasoning}{END_THINK}{message.text}"
    return fields


def _reasoning(message: Message) -> str:
    return (message.reasoning_content or "").strip()


def _tool_calls(message: Message) -> list[tuple[str, dict[str, Any]]]:
    """Returns the name and the arguments of each call, without its id."""
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]
