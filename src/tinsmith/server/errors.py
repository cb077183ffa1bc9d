"""Turns errors into responses, with statuses that the SDK shows to its user and does not retry."""

import logging
import uuid

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from tinsmith.core.errors import HttpError, NotFoundError, UserError, invalid_fields
from tinsmith.server.urls import is_openai_path

logger = logging.getLogger(__name__)


def error_response(status: int, message: str) -> JSONResponse:
    """Returns an error in the shape of the Tinker API."""
    return JSONResponse({"detail": message}, status)


def http_error_response(error: HttpError, path: str) -> JSONResponse:
    """Returns an error with its own status, in the shape of the API that `path` belongs to."""
    if not is_openai_path(path):
        return JSONResponse({"detail": str(error)}, error.status, error.headers)
    body = {
        "type": "invalid_request_error",
        "param": None,
        "code": error.code,
        "message": str(error),
    }
    return JSONResponse({"error": body}, error.status, error.headers)


def not_offered_message(request: Request) -> str:
    return f"{request.method} {request.url.path} is not offered by this server"


def report_fault(where: str, error: BaseException) -> str:
    """Logs an unexpected error under a new id, and returns a message for the client.

    The message has that id, and gives nothing else away.
    """
    fault_id = uuid.uuid4().hex[:12]
    logger.error("Fault %s in %s", fault_id, where, exc_info=error)
    return f"internal error {fault_id}; the server's log has the details under that id"


def add_exception_handlers(app: FastAPI) -> None:
    """Answers the errors that the Tinker API's routes are expected to raise."""

    @app.exception_handler(UserError)
    async def on_user_error(request: Request, error: UserError) -> JSONResponse:
        if isinstance(error, HttpError):
            return http_error_response(error, request.scope["path"])
        return error_response(404 if isinstance(error, NotFoundError) else 400, str(error))

    @app.exception_handler(RequestValidationError)
    async def on_invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
        field = invalid_fields(error, unknown_key_message="this option is not offered")[0]
        # The location begins with the part of the request, such as "body" or "query".
        name = ".".join(map(str, field.location[1:])) or "body"
        return error_response(400, f"{name}: {field.message}")

    @app.exception_handler(HTTPException)
    async def on_http_exception(request: Request, error: HTTPException) -> JSONResponse:
        if error.status_code in (404, 405):
            return error_response(404, not_offered_message(request))
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
