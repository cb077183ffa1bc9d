"""The command that copies a server's database, such as from SQLite to PostgreSQL."""

from typing import Annotated

import typer

from tinsmith.cli.flags import DataDir, data_folder


def copy_database(
    target_url: Annotated[
        str,
        typer.Argument(
            help="The new or empty database: postgresql://USER@HOST/DATABASE, or sqlite:///FILE.",
            metavar="URL",
        ),
    ],
    source_url: Annotated[
        str | None,
        typer.Option(
            "--from",
            help="The database to copy, which is left as it is.",
            metavar="URL",
            show_default="in the data folder",
        ),
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Copy a stopped server's database into an empty one."""
    from tinsmith.store.db import copy
    from tinsmith.store.db.dialects import dialect_for

    folder = data_folder(data_dir)
    source = dialect_for(folder, source_url, "--from")
    target = dialect_for(folder, target_url, "the target URL")
    counts = copy.copy_database(source, target)
    summary = ", ".join(f"{table}: {count:,}" for table, count in counts.items())
    print(f"Copied {source.name} to {target.name} ({summary}).")
    print("To use the copy, give its URL to `tinsmith serve --database-url`.")
