"""The keys of `--inference-config`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.system.addresses import is_loopback


@dataclass(frozen=True)
class InferenceSettings:
    urls: Sequence[str] = ()
    """Running vLLM servers."""
    api_key_env: str | None = None
    """The environment variable that holds those servers' `--api-key`."""
    lora_base: str | None = None
    """Where adapters and whole weights are written. The servers must read it at the same path, so it is required unless
    all are on loopback. Unset, the temporary folder."""
    max_connections: int = 256
    """The most samples in flight on each server. The rest wait in Tinsmith, where users get equal shares."""
    managed: ManagedSettings | None = None  # its keys lie beside the others

    def __post_init__(self) -> None:
        object.__setattr__(self, "urls", _checked_urls(self.urls))
        for name in ("api_key_env", "lora_base"):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, str) and value
            ):
                raise UserError(f"{name} must be a string that is not empty, not {value!r:.80}")
        if type(self.max_connections) is not int or self.max_connections < 1:
            raise UserError(
                f"max_connections must be a positive integer, not {self.max_connections!r:.80}"
            )
        if self.lora_base and "://" in self.lora_base:
            raise UserError(
                "lora_base must be a folder, because vLLM cannot load an adapter from a bucket"
            )
        if self.managed and self.api_key_env:
            raise UserError("api_key_env has no effect with replicas, which get a random key")
        for url in self.urls:
            if self.lora_base is None and not is_loopback(httpx.URL(url).host):
                raise UserError(
                    f"{url} may be another machine, "
                    "so set lora_base (--external-inference-lora-base) to a folder "
                    "that it and this one have at the same path"
                )

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> "InferenceSettings":
        keys = [field.name for field in dataclasses.fields(cls) if field.name != "managed"]
        reject_unknown(
            "inference setting",
            config,
            keys + [each.name for each in dataclasses.fields(ManagedSettings)],
        )
        rest = dict(config)
        ours = {key: rest.pop(key) for key in keys if key in rest}
        if rest and "replicas" not in rest:
            raise UserError(
                f"{next(iter(rest))} has no effect unless the inference config has replicas"
            )
        if bool(ours.get("urls")) == bool(rest):
            raise UserError(
                "the inference config needs urls, the addresses of running vLLM servers, "
                "or replicas, the number of them to start, but not both"
            )
        return cls(**ours, managed=ManagedSettings(**rest) if rest else None)

    def api_key(self, given: str | None) -> str | None:
        """`given` is the flag's. Neither is a setting, because a run saves its settings."""
        if self.api_key_env is not None:
            if given is not None:
                raise UserError("give --external-inference-api-key, or api_key_env, but not both")
            if not (given := os.environ.get(self.api_key_env)):
                raise UserError(
                    "api_key_env must be the name of an environment variable that holds vLLM's key"
                )
        if given is not None and not (
            given.isascii() and given.isprintable() and given == given.strip() != ""
        ):
            raise UserError("vLLM's API key must be printable ASCII, with no space around it")
        return given


def _checked_urls(given: object) -> tuple[str, ...]:
    texts = given.split(",") if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise UserError("urls must be a list of addresses, such as http://127.0.0.1:8001")
    urls = [_checked_url(part.strip()) for text in texts for part in text.split(",")]
    if repeated := [url for url in urls if urls.count(url) > 1]:
        raise UserError(f"urls has {repeated[0]} more than once")
    return tuple(urls)


def _checked_url(text: str) -> str:
    """The server's root. OpenAI's clients are given the same address with /v1 on its end."""
    if "@" in text or "?" in text:
        raise UserError(
            "urls: an address may hold no password or query. Give vLLM's key by api_key_env"
        )
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if (
        url.scheme not in ("http", "https")
        or not url.host
        or url.fragment
        or not 0 <= (url.port or 0) < 2**16
    ):
        raise UserError(f"urls: {text[:80]!r} is not an address such as http://127.0.0.1:8001")
    return str(url).rstrip("/").removesuffix("/v1")
