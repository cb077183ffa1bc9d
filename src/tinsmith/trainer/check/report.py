"""Gathers what a check shows: the rows as the model will see them, and a summary of each source."""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.agents.base import Agent
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Row
from tinsmith.core.service import ModelOpener
from tinsmith.data.record import column_name
from tinsmith.data.sources import DataSource
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.trajectory import Segment
from tinsmith.system import plugins
from tinsmith.system.tracebacks import cause_of
from tinsmith.trainer.check.replies import (
    Grade,
    column_replies,
    for_each,
    grade_replies,
    refuse_ungraded,
)
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import DataKey, FilteredRows, MeasuredRow, filter_by_length
from tinsmith.trainer.data.stream import count_steps
from tinsmith.trainer.preflight import PreflightResult, Progress, preflight


@dataclass(frozen=True)
class CheckRequest:
    """How many training rows to show, with None for all, and the replies to grade."""

    rows: int | None
    reply: str | None = None  # graded for the rows that are shown
    reply_column: str | None = None  # graded for every row


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class ShownRow:
    """RL has one sequence, the prompt. SFT has several if the template rewrites earlier turns, the longest last."""

    origin: str
    tokens: int
    sequences: Sequence[Sequence[Span]]
    grade: Grade | None = None


@dataclass(frozen=True)
class SourceSummary:
    key: DataKey
    name: str
    lengths: Sequence[int]  # of the rows that are kept
    trained_tokens: int | None  # for SFT
    dropped: Sequence[str]
    unread_columns: Sequence[str]
    columns_for_own_code: Sequence[
        str
    ]  # which the user's reward, environment or tools are given, and may read


@dataclass(frozen=True)
class CheckReport:
    rows: Sequence[ShownRow]
    sources: Sequence[SourceSummary]
    grades: Sequence[tuple[str, Grade]]  # with the origin of each row
    steps: int
    saved_step: int


async def check(
    config: Config,
    open_model: ModelOpener,
    request: CheckRequest,
    problems: ErrorCollector,
    progress: Progress,
) -> CheckReport:
    """Raises `UserError` with the caller's `problems` and all that `train` would find before its weights load."""
    if not config.data.train:
        problems.add(UserError("the config lacks data.train"))
    async with preflight(
        config, open_model, "check", progress=progress, problems=problems
    ) as checked:
        training = [
            filter_by_length(config, "data.train", rows, checked.context_length("data.train"))
            for rows in checked.data.train
        ]
        held_out = [
            filter_by_length(config, "eval.data", rows, checked.context_length("eval.data"))
            for rows in checked.data.eval
        ]
        kept = [row for each in training for row in each.kept]
        shown = await _show(config, checked, kept[: request.rows], progress)
        grades = await _grade(config, checked, training, request, progress)
        for number, grade in enumerate(grades[: len(shown)]):
            shown[number] = replace(shown[number], grade=grade)

        sources = []
        for source, fitted, columns in zip(
            config.data.train, training, checked.unread_columns.train, strict=True
        ):
            sources.append(
                _summarise("data.train", source, fitted, columns, checked.agent, request)
            )
        for source, fitted, columns in zip(
            config.eval.data, held_out, checked.unread_columns.eval, strict=True
        ):
            sources.append(_summarise("eval.data", source, fitted, columns, checked.agent, request))
        return CheckReport(
            rows=shown,
            sources=sources,
            grades=[(row.origin, grade) for row, grade in zip(kept, grades, strict=False)],
            steps=count_steps(config, len(kept)),
            saved_step=checked.run.folder.saved.step if checked.run else 0,
        )


async def _show(
    config: Config, checked: PreflightResult, rows: Sequence[MeasuredRow], progress: Progress
) -> list[ShownRow]:
    tokenizer = checked.model.tokenizer
    if checked.agent is None:
        return [
            ShownRow(row.origin, row.length, [_spans(each, tokenizer) for each in row.item])
            for row in rows
        ]
    prompt_builder = PromptBuilder(tokenizer, config.rollout.chat_template_kwargs)
    agent = checked.agent
    shown = [ShownRow(row.origin, row.length, [[Span(row.prompt, trained=False)]]) for row in rows]
    own = [number for number, row in enumerate(rows) if _has_own_environment(row.item, agent)]
    problems = ErrorCollector()

    async def open_episode(number: int) -> None:
        row = rows[number]
        with problems.collect(), error_prefix(row.origin):
            opened = await _opened(row.item, agent, config.rollout.timeout)
            prompt = prompt_builder.prompt(opened.prompt, opened.tools)
            shown[number] = ShownRow(
                row.origin, len(prompt.tokens), [[Span(prompt.text, trained=False)]]
            )

    await for_each(
        own, open_episode, config.rollout.concurrency, functools.partial(progress, "opening")
    )
    problems.raise_if_any()
    return shown


def _has_own_environment(row: Row, agent: Agent) -> bool:
    """Whether the user's code opens the row's episodes. Only a built-in says which columns it reads."""
    return agent.uses_environment and agent.environments.columns(row) is None


async def _opened(row: Row, agent: Agent, timeout: float) -> Row:
    """Returns the row as it is sent once the user's environment has opened an episode, which may change the prompt."""
    try:
        async with asyncio.timeout(timeout):
            episode = await agent.environments.open(row)
            await episode.close()
    except Exception as error:  # this runs the user's code
        raise UserError(f"its environment could not open an episode: {cause_of(error)}") from error
    return replace(await agent.with_first_prompt(row), prompt=episode.prompt)


def _spans(segment: Segment, tokenizer: Tokenizer) -> list[Span]:
    """Cuts the segment's text wherever its tokens change between trained and not."""
    cuts = np.flatnonzero(np.diff(segment.sampled)) + 1
    spans = []
    for start, end in itertools.pairwise([0, *cuts.tolist(), len(segment.tokens)]):
        tokens = segment.tokens[start:end].tolist()
        text = decode_tokens(tokenizer, tokens) if start else tokenizer.decode(tokens, special=True)
        spans.append(Span(text, trained=bool(segment.sampled[start])))
    return spans


async def _grade(
    config: Config,
    checked: PreflightResult,
    training: Sequence[FilteredRows],
    request: CheckRequest,
    progress: Progress,
) -> list[Grade]:
    if request.reply is None and request.reply_column is None:
        return []
    rows = [row.item for each in training for row in each.kept]
    refuse_ungraded(config, checked.agent, rows)
    assert checked.agent
    if request.reply_column is None:
        replies = [request.reply or ""] * len(rows[: request.rows])
    else:
        replies = []
        for source, fitted in zip(config.data.train, training, strict=True):
            its_rows = [row.item for row in fitted.kept]
            replies += await plugins.call(column_replies, source, its_rows, request.reply_column)
    return await grade_replies(
        config, checked.model, checked.agent, list(zip(rows, replies, strict=False)), progress
    )


def _summarise(
    key: DataKey,
    source: DataSource,
    fitted: FilteredRows,
    columns: Sequence[str],
    agent: Agent | None,
    request: CheckRequest,
) -> SourceSummary:
    """`columns` are those that the source's reader did not use."""
    read = {column_name(request.reply_column)} if request.reply_column else set()
    runs_own_code = False
    trained_tokens = None
    if agent is None:
        trained_tokens = sum(
            int(segment.sampled.sum()) for row in fitted.kept for segment in row.item
        )
    else:
        for its_columns in {agent.columns(row.item) for row in fitted.kept}:
            runs_own_code = runs_own_code or its_columns is None
            read.update(its_columns or ())
    others = [column for column in columns if column_name(column) not in read]
    return SourceSummary(
        key=key,
        name=source.name,
        lengths=[row.length for row in fitted.kept],
        trained_tokens=trained_tokens,
        dropped=fitted.dropped,
        unread_columns=[] if runs_own_code else others,
        columns_for_own_code=others if runs_own_code else [],
    )
