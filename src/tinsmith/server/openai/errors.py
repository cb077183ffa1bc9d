"""Answers every failure in OpenAI's shape, with a status that its client does not retry."""

import asyncio
import json
from typing import Any

from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.server.futures import report_fault
from tinsmith.server.refusals import Refusal

_FAILED_DEPENDENCY = 424  # the client would repeat a 5xx


class Errors:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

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
        except (Exception, asyncio.CancelledError) as error:  # only a server that is stopping cancels a request
            status, details = _describe(scope["path"], error)
            kind = "server_error" if status == _FAILED_DEPENDENCY else "invalid_request_error"
            body = json.dumps({"error": {"type": kind, "param": None, "code": None} | details})
            if streaming:
                await send({"type": "http.response.body", "body": f"data: {body}\n\n".encode()})
            else:
                headers = error.headers if isinstance(error, Refusal) else None
                await Response(body, status, headers, media_type="application/json")(scope, receive, send)


def _describe(path: str, error: BaseException) -> tuple[int, dict[str, Any]]:
    if isinstance(error, Refusal):
        return error.status, {"message": str(error), "code": error.code}
    if isinstance(error, UserError):
        return 404 if isinstance(error, NotFoundError) else 400, {"message": str(error)}
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        complaint = "this option is not offered" if first["type"] == "extra_forbidden" else first["msg"]
        complaint = complaint.removeprefix("Value error, ")
        return 400, {"message": f"{param}: {complaint}" if param else complaint, "param": param or None}
    if isinstance(error, asyncio.CancelledError):
        return _FAILED_DEPENDENCY, {"message": "the server stopped before this request was done"}
    return _FAILED_DEPENDENCY, {"message": report_fault(path, error)}
