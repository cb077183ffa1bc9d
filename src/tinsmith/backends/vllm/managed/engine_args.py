"""Builds vLLM's command line, from defaults that `engine_args` overrides and some fixed flags."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from tinsmith.backends.vllm import extensions
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec

_ARGUMENT_NAME = re.compile(r"[a-z][a-z0-9_]*")
_PARALLEL_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
)

_DEFAULTS: dict[str, object] = {
    "enable_lora": True,
    "max_lora_rank": ModelSpec().rank,
    "max_loras": 4,
    "worker_extension_cls": extensions.WORKER_EXTENSION,
    "enable_prompt_tokens_details": True,  # for the count of cached tokens
    "disable_uvicorn_access_log": True,
}
_FIXED = {
    "enable_scale_out": True,
    "generation_config": "vllm",
    "logprobs_mode": "raw_logprobs",
}
# Patterns of the names that the user may not set, each with the reason.
_FORBIDDEN = {
    r"host|port|uds|api_key|root_path|ssl_\w+|grpc\w*|headless": (
        "Tinsmith chooses how it reaches the server"
    ),
    r"model|served_model_name|revision": "vLLM must serve the trainer's base model",
    r"logprobs_mode": (
        "log-probabilities must be the model's own, before temperature, top-k and top-p"
    ),
    r"(override_)?generation_config": "only a request's own settings may shape its samples",
    r"enable_scale_out": "it is how tokens go in and out",
    r"enable_sleep_mode": "`colocate` sets it",
    r"data_parallel_\w+|api_server_count": "use `replicas` instead",
    r"distributed_executor_backend|nnodes|node_rank|master_\w+|device_ids": (
        "a replica runs on one node, on the devices that it is given"
    ),
    r"hf_token": "other accounts can read a command line. Set HF_TOKEN on each node",
    r"config": "its contents could not be checked. Put them in engine_args",
}


def validate(engine_args: object) -> dict[str, Any]:
    """Returns the user's arguments with underscores for dashes, or raises `UserError`.

    vLLM itself judges the names and values that do not concern Tinsmith.
    """
    if not isinstance(engine_args, Mapping):
        raise UserError(f"engine_args must be a table of vLLM's arguments, not {engine_args!r:.80}")
    normalized: dict[str, Any] = {}
    for key, value in engine_args.items():
        name = str(key).replace("-", "_")
        if not _ARGUMENT_NAME.fullmatch(name):
            raise UserError(
                f"engine_args: {key!r:.80} is not the name of an argument. "
                "Write it as in max_model_len, and nested values as tables"
            )
        if name in normalized:
            raise UserError(f"engine_args has {name} twice")
        _validate_argument(name, value)
        normalized[name] = value
    return normalized


def devices_per_replica(engine_args: Mapping[str, Any]) -> int:
    return math.prod(engine_args.get(name, 1) for name in _PARALLEL_SIZES)


def serve_arguments(
    model: str,
    engine_args: Mapping[str, Any],
    *,
    dtype: str,
    use_gpus: bool,
    colocate: bool,
    has_experts: bool,
) -> list[str]:
    """Returns the arguments of the `vllm` program, except for its address and middleware.

    `dtype` is the trainer's. A value of None in `engine_args` leaves that argument to vLLM.
    """
    defaults = dict(_DEFAULTS)
    fixed = dict(_FIXED)
    if use_gpus:
        defaults |= _gpu_defaults(colocate, has_experts)
        if colocate:
            fixed["enable_sleep_mode"] = True  # The CPU build refuses this, but has the routes.
    else:
        defaults |= _cpu_defaults(engine_args, dtype, has_experts)
    if {**defaults, **engine_args}.get("kv_cache_memory_bytes"):
        # "auto" allows as much of the context as the cache holds. That needs a cache of fixed size:
        # one that is sized by the free memory could give another limit after a restart.
        defaults["max_model_len"] = "auto"
    arguments = ["serve", model]
    for name, value in {**defaults, **engine_args, **fixed}.items():
        arguments += _format_argument(name, value)
    return arguments


def _validate_argument(name: str, value: object) -> None:
    for pattern, reason in _FORBIDDEN.items():
        if re.fullmatch(f"(no_)?({pattern})", name):
            raise UserError(f"engine_args cannot set {name}: {reason}")
    if name in _PARALLEL_SIZES and (type(value) is not int or value < 1):
        raise UserError(f"engine_args: {name} must be a positive integer, not {value!r:.80}")
    # vLLM would accept an abbreviation, and then use devices that were not reserved.
    for full_name in _PARALLEL_SIZES:
        if full_name != name and full_name.startswith(name):
            raise UserError(f"engine_args: write {name} in full, as {full_name}")


def _gpu_defaults(colocate: bool, has_experts: bool) -> dict[str, object]:
    defaults: dict[str, object] = {"dtype": "bfloat16"}  # vLLM's LoRA kernels take nothing wider.
    if colocate:
        defaults["gpu_memory_utilization"] = 0.5  # The trainer's weights stay on the device.
    if has_experts:
        # Without this, each adapter on experts would have to be merged.
        defaults["enable_mixed_moe_lora_format"] = True
    return defaults


def _cpu_defaults(
    engine_args: Mapping[str, Any], dtype: str, has_experts: bool
) -> dict[str, object]:
    defaults: dict[str, object] = {"dtype": "float32" if dtype == "auto" else dtype}
    if "gpu_memory_utilization" not in engine_args:
        # vLLM would take nine tenths of the machine's memory.
        defaults["kv_cache_memory_bytes"] = 2**30
    # A seeded prompt in two chunks kills the CPU engine. But without chunks, a step size that the
    # user chose would have to hold the whole context.
    if "max_num_batched_tokens" not in engine_args:
        defaults["enable_chunked_prefill"] = False
    if has_experts:
        # vLLM would choose a GPU's kernel for adapters on experts, and die at its first sample.
        defaults["enable_lora"] = False
    return defaults


def _format_argument(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(_format_value, value)]
    return [f"--{flag}={_format_value(value)}"]


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
