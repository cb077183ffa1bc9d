"""The command that shows a data set's rows as the trainer reads them."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.data.readers.options import MAX_ROW_MB
from tinsmith.system.terminal import print_lines, printable, shortened

app = typer.Typer(no_args_is_help=True, help="Look at training data.")

_PREVIEW_ROWS = 3
_PREVIEW_CHARACTERS = 600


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
    from tinsmith.data.rl_rows import row_fields
    from tinsmith.data.sft_examples import example_fields, has_target, is_sft_record
    from tinsmith.envs.registry import EnvironmentSettings

    columns = {"prompt": prompt_column, "answer": answer_column, "choices": choices_column}
    table: dict[str, Any] = {
        "source": source,
        "subset": subset,
        "limit": limit,
        "encoding": encoding,
        "max_row_mb": max_row_mb,
    }
    table["columns"] = columns | {"ignore": ignore_column or []}
    table["message_fields"] = {"to_template": template_field or [], "ignore": ignore_field or []}
    chosen = FlagSource.from_flags(table)

    problems = ErrorCollector()
    records = chosen.records(problems)
    if records and not sft and not prompt_column:
        with problems.collect():
            sft = is_sft_record(records[0])
    loaded = load_from_records(
        records,
        chosen,
        sft=sft,
        problems=problems,
        runs_own_code=EnvironmentSettings().is_user_defined,
    )
    problems.raise_if_any()

    rows = [
        (row.origin, row_fields(row) if isinstance(row, Row) else example_fields(row))
        for row in loaded.rows
    ]
    untrained = [
        row.origin for row in loaded.rows if not isinstance(row, Row) and not has_target(row)
    ]
    if len(untrained) == len(rows):
        raise UserError(
            f"{source}: no row has a reply to train on. Each lacks one, "
            "or marks it as not to be trained"
        )
    if as_json:
        print_lines([json.dumps(fields, default=str) for _, fields in rows])
        return
    shown = rows[: limit or _PREVIEW_ROWS]
    lines = [line for origin, fields in shown for line in (origin, *_preview(fields), "")]
    if sft and loaded.unread_columns:
        lines.append(printable(f"Columns that nothing reads: {', '.join(loaded.unread_columns)}"))
    if untrained:
        lines.append(
            f"Rows with nothing to train on, which a run drops: {len(untrained):,} (first: "
            f"{untrained[0]})"
        )
    count = f"{len(rows):,} {'row' if len(rows) == 1 else 'rows'} for {'SFT' if sft else 'RL'}"
    lines.append(
        count + (f", of which the first {len(shown)} are shown" if len(shown) < len(rows) else "")
    )
    print_lines(lines)


def _preview(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if name not in ("prompt", "messages") or name != next(iter(fields)):
            yield _entry(name, value)
            continue
        for message in value:
            yield _entry(f"[{message['role']}]", message["content"])
            yield from (
                _entry(f"  {key}", each)
                for key, each in message.items()
                if key not in ("role", "content")
            )


def _entry(label: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    text = shortened(text, _PREVIEW_CHARACTERS)
    entry = f"  {label:<12} {textwrap.indent(text, ' ' * 15).removeprefix(' ' * 15)}"
    return printable(entry)
