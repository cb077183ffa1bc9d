"""The `tinsmith` command, with a module for each command or group of commands.

Each command imports what it runs only when it runs, so that `--help` is instant.
"""

import sys


def main() -> None:
    """The console script's entry point. A `UserError` becomes a message and an exit status of 1."""
    from tinsmith.cli import log
    from tinsmith.cli.app import app
    from tinsmith.core.errors import UserError
    from tinsmith.system.terminal import printable

    log.configure()
    try:
        app(prog_name="tinsmith")
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
