"""Asks a vLLM server how it was started, and refuses one that would give wrong answers."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from tinsmith.backends.vllm.client import GENERATE_PATH, VllmClient, VllmRejectedError
from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo, canonical_name

MIN_LOGPROB = -9999.0  # what vLLM writes for a NaN, or for minus infinity

_ZERO_LOGPROB = -1e-9  # zero, but for rounding


@dataclass(frozen=True)
class ServerInfo:
    """How a server was started.

    The fields that are compared have the names of vLLM's arguments, and must be the same on every
    server.
    """

    dtype: str
    max_model_len: int
    max_logprobs: int
    enable_lora: bool
    max_lora_rank: int
    lora_target_modules: tuple[str, ...] | None
    enable_mixed_moe_lora_format: bool
    quantization: str | None
    device: str
    served_model_name: str = field(compare=False)
    model_path: str = field(compare=False)  # the folder or Hub name that it loaded the model from
    adapters: frozenset[str] = field(compare=False)  # the names of those it had loaded

    def check_same(self, other: "ServerInfo", other_url: str) -> None:
        """Raises `UserError` if the other server was started with different flags."""
        for info_field in dataclasses.fields(self):
            expected = getattr(self, info_field.name)
            actual = getattr(other, info_field.name)
            if info_field.compare and actual != expected:
                flag = info_field.name.replace("_", "-")
                raise UserError(
                    f"vLLM at {other_url} has --{flag} {actual}, "
                    f"but sampling began with {expected}. Start every server with the same flags"
                )


async def fetch_server_info(client: VllmClient, base_model: BaseModelInfo) -> ServerInfo:
    """Reads a server's config. Raises `UserError`, with the remedy, if the server is unsuitable."""
    model_card, adapters = await _list_models(client, base_model.name)
    config = await _fetch_config(client)
    model_config = config["model_config"]
    lora_config = config["lora_config"] or {}
    if model_config["logprobs_mode"] != "raw_logprobs":
        raise _must_start_with(
            client,
            f"--logprobs-mode raw_logprobs, not {model_config['logprobs_mode']}: "
            "training needs the model's own",
        )
    max_logprobs = base_model.vocab_size
    if model_config["max_logprobs"] != -1:
        max_logprobs = min(model_config["max_logprobs"], max_logprobs)
    if max_logprobs < 2:
        raise _must_start_with(client, "a --max-logprobs of 2 or more")
    await _check_generation(client, model_card["id"])

    target_modules = lora_config.get("target_modules")
    return ServerInfo(
        dtype=model_config["dtype"].removeprefix("torch."),
        max_model_len=model_config["max_model_len"],
        max_logprobs=max_logprobs,
        enable_lora=bool(lora_config),
        max_lora_rank=lora_config.get("max_lora_rank", 0),
        lora_target_modules=tuple(sorted(target_modules)) if target_modules else None,
        enable_mixed_moe_lora_format=lora_config.get("enable_mixed_moe_lora_format", False),
        quantization=model_config["quantization"],
        device=config["device_config"]["device"],
        served_model_name=model_card["id"],
        model_path=model_card["root"],
        adapters=adapters,
    )


async def _list_models(client: VllmClient, base_model: str) -> tuple[Any, frozenset[str]]:
    """Returns the base model's entry in `/v1/models`, and the names of the loaded adapters."""
    try:
        cards = (await client.get("/v1/models"))["data"]
        base_cards = [card for card in cards if card["parent"] is None]
        served_model = base_cards[0]["root"]
    except (VllmRejectedError, LookupError, TypeError) as error:
        if isinstance(error, VllmRejectedError) and error.status != 404:
            raise
        raise UserError(
            f"{client.url} is not a vLLM server: /v1/models does not list its models"
        ) from None
    adapters = frozenset(card["id"] for card in cards if card["parent"] is not None)
    for card in base_cards:
        if base_model in (canonical_name(card["id"]), canonical_name(card["root"])):
            return card, adapters
    raise UserError(
        f"vLLM at {client.url} serves {served_model}, but the base model is {base_model}. "
        f"If they are the same, start it with --served-model-name {base_model}"
    )


async def _fetch_config(client: VllmClient) -> dict[str, Any]:
    """Returns the server's `VllmConfig`, after checking its environment."""
    try:
        details = await client.get("/server_info?config_format=json")
    except VllmRejectedError:
        raise _must_start_with(
            client,
            "VLLM_SERVER_DEV_MODE=1 in its environment, "
            "which lets Tinsmith check and set its weights",
        ) from None
    config = details["vllm_config"]
    if not isinstance(config, dict):
        raise _too_old(client)
    if config["lora_config"] and not details["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]:
        raise _must_start_with(client, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment")
    return config


async def _check_generation(client: VllmClient, served_model_name: str) -> None:
    """Samples a token, to see that the reply names its weights and has raw log-probabilities."""
    params = {"max_tokens": 1, "top_k": 1, "logprobs": 2, "detokenize": False}
    body = {"model": served_model_name, "token_ids": [1], "sampling_params": params}
    try:
        reply = await client.post(GENERATE_PATH, body)
    except VllmRejectedError as error:
        if error.status not in (403, 404):
            raise
        raise _must_start_with(client, "--enable-scale-out") from None
    choice = reply["choices"][0]
    if not choice.get("weight_versions"):
        raise _too_old(client)
    # Under top-k 1, processed log-probabilities give the first token everything and the second
    # nothing.
    first, second = choice["logprobs"]["content"][0]["top_logprobs"]
    if first["logprob"] > _ZERO_LOGPROB and second["logprob"] <= MIN_LOGPROB:
        raise _must_start_with(
            client, "--logprobs-mode raw_logprobs: it returns log-probabilities from after top-k"
        )


def _must_start_with(client: VllmClient, remedy: str) -> UserError:
    return UserError(f"vLLM at {client.url} must be started with {remedy}")


def _too_old(client: VllmClient) -> UserError:
    return UserError(
        f"vLLM at {client.url} does not say how it was started and which weights it has. "
        "Use vLLM 0.32"
    )
