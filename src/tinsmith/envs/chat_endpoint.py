"""Asks a model behind any OpenAI-compatible endpoint for a reply, with a key that only the environment holds."""

import os
import re
from typing import Any, NamedTuple, Self

import httpx
from pydantic import Field, model_validator

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages
from tinsmith.envs.base import message_text
from tinsmith.envs.endpoint import Endpoint, EndpointSettings

REMEDY = "Check base_url, model and the key (api_key_env)"
# A local server's key is often a word such as "x" or "none", which a reply may well have a use for.
_SHORTEST_SECRET = 8


class ChatSettings(EndpointSettings):
    api_key_env: str | None = None
    """The environment variable that holds the key. Unset, `OPENAI_API_KEY` for OpenAI's own host, and no key for any
    other."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request, such as `max_completion_tokens`."""

    @model_validator(mode="after")
    def _leave_the_request_whole(self) -> Self:
        if taken := sorted(self.extra_body.keys() & {"model", "messages", "stream", "n"}):
            raise ValueError(f"extra_body cannot set {', '.join(taken)}")
        return self


class Completion(NamedTuple):
    text: str
    cut_short: bool


class ChatEndpoint(Endpoint):
    """`table` is where the config has `settings`."""

    def __init__(
        self, name: str, base_url: str, model: str, settings: ChatSettings, table: str
    ) -> None:
        base = httpx.URL(base_url)
        # A key that merely happens to be in the environment goes to no one but its issuer.
        usual = "OPENAI_API_KEY" if (base.scheme, base.host) == ("https", "api.openai.com") else ""
        key = os.environ.get(settings.api_key_env or usual, "").strip()
        # Neither message repeats the setting, in case it is the key itself.
        if settings.api_key_env and not key:
            raise UserError(
                f"{table}.api_key_env should name an environment variable that is set to the key"
            )
        if not re.fullmatch(r"[!-~]*", key):
            raise UserError(
                f"{table}: the key in the environment has a space or a character that is not ASCII"
            )
        super().__init__(
            name, base.copy_with(path=f"{base.path.rstrip('/')}/chat/completions"), settings, key
        )
        self._body = {**settings.extra_body, "model": model}

    async def complete(self, messages: Messages, **options: Any) -> Completion:
        response = await self.post({**self._body, **options, "messages": messages})
        try:
            choice = response["choices"][0]
            message, ending = choice["message"], choice.get("finish_reason")
            text = message_text(message)
        except (LookupError, TypeError, AttributeError):
            raise self.failure(f"did not answer with a chat completion: {response}") from None
        if ending in (
            "error",
            "abort",
            "content_filter",
        ):  # how servers report a fault once they have sent a status
            raise self.failure(f"broke off its reply: {choice}")
        if ending == "length" and not text:
            raise self.failure("was cut short before any text. Raise its limit on tokens")
        if message.get("content") is None:
            raise self.failure(f"answered with no content: {choice}")
        return Completion(
            self.hidden(text) if len(self._key) >= _SHORTEST_SECRET else text, ending == "length"
        )
