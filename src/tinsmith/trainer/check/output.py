"""Writes a check's report, for people or as JSON Lines."""

import collections
import json
import logging
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.text import Text

from tinsmith.system.terminal import printable, shortened
from tinsmith.trainer.check.replies import Grade
from tinsmith.trainer.check.report import CheckReport, ShownRow, SourceSummary, Span
from tinsmith.trainer.config.schema import Config

logger = logging.getLogger(__name__)

_PROMPT_CHARACTERS = 20_000
_REPLY_CHARACTERS = 200
_LISTED_REWARDS = 8
_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


def json_lines(report: CheckReport, config: Config) -> Iterator[str]:
    """Yields a line for each row that is trained. What the lines cannot show goes to the log."""
    for source in report.sources:
        for sentence in source.dropped:
            logger.warning("%s: dropped %s", source.key, sentence)
    for sentence in _causes(report.grades):
        logger.warning("%s", sentence)
    for row in report.rows:
        line: dict[str, object] = {"prompt": "".join(span.text for span in row.sequences[-1])}
        if config.method == "sft":
            line["trained"] = _trained(row)
        if row.grade:
            line["reward"] = row.grade.reward
        yield json.dumps(line)


def print_report(report: CheckReport, config: Config, console: Console) -> None:
    for row in report.rows:
        _print_row(row, console)
    if config.agent.get("name") in ("harness", "harbor"):
        console.print(
            "These are the rows' own prompts. "
            "The agent's program decides what it sends to the model.\n"
        )
    lines = [line for source in report.sources for line in _source_lines(source, config)]
    if len(report.grades) > len(report.rows):
        lines += _reward_lines(report.grades)
    resumed = (
        f" It has saved step {report.saved_step}, and would go on from there."
        if report.saved_step
        else ""
    )
    lines.append(
        f"No problem found. The run has {_count(report.steps, 'step')} of {config.batch_size} "
        f"rows.{resumed}"
    )
    console.print(printable("\n".join(lines)))


def _print_row(row: ShownRow, console: Console) -> None:
    for number, spans in enumerate(row.sequences, 1):
        which = f", sequence {number} of {len(row.sequences)}" if len(row.sequences) > 1 else ""
        size = f" ({_count(row.tokens, 'token')})" if number == len(row.sequences) else ""
        console.print(printable(f"=== {row.origin}{which}{size}"), style="bold")
        console.print(Text.assemble(*map(_styled, spans)))
    for text in _trained(row):
        console.print(f"--- trained: {_quoted(text, _PROMPT_CHARACTERS)}", style="green")
    if row.grade:
        reward = "left out" if row.grade.reward is None else f"reward {row.grade.reward:g}"
        cause = printable(f" ({row.grade.cause})") if row.grade.cause else ""
        console.print(
            f"--- {reward}{cause} for the reply {_quoted(row.grade.reply, _REPLY_CHARACTERS)}",
            style="cyan",
        )
    console.print()


def _styled(span: Span) -> Text:
    return Text(
        printable(shortened(span.text, _PROMPT_CHARACTERS)), style="green" if span.trained else ""
    )


def _trained(row: ShownRow) -> list[str]:
    return [span.text for spans in row.sequences for span in spans if span.trained]


def _source_lines(source: SourceSummary, config: Config) -> Iterator[str]:
    yield f"{source.key}: {source.name}: {_count(len(source.lengths), 'row')}"
    lengths = np.percentile(source.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    figures = ", ".join(
        f"{name} {length:,.0f}" for name, length in zip(_PERCENTILES, lengths, strict=True)
    )
    yield f"  {'tokens' if config.method == 'sft' else 'prompt tokens'}: {figures}"
    if source.trained_tokens is not None:
        yield f"  trained tokens: {source.trained_tokens:,} in all"
    for sentence in source.dropped:
        yield f"  dropped {sentence}"
    if source.unread_columns:
        yield f"  columns that nothing reads: {', '.join(source.unread_columns)}"
    if source.columns_for_own_code:
        yield (
            "  columns that nothing reads, unless your own code does: "
            f"{', '.join(source.columns_for_own_code)}"
        )
    yield ""


def _reward_lines(grades: Sequence[tuple[str, Grade]]) -> Iterator[str]:
    origins: dict[float, list[str]] = collections.defaultdict(list)
    for origin, grade in grades:
        if grade.reward is not None:
            origins[grade.reward].append(origin)
    rewards = [grade.reward for _, grade in grades if grade.reward is not None]
    mean = f": mean {statistics.fmean(rewards):.4g}" if rewards else ""
    yield f"rewards of {len(rewards):,} of {_count(len(grades), 'row')}{mean}"
    listed = sorted(origins) if len(origins) <= _LISTED_REWARDS else [min(origins), max(origins)]
    for reward in listed:
        yield (
            f"  {reward:g} for {_count(len(origins[reward]), 'row')} (first: {origins[reward][0]})"
        )
    if len(listed) < len(origins):
        yield (
            f"  and {len(origins) - len(listed):,} values between those, "
            f"with a median of {np.median(rewards):.4g}"
        )
    yield from (f"  {sentence}" for sentence in _causes(grades))
    yield ""


def _causes(grades: Sequence[tuple[str, Grade]]) -> Iterator[str]:
    """Yields a sentence on the replies whose grading went wrong, for those that count and those that do not."""
    failed = [(origin, grade) for origin, grade in grades if grade.cause]
    counted = [(origin, grade) for origin, grade in failed if grade.reward is not None]
    left_out = [(origin, grade) for origin, grade in failed if grade.reward is None]
    for found, outcome in ((counted, "count as wrong"), (left_out, "would be left out")):
        if found:
            origin, grade = found[0]
            yield (
                f"grading failed for {len(found):,} of the replies, which {outcome} (first: "
                f"{origin}: {grade.cause})"
            )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _quoted(text: str, most: int) -> str:
    return printable(json.dumps(shortened(text, most), ensure_ascii=False))
