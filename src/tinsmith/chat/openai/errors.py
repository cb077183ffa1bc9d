"""Answers every failure in OpenAI's shape, with a status that its client does not retry."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.core.errors import HttpError, NotFoundError, UserError

_FAILED_DEPENDENCY = 424  # the client would repeat a 5xx


class OpenAIErrorMiddleware:
    def __init__(self, app: ASGIApp, report_fault: Callable[[str, BaseException], str]) -> None:
        """`report_fault` is given the path and an error that is not the client's, and says what to tell the client."""
        self._app, self._report_fault = app, report_fault

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming = False

        async def watched(message: Message) -> None:
            nonlocal streaming
            streaming = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except ClientDisconnect:
            pass
        except (
            Exception,
            asyncio.CancelledError,
        ) as error:  # only a server that is stopping cancels a request
            status, details = describe(error) or (
                _FAILED_DEPENDENCY,
                {"message": self._report_fault(scope["path"], error)},
            )
            kind = "server_error" if status == _FAILED_DEPENDENCY else "invalid_request_error"
            body = json.dumps({"error": {"type": kind, "param": None, "code": None} | details})
            if streaming:
                await send({"type": "http.response.body", "body": f"data: {body}\n\n".encode()})
            else:
                headers = error.headers if isinstance(error, HttpError) else None
                await Response(body, status, headers, media_type="application/json")(
                    scope, receive, send
                )


def describe(error: BaseException) -> tuple[int, dict[str, Any]] | None:
    """The status and the fields of the error, or None for a fault."""
    if isinstance(error, HttpError):
        return error.status, {"message": str(error), "code": error.code}
    if isinstance(error, UserError):
        return 404 if isinstance(error, NotFoundError) else 400, {"message": str(error)}
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        complaint = (
            "this option is not offered" if first["type"] == "extra_forbidden" else first["msg"]
        )
        complaint = complaint.removeprefix("Value error, ")
        return 400, {
            "message": f"{param}: {complaint}" if param else complaint,
            "param": param or None,
        }
    if isinstance(error, asyncio.CancelledError):
        return _FAILED_DEPENDENCY, {"message": "the server stopped before this request was done"}
    return None


def context_exceeded(
    context_length: int, prompt_tokens: int | None, reply_tokens: int
) -> HttpError:
    """Harnesses shorten their history when they see this code, or these opening words.

    `prompt_tokens` is None for a prompt that was too long to count.
    """
    counted = "more than that" if prompt_tokens is None else prompt_tokens
    message = (
        f"This model's maximum context length is {context_length} tokens, "
        f"but the prompt has {counted} and the reply needs room for {reply_tokens}"
    )
    return HttpError(message, 400, "context_length_exceeded")
