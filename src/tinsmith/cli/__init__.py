"""The `tinsmith` command."""

from tinsmith.cli.app import main

__all__ = ["main"]
