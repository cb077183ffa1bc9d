"""Finds the weights that a user names, and refuses them if they are damaged."""

import contextlib
import os
from pathlib import Path

from tinsmith.core.errors import error_prefix
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.named_folder import verify_saved, verify_weights
from tinsmith.store.run_folder import checkpoints_beside, find_policy


def find_whole_policy(checkpoint: str) -> str:
    """Does what `find_policy` does. If a run's weights are damaged, the error names its newest that are whole."""
    if not os.path.isdir(checkpoint):
        return checkpoint
    weights = Path(find_policy(checkpoint) or checkpoint)
    saved_by_run = checkpoints_beside(weights)
    with error_prefix(f"checkpoint {weights}"):
        if not saved_by_run:
            verify_weights(weights)
            return str(weights)
        try:
            verify_saved(weights, optimizer=False)
        except DamagedError as error:
            others = [each for each in saved_by_run if each != weights]
            raise DamagedError(f"{error}. {_name_whole(others)}") from error
    return str(weights)


def _name_whole(others: list[Path]) -> str:
    for weights in reversed(others):
        with contextlib.suppress(DamagedError):
            verify_saved(weights, optimizer=False)
            return f"Name {weights} instead, which is whole"
    return "The run has no other checkpoint that is whole"
