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
    """A row as the method takes it: for RL the `Row`, and for SFT its segments.

    A row that is far longer than the model's context is not counted, and its length is given as one more than that.
    """

    item: Any
    length: int  # of the prompt, or of the longest segment; 0 if there is no token to train on
    origin: str
    prompt: str = ""  # its text, which only a check keeps


@dataclass(frozen=True)
class FilteredRows:
    """The rows of one source that a run keeps, and a sentence on each reason for which it drops others."""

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
    if (
        context_length
        and agent
        and agent.uses_environment
        and _is_far_too_long(row, prompt_builder, context_length)
    ):
        return MeasuredRow(row, context_length + 1, row.origin)
    sent = await agent.with_first_prompt(row) if agent else row
    with error_prefix(row.origin or "a row"):
        if has_templated_prompt(row.prompt) and sent.prompt != row.prompt:
            raise UserError(
                "its prompt is templated, so the environment cannot add an instruction or "
                "examples to it"
            )
        try:
            prompt = prompt_builder.prompt(
                sent.prompt, sent.tools, max_tokens=context_length, is_row=True
            )
        except TooLongError as error:
            return MeasuredRow(row, error.max_tokens + 1, row.origin)
    return MeasuredRow(row, len(prompt.tokens), row.origin, prompt.text if keep_text else "")


def _is_far_too_long(row: Row, prompt_builder: PromptBuilder, context_length: int) -> bool:
    """Judges a huge prompt before its environment searches it for a format. An environment only adds to it."""
    if len(row.prompt) > context_length:  # each message takes a token
        return True
    if sum(len(message_text(message)) for message in row.prompt) > max_unchecked_bytes(
        context_length
    ):
        try:
            prompt_builder.prompt(row.prompt, max_tokens=context_length)
        except UserError as error:  # any other is raised again for the prompt as it is sent
            return isinstance(error, TooLongError)
    return False


async def measure_example(example: Example, config: Config, model: UnloadedModel) -> MeasuredRow:
    if isinstance(example, TokenizedExample) and max(example.input_ids) >= model.info.vocab_size:
        raise UserError(
            f"{example.origin}: input_ids has the token {max(example.input_ids)}, "
            "but the model's end at "
            f"{model.info.vocab_size - 1}. Tokenise the data with this model's tokenizer"
        )
    variables = config.rollout.chat_template_kwargs
    context_length = model.info.context_length
    try:
        segments = loss_masks.tokenise(
            example,
            model.tokenizer,
            train_on=config.data.train_on,
            variables=variables,
            max_tokens=context_length,
        )
    except TooLongError:
        return MeasuredRow([], context_length + 1, example.origin)
    length = max((len(segment.tokens) for segment in segments), default=0)
    return MeasuredRow(segments, length, example.origin)


def length_limit(config: Config, key: DataKey, context_length: int) -> tuple[int, str]:
    """Returns the most tokens that a row may have, and words on a longer row that follow "rows that"."""
    if config.method == "sft":
        limit = context_length
        what = "over"
        why = "the model's context"
    else:
        rollout = config.rollout if key == "data.train" else config.eval.sampling(config.rollout)
        limit = rollout.longest_prompt(context_length)
        what = "a prompt of over"
        why = "the most that leave room to reply"
    if config.data.max_length and config.data.max_length <= limit:
        limit = config.data.max_length
        why = "data.max_length"
    return limit, f"have {what} {limit} tokens, which is {why}"


def filter_by_length(
    config: Config, key: DataKey, rows: Sequence[MeasuredRow], context_length: int
) -> FilteredRows:
    """Raises `UserError` if no row of this source is left."""
    limit, too_long = length_limit(config, key, context_length)
    kept = []
    origins: dict[str, list[str]] = {}
    for row in rows:
        if 0 < row.length <= limit:
            kept.append(row)
        else:
            reason = too_long if row.length else "have no token to train on"
            origins.setdefault(reason, []).append(row.origin)
    dropped = [
        f"{len(where)} of {len(rows)} rows that {reason} (first: {where[0]})"
        for reason, where in origins.items()
    ]
    if not kept:
        raise UserError(f"{key}: no row is left after dropping {', and '.join(dropped)}")
    return FilteredRows(kept, dropped)


def kept_rows(
    config: Config, key: DataKey, sources: Sequence[Sequence[MeasuredRow]], context_length: int
) -> list[list[Any]]:
    """Returns the items of each source that fit, and logs how many do not."""
    kept = []
    for rows in sources:
        fitted = filter_by_length(config, key, rows, context_length)
        for sentence in fitted.dropped:
            logger.warning("%s: dropped %s", key, sentence)
        kept.append([row.item for row in fitted.kept])
    return kept
