"""vLLM's command line: our defaults, then the user's `engine_args`, then what may not be changed."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from tinsmith.backends.vllm import extensions
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec

_NAME = re.compile(r"[a-z][a-z0-9_]*")
_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")

_DEFAULTS: dict[str, object] = {
    "enable_lora": True,
    "max_lora_rank": ModelSpec().rank,
    "max_loras": 4,
    "worker_extension_cls": extensions.WORKER_EXTENSION,
    "enable_prompt_tokens_details": True,  # the count of cached tokens
    "disable_uvicorn_access_log": True,
}
_FIXED = {
    "enable_scale_out": True,
    "generation_config": "vllm",
    "logprobs_mode": "raw_logprobs",
}
_REFUSED = {
    r"host|port|uds|api_key|root_path|ssl_\w+|grpc\w*|headless": "Tinsmith chooses how it reaches the server",
    r"model|served_model_name|revision": "vLLM must serve the trainer's base model",
    r"logprobs_mode": "log-probabilities must be the model's own, before temperature, "
    "top-k and top-p",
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


def validate(given: object) -> dict[str, Any]:
    """With dashes in names as underscores. vLLM itself judges the names and values that do not concern us."""
    if not isinstance(given, Mapping):
        raise UserError(f"engine_args must be a table of vLLM's arguments, not {given!r:.80}")
    found: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if not _NAME.fullmatch(name):
            raise UserError(
                f"engine_args: {key!r:.80} is not the name of an argument. "
                "Write it as in max_model_len, "
                "and nested values as tables"
            )
        if name in found:
            raise UserError(f"engine_args has {name} twice")
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(f"(no_)?({pattern})", name):
                raise UserError(f"engine_args cannot set {name}: {reason}")
        if name in _SPLITS and (type(value) is not int or value < 1):
            raise UserError(f"engine_args: {name} must be a positive integer, not {value!r:.80}")
        # vLLM would take the start of a name for all of it, and use devices that were not reserved.
        if meant := [split for split in _SPLITS if split != name and split.startswith(name)]:
            raise UserError(f"engine_args: write {name} in full, as {meant[0]}")
        found[name] = value
    return found


def devices(engine_args: Mapping[str, Any]) -> int:
    """How many one replica needs."""
    return math.prod(engine_args.get(name, 1) for name in _SPLITS)


def arguments(
    model: str,
    engine_args: Mapping[str, Any],
    *,
    dtype: str,
    gpu: bool,
    colocate: bool,
    experts: bool,
) -> list[str]:
    """All but the address. `dtype` is the trainer's, and a value of None leaves an argument to vLLM."""
    defaults, fixed = dict(_DEFAULTS), dict(_FIXED)
    if gpu:
        defaults["dtype"] = "bfloat16"  # its LoRA kernels take nothing wider
        if colocate:
            defaults["gpu_memory_utilization"] = 0.5  # the trainer's weights stay on the device
            fixed["enable_sleep_mode"] = (
                True  # the CPU build refuses this, though it has the routes
            )
    else:
        defaults["dtype"] = "float32" if dtype == "auto" else dtype
        if "gpu_memory_utilization" not in engine_args:
            defaults["kv_cache_memory_bytes"] = (
                2**30
            )  # it would take nine tenths of the machine's memory
        if (
            "max_num_batched_tokens" not in engine_args
        ):  # which, with no chunks, would have to hold the whole context
            defaults["enable_chunked_prefill"] = (
                False  # a seeded prompt in two chunks kills the CPU engine
            )
    if experts and gpu:
        defaults["enable_mixed_moe_lora_format"] = (
            True  # or each adapter on experts would have to be merged
        )
    elif experts:
        defaults["enable_lora"] = (
            False  # it would choose a GPU's kernel for them, and die at its first sample
        )
    if {**defaults, **engine_args}.get("kv_cache_memory_bytes"):
        # As much of the context as the cache holds. A cache that is sized by what is free could differ at a restart.
        defaults["max_model_len"] = "auto"
    chosen = {**defaults, **engine_args, **fixed}
    return [
        "serve",
        model,
        *(word for name, value in chosen.items() for word in _words(name, value)),
    ]


def _words(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(_text, value)]
    return [f"--{flag}={_text(value)}"]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
