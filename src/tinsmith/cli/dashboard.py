"""The command that shows run folders in a browser."""

from pathlib import Path
from typing import Annotated

import typer


def dashboard(
    folders: Annotated[
        list[Path],
        typer.Argument(help="A run's folder, or one that holds runs.", metavar="RUN_DIR..."),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8001,
    host: Annotated[
        str, typer.Option(help="An IP address. For any but loopback, it prints a key.")
    ] = "127.0.0.1",
    key: Annotated[
        bool, typer.Option("--key", help="Print a key on loopback too, to let other accounts in.")
    ] = False,
) -> None:
    """Show the curves and trajectories of runs in a browser, live."""
    from tinsmith.dashboard.app import serve

    serve([folder.expanduser() for folder in folders], host, port, _print_ready, keyed=key)


def _print_ready(url: str, run_count: int) -> None:
    if run_count:
        status = f"Showing {run_count} {'run' if run_count == 1 else 'runs'}"
    else:
        status = "No run is there yet. Watching"
    print(f"{status} at {url}", flush=True)
