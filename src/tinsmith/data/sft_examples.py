"""Turns records into the examples of supervised training, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.rows import REWARD_COLUMNS, Conversation, Example, TokenizedExample
from tinsmith.data.columns import feedback
from tinsmith.data.columns.multiple_choice import ANSWER_COLUMNS
from tinsmith.data.columns.prompts import Prompt, PromptReader
from tinsmith.data.columns.token_ids import read_tokenised
from tinsmith.data.columns.unused import is_shown, refuse_media_columns, refuse_unseen_columns
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.message_fields import untrained, with_standard_fields
from tinsmith.data.conversations.messages import Message, check_conversation, holds_messages
from tinsmith.data.conversations.tools import functions_column, read_tools
from tinsmith.data.record import Record, column_name
from tinsmith.data.sources import EXAMPLE_COLUMNS, PROMPT_COLUMNS, DataSource

_CHATS = ("messages", "conversations")
_OUTPUTS = ("output", "response")


def load_examples(source: DataSource) -> list[Example]:
    """Returns the source's examples, or raises all of its problems together."""
    problems = ErrorCollector()
    examples = to_examples(source.records(problems), source, problems)
    problems.raise_if_any()
    return examples


def to_examples(
    records: Sequence[Record], source: DataSource, problems: ErrorCollector
) -> list[Example]:
    if source.env_class:
        problems.add(
            UserError(f"{source.name}: env_class has no effect on supervised training. Remove it")
        )
    return problems.map(records, _ExampleReader(records, source).example)


def example_fields(example: Example) -> dict[str, Any]:
    """What `load_examples` reads as the same example."""
    if isinstance(example, TokenizedExample):
        return {"input_ids": example.input_ids, "loss_mask": example.loss_mask}
    return {"messages": example.messages, **({"tools": example.tools} if example.tools else {})}


def has_target(example: Example) -> bool:
    """Says whether anything in the example is to be trained. Nothing comes before the first token to predict it."""
    if isinstance(example, TokenizedExample):
        return any(example.loss_mask[1:])
    return any(
        each["role"] == "assistant" and each.get("weight") != 0 for each in example.messages[1:]
    )


def is_sft_record(record: Record) -> bool:
    """Whether the record is in a form that only supervised training reads."""
    has_pair = bool(feedback.rejected_column(record))
    if record.find(*PROMPT_COLUMNS):
        has_reply = has_pair or record.find(*_CHATS, "completion", "chosen")
        return bool(has_reply) and not record.find("answer", *REWARD_COLUMNS)
    return has_pair or any(record.columns(name) for name in (*EXAMPLE_COLUMNS, "chosen"))


class _ExampleReader:
    """Reads the examples of one source."""

    def __init__(self, records: Sequence[Record], source: DataSource) -> None:
        self._source = source
        self._prompts = PromptReader(records, source, sft=True)
        self._messages = self._prompts.messages
        self._classes = feedback.class_columns(records)
        self._is_named = bool(source.columns.prompt or source.columns.answer)

    def example(self, given: Record) -> Example:
        record = _with_input_unpacked(given)
        has_ids = not self._is_named and record.find("input_ids")
        if has_ids and (record.find("loss_mask", "labels") or not record.find(*_CHATS)):
            return self._tokenised(record)
        messages, prompt_columns = self._conversation(record)
        as_written = self._prompts.with_system(record, messages)
        tools = read_tools(
            record, [key for key in (record.find("tools"), functions_column(record)) if key]
        )
        is_bad = feedback.is_marked_bad(
            record, message_text(as_written[-1]), self._source, self._classes
        )
        refuse_unseen_columns(record, as_written, self._source, prompt_columns)
        if not is_bad:
            feedback.refuse_unread_feedback(record, as_written, self._source)
        as_written = self._prompts.with_templated_mark(record, as_written)
        messages = with_standard_fields(as_written, self._source.message_fields)
        if is_bad:
            messages = untrained(messages)
            as_written = untrained(as_written)
        check_conversation(record, messages, tools)
        return Conversation(
            messages, tools, record.origin, None if messages == as_written else as_written
        )

    def _tokenised(self, record: Record) -> TokenizedExample:
        example = read_tokenised(record, self._source)
        refuse_media_columns(record, self._source)
        if feedback.is_marked_bad(record, "", self._source, self._classes):
            return dataclasses.replace(example, loss_mask=[0] * len(example.loss_mask))
        feedback.refuse_unread_feedback(record, [], self._source)
        return example

    def _conversation(self, record: Record) -> tuple[list[Message], Sequence[str]]:
        """Returns the messages, and the columns whose text made the user's message."""
        chosen = None if self._source.columns.answer else feedback.chosen_column(record)
        chat = None if self._is_named else record.find(*_CHATS)
        if chat:
            return self._chat(record, chat, chosen), ()
        if chosen and not self._has_prompt(record):
            return self._whole_pair(record, chosen), ()
        is_alpaca = self._is_alpaca(record)
        prompt = self._prompt(record, is_alpaca=is_alpaca)
        if not chosen and self._names_a_chat(record, prompt):
            return self._chat(record, prompt.columns[0], None), ()
        key = chosen or self._reply_column(record, prompt, is_alpaca=is_alpaca)
        if holds_messages(record.fields[key]):
            reply = self._messages.column(record, key)
        else:
            reply = [{"role": "assistant", "content": self._text_reply(record, key, prompt)}]
        if chosen and _is_whole(reply) and prompt.is_text:
            return self._whole_pair(record, chosen, prompt), ()
        if is_alpaca and not chosen and not _is_whole(reply):  # Alpaca's `history` is trained too
            return prompt.messages + reply, prompt.text_columns
        return _joined(record, prompt.messages, reply, key), prompt.text_columns

    def _chat(self, record: Record, key: str, chosen: str | None) -> list[Message]:
        """Reads a column of messages, whose last reply may be in another column."""
        messages = self._messages.column(record, key)
        last_role = messages[-1]["role"]
        if last_role != "assistant":
            replies = (
                ("completion", *_OUTPUTS, "answer")
                if last_role == "user"
                else ("completion", *_OUTPUTS)
            )
            reply = chosen or record.find(*replies)
            return (
                _joined(record, messages, self._turn(record, reply), reply) if reply else messages
            )
        rejected = feedback.rejected_column(record)
        if chosen is None:
            return untrained(messages[:-1]) + messages[-1:] if rejected else messages
        better = self._turn(record, chosen)
        if _same(better[-1:], messages[-1:]):
            return messages if _is_whole(better) else untrained(messages[:-1]) + messages[-1:]
        if rejected and _same(self._turn(record, rejected)[-1:], messages[-1:]):
            return _joined(record, messages[:-1], better, chosen)
        raise record.error(
            f"{key!r} ends in a reply that is not the one in {chosen!r}. Remove one of them"
        )

    def _whole_pair(
        self, record: Record, chosen: str, prompt: Prompt | None = None
    ) -> list[Message]:
        """Reads a `chosen` that is the whole conversation. What it shares with the rejected one is the prompt."""
        better = self._turn(record, chosen)
        if not _is_whole(better):
            raise record.error(
                f"{chosen!r} has a reply, but no column has its prompt. Name that column with "
                f"{self._source.setting('columns.prompt', 'NAME')}, "
                f"or make {chosen!r} a list of all the messages"
            )
        if prompt and not is_shown(message_text(prompt.messages[-1]), better):
            raise record.error(
                f"the messages of {chosen!r} lack the text of {prompt.columns[0]!r}. Put it in them"
            )
        shared = max(
            index for index, message in enumerate(better) if message["role"] != "assistant"
        )
        rejected = feedback.rejected_column(record)
        if rejected and holds_messages(record.fields[rejected]):
            worse = self._messages.column(record, rejected)
            differing = (
                index
                for index in range(shared)
                if not _same(better[: index + 1], worse[: index + 1])
            )
            shared = next(differing, shared) if _is_whole(worse) else shared
        return untrained(better[:shared]) + better[shared:]

    def _turn(self, record: Record, key: str) -> list[Message]:
        return self._messages.turn(record, key, "assistant")

    def _has_prompt(self, record: Record) -> bool:
        return bool(self._source.columns.prompt or record.find(*PROMPT_COLUMNS, "instruction"))

    def _names_a_chat(self, record: Record, prompt: Prompt) -> bool:
        """Says whether `columns.prompt` names a whole conversation, which no other column has a reply to."""
        columns = self._source.columns
        has_reply = columns.answer or record.find("completion", "answer", *_OUTPUTS)
        return bool(columns.prompt) and prompt.messages[-1]["role"] == "assistant" and not has_reply

    def _is_alpaca(self, record: Record) -> bool:
        has_output = any(record.columns(name) for name in _OUTPUTS)
        named = self._source.columns.prompts
        if named:
            has_reply = has_output or self._source.columns.answer or feedback.chosen_column(record)
            return [column_name(name) for name in named] == ["instruction"] and bool(has_reply)
        return bool(record.find("instruction")) and (has_output or not record.find(*PROMPT_COLUMNS))

    def _prompt(self, record: Record, *, is_alpaca: bool) -> Prompt:
        if is_alpaca:
            answer = (
                record.find(self._source.columns.answer) if self._source.columns.answer else None
            )
            parts = (record.require("instruction"), record.find("input"), record.find("context"))
            return self._prompts.prompt(record, [key for key in parts if key and key != answer])
        if not (self._is_named or record.find("test_list")):
            prompt = self._source.setting("columns.prompt", "NAME")
            remedy = (
                f"Name yours with {prompt}, and {self._source.setting('columns.answer', 'NAME')}"
            )
            record.require(*EXAMPLE_COLUMNS, *PROMPT_COLUMNS, remedy=remedy)
        return self._prompts.prompt(record, self._prompts.columns(record))

    def _reply_column(self, record: Record, prompt: Prompt, *, is_alpaca: bool) -> str:
        if self._source.columns.answer:
            return record.require(self._source.columns.answer)
        if is_alpaca:
            return record.require(*_OUTPUTS)
        if (
            prompt.choices
            and not record.find("completion", "answer")
            and record.find(*ANSWER_COLUMNS)
        ):
            return record.require(*ANSWER_COLUMNS)
        remedy = f"Name the answer's with {self._source.setting('columns.answer', 'NAME')}"
        return record.require("completion", "answer", remedy=remedy)

    def _text_reply(self, record: Record, key: str, prompt: Prompt) -> str:
        record.text(key)  # refuses an object, which RL would take
        reply: str = self._prompts.answer(record, key, prompt.choices)
        return reply


def _with_input_unpacked(record: Record) -> Record:
    """Gives the `messages` and `tools` within `input` columns of their own. OpenAI's preference pairs have them so."""
    given = record.fields.get("input")
    if not (isinstance(given, Mapping) and "messages" in given) or record.find(*_CHATS):
        return record
    unpacked = record.nested_without_padding("input")
    fields = {key: value for key, value in record.fields.items() if key != "input"} | unpacked

    def unpadded(key: str) -> Any:
        return unpacked[key] if key in unpacked else record.nested_without_padding(key)

    return dataclasses.replace(record, fields=fields, unpadded=unpadded)


def _is_whole(reply: Sequence[Message]) -> bool:
    """Says whether messages that were given as a reply are a conversation from its start."""
    return reply[0]["role"] in ("system", "developer", "user")


def _same(first: Sequence[Message], second: Sequence[Message]) -> bool:
    def essence(messages: Sequence[Message]) -> list[Any]:
        return [
            (each["role"], message_text(each).strip(), each.get("tool_calls")) for each in messages
        ]

    return essence(first) == essence(second)


def _joined(record: Record, prompt: list[Message], reply: list[Message], key: str) -> list[Message]:
    """Puts a reply after its prompt, whose own replies are not trained. The reply's column may repeat the prompt."""
    if _is_whole(reply):
        for start in (0, 1):  # the prompt's system message may not be repeated
            repeated = prompt[start:]
            if repeated and _same(reply[: len(repeated)], repeated):
                return untrained(prompt) + reply[len(repeated) :]
        if prompt[-1]["role"] == "user":
            raise record.error(
                f"{key!r} should be the reply, or the prompt and then the reply, "
                "but it begins otherwise"
            )
    return untrained(prompt) + reply
