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
from tinsmith.trainer.check.report import CheckReport, ShownRow, SourceSummary, TextSpan
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.workload import may_have_several_turns

logger = logging.getLogger(__name__)

_MAX_PROMPT_CHARACTERS = 20_000
_MAX_REPLY_CHARACTERS = 200
_MAX_LISTED_REWARDS = 8
_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


def json_lines(report: CheckReport, config: Config) -> Iterator[str]:
    """Yields a line for each training row that is shown. What they cannot show goes to the log."""
    for source in report.sources:
        for sentence in source.dropped:
            logger.warning("%s: dropped %s", source.key, sentence)
    for sentence in _describe_grading_failures(report.grades):
        logger.warning("%s", sentence)
    for row in report.rows:
        line: dict[str, object] = {"prompt": "".join(span.text for span in row.sequences[-1])}
        if config.method == "sft":
            line["trained"] = _trained_texts(row)
        if row.grade:
            line["reward"] = row.grade.reward
        yield json.dumps(line)


def print_report(report: CheckReport, config: Config, console: Console) -> None:
    """Prints the rows, a summary of each source and of the rewards, and the run's length."""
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
    lines += [describe_memory(report, config), ""]
    steps = _pluralise(report.steps, "step")
    problem = "other problem" if report.lacks_memory else "problem"
    verdict = f"No {problem} found. The run has {steps} of {config.batch_size} rows."
    if report.saved_step:
        verdict += f" It has saved step {report.saved_step}, and would go on from there."
    console.print(printable("\n".join([*lines, verdict])))


def describe_memory(report: CheckReport, config: Config) -> str:
    """Returns the estimate of the run's memory, or says why there is none."""
    if isinstance(report.memory, str):
        return f"Memory is not estimated: {report.memory}."
    text = report.memory.describe()
    if may_have_several_turns(config) and not config.rollout.max_context:
        text += "\nThis counts an episode's first turn. rollout.max_context bounds a whole one."
    return text


def _print_row(row: ShownRow, console: Console) -> None:
    for number, spans in enumerate(row.sequences, 1):
        heading = f"=== {row.origin}"
        if len(row.sequences) > 1:
            heading += f", sequence {number} of {len(row.sequences)}"
        if number == len(row.sequences):
            heading += f" ({_pluralise(row.tokens, 'token')})"
        console.print(printable(heading), style="bold")
        console.print(Text.assemble(*map(_style_span, spans)))
    for text in _trained_texts(row):
        console.print(f"--- trained: {_quote(text, _MAX_PROMPT_CHARACTERS)}", style="green")
    if row.grade:
        outcome = "left out" if row.grade.reward is None else f"reward {row.grade.reward:g}"
        cause = printable(f" ({row.grade.cause})") if row.grade.cause else ""
        reply = _quote(row.grade.reply, _MAX_REPLY_CHARACTERS)
        console.print(f"--- {outcome}{cause} for the reply {reply}", style="cyan")
    console.print()


def _style_span(span: TextSpan) -> Text:
    text = printable(shortened(span.text, _MAX_PROMPT_CHARACTERS))
    return Text(text, style="green" if span.trained else "")


def _trained_texts(row: ShownRow) -> list[str]:
    return [span.text for spans in row.sequences for span in spans if span.trained]


def _source_lines(source: SourceSummary, config: Config) -> Iterator[str]:
    yield f"{source.key}: {source.name}: {_pluralise(len(source.lengths), 'row')}"
    lengths = np.percentile(source.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    figures = [f"{name} {length:,.0f}" for name, length in zip(_PERCENTILES, lengths, strict=True)]
    unit = "tokens" if config.method == "sft" else "prompt tokens"
    yield f"  {unit}: {', '.join(figures)}"
    if source.trained_tokens is not None:
        yield f"  trained tokens: {source.trained_tokens:,} in all"
    for sentence in source.dropped:
        yield f"  dropped {sentence}"
    if source.unread_columns:
        yield f"  columns that nothing reads: {', '.join(source.unread_columns)}"
    if source.columns_for_own_code:
        columns = ", ".join(source.columns_for_own_code)
        yield f"  columns that nothing reads, unless your own code does: {columns}"
    yield ""


def _reward_lines(grades: Sequence[Grade]) -> Iterator[str]:
    """Yields the mean reward, and a count for each value, or for the extremes if there are many."""
    rewards = []
    origins_by_reward: dict[float, list[str]] = collections.defaultdict(list)
    for grade in grades:
        if grade.reward is not None:
            rewards.append(grade.reward)
            origins_by_reward[grade.reward].append(grade.origin)
    mean = f": mean {statistics.fmean(rewards):.4g}" if rewards else ""
    yield f"rewards of {len(rewards):,} of {_pluralise(len(grades), 'row')}{mean}"
    values = sorted(origins_by_reward)
    listed = values if len(values) <= _MAX_LISTED_REWARDS else [values[0], values[-1]]
    for reward in listed:
        origins = origins_by_reward[reward]
        yield f"  {reward:g} for {_pluralise(len(origins), 'row')} (first: {origins[0]})"
    if len(listed) < len(values):
        yield (
            f"  and {len(values) - len(listed):,} values between those, "
            f"with a median of {np.median(rewards):.4g}"
        )
    for sentence in _describe_grading_failures(grades):
        yield f"  {sentence}"
    yield ""


def _describe_grading_failures(grades: Sequence[Grade]) -> Iterator[str]:
    """Yields a sentence on the failures that count as wrong, and one on those that are left out."""
    failures = [grade for grade in grades if grade.cause]
    by_outcome = {
        "count as wrong": [grade for grade in failures if grade.reward is not None],
        "would be left out": [grade for grade in failures if grade.reward is None],
    }
    for outcome, failed in by_outcome.items():
        if failed:
            yield (
                f"grading failed for {len(failed):,} of the replies, which {outcome} "
                f"(first: {failed[0].origin}: {failed[0].cause})"
            )


def _pluralise(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _quote(text: str, max_characters: int) -> str:
    return printable(json.dumps(shortened(text, max_characters), ensure_ascii=False))
