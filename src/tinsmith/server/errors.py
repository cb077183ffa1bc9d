"""The shape that each API gives an error that has a status of its own."""

from starlette.responses import JSONResponse

from tinsmith.core.errors import HttpError

TINKER_PREFIX = "/api/v1"
OPENAI_PREFIXES = ("/v1", "/oai/api/v1")


def refusal_response(refusal: HttpError, path: str) -> JSONResponse:
    if not path.startswith(OPENAI_PREFIXES):
        return JSONResponse({"detail": str(refusal)}, refusal.status, refusal.headers)
    error = {
        "type": "invalid_request_error",
        "param": None,
        "code": refusal.code,
        "message": str(refusal),
    }
    return JSONResponse({"error": error}, refusal.status, refusal.headers)
