"""Gathers a check's report: the rows as the model will see them, and a summary of each source."""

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
from tinsmith.core.memory import MemoryEstimate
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
    grade_replies,
    read_reply_column,
    require_grader,
    run_concurrently,
)
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import DataKey, FilteredRows, MeasuredRow, filter_by_length
from tinsmith.trainer.data.stream import count_steps
from tinsmith.trainer.preflight import PreflightResult, ProgressCallback, estimate_memory, preflight


@dataclass(frozen=True)
class CheckRequest:
    """What the flags of `tinsmith check` ask for."""

    rows: int | None  # How many training rows to show. None shows all.
    reply: str | None = None  # A reply to grade for each row that is shown.
    reply_column: str | None = None  # A column to grade as the reply, for every row.
    memory: int | None = None  # The bytes of a device to assume, in place of this machine's.


@dataclass(frozen=True)
class TextSpan:
    """A stretch of a sequence's text, whose tokens are either all trained on or all not."""

    text: str
    trained: bool


@dataclass(frozen=True)
class ShownRow:
    """A training row as the model will see it.

    In RL it is one sequence, the prompt. In SFT it is several if the template rewrites earlier
    turns, with the longest last.
    """

    origin: str
    tokens: int
    sequences: Sequence[Sequence[TextSpan]]
    grade: Grade | None = None


@dataclass(frozen=True)
class SourceSummary:
    """What a run keeps and reads of one data source."""

    key: DataKey
    name: str
    lengths: Sequence[int]  # Of the rows that are kept, in tokens.
    trained_tokens: int | None  # Only for SFT.
    dropped: Sequence[str]  # A sentence on each reason for dropping rows.
    unread_columns: Sequence[str]
    # Columns that only the user's own reward, environment or tools could read.
    columns_for_own_code: Sequence[str]


@dataclass(frozen=True)
class CheckReport:
    """All that `tinsmith check` shows for a config that has no errors."""

    rows: Sequence[ShownRow]
    sources: Sequence[SourceSummary]
    grades: Sequence[Grade]
    steps: int
    saved_step: int  # The step that the run would resume from, or 0.
    memory: MemoryEstimate | str  # The estimate, or the reason why there is none.

    @property
    def lacks_memory(self) -> bool:
        return isinstance(self.memory, MemoryEstimate) and bool(self.memory.problem)


async def check(
    config: Config,
    open_model: ModelOpener,
    request: CheckRequest,
    errors: ErrorCollector,
    progress: ProgressCallback,
) -> CheckReport:
    """Returns the report on a config.

    Raises `UserError` with the caller's `errors`, and with all that `train` would find before its
    weights load.
    """
    if not config.data.train:
        errors.add(UserError("the config lacks data.train"))
    async with preflight(config, open_model, "check", progress=progress, errors=errors) as checked:
        training = _filter_sources(config, checked, "data.train", checked.data.train)
        held_out = _filter_sources(config, checked, "eval.data", checked.data.eval)
        kept_rows = [row for filtered in training for row in filtered.kept]
        shown_rows = await _show_rows(config, checked, kept_rows[: request.rows], progress)
        grades = await _grade(config, checked, training, request, progress)
        for index, grade in enumerate(grades[: len(shown_rows)]):
            shown_rows[index] = replace(shown_rows[index], grade=grade)

        summarise = functools.partial(_summarise_source, checked.agent, request.reply_column)
        summaries = []
        for source, filtered, columns in zip(
            config.data.train, training, checked.unread_columns.train, strict=True
        ):
            summaries.append(summarise("data.train", source, filtered, columns))
        for source, filtered, columns in zip(
            config.eval.data, held_out, checked.unread_columns.eval, strict=True
        ):
            summaries.append(summarise("eval.data", source, filtered, columns))
        return CheckReport(
            rows=shown_rows,
            sources=summaries,
            grades=grades,
            steps=count_steps(config, len(kept_rows)),
            saved_step=checked.run.folder.resume_point.step if checked.run else 0,
            memory=await estimate_memory(config, checked, "check"),
        )


def _filter_sources(
    config: Config, checked: PreflightResult, key: DataKey, sources: Sequence[Sequence[MeasuredRow]]
) -> list[FilteredRows]:
    return [filter_by_length(config, key, rows, checked.context_length(key)) for rows in sources]


async def _show_rows(
    config: Config,
    checked: PreflightResult,
    rows: Sequence[MeasuredRow],
    progress: ProgressCallback,
) -> list[ShownRow]:
    """Returns the rows' texts. A user's own environment is opened, as it may rewrite the prompt."""
    tokenizer = checked.model.tokenizer
    agent = checked.agent
    if agent is None:
        return [_show_example(row, tokenizer) for row in rows]
    prompt_builder = PromptBuilder(tokenizer, config.rollout.chat_template_kwargs)
    shown_rows = [_show_prompt(row.origin, row.length, row.prompt) for row in rows]
    errors = ErrorCollector()

    async def show_opened_episode(index: int) -> None:
        row = rows[index]
        with errors.collect(), error_prefix(row.origin):
            sent_row = await _open_episode(row.item, agent, config.rollout.timeout)
            prompt = prompt_builder.prompt(sent_row.prompt, sent_row.tools)
            shown_rows[index] = _show_prompt(row.origin, len(prompt.tokens), prompt.text)

    indices = [index for index, row in enumerate(rows) if _has_own_environment(row.item, agent)]
    report_progress = functools.partial(progress, "opening")
    await run_concurrently(
        indices, show_opened_episode, config.rollout.concurrency, report_progress
    )
    errors.raise_if_any()
    return shown_rows


def _show_prompt(origin: str, token_count: int, text: str) -> ShownRow:
    return ShownRow(origin, token_count, [[TextSpan(text, trained=False)]])


def _show_example(row: MeasuredRow, tokenizer: Tokenizer) -> ShownRow:
    sequences = [_split_into_spans(segment, tokenizer) for segment in row.item]
    return ShownRow(row.origin, row.length, sequences)


def _has_own_environment(row: Row, agent: Agent) -> bool:
    """Returns whether the user's code opens the row's episodes.

    Only a built-in environment says which columns it reads.
    """
    return agent.uses_environment and agent.environments.columns(row) is None


async def _open_episode(row: Row, agent: Agent, timeout: float) -> Row:
    """Opens and closes an episode, and returns the row with the prompt that it would send."""
    try:
        async with asyncio.timeout(timeout):
            episode = await agent.environments.open(row)
            await episode.close()
    except Exception as error:  # This runs the user's code, which may raise anything.
        raise UserError(f"its environment could not open an episode: {cause_of(error)}") from error
    return replace(await agent.with_first_prompt(row), prompt=episode.prompt)


def _split_into_spans(segment: Segment, tokenizer: Tokenizer) -> list[TextSpan]:
    """Cuts the segment's text wherever its tokens change between trained and not."""
    boundaries = np.flatnonzero(np.diff(segment.sampled)) + 1
    spans = []
    for start, end in itertools.pairwise([0, *boundaries.tolist(), len(segment.tokens)]):
        tokens = segment.tokens[start:end].tolist()
        text = decode_tokens(tokenizer, tokens) if start else tokenizer.decode(tokens, special=True)
        spans.append(TextSpan(text, trained=bool(segment.sampled[start])))
    return spans


async def _grade(
    config: Config,
    checked: PreflightResult,
    training: Sequence[FilteredRows],
    request: CheckRequest,
    progress: ProgressCallback,
) -> list[Grade]:
    """Returns the grades that the request asks for, in the order of the training rows."""
    if request.reply is None and request.reply_column is None:
        return []
    rows = [row.item for filtered in training for row in filtered.kept]
    agent = require_grader(config, checked.agent, rows)
    replies = []
    if request.reply_column is None:
        replies = [(row, request.reply or "") for row in rows[: request.rows]]
    else:
        for source, filtered in zip(config.data.train, training, strict=True):
            source_rows = [row.item for row in filtered.kept]
            texts = await plugins.call(read_reply_column, source, source_rows, request.reply_column)
            replies += zip(source_rows, texts, strict=True)
    return await grade_replies(config, checked.model, agent, replies, progress)


def _summarise_source(
    agent: Agent | None,
    reply_column: str | None,
    key: DataKey,
    source: DataSource,
    filtered: FilteredRows,
    extra_columns: Sequence[str],
) -> SourceSummary:
    """Returns a source's summary. `extra_columns` are those that its reader did not use."""
    used_columns = {column_name(reply_column)} if reply_column else set()
    runs_own_code = False
    trained_tokens = None
    if agent is None:
        segments = [segment for row in filtered.kept for segment in row.item]
        trained_tokens = sum(int(segment.sampled.sum()) for segment in segments)
    else:
        for columns in {agent.columns(row.item) for row in filtered.kept}:
            if columns is None:
                runs_own_code = True
            else:
                used_columns.update(columns)
    unused_columns = [name for name in extra_columns if column_name(name) not in used_columns]
    return SourceSummary(
        key=key,
        name=source.name,
        lengths=[row.length for row in filtered.kept],
        trained_tokens=trained_tokens,
        dropped=filtered.dropped,
        unread_columns=[] if runs_own_code else unused_columns,
        columns_for_own_code=unused_columns if runs_own_code else [],
    )
