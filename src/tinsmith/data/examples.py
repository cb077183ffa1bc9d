"""Turns records into the examples of supervised training, and back."""

from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Conversation, Example, Tokenised
from tinsmith.data.messages import read_messages, read_tools, read_turn, with_system
from tinsmith.data.record import Record
from tinsmith.data.rows import REWARD_COLUMNS, prompt_column
from tinsmith.data.sources import EXAMPLE_COLUMNS, PROMPT_COLUMNS, DataSource


def load_examples(source: DataSource) -> list[Example]:
    if source.env_class:
        raise UserError(f"{source.name}: env_class has no effect on supervised training. Remove it")
    return [to_example(record, source) for record in source.records()]


def example_fields(example: Example) -> dict[str, Any]:
    """What `load_examples` reads as the same example."""
    if isinstance(example, Tokenised):
        return {"input_ids": example.input_ids, "loss_mask": example.loss_mask}
    return {"messages": example.messages, **({"tools": example.tools} if example.tools else {})}


def is_example(record: Record) -> bool:
    """Whether the record is in a form that only supervised training reads."""
    if record.find(*PROMPT_COLUMNS):
        return bool(record.find("messages", "completion")) and not record.find("answer", *REWARD_COLUMNS)
    return any(record.columns(name) for name in EXAMPLE_COLUMNS)


def to_example(record: Record, source: DataSource) -> Example:
    if source.columns.prompt or source.columns.answer:
        messages = _exchange(record, source)
    elif record.find("input_ids") and (record.find("loss_mask") or not record.find("messages")):
        return _tokenised(record)
    elif key := record.find("messages"):
        messages = read_messages(record, key)
    elif record.find("instruction") and (record.columns("output") or not record.find(*PROMPT_COLUMNS)):
        messages = _alpaca(record)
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
    return prompt + read_turn(record, answer, "assistant")


def _alpaca(record: Record) -> list[dict[str, Any]]:
    if (history := record.find("history")) and record.nested(history):
        raise record.error(f"{history!r} is not read. Give a conversation of several turns as `messages`")
    request = "\n\n".join(record.text(key) for name in ("instruction", "input") if (key := record.find(name)))
    joined = Record({"instruction": request}, record.origin)
    return read_turn(joined, "instruction", "user") + read_turn(record, record.require("output"), "assistant")


def _tokenised(record: Record) -> Tokenised:
    ids = record.nested(record.require("input_ids"))
    mask = record.nested(record.require("loss_mask", remedy="It has 1 for each token to train on, and 0 for the rest"))
    if not (isinstance(ids, list | tuple) and ids and all(type(each) is int and each >= 0 for each in ids)):
        raise record.error(f"input_ids should be a list of token ids, not {ids!r:.80}")
    if not (isinstance(mask, list | tuple) and all(each in (0, 1) for each in mask)):
        raise record.error(f"loss_mask should be a list of 0s and 1s, not {mask!r:.80}")
    if len(ids) != len(mask):
        raise record.error(f"input_ids has {len(ids)} entries, but loss_mask has {len(mask)}")
    return Tokenised(list(ids), [int(each) for each in mask], record.origin)
