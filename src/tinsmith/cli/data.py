"""The command that shows a data set's rows as the trainer reads them."""

import json
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from tinsmith.core.errors import UserError
from tinsmith.core.problems import Problems
from tinsmith.core.terminal import printable

app = typer.Typer(no_args_is_help=True, help="Look at training data.")

_PREVIEW_ROWS = 3
_PREVIEW_CHARACTERS = 600


@app.command()
def show(
    source: Annotated[str, typer.Argument(help="A file, a Hub name[:split] or reasoning-gym:TASK.", metavar="FILE")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every row as one line of JSON, and nothing else.")
    ] = False,
    sft: Annotated[bool, typer.Option("--sft", help="Read prompts and answers as conversations to imitate.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Read only this many rows, and show them all, not just 3.")
    ] = None,
    subset: Annotated[str | None, typer.Option(help="Of a data set on the Hub.")] = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="The column of prompts, if it is not named prompt or question.")
    ] = None,
    answer_column: Annotated[str | None, typer.Option(help="The column of answers, if it is not named answer.")] = None,
) -> None:
    """Show the first rows of a data set as the trainer reads them, and count them all."""
    from tinsmith.data.examples import example_fields, is_example, to_examples
    from tinsmith.data.rows import row_fields, to_rows
    from tinsmith.data.sources import DataSource

    columns = {"prompt": prompt_column, "answer": answer_column}
    chosen = DataSource.parse({"source": source, "subset": subset, "limit": limit, "columns": columns})
    problems = Problems()
    records = chosen.records(problems)
    if not records:
        problems.raise_any()
    if sft := sft or (not prompt_column and is_example(records[0])):
        rows = [(each.origin, example_fields(each)) for each in to_examples(records, chosen, problems)]
    else:
        rows = [(row.origin, row_fields(row)) for row in to_rows(records, chosen, problems)]
    problems.raise_any()
    if as_json:
        lines = [_json_line(origin, fields) for origin, fields in rows]
    else:
        shown = rows[: limit or _PREVIEW_ROWS]
        lines = [line for origin, fields in shown for line in (origin, *_preview(fields), "")]
        count = f"{len(rows):,} {'row' if len(rows) == 1 else 'rows'} for {'SFT' if sft else 'RL'}"
        lines.append(count + (f", of which the first {len(shown)} are shown" if len(shown) < len(rows) else ""))
    _print(lines)


def _json_line(origin: str, fields: Mapping[str, Any]) -> str:
    try:
        return json.dumps(fields)
    except TypeError as error:
        raise UserError(f"{origin} cannot be printed as JSON: {error}") from None


def _preview(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if name not in ("prompt", "messages") or name != next(iter(fields)):
            yield _entry(name, value)
            continue
        for message in value:
            yield _entry(f"[{message['role']}]", message["content"])
            yield from (_entry(f"  {key}", each) for key, each in message.items() if key not in ("role", "content"))


def _entry(label: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    if len(text) > _PREVIEW_CHARACTERS:
        half = _PREVIEW_CHARACTERS // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
    entry = f"  {label:<12} {textwrap.indent(text, ' ' * 15).removeprefix(' ' * 15)}"
    return printable(entry)


def _print(lines: list[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
