"""Reads a record's prompt and answer, in the same way for RL and for supervised training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.rows import TEMPLATED, is_blank
from tinsmith.data.columns.multiple_choice import (
    ANSWER_COLUMNS,
    Choices,
    infer_number_meaning,
    read_choices,
    resolve_answer,
)
from tinsmith.data.columns.unused import has_value, is_shown
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.messages import (
    MessageDict,
    MessageReader,
    holds_messages,
    is_message,
)
from tinsmith.data.record import Record, parse_if_nested
from tinsmith.data.sources import PROMPT_COLUMNS, SFT_COLUMNS, DataSource, absent_columns

_OTHER_SYSTEM_COLUMNS = ("system_prompt", "system_message")


@dataclass(frozen=True)
class RecordPrompt:
    """A record's prompt as messages, and the columns that it was read from."""

    messages: list[MessageDict]
    keys: Sequence[str]
    is_text: bool  # whether those columns held text, and not messages
    choices: Choices | None = None

    @property
    def text_keys(self) -> Sequence[str]:
        """The columns whose text made the user's message. There are none if it came as messages."""
        return self.keys if self.is_text else ()


class PromptReader:
    """Reads the prompts and answers of one source.

    It looks at all the `records` first, to learn what their numeric multiple-choice answers mean.
    """

    def __init__(self, records: Sequence[Record], source: DataSource, *, sft: bool) -> None:
        self.source = source
        self.message_reader = MessageReader(source, sft)
        self._sft = sft
        self._absent_prompt_columns = absent_columns(source.columns.prompt_columns, records)
        self._number_meaning = infer_number_meaning(self._choices_and_answers(records))

    def find_prompt_keys(self, record: Record) -> list[str]:
        """Returns the prompt's columns. If the source names several, some of them may be empty."""
        names = self.source.columns.prompt_columns
        if names:
            for name in self._absent_prompt_columns:
                record.require(name)  # This raises the error for a missing column.
            keys = [record.find(name) for name in names]
            return [key for key in keys if key] or [record.require(*names)]
        is_mbpp = record.find("test_list") and record.has_column("text")
        if is_mbpp and not record.find(*PROMPT_COLUMNS):
            return [record.require("text")]
        remedy = f"Name the prompt's with {self.source.format_setting('columns.prompt', 'NAME')}"
        if not self._sft and record.find(*SFT_COLUMNS):
            remedy += '. To imitate replies instead, give method = "sft"'
        return [record.require(*PROMPT_COLUMNS, remedy=remedy)]

    def read_prompt(
        self, record: Record, keys: Sequence[str], *, has_reward_spec: bool = False
    ) -> RecordPrompt:
        """Reads the prompt from these columns, after any `history` and with any choices added.

        A record with a reward spec of its own may show its choices in any way, and is not changed.
        """
        is_text = len(keys) > 1 or not holds_messages(record.fields[keys[0]])
        if is_text:
            text = "\n\n".join(record.text(key) for key in keys)
            question = {"role": "user", "content": text}
            messages = [*self._read_history(record, question), question]
        else:
            messages = self.message_reader.read_column(record, keys[0])
        choices = read_choices(record, self.source)
        if choices is None:
            return RecordPrompt(messages, keys, is_text)

        prompt_text = "\n".join(map(message_text, messages))
        if has_reward_spec and choices.are_in(prompt_text):
            return RecordPrompt(messages, keys, is_text)
        if choices.are_lettered_in(prompt_text):
            return RecordPrompt(messages, keys, is_text, choices)
        if self.source.templated:
            raise record.error(
                "its choices cannot be added to a templated prompt. Put them in its text, "
                "with letters"
            )
        return RecordPrompt(_append_choices(record, messages, choices), keys, is_text, choices)

    def add_system_message(self, record: Record, messages: list[MessageDict]) -> list[MessageDict]:
        """Returns the messages with the record's `system` column, if it has one, at their start."""
        key = record.find("system")
        if key is None:
            key = record.find(*_OTHER_SYSTEM_COLUMNS)
            if key is None or key in record.used_keys or is_shown(record.fields[key], messages):
                return messages
        system = self.message_reader.read_messages_or_text(record, key, "system")
        if messages[0]["role"] != "system":
            return system + messages
        if messages[:1] != system:
            raise record.error(
                f"{key!r} differs from the system message that the messages begin with. "
                "Keep one of them"
            )
        return messages

    def mark_if_templated(self, record: Record, messages: list[MessageDict]) -> list[MessageDict]:
        """Marks the first message if the source says that it has been through the chat template."""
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

    def read_answer(self, record: Record, key: str, choices: Choices | None) -> Any:
        """Reads an answer as text, a list or an object. A choice's index becomes its letter."""
        value = record.use(key)
        if isinstance(value, list | tuple | Mapping):
            return self.resolve_ground_truth(record, value, choices)
        if choices is None:
            return record.text(key)
        is_number = None if record.format == "csv" else not isinstance(value, str)
        with error_prefix(record.origin):
            return resolve_answer(
                choices, record.text(key), is_number=is_number, source_meaning=self._number_meaning
            )

    def resolve_ground_truth(self, record: Record, truth: Any, choices: Choices | None) -> Any:
        """Turns a choice's index or label into its letter, also in a list of accepted answers."""
        if choices is None or not isinstance(truth, str | int | list):
            return truth
        if isinstance(truth, list):
            return [self.resolve_ground_truth(record, item, choices) for item in truth]
        is_number = isinstance(truth, int)
        with error_prefix(record.origin):
            return resolve_answer(
                choices, str(truth), is_number=is_number, source_meaning=self._number_meaning
            )

    def _choices_and_answers(self, records: Sequence[Record]) -> Iterator[tuple[Choices, str]]:
        """Yields the choices and the answer of each multiple-choice record."""
        answer_names = (self.source.columns.answer or "answer", *ANSWER_COLUMNS)
        for record in records:
            try:
                choices = read_choices(record, self.source)
                key = record.find(*answer_names) if choices else None
            except UserError:
                continue  # The error is reported when the record itself is read.
            if choices and key:
                yield choices, str(record.fields[key])

    def _read_history(self, record: Record, question: MessageDict) -> list[MessageDict]:
        """Reads Alpaca's `history`, which is a list of [request, reply] pairs or of messages."""
        key = record.find("history")
        if key is None or key in record.used_keys:
            return []
        history = parse_if_nested(record.fields[key])
        if not isinstance(history, list | tuple) or not has_value(history):
            return []
        if not record.find("instruction") and is_shown(history, [question]):
            return []
        if all(map(is_message, history)):
            return self.message_reader.read_column(record, key)
        messages = []
        for pair in record.nested(key):
            if not _is_pair_of_texts(pair):
                raise record.error(
                    f'{key!r} should be a list of pairs, such as [["request", "reply"]], '
                    f"but it has {pair!r:.80}. "
                    f"If it is no part of the conversation, give {self.source.how_to_ignore(key)}"
                )
            request, reply = pair
            messages.append({"role": "user", "content": request})
            messages.append({"role": "assistant", "content": reply})
        return messages


def _is_pair_of_texts(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        return False
    return all(isinstance(text, str) and not is_blank(text) for text in value)


def _append_choices(
    record: Record, messages: list[MessageDict], choices: Choices
) -> list[MessageDict]:
    """Returns the messages with the lettered choices at the end of the last user message."""
    user_messages = [message for message in messages if message["role"] == "user"]
    if not user_messages:
        raise record.error("it has choices, but no user message to show them in")
    question = user_messages[-1]
    content = f"{message_text(question)}\n\n{choices.format_with_letters()}"
    return [{**each, "content": content} if each is question else each for each in messages]
