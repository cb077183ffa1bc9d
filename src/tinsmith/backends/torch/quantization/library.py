"""Imports bitsandbytes, which is an extra, without letting it fetch code from the Hub."""

import functools
import importlib
import importlib.util
import logging
import sys
from typing import Any

from tinsmith.core.errors import UserError


def check_installed() -> None:
    """Raises `UserError` if bitsandbytes is missing. It imports nothing."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("4-bit weights need bitsandbytes: pip install 'tinsmith[bitsandbytes]'")


@functools.cache
def bitsandbytes() -> Any:
    """Returns the `bitsandbytes` package.

    On a CPU with AVX512-BF16, its import downloads and runs a kernel through the `kernels` package,
    or warns that it cannot. We never call that kernel, so `kernels` is hidden for that moment.
    """
    check_installed()
    cpu_logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    cpu_logger.setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None  # This makes importing it raise `ImportError`.
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
