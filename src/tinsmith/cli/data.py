"""The command that shows a data set's rows as the trainer reads them."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Example, Row
from tinsmith.data.readers.options import MAX_ROW_MB
from tinsmith.system.terminal import print_lines, printable, shortened

app = typer.Typer(no_args_is_help=True, help="Look at training data.")

_PREVIEW_ROWS = 3
_PREVIEW_CHARACTERS = 600
_VALUE_INDENT = " " * 15  # Values start in this column, after their labels.


@app.command()
def show(
    source: Annotated[
        str,
        typer.Argument(help="A file, a Hub name[:split] or reasoning-gym:TASK.", metavar="FILE"),
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every row as one line of JSON, and nothing else.")
    ] = False,
    sft: Annotated[
        bool, typer.Option("--sft", help="Read prompts and answers as conversations to imitate.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="Read only this many rows, and show them all, not just 3."),
    ] = None,
    subset: Annotated[str | None, typer.Option(help="Of a data set on the Hub.")] = None,
    encoding: Annotated[
        str | None,
        typer.Option(help="The encoding of a file that is not Unicode, such as windows-1250."),
    ] = None,
    prompt_column: Annotated[
        list[str] | None,
        typer.Option(
            help="The column of prompts, if it is not prompt, question or problem. "
            "Repeat it to join several."
        ),
    ] = None,
    answer_column: Annotated[
        str | None, typer.Option(help="The column of answers, if it is not named answer.")
    ] = None,
    choices_column: Annotated[
        list[str] | None,
        typer.Option(help="The column of choices. Repeat it for columns with one choice each."),
    ] = None,
    ignore_column: Annotated[
        list[str] | None, typer.Option(help="A column to give no meaning. Repeatable.")
    ] = None,
    template_field: Annotated[
        list[str] | None,
        typer.Option(help="A field of messages to pass to the chat template. Repeatable."),
    ] = None,
    ignore_field: Annotated[
        list[str] | None, typer.Option(help="A field of messages to leave out. Repeatable.")
    ] = None,
    max_row_mb: Annotated[
        int, typer.Option(min=1, help="The most megabytes in one row.")
    ] = MAX_ROW_MB,
) -> None:
    """Show the first rows of a data set as the trainer reads them, and count them all."""
    from tinsmith.cli.data_flags import FlagSource
    from tinsmith.data.loading import load_from_records
    from tinsmith.data.sft_examples import has_target, is_sft_record
    from tinsmith.envs.registry import EnvironmentSettings

    data_source = FlagSource.from_flags(
        {
            "source": source,
            "subset": subset,
            "limit": limit,
            "encoding": encoding,
            "max_row_mb": max_row_mb,
            "columns": {
                "prompt": prompt_column,
                "answer": answer_column,
                "choices": choices_column,
                "ignore": ignore_column or [],
            },
            "message_fields": {"to_template": template_field or [], "ignore": ignore_field or []},
        }
    )
    errors = ErrorCollector()
    records = data_source.records(errors)
    if records and not sft and not prompt_column:
        with errors.collect():
            sft = is_sft_record(records[0])
    loaded = load_from_records(
        records,
        data_source,
        sft=sft,
        problems=errors,
        runs_own_code=EnvironmentSettings().is_user_defined,
    )
    errors.raise_if_any()

    rows = loaded.rows
    untrained = [row.origin for row in rows if not isinstance(row, Row) and not has_target(row)]
    if len(untrained) == len(rows):
        raise UserError(
            f"{source}: no row has a reply to train on. "
            "Each lacks one, or marks it as not to be trained"
        )
    if as_json:
        print_lines([json.dumps(_fields(row), default=str) for row in rows])
        return

    shown_rows = rows[: limit or _PREVIEW_ROWS]
    lines = list(_preview(shown_rows))
    if sft and loaded.unread_columns:
        lines.append(printable(f"Columns that nothing reads: {', '.join(loaded.unread_columns)}"))
    if untrained:
        lines.append(
            f"Rows with nothing to train on, which a run drops: {len(untrained):,} "
            f"(first: {untrained[0]})"
        )
    summary = f"{len(rows):,} {'row' if len(rows) == 1 else 'rows'} for {'SFT' if sft else 'RL'}"
    if len(shown_rows) < len(rows):
        summary += f", of which the first {len(shown_rows)} are shown"
    print_lines([*lines, summary])


def _fields(row: Row | Example) -> Mapping[str, Any]:
    """Returns a row as plain values, by name."""
    from tinsmith.data.rl_rows import row_fields
    from tinsmith.data.sft_examples import example_fields

    return row_fields(row) if isinstance(row, Row) else example_fields(row)


def _preview(rows: Sequence[Row | Example]) -> Iterator[str]:
    """Yields the lines that show these rows: for each, its origin, its fields and a blank line."""
    for row in rows:
        yield row.origin
        for index, (name, value) in enumerate(_fields(row).items()):
            if index == 0 and name in ("prompt", "messages"):
                yield from _preview_messages(value)
            else:
                yield _format_entry(name, value)
        yield ""


def _preview_messages(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for message in messages:
        yield _format_entry(f"[{message['role']}]", message["content"])
        for key, value in message.items():
            if key not in ("role", "content"):
                yield _format_entry(f"  {key}", value)


def _format_entry(label: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    indented = textwrap.indent(shortened(text, _PREVIEW_CHARACTERS), _VALUE_INDENT)
    return printable(f"  {label:<12} {indented.removeprefix(_VALUE_INDENT)}")
