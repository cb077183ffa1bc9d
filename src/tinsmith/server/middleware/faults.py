"""Answers the errors that no exception handler catches: those of middleware, and our bugs."""

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.core.errors import HttpError
from tinsmith.server.errors import error_response, http_error_response, report_fault
from tinsmith.server.urls import route_pattern

# The SDK would retry a 5xx for minutes, or on a poll for ever, and never show its message.
_FAULT_STATUS = 424


class FaultMiddleware:
    """Logs an unexpected error, and gives the client only an id by which to find it there."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except HttpError as error:
            response = http_error_response(error, scope["path"])
            await response(scope, receive, send)
        except Exception as error:
            response = error_response(_FAULT_STATUS, report_fault(route_pattern(scope), error))
            await response(scope, receive, send)
