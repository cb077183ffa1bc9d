"""Turns records into the examples of supervised training, and examples back into fields.

A record may be a chat, a prompt with its completion, an Alpaca instruction, a preference pair, or
token ids.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.rows import REWARD_COLUMNS, Conversation, Example, TokenizedExample
from tinsmith.data.columns import feedback
from tinsmith.data.columns.multiple_choice import ANSWER_COLUMNS
from tinsmith.data.columns.prompts import PromptReader, RecordPrompt
from tinsmith.data.columns.token_ids import read_tokenized
from tinsmith.data.columns.unused import is_shown, reject_media_columns, reject_unseen_columns
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.message_fields import mark_untrained, normalize_fields
from tinsmith.data.conversations.messages import MessageDict, check_conversation, holds_messages
from tinsmith.data.conversations.tools import functions_column, read_tools
from tinsmith.data.record import Record, column_name
from tinsmith.data.sources import PROMPT_COLUMNS, SFT_COLUMNS, DataSource

_CHAT_COLUMNS = ("messages", "conversations")
_OUTPUT_COLUMNS = ("output", "response")


def to_examples(
    records: Sequence[Record], source: DataSource, errors: ErrorCollector
) -> list[Example]:
    """Returns an example for each valid record, and adds an error for each of the others."""
    if source.env_class:
        errors.add(
            UserError(f"{source.name}: env_class has no effect on supervised training. Remove it")
        )
    return errors.map(records, _ExampleReader(records, source).read)


def example_fields(example: Example) -> dict[str, Any]:
    """Returns the columns that would be loaded as the same example again."""
    if isinstance(example, TokenizedExample):
        return {"input_ids": example.input_ids, "loss_mask": example.loss_mask}
    tools = {"tools": example.tools} if example.tools else {}
    return {"messages": example.messages, **tools}


def has_target(example: Example) -> bool:
    """Returns whether anything in the example is trained.

    The first token or message never is, because nothing comes before it to predict it from.
    """
    if isinstance(example, TokenizedExample):
        return any(example.loss_mask[1:])
    return any(
        message["role"] == "assistant" and message.get("weight") != 0
        for message in example.messages[1:]
    )


def is_sft_record(record: Record) -> bool:
    """Returns whether a record is in a form that only supervised training reads."""
    is_pair = bool(feedback.rejected_column(record))
    if record.find(*PROMPT_COLUMNS):
        has_reply = is_pair or record.find(*_CHAT_COLUMNS, "completion", "chosen")
        return bool(has_reply) and not record.find("answer", *REWARD_COLUMNS)
    return is_pair or record.has_column(*SFT_COLUMNS, "chosen")


class _RecordMessages(NamedTuple):
    messages: list[MessageDict]
    # The columns whose text made the user's message. There are none if it came as messages.
    prompt_keys: Sequence[str] = ()


class _ExampleReader:
    """Reads the examples of one source."""

    def __init__(self, records: Sequence[Record], source: DataSource) -> None:
        self._source = source
        self._prompts = PromptReader(records, source, sft=True)
        self._messages = self._prompts.message_reader
        self._class_columns = feedback.find_class_columns(records)
        self._has_named_columns = bool(source.columns.prompt or source.columns.answer)

    def read(self, record: Record) -> Example:
        """Converts one record, or raises `UserError`."""
        record = _unpack_input_column(record)
        has_ids = not self._has_named_columns and record.find("input_ids")
        if has_ids and (record.find("loss_mask", "labels") or not record.find(*_CHAT_COLUMNS)):
            return self._read_tokenized(record)
        return self._read_conversation(record)

    def _read_tokenized(self, record: Record) -> TokenizedExample:
        example = read_tokenized(record, self._source)
        reject_media_columns(record, self._source)
        if feedback.is_marked_bad(record, "", self._source, self._class_columns):
            return dataclasses.replace(example, loss_mask=[0] * len(example.loss_mask))
        feedback.reject_unused_feedback(record, [], self._source)
        return example

    def _read_conversation(self, record: Record) -> Conversation:
        source = self._source
        messages, prompt_keys = self._read_messages(record)
        as_written = self._prompts.add_system_message(record, messages)
        tool_keys = [key for key in (record.find("tools"), functions_column(record)) if key]
        tools = read_tools(record, tool_keys)

        last_text = message_text(as_written[-1])
        is_bad = feedback.is_marked_bad(record, last_text, source, self._class_columns)
        reject_unseen_columns(record, as_written, source, prompt_keys)
        if not is_bad:
            feedback.reject_unused_feedback(record, as_written, source)

        as_written = self._prompts.mark_if_templated(record, as_written)
        messages = normalize_fields(as_written, source.message_fields)
        if is_bad:
            messages = mark_untrained(messages)
            as_written = mark_untrained(as_written)
        check_conversation(record, messages, tools)
        return Conversation(
            messages, tools, record.origin, None if messages == as_written else as_written
        )

    def _read_messages(self, record: Record) -> _RecordMessages:
        """Works out which form a record has, and reads its messages."""
        chosen_key = None if self._source.columns.answer else feedback.chosen_column(record)
        chat_key = None if self._has_named_columns else record.find(*_CHAT_COLUMNS)
        if chat_key:
            return _RecordMessages(self._read_chat(record, chat_key, chosen_key))
        if chosen_key and not self._has_prompt(record):
            return _RecordMessages(self._read_chosen_conversation(record, chosen_key))

        is_alpaca = self._is_alpaca(record)
        prompt = self._read_alpaca_prompt(record) if is_alpaca else self._read_prompt(record)
        if not chosen_key and self._is_prompt_a_whole_chat(record, prompt):
            return _RecordMessages(self._read_chat(record, prompt.keys[0], None))

        reply_key = chosen_key or self._find_reply_key(record, prompt, is_alpaca=is_alpaca)
        reply = self._read_reply(record, reply_key, prompt)
        if chosen_key and _starts_conversation(reply) and prompt.is_text:
            return _RecordMessages(self._read_chosen_conversation(record, chosen_key, prompt))
        if is_alpaca and not chosen_key and not _starts_conversation(reply):
            # The replies in Alpaca's `history` are trained too.
            return _RecordMessages(prompt.messages + reply, prompt.text_keys)
        messages = _append_reply(record, prompt.messages, reply, reply_key)
        return _RecordMessages(messages, prompt.text_keys)

    def _read_chat(self, record: Record, key: str, chosen_key: str | None) -> list[MessageDict]:
        """Reads a column of messages, whose last reply may be in another column."""
        messages = self._messages.read_column(record, key)
        last_role = messages[-1]["role"]
        if last_role == "assistant":
            return self._apply_preference(record, key, messages, chosen_key)
        reply_names = ["completion", *_OUTPUT_COLUMNS]
        if last_role == "user":
            reply_names.append("answer")
        reply_key = chosen_key or record.find(*reply_names)
        if not reply_key:
            return messages
        return _append_reply(record, messages, self._read_assistant(record, reply_key), reply_key)

    def _apply_preference(
        self, record: Record, key: str, messages: list[MessageDict], chosen_key: str | None
    ) -> list[MessageDict]:
        """Reconciles a chat that ends in a reply with any `chosen` and `rejected` beside it.

        A preference pair judges only the last reply, so earlier replies are not trained.
        """
        rejected_key = feedback.rejected_column(record)
        if chosen_key is None:
            return _train_only_last(messages) if rejected_key else messages
        chosen = self._read_assistant(record, chosen_key)
        if _are_same(chosen[-1:], messages[-1:]):
            return messages if _starts_conversation(chosen) else _train_only_last(messages)
        if rejected_key:
            rejected = self._read_assistant(record, rejected_key)
            if _are_same(rejected[-1:], messages[-1:]):
                return _append_reply(record, messages[:-1], chosen, chosen_key)
        raise record.error(
            f"{key!r} ends in a reply that is not the one in {chosen_key!r}. Remove one of them"
        )

    def _read_chosen_conversation(
        self, record: Record, chosen_key: str, prompt: RecordPrompt | None = None
    ) -> list[MessageDict]:
        """Reads a `chosen` that is a whole conversation, and leaves its prompt untrained.

        The prompt is what it shares with `rejected`, or else all before its last replies.
        """
        chosen = self._read_assistant(record, chosen_key)
        if not _starts_conversation(chosen):
            raise record.error(
                f"{chosen_key!r} has a reply, but no column has its prompt. Name that column with "
                f"{self._source.format_setting('columns.prompt', 'NAME')}, "
                f"or make {chosen_key!r} a list of all the messages"
            )
        if prompt and not is_shown(message_text(prompt.messages[-1]), chosen):
            raise record.error(
                f"the messages of {chosen_key!r} lack the text of {prompt.keys[0]!r}. "
                "Put it in them"
            )
        roles = [message["role"] for message in chosen]
        prompt_end = max(index for index, role in enumerate(roles) if role != "assistant")
        rejected_key = feedback.rejected_column(record)
        if rejected_key and holds_messages(record.fields[rejected_key]):
            rejected = self._messages.read_column(record, rejected_key)
            if _starts_conversation(rejected):
                prompt_end = _common_prefix_length(chosen[:prompt_end], rejected)
        return mark_untrained(chosen[:prompt_end]) + chosen[prompt_end:]

    def _read_assistant(self, record: Record, key: str) -> list[MessageDict]:
        return self._messages.read_messages_or_text(record, key, "assistant")

    def _has_prompt(self, record: Record) -> bool:
        return bool(self._source.columns.prompt or record.find(*PROMPT_COLUMNS, "instruction"))

    def _is_prompt_a_whole_chat(self, record: Record, prompt: RecordPrompt) -> bool:
        """Returns whether `columns.prompt` names a chat that has the record's only reply."""
        columns = self._source.columns
        has_reply = columns.answer or record.find("completion", "answer", *_OUTPUT_COLUMNS)
        return bool(columns.prompt) and prompt.messages[-1]["role"] == "assistant" and not has_reply

    def _is_alpaca(self, record: Record) -> bool:
        """Returns whether the prompt is Alpaca's `instruction`, with any `input` after it."""
        has_output = record.has_column(*_OUTPUT_COLUMNS)
        names = self._source.columns.prompt_columns
        if names:
            has_reply = has_output or self._source.columns.answer or feedback.chosen_column(record)
            return [column_name(name) for name in names] == ["instruction"] and bool(has_reply)
        return bool(record.find("instruction")) and (has_output or not record.find(*PROMPT_COLUMNS))

    def _read_alpaca_prompt(self, record: Record) -> RecordPrompt:
        answer_name = self._source.columns.answer
        answer_key = record.find(answer_name) if answer_name else None
        keys = [record.require("instruction"), *record.find_all("input", "context")]
        return self._prompts.read_prompt(record, [key for key in keys if key != answer_key])

    def _read_prompt(self, record: Record) -> RecordPrompt:
        if not (self._has_named_columns or record.find("test_list")):
            # For a record of no known form, this raises an error that lists every form's columns.
            name_prompt = self._source.format_setting("columns.prompt", "NAME")
            name_answer = self._source.format_setting("columns.answer", "NAME")
            remedy = f"Name yours with {name_prompt}, and {name_answer}"
            record.require(*SFT_COLUMNS, *PROMPT_COLUMNS, remedy=remedy)
        return self._prompts.read_prompt(record, self._prompts.find_prompt_keys(record))

    def _find_reply_key(self, record: Record, prompt: RecordPrompt, *, is_alpaca: bool) -> str:
        if self._source.columns.answer:
            return record.require(self._source.columns.answer)
        if is_alpaca:
            return record.require(*_OUTPUT_COLUMNS)
        key = record.find("completion", "answer")
        if not key and prompt.choices:
            key = record.find(*ANSWER_COLUMNS)
        if key:
            return key
        remedy = f"Name the answer's with {self._source.format_setting('columns.answer', 'NAME')}"
        return record.require("completion", "answer", remedy=remedy)

    def _read_reply(self, record: Record, key: str, prompt: RecordPrompt) -> list[MessageDict]:
        if holds_messages(record.fields[key]):
            return self._messages.read_column(record, key)
        record.text(key)  # This rejects an object, which `read_answer` accepts for RL.
        text = self._prompts.read_answer(record, key, prompt.choices)
        return [{"role": "assistant", "content": text}]


def _unpack_input_column(record: Record) -> Record:
    """Turns the `messages` and `tools` in the `input` of OpenAI's pairs into columns."""
    value = record.fields.get("input")
    if not (isinstance(value, Mapping) and "messages" in value) or record.find(*_CHAT_COLUMNS):
        return record
    unpacked = record.nested_without_padding("input")
    other_fields = {key: cell for key, cell in record.fields.items() if key != "input"}

    def get_unpadded(key: str) -> Any:
        return unpacked[key] if key in unpacked else record.nested_without_padding(key)

    return dataclasses.replace(record, fields=other_fields | unpacked, get_unpadded=get_unpadded)


def _starts_conversation(reply: Sequence[MessageDict]) -> bool:
    """Returns whether the messages in a reply's column are a conversation from its start."""
    return reply[0]["role"] in ("system", "developer", "user")


def _train_only_last(messages: list[MessageDict]) -> list[MessageDict]:
    return mark_untrained(messages[:-1]) + messages[-1:]


def _is_same_message(first: MessageDict, second: MessageDict) -> bool:
    """Compares two messages by their role, stripped text and tool calls."""
    if first["role"] != second["role"] or first.get("tool_calls") != second.get("tool_calls"):
        return False
    return message_text(first).strip() == message_text(second).strip()


def _common_prefix_length(first: Sequence[MessageDict], second: Sequence[MessageDict]) -> int:
    length = 0
    for pair in zip(first, second, strict=False):
        if not _is_same_message(*pair):
            break
        length += 1
    return length


def _are_same(first: Sequence[MessageDict], second: Sequence[MessageDict]) -> bool:
    return len(first) == len(second) == _common_prefix_length(first, second)


def _append_reply(
    record: Record, prompt: list[MessageDict], reply: list[MessageDict], reply_key: str
) -> list[MessageDict]:
    """Puts a reply after its prompt, whose own replies are not trained.

    The reply's column may repeat the prompt, with or without its first (system) message.
    """
    if _starts_conversation(reply):
        for repeated in (prompt, prompt[1:]):
            if repeated and _are_same(reply[: len(repeated)], repeated):
                return mark_untrained(prompt) + reply[len(repeated) :]
        if prompt[-1]["role"] == "user":
            raise record.error(
                f"{reply_key!r} should be the reply, or the prompt and then the reply, "
                "but it begins otherwise"
            )
    return mark_untrained(prompt) + reply
