"""Turns records into the examples of supervised training, and back."""

from collections.abc import Sequence
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.core.problems import Problems
from tinsmith.core.rows import REWARD_COLUMNS, Conversation, Example, Tokenised
from tinsmith.data.messages import read_messages, read_tools, read_turn, warn_of_unseen_columns, with_system
from tinsmith.data.record import Record, column_name
from tinsmith.data.rows import prompt_column
from tinsmith.data.sources import EXAMPLE_COLUMNS, PROMPT_COLUMNS, DataSource

_CHATS = ("messages", "conversations")
_OUTPUTS = ("output", "response")
_IGNORED = -100  # as a label


def load_examples(source: DataSource) -> list[Example]:
    problems = Problems()
    examples = to_examples(source.records(problems), source, problems)
    problems.raise_any()
    return examples


def to_examples(records: Sequence[Record], source: DataSource, problems: Problems) -> list[Example]:
    if source.env_class:
        problems.add(UserError(f"{source.name}: env_class has no effect on supervised training. Remove it"))
    pairs = problems.each(records, lambda record: (record, _example(record, source)))
    examples = [example for _, example in pairs]
    warn_of_unseen_columns((record, each.messages) for record, each in pairs if isinstance(each, Conversation))
    return examples


def example_fields(example: Example) -> dict[str, Any]:
    """What `load_examples` reads as the same example."""
    if isinstance(example, Tokenised):
        return {"input_ids": example.input_ids, "loss_mask": example.loss_mask}
    return {"messages": example.messages, **({"tools": example.tools} if example.tools else {})}


def is_example(record: Record) -> bool:
    """Whether the record is in a form that only supervised training reads."""
    if record.find(*PROMPT_COLUMNS):
        return bool(record.find(*_CHATS, "completion")) and not record.find("answer", *REWARD_COLUMNS)
    return any(record.columns(name) for name in EXAMPLE_COLUMNS)


def _example(record: Record, source: DataSource) -> Example:
    named = source.columns.prompt or source.columns.answer
    if not named and record.find("input_ids") and (record.find("loss_mask", "labels") or not record.find(*_CHATS)):
        return _tokenised(record)
    if not named and (key := record.find(*_CHATS)):
        messages = read_messages(record, key)
    elif _is_alpaca(record, source):
        messages = _alpaca(record, source)
    elif named:
        messages = _exchange(record, source)
    else:
        record.require(*EXAMPLE_COLUMNS, *PROMPT_COLUMNS, remedy="Name yours with columns.prompt and columns.answer")
        messages = _exchange(record, source)
    tools = read_tools(record, key) if (key := record.find("tools")) else []
    return Conversation(with_system(record, messages), tools, record.origin)


def _exchange(record: Record, source: DataSource) -> list[dict[str, Any]]:
    prompt = read_turn(record, prompt_column(record, source), "user")
    if source.columns.answer:
        answer = record.require(source.columns.answer)
    else:
        answer = record.require("completion", "answer", remedy='Name the answer\'s with columns.answer = "..."')
    untrained = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in prompt]
    return untrained + read_turn(record, answer, "assistant")


def _is_alpaca(record: Record, source: DataSource) -> bool:
    has_output = any(record.columns(name) for name in _OUTPUTS)
    if source.columns.prompt:
        return column_name(source.columns.prompt) == "instruction" and bool(has_output or source.columns.answer)
    return bool(record.find("instruction")) and (has_output or not record.find(*PROMPT_COLUMNS))


def _alpaca(record: Record, source: DataSource) -> list[dict[str, Any]]:
    if (history := record.find("history")) and record.nested(history):
        raise record.error(f"{history!r} is not read. Give a conversation of several turns as `messages`")
    output = record.require(source.columns.answer) if source.columns.answer else record.require(*_OUTPUTS)
    parts = (record.require("instruction"), record.find("input"), record.find("context"))
    request = "\n\n".join(record.text(key) for key in parts if key and key != output)
    joined = Record({"instruction": request}, record.origin)
    return read_turn(joined, "instruction", "user") + read_turn(record, output, "assistant")


def _tokenised(record: Record) -> Tokenised:
    ids = record.nested(record.require("input_ids"))
    key = record.require("loss_mask", "labels", remedy="loss_mask has 1 for each token to train on, and 0 for the rest")
    mask = record.nested(key)
    if not (isinstance(ids, list | tuple) and ids and all(type(each) is int and each >= 0 for each in ids)):
        raise record.error(f"input_ids should be a list of token ids, not {ids!r:.80}")
    if column_name(key) == "labels":
        aligned = isinstance(mask, list | tuple) and len(mask) == len(ids)
        if not (aligned and all(label in (token, _IGNORED) for label, token in zip(mask, ids, strict=True))):
            raise record.error(
                f"labels should repeat input_ids, unshifted, with {_IGNORED} for each token to leave out"
            )
        mask = [label != _IGNORED for label in mask]
    if not (isinstance(mask, list | tuple) and all(each in (0, 1) for each in mask)):
        raise record.error(f"loss_mask should be a list of 0s and 1s, not {mask!r:.80}")
    if len(ids) != len(mask):
        raise record.error(f"input_ids has {len(ids)} entries, but loss_mask has {len(mask)}")
    return Tokenised(list(ids), [int(each) for each in mask], record.origin)
