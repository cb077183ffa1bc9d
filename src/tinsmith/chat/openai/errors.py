"""Reports every failure in OpenAI's error format, with a status that its client does not retry."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.core.errors import HttpError, NotFoundError, UserError, invalid_fields

# Our own faults get this status, because OpenAI's client would retry after a 5xx.
_FAILED_DEPENDENCY = 424


@dataclass(frozen=True)
class OpenAIError:
    """The status and the fields of an error response."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def to_json(self) -> str:
        kind = "server_error" if self.status == _FAILED_DEPENDENCY else "invalid_request_error"
        fields = {"type": kind, "param": self.param, "code": self.code, "message": self.message}
        return json.dumps({"error": fields})


class OpenAIErrorMiddleware:
    """ASGI middleware that turns exceptions into error responses, or into a stream's last event.

    `report_fault` is called with the path and the exception for a failure that is not the client's
    doing, and returns the message for the client.
    """

    def __init__(self, app: ASGIApp, report_fault: Callable[[str, BaseException], str]) -> None:
        self._app = app
        self._report_fault = report_fault

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def tracked_send(message: Message) -> None:
            nonlocal response_started
            response_started = True
            await send(message)

        try:
            await self._app(scope, receive, tracked_send)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as exception:
            error = to_openai_error(exception)
            if error is None:
                fault_message = self._report_fault(scope["path"], exception)
                error = OpenAIError(_FAILED_DEPENDENCY, fault_message)
            body = error.to_json()
            if response_started:
                await send({"type": "http.response.body", "body": f"data: {body}\n\n".encode()})
                return
            headers = exception.headers if isinstance(exception, HttpError) else None
            response = Response(body, error.status, headers, media_type="application/json")
            await response(scope, receive, send)


def to_openai_error(exception: BaseException) -> OpenAIError | None:
    """Returns the response to an expected exception, or None if it is a fault of ours."""
    if isinstance(exception, HttpError):
        return OpenAIError(exception.status, str(exception), exception.code)
    if isinstance(exception, NotFoundError):
        return OpenAIError(404, str(exception))
    if isinstance(exception, UserError):
        return OpenAIError(400, str(exception))
    if isinstance(exception, ValidationError):
        field = invalid_fields(exception, unknown_key_message="this option is not offered")[0]
        return OpenAIError(400, str(field), param=field.path or None)
    if isinstance(exception, asyncio.CancelledError):
        # Only a server that is stopping cancels a request.
        return OpenAIError(_FAILED_DEPENDENCY, "the server stopped before this request was done")
    return None


def context_exceeded(
    context_length: int, prompt_tokens: int | None, reply_tokens: int
) -> HttpError:
    """Returns the error for a prompt and a reply that do not fit in the context.

    Harnesses shorten their history when they see this error's code or its opening words, so both
    are OpenAI's. `prompt_tokens` is None for a prompt that was too long to count.
    """
    prompt_size = "more than that" if prompt_tokens is None else prompt_tokens
    message = (
        f"This model's maximum context length is {context_length} tokens, "
        f"but the prompt has {prompt_size} and the reply needs room for {reply_tokens}"
    )
    return HttpError(message, 400, "context_length_exceeded")
