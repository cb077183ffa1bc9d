"""Measures each row in the model's tokens, and leaves out those that do not fit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tinsmith.agents.base import Agent
from tinsmith.chat.length_check import TooLongError, max_unchecked_bytes
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.rows import Example, Row, TokenizedExample, has_templated_prompt
from tinsmith.core.service import UnloadedModel
from tinsmith.envs.base import message_text
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data import loss_masks

logger = logging.getLogger(__name__)

DataKey: TypeAlias = Literal["data.train", "eval.data"]


@dataclass(frozen=True)
class MeasuredRow:
    """A row in the form that its method trains on, with its length in tokens."""

    item: Any  # For RL, the `Row`. For SFT, its list of `Segment`s.
    # The length of the prompt or of the longest segment, and 0 if there is no token to train on.
    # A row far over the model's context is not tokenised, and counts as one token too long.
    length: int
    origin: str
    prompt: str = ""  # The prompt's text, which only `tinsmith check` keeps.


@dataclass(frozen=True)
class FilteredRows:
    """The rows of one source that a run keeps, and a sentence on each reason to drop others."""

    kept: list[MeasuredRow]
    dropped: list[str]


async def measure_prompt(
    row: Row,
    agent: Agent | None,
    prompt_builder: PromptBuilder,
    *,
    context_length: int | None = None,
    keep_text: bool = False,
) -> MeasuredRow:
    """Measures an RL row's first prompt, with whatever its agent and environment add to it."""
    has_environment = agent is not None and agent.uses_environment
    if context_length and has_environment and _is_far_too_long(row, prompt_builder, context_length):
        return MeasuredRow(row, context_length + 1, row.origin)
    sent_row = await agent.with_first_prompt(row) if agent else row
    with error_prefix(row.origin or "a row"):
        if has_templated_prompt(row.prompt) and sent_row.prompt != row.prompt:
            raise UserError(
                "its prompt is templated, "
                "so the environment cannot add an instruction or examples to it"
            )
        try:
            prompt = prompt_builder.prompt(
                sent_row.prompt, sent_row.tools, max_tokens=context_length, is_row=True
            )
        except TooLongError as error:
            return MeasuredRow(row, error.max_tokens + 1, row.origin)
    return MeasuredRow(row, len(prompt.tokens), row.origin, prompt.text if keep_text else "")


def _is_far_too_long(row: Row, prompt_builder: PromptBuilder, context_length: int) -> bool:
    """Returns whether a huge prompt is too long even before its environment adds to it.

    This saves the environment from searching all of that text for an answer format.
    """
    if len(row.prompt) > context_length:  # Each message takes at least one token.
        return True
    character_count = sum(len(message_text(message)) for message in row.prompt)
    if character_count > max_unchecked_bytes(context_length):
        try:
            prompt_builder.prompt(row.prompt, max_tokens=context_length)
        except UserError as error:  # Any other error comes again for the prompt as it is sent.
            return isinstance(error, TooLongError)
    return False


async def measure_example(example: Example, config: Config, model: UnloadedModel) -> MeasuredRow:
    """Tokenises an SFT example into its segments, and measures the longest."""
    vocab_size = model.info.vocab_size
    if isinstance(example, TokenizedExample) and max(example.input_ids) >= vocab_size:
        raise UserError(
            f"{example.origin}: input_ids has the token {max(example.input_ids)}, but the model's "
            f"end at {vocab_size - 1}. Tokenise the data with this model's tokenizer"
        )
    context_length = model.training_context_length
    try:
        segments = loss_masks.tokenise(
            example,
            model.tokenizer,
            train_on=config.data.train_on,
            variables=config.rollout.chat_template_kwargs,
            max_tokens=context_length,
        )
    except TooLongError:
        return MeasuredRow([], context_length + 1, example.origin)
    length = max((len(segment.tokens) for segment in segments), default=0)
    return MeasuredRow(segments, length, example.origin)


def length_limit(config: Config, key: DataKey, context_length: int) -> tuple[int, str]:
    """Returns the most tokens that a row may have, and the reason for dropping a longer one.

    The reason is worded to follow "rows that".
    """
    if config.method == "sft":
        limit = context_length
        excess = "over"
        explanation = "the model's context"
    else:
        rollout = config.rollout
        if key == "eval.data":
            rollout = config.eval.rollout_settings(rollout)
        limit = rollout.longest_prompt(context_length)
        excess = "a prompt of over"
        explanation = "the most that leave room to reply"
    if config.data.max_length and config.data.max_length <= limit:
        limit = config.data.max_length
        explanation = "data.max_length"
    return limit, f"have {excess} {limit} tokens, which is {explanation}"


def filter_by_length(
    config: Config, key: DataKey, rows: Sequence[MeasuredRow], context_length: int
) -> FilteredRows:
    """Leaves out a source's rows that are too long or empty. Raises `UserError` if none is left."""
    limit, too_long_reason = length_limit(config, key, context_length)
    kept = []
    origins_by_reason: dict[str, list[str]] = {}
    for row in rows:
        if 0 < row.length <= limit:
            kept.append(row)
        else:
            reason = too_long_reason if row.length else "have no token to train on"
            origins_by_reason.setdefault(reason, []).append(row.origin)
    dropped = [
        f"{len(origins)} of {len(rows)} rows that {reason} (first: {origins[0]})"
        for reason, origins in origins_by_reason.items()
    ]
    if not kept:
        raise UserError(f"{key}: no row is left after dropping {', and '.join(dropped)}")
    return FilteredRows(kept, dropped)


def drop_long_rows(
    config: Config, key: DataKey, sources: Sequence[Sequence[MeasuredRow]], context_length: int
) -> list[list[Any]]:
    """Returns the items that `filter_by_length` keeps of each source, and logs what it drops."""
    kept_items = []
    for rows in sources:
        filtered = filter_by_length(config, key, rows, context_length)
        for sentence in filtered.dropped:
            logger.warning("%s: dropped %s", key, sentence)
        kept_items.append([row.item for row in filtered.kept])
    return kept_items
