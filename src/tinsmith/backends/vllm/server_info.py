"""Asks a server how it was started, and refuses one that would give wrong answers."""

import dataclasses
from dataclasses import dataclass, field

from tinsmith.backends.vllm.client import GENERATE, Connection, Rejected
from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo, canonical_name

_CERTAIN = -1e-9  # a log-probability that is zero but for rounding
FLOOR = -9999.0  # what vLLM writes for a NaN, or for minus infinity


@dataclass(frozen=True)
class Facts:
    """Those that are compared have the names of vLLM's arguments, and must be the same on every server."""

    dtype: str
    max_model_len: int
    max_logprobs: int
    enable_lora: bool
    max_lora_rank: int
    lora_target_modules: tuple[str, ...] | None
    enable_mixed_moe_lora_format: bool
    quantization: str | None
    device: str
    name: str = field(compare=False)  # under which it serves the base model
    root: str = field(compare=False)  # from which it loaded that
    adapters: frozenset[str] = field(compare=False)

    def check_same(self, other: "Facts", url: str) -> None:
        for name in (each.name for each in dataclasses.fields(self) if each.compare):
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                raise UserError(
                    f"vLLM at {url} has --{name.replace('_', '-')} {theirs}, "
                    f"but sampling began with {ours}. "
                    "Start every server with the same flags"
                )


async def inspect(server: Connection, info: BaseModelInfo) -> Facts:
    def lacks(remedy: str) -> UserError:
        return UserError(f"vLLM at {server.url} must be started with {remedy}")

    try:
        cards = (await server.get("/v1/models"))["data"]
        bases = [card for card in cards if card["parent"] is None]
        served = bases[0]["root"]
    except (Rejected, LookupError, TypeError) as error:
        if isinstance(error, Rejected) and error.status != 404:
            raise
        raise UserError(
            f"{server.url} is not a vLLM server: /v1/models does not list its models"
        ) from None
    ours = [
        card
        for card in bases
        if info.name in (canonical_name(card["id"]), canonical_name(card["root"]))
    ]
    if not ours:
        raise UserError(
            f"vLLM at {server.url} serves {served}, but the base model is {info.name}. "
            f"If they are the same, start it with --served-model-name {info.name}"
        )
    try:
        details = await server.get("/server_info?config_format=json")
    except Rejected:
        raise lacks(
            "VLLM_SERVER_DEV_MODE=1 in its environment, "
            "which lets Tinsmith check and set its weights"
        ) from None
    too_old = UserError(
        f"vLLM at {server.url} does not say how it was started and which weights it has. "
        "Use vLLM 0.32"
    )
    if not isinstance(config := details["vllm_config"], dict):
        raise too_old
    model, lora = config["model_config"], config["lora_config"] or {}
    if lora and not details["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]:
        raise lacks("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment")
    if model["logprobs_mode"] != "raw_logprobs":
        raise lacks(
            f"--logprobs-mode raw_logprobs, not {model['logprobs_mode']}: "
            "training needs the model's own"
        )
    most_top = (
        info.vocab_size
        if model["max_logprobs"] == -1
        else min(model["max_logprobs"], info.vocab_size)
    )
    if most_top < 2:
        raise lacks("a --max-logprobs of 2 or more")

    # Under top-k 1, processed log-probabilities give the first token everything and the second nothing.
    params = {"max_tokens": 1, "top_k": 1, "logprobs": 2, "detokenize": False}
    try:
        reply = await server.post(
            GENERATE, {"model": ours[0]["id"], "token_ids": [1], "sampling_params": params}
        )
    except Rejected as error:
        if error.status not in (403, 404):
            raise
        raise lacks("--enable-scale-out") from None
    if not (choice := reply["choices"][0]).get("weight_versions"):
        raise too_old
    first, second = (each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"])
    if first > _CERTAIN and second <= FLOOR:
        raise lacks("--logprobs-mode raw_logprobs: it returns log-probabilities from after top-k")
    return Facts(
        dtype=model["dtype"].removeprefix("torch."),
        max_model_len=model["max_model_len"],
        max_logprobs=most_top,
        enable_lora=bool(lora),
        max_lora_rank=lora.get("max_lora_rank", 0),
        lora_target_modules=tuple(sorted(lora["target_modules"]))
        if lora.get("target_modules")
        else None,
        enable_mixed_moe_lora_format=lora.get("enable_mixed_moe_lora_format", False),
        quantization=model["quantization"],
        device=config["device_config"]["device"],
        name=ours[0]["id"],
        root=ours[0]["root"],
        adapters=frozenset(card["id"] for card in cards if card["parent"] is not None),
    )
