"""The `tinsmith` command."""

from tinsmith.cli.commands import main

__all__ = ["main"]
