"""Finds a record's prompt and answer, as RL and supervised training both read them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.rows import TEMPLATED, is_blank
from tinsmith.data.columns.multiple_choice import (
    ANSWER_COLUMNS,
    Choices,
    find_numbering,
    read_choices,
    resolve_answer,
)
from tinsmith.data.columns.unused import has_value, is_shown
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.messages import Message, MessageReader, holds_messages, is_message
from tinsmith.data.record import Record, parse_if_nested
from tinsmith.data.sources import EXAMPLE_COLUMNS, PROMPT_COLUMNS, DataSource

_OTHER_SYSTEM_COLUMNS = ("system_prompt", "system_message")


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    columns: Sequence[str]  # that it was read from, as the record spells them
    is_text: bool  # the columns held text, and not messages
    choices: Choices | None = None

    @property
    def text_columns(self) -> Sequence[str]:
        return self.columns if self.is_text else ()


class PromptReader:
    """Reads the prompts of one source. It looks at all the `records` first, to learn how they number their choices."""

    def __init__(self, records: Sequence[Record], source: DataSource, *, sft: bool) -> None:
        self.source = source
        self.messages = MessageReader(source, sft)
        self._absent = [
            name
            for name in source.columns.prompts
            if not any(each.columns(name) for each in records)
        ]
        self._numbering = find_numbering(self._questions(records))

    def columns(self, record: Record) -> list[str]:
        """Finds the columns of the prompt. Of several that the source names, some may be empty."""
        named = self.source.columns.prompts
        if named:
            for name in self._absent:
                record.require(name)
            return [key for key in map(record.find, named) if key] or [record.require(*named)]
        if (
            record.find("test_list") and record.columns("text") and not record.find(*PROMPT_COLUMNS)
        ):  # as in MBPP
            return [record.require("text")]
        remedy = f"Name the prompt's with {self.source.setting('columns.prompt', 'NAME')}"
        if not self.messages.sft and record.find(*EXAMPLE_COLUMNS):
            remedy += '. To imitate replies instead, give method = "sft"'
        return [record.require(*PROMPT_COLUMNS, remedy=remedy)]

    def prompt(
        self, record: Record, columns: Sequence[str], *, has_own_truth: bool = False
    ) -> Prompt:
        """Reads the prompt from these columns, after any `history` and with any choices.

        A record with its own ground truth may show its choices in any way, and is then left as it is.
        """
        is_text = len(columns) > 1 or not holds_messages(record.fields[columns[0]])
        if is_text:
            messages = [
                {"role": "user", "content": "\n\n".join(record.text(key) for key in columns)}
            ]
            messages = self._history(record, messages) + messages
        else:
            messages = self.messages.column(record, columns[0])
        choices = read_choices(record, self.source)
        if choices is None:
            return Prompt(messages, columns, is_text)
        shown = "\n".join(map(message_text, messages))
        if choices.are_lettered_in(shown):
            return Prompt(messages, columns, is_text, None if has_own_truth else choices)
        if has_own_truth and choices.are_in(shown):
            return Prompt(messages, columns, is_text)
        if self.source.templated:
            raise record.error(
                "its choices cannot be added to a templated prompt. Put them in its text, "
                "with letters"
            )
        return Prompt(_with_choices(record, messages, choices), columns, is_text, choices)

    def with_system(self, record: Record, messages: list[Message]) -> list[Message]:
        """Makes the record's `system` column the first message."""
        key = record.find("system")
        if key is None:
            key = record.find(*_OTHER_SYSTEM_COLUMNS)
            if key is None or key in record.used or is_shown(record.fields[key], messages):
                return messages
        system = self.messages.turn(record, key, "system")
        if messages[0]["role"] != "system":
            return system + messages
        if messages[:1] != system:
            raise record.error(
                f"{key!r} differs from the system message that the messages begin with. "
                "Keep one of them"
            )
        return messages

    def with_templated_mark(self, record: Record, messages: list[Message]) -> list[Message]:
        """Marks the prompt, if the source says that it has been through the chat template."""
        if not self.source.templated:
            return messages
        roles = [message["role"] for message in messages]
        if roles not in (["user"], ["user", "assistant"]):
            raise record.error(
                "a templated prompt is one text, "
                f"but this row's messages have the roles {', '.join(roles):.80}. "
                "Put all that comes before the reply in the prompt's text"
            )
        return [{**messages[0], TEMPLATED: True}, *messages[1:]]

    def answer(self, record: Record, key: str, choices: Choices | None) -> Any:
        """Reads an answer as text, or as the list or object that it is. The index of a choice becomes its letter."""
        value = record.use(key)
        if isinstance(value, list | tuple | Mapping):
            return self.resolve(record, value, choices)
        if choices is None:
            return record.text(key)
        is_number = None if record.format == "delimited" else not isinstance(value, str)
        with error_prefix(record.origin):
            return resolve_answer(
                choices, record.text(key), is_number=is_number, numbering=self._numbering
            )

    def resolve(self, record: Record, truth: Any, choices: Choices | None) -> Any:
        """Does the same for a ground truth within a column. Of a list, any item is right."""
        if choices is None or not isinstance(truth, str | int | list):
            return truth
        if isinstance(truth, list):
            return [self.resolve(record, each, choices) for each in truth]
        with error_prefix(record.origin):
            return resolve_answer(
                choices, str(truth), is_number=isinstance(truth, int), numbering=self._numbering
            )

    def _questions(self, records: Sequence[Record]) -> Iterator[tuple[Choices, str]]:
        """Yields the choices and the answer of each multiple-choice record. A bad one is reported when it is read."""
        for record in records:
            try:
                choices = read_choices(record, self.source)
                key = choices and record.find(
                    self.source.columns.answer or "answer", *ANSWER_COLUMNS
                )
            except UserError:
                continue
            if choices and key:
                yield choices, str(record.fields[key])

    def _history(self, record: Record, prompt: list[Message]) -> list[Message]:
        """Reads Alpaca's `history`, which is a list of requests with their replies, or of messages."""
        key = record.find("history")
        history = parse_if_nested(record.fields[key]) if key else None
        if (
            key is None
            or key in record.used
            or not isinstance(history, list | tuple)
            or not has_value(history)
        ):
            return []
        if not record.find("instruction") and is_shown(history, prompt):
            return []
        if all(map(is_message, history)):
            return self.messages.column(record, key)
        messages = []
        for pair in record.nested(key):
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            if not (is_pair and all(isinstance(text, str) and not is_blank(text) for text in pair)):
                raise record.error(
                    f'{key!r} should be a list of pairs, such as [["request", "reply"]], '
                    f"but it has {pair!r:.80}. "
                    f"If it is no part of the conversation, give {self.source.how_to_ignore(key)}"
                )
            messages += [
                {"role": "user", "content": pair[0]},
                {"role": "assistant", "content": pair[1]},
            ]
        return messages


def _with_choices(record: Record, messages: list[Message], choices: Choices) -> list[Message]:
    """Adds the lettered choices to the last user message."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise record.error("it has choices, but no user message to show them in")
    question = messages[asked[-1]]
    extended = {**question, "content": f"{message_text(question)}\n\n{choices.lettered()}"}
    return [extended if message is question else message for message in messages]
