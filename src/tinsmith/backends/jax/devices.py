"""Sets JAX up, chooses the devices and the dtype, and interprets their memory and their errors."""

import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from tinsmith.backends.common.host_memory import free_host_memory
from tinsmith.core.errors import UserError, reject_unknown

Device: TypeAlias = Any
_PIP_EXTRAS = {"cuda": "gpu", "tpu": "tpu"}


def configure_jax() -> None:
    """Sets JAX's defaults, except where the environment has its own. Call it before JAX runs."""
    # By default JAX takes three quarters of a GPU at once, and never uses the rest.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        import platformdirs

        cache_folder = platformdirs.user_cache_path("tinsmith") / "jax"
        jax.config.update("jax_compilation_cache_dir", str(cache_folder))
    # Most of our programs compile in under a second, and by default JAX would not cache those.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def choose_devices(name: str) -> list[Device]:
    """Returns the devices that the mesh may use, in order. With `cuda:N` they start at that GPU."""
    platform, colon, index = name.partition(":")
    has_valid_index = not colon or (platform == "cuda" and index.isdecimal())
    if platform not in ("auto", "cpu", *_PIP_EXTRAS) or not has_valid_index:
        raise UserError(f"device must be auto, cpu, cuda, cuda:N or tpu, not {name!r}")
    try:
        devices = jax.devices(None if platform == "auto" else platform)
    except RuntimeError as error:
        message = f"device {name!r} is not available to JAX ({str(error).rstrip('.')})"
        if platform in _PIP_EXTRAS:
            message += f". Its support comes with pip install '.[{_PIP_EXTRAS[platform]}]'"
        raise UserError(message) from error
    first = int(index or 0)
    if first >= len(devices):
        raise UserError(f"device {name!r} is not available: JAX sees {len(devices)} CUDA devices")
    return devices[first:]


def choose_dtype(name: str, device: Device) -> str:
    """Returns the compute dtype. `auto` is bfloat16 wherever the device is fast at that."""
    reject_unknown("dtype", [name], ["auto", "float32", "bfloat16"])
    if name != "auto":
        return name
    is_old_gpu = device.platform == "gpu" and float(getattr(device, "compute_capability", 8)) < 8
    return "float32" if device.platform == "cpu" or is_old_gpu else "bfloat16"


def free_memory(devices: Sequence[Device]) -> int:
    """Returns the bytes that each of these local devices could allocate now."""
    if devices[0].platform == "cpu":  # virtual devices share the host's memory
        return free_host_memory() // len(devices)
    all_stats = [device.memory_stats() for device in devices]
    if not all(all_stats):
        raise UserError(
            "JAX's allocator reports no figures for memory. Unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return int(min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in all_stats))


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that a device or the host ran out of memory."""
    if isinstance(error, MemoryError):
        return True
    # A program that reads the result of a failed one repeats its message, under another status.
    message = str(error)
    mentions_memory = "RESOURCE_EXHAUSTED" in message or "out of memory" in message.lower()
    return mentions_memory and isinstance(error, jax.errors.JaxRuntimeError | ValueError)


def is_device_failure(error: BaseException) -> bool:
    """Returns whether an error means that a device, or the network between devices, has failed."""
    # The runtime also raises `ValueError`, with a status such as "UNKNOWN: " in front.
    has_status = re.match("[A-Z_]+: ", str(error)) is not None
    is_from_runtime = isinstance(error, jax.errors.JaxRuntimeError) or has_status
    return is_from_runtime and not is_out_of_memory(error)
