"""Errors that have a status of their own, and the shape that each API gives them."""

from collections.abc import Mapping

from starlette.responses import JSONResponse

from tinsmith.core.errors import UserError

TINKER_PREFIX = "/api/v1"
OPENAI_PREFIXES = ("/v1", "/oai/api/v1")


class Refusal(UserError):
    """`code` is for OpenAI's clients, some of which act on it."""

    def __init__(self, message: str, status: int, code: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    def response(self, path: str) -> JSONResponse:
        if not path.startswith(OPENAI_PREFIXES):
            return JSONResponse({"detail": str(self)}, self.status, self.headers)
        error = {"type": "invalid_request_error", "param": None, "code": self.code, "message": str(self)}
        return JSONResponse({"error": error}, self.status, self.headers)
