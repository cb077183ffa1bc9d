"""Chooses the devices and the dtype, sets JAX up, and reads how much memory is left."""

import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from tinsmith.backends.common.host_memory import free_host_memory
from tinsmith.core.errors import UserError, reject_unknown

Device: TypeAlias = Any
_EXTRAS = {"cuda": "gpu", "tpu": "tpu"}


def configure() -> None:
    """Call it before JAX first touches a device. Whatever the environment sets is left as it is."""
    # JAX would take three quarters of a GPU at once, and never use the rest.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        import platformdirs

        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("tinsmith") / "jax")
        )
    if (
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ
    ):  # most of our programs take under a second
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def choose_devices(name: str) -> list[Device]:
    """All that the mesh may draw on, in order. `cuda:N` starts from that one."""
    kind, colon, index = name.partition(":")
    if kind not in ("auto", "cpu", *_EXTRAS) or (
        colon and not (kind == "cuda" and index.isdecimal())
    ):
        raise UserError(f"device must be auto, cpu, cuda, cuda:N or tpu, not {name!r}")
    try:
        devices = jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        remedy = (
            f". Its support comes with pip install '.[{_EXTRAS[kind]}]'" if kind in _EXTRAS else ""
        )
        raise UserError(
            f"device {name!r} is not available to JAX ({str(error).rstrip('.')}){remedy}"
        ) from error
    if int(index or 0) >= len(devices):
        raise UserError(f"device {name!r} is not available: JAX sees {len(devices)} CUDA devices")
    return devices[int(index or 0) :]


def choose_dtype(name: str, device: Device) -> str:
    reject_unknown("dtype", [name], ["auto", "float32", "bfloat16"])
    if name != "auto":
        return name
    old_gpu = device.platform == "gpu" and float(getattr(device, "compute_capability", 8)) < 8
    return "float32" if device.platform == "cpu" or old_gpu else "bfloat16"


def free_memory(devices: Sequence[Device]) -> int:
    """Bytes that each of this process's devices could allocate now. CPU devices share the machine's."""
    if devices[0].platform == "cpu":
        return free_host_memory() // len(devices)
    if not all(figures := [device.memory_stats() for device in devices]):
        raise UserError(
            "JAX's allocator reports no figures for memory. Unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return int(min(each["bytes_limit"] - each["bytes_in_use"] for each in figures))


def is_out_of_memory(error: BaseException) -> bool:
    """A program that reads the result of one that failed reports the same message, under another status."""
    said = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return isinstance(error, MemoryError) or (
        said and isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    )


def is_fault(error: BaseException) -> bool:
    """Whether a device or their network has failed. The runtime also raises `ValueError`, with its status in front."""
    from_runtime = isinstance(error, jax.errors.JaxRuntimeError) or bool(
        re.match("[A-Z_]+: ", str(error))
    )
    return from_runtime and not is_out_of_memory(error)
