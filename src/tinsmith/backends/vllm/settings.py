"""The keys of `--inference-config`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import httpx
from pydantic import Field, PositiveInt, field_validator, model_validator

from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.settings import Settings
from tinsmith.system.addresses import is_loopback

_EXAMPLE_URL = "http://127.0.0.1:8001"


class InferenceSettings(Settings):
    """The vLLM servers to sample on: either running ones, or ones that Tinsmith starts."""

    urls: Sequence[str] = ()
    """The addresses of running vLLM servers."""
    api_key_env: str | None = Field(default=None, min_length=1)
    """The environment variable that holds those servers' `--api-key`."""
    lora_base: str | None = Field(default=None, min_length=1)
    """The folder to which adapters and full weights are written. The servers must read it at the
    same path, so it is required unless all are on loopback. Unset, it is the temporary folder."""
    max_connections: PositiveInt = 256
    """The most samples in flight on each server. The rest wait in Tinsmith, where users get equal
    shares."""
    # In a user's config, the keys of this table stand beside the others. See `from_mapping`.
    managed: ManagedSettings | None = None

    @field_validator("urls", mode="before")
    @classmethod
    def _parse_urls(cls, value: object) -> tuple[str, ...]:
        """Accepts a string or a list of strings, each of which may join addresses with commas."""
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"must be a list of addresses, such as {_EXAMPLE_URL}")
        urls = []
        for text in texts:
            urls += [_root_url(address.strip()) for address in text.split(",")]
        for url in urls:
            if urls.count(url) > 1:
                raise ValueError(f"{url} is given more than once")
        return tuple(urls)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.lora_base and "://" in self.lora_base:
            raise ValueError(
                "lora_base must be a folder, because vLLM cannot load an adapter from a bucket"
            )
        if self.managed and self.api_key_env:
            raise ValueError("api_key_env has no effect with replicas, which get a random key")
        for url in self.urls:
            if self.lora_base is None and not is_loopback(httpx.URL(url).host):
                raise ValueError(
                    f"{url} may be another machine, "
                    "so set lora_base (--external-inference-lora-base) to a folder "
                    "that it and this one have at the same path"
                )
        return self

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> Self:
        """Validates a user's inference config, or raises `UserError`.

        The config is one flat table, with the keys of this class and of `ManagedSettings`.
        """
        own_keys = [key for key in cls.model_fields if key != "managed"]
        reject_unknown("inference setting", config, [*own_keys, *ManagedSettings.model_fields])
        own = {key: value for key, value in config.items() if key in own_keys}
        managed = {key: value for key, value in config.items() if key not in own_keys}
        if managed and "replicas" not in managed:
            raise UserError(
                f"{next(iter(managed))} has no effect unless the inference config has replicas"
            )
        if bool(own.get("urls")) == bool(managed):
            raise UserError(
                "the inference config needs urls, the addresses of running vLLM servers, "
                "or replicas, the number of them to start, but not both"
            )
        if managed:
            own["managed"] = ManagedSettings.parse(managed)
        return cls.parse(own)

    def api_key(self, from_flag: str | None) -> str | None:
        """Returns vLLM's API key, from `--external-inference-api-key` or from `api_key_env`.

        The key itself is not a setting, because a run saves its settings.
        """
        key = from_flag
        if self.api_key_env is not None:
            if from_flag is not None:
                raise UserError("give --external-inference-api-key, or api_key_env, but not both")
            key = os.environ.get(self.api_key_env)
            if not key:
                raise UserError(
                    "api_key_env must be the name of an environment variable that holds vLLM's key"
                )
        if key is None:
            return None
        if not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise UserError("vLLM's API key must be printable ASCII, with no space around it")
        return key


def _root_url(address: str) -> str:
    """Returns a server's root URL. The address may end in /v1, as it does for OpenAI's clients."""
    if "@" in address or "?" in address:
        raise ValueError("an address may hold no password or query. Give vLLM's key by api_key_env")
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    has_valid_port = 0 <= (url.port or 0) < 2**16
    if url.scheme not in ("http", "https") or not url.host or url.fragment or not has_valid_port:
        raise ValueError(f"{address[:80]!r} is not an address such as {_EXAMPLE_URL}")
    return str(url).rstrip("/").removesuffix("/v1")
