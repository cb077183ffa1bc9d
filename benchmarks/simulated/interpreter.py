"""Runs kernels under Triton's interpreter, without two of its costs that change no result.

Together those are about half of its time. This module holds all uses of its private names.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton.runtime import interpreter


@contextlib.contextmanager
def fast_launch() -> Iterator[None]:
    """Speeds up the one kernel launch inside the block."""
    patch_language = interpreter._patch_lang
    patched_modules: set[str] = set()

    def patch_language_once(function: Any) -> Any:
        """Patches `triton.language` once for each module, and not at each call of a function."""
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    # The interpreter tests each integer operation for overflow, and then discards the answer
    # because its `debug` option is off.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_language_once),
        mock.patch.object(builder, "options", options),
    ):
        yield
