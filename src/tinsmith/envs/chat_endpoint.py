"""Asks a model behind any OpenAI-compatible endpoint for a reply, through the `openai` package."""

import importlib
import os
import re
from typing import Any, NamedTuple, Self

import httpx
from pydantic import Field, model_validator

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages
from tinsmith.envs.base import message_text
from tinsmith.envs.endpoint import Endpoint, EndpointResponse, EndpointSettings, connection_error

CONNECTION_REMEDY = "Check base_url, model and the key (api_key_env)"
# A key with fewer characters is not hidden in replies. A local server's key is often a word such as
# "x" or "none", which a reply may well use.
_SHORTEST_SECRET = 8
# A server that fails after it has sent status 200 reports that with one of these.
_FAILED_FINISH_REASONS = ("error", "abort", "content_filter")
_FIXED_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "gzip, deflate",
    "Content-Type": "application/json",
    "User-Agent": "tinsmith",
    # The `openai` package reads this back, to return the response unparsed.
    "X-Stainless-Raw-Response": "true",
}


class ChatSettings(EndpointSettings):
    """The keys that the judge and the advisor's solver share."""

    api_key_env: str | None = None
    """The environment variable that holds the key. Unset, `OPENAI_API_KEY` for OpenAI's own host,
    and no key for any other."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request, such as `max_completion_tokens`."""

    @model_validator(mode="after")
    def _check_extra_body(self) -> Self:
        reserved = sorted(self.extra_body.keys() & {"model", "messages", "stream", "n"})
        if reserved:
            raise ValueError(f"extra_body cannot set {', '.join(reserved)}")
        return self


class ChatReply(NamedTuple):
    """A model's reply, and whether its limit on tokens cut it short."""

    text: str
    truncated: bool


class ChatEndpoint(Endpoint):
    """One model's chat completions. `table` names the config's table that holds `settings`."""

    def __init__(
        self, name: str, base_url: str, model: str, settings: ChatSettings, table: str
    ) -> None:
        super().__init__(name, base_url, settings, _read_api_key(base_url, settings, table))
        self._base_body = {**settings.extra_body, "model": model}
        # The import is slow, and must not count towards the first request's time limit.
        importlib.import_module("openai.resources.chat")

    async def complete(self, messages: Messages, **options: Any) -> ChatReply:
        """Returns the model's reply, and raises `GraderError` if there is no usable one."""
        response = await self.post({**self._base_body, **options, "messages": messages})
        try:
            choice = response["choices"][0]
            message = choice["message"]
            finish_reason = choice.get("finish_reason")
            text = message_text(message)
        except (LookupError, TypeError, AttributeError):
            raise self.error(f"did not answer with a chat completion: {response}") from None
        if finish_reason in _FAILED_FINISH_REASONS:
            raise self.error(f"broke off its reply: {choice}")
        truncated = finish_reason == "length"
        if truncated and not text:
            raise self.error("was cut short before any text. Raise its limit on tokens")
        if message.get("content") is None:
            raise self.error(f"answered with no content: {choice}")
        if len(self._api_key) >= _SHORTEST_SECRET:
            text = self.redact(text)
        return ChatReply(text, truncated)

    async def _send(self, body: dict[str, Any]) -> EndpointResponse:
        import openai

        http_client = openai.DefaultAsyncHttpxClient(
            event_hooks={"request": [self._set_query_and_headers]}, **self._client_options
        )
        client = openai.AsyncOpenAI(
            base_url=str(self._url.copy_with(query=None)),
            api_key="placeholder",  # Without one, the package would read OPENAI_API_KEY.
            max_retries=0,  # `Endpoint` retries, by the rules that `max_retries` documents.
            timeout=None,
            http_client=http_client,
        )
        async with client:
            try:
                raw = await client.chat.completions.with_raw_response.create(
                    model=body["model"], messages=body["messages"], extra_body=body
                )
                response = raw.http_response
            except openai.APIStatusError as error:
                response = error.response
            except openai.APIConnectionError as error:
                raise connection_error(error.__cause__ or error) from None
        return EndpointResponse(
            response.status_code, response.headers, response.content, response.text
        )

    async def _set_query_and_headers(self, request: Any) -> None:
        """Gives an outgoing request the base URL's query as written, and only our own headers.

        The `openai` package would encode the query anew. It also sends OPENAI_ORG_ID,
        OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS to every host, with no option against that, and
        the last of those can replace any header, even `Host`.
        """
        request.url = request.url.copy_with(query=self._url.query or None)
        request.headers.clear()
        request.headers["Host"] = request.url.netloc.decode()
        request.headers["Content-Length"] = str(len(request.content))
        request.headers.update(_FIXED_HEADERS)
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"


def _read_api_key(base_url: str, settings: ChatSettings, table: str) -> str:
    """Returns the key from the environment, or "" if the endpoint gets none."""
    url = httpx.URL(base_url)
    # A key that merely happens to be in the environment goes to no one but its issuer.
    is_openai = url.scheme == "https" and url.host == "api.openai.com"
    variable = settings.api_key_env or ("OPENAI_API_KEY" if is_openai else "")
    api_key = os.environ.get(variable, "").strip()
    # Neither message repeats the setting, in case it is the key itself.
    if settings.api_key_env and not api_key:
        raise UserError(
            f"{table}.api_key_env should name an environment variable that is set to the key"
        )
    if not re.fullmatch(r"[!-~]*", api_key):
        raise UserError(
            f"{table}: the key in the environment has a space or a character that is not ASCII"
        )
    return api_key
