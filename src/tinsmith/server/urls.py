"""The URL paths that several parts of the server must agree on."""

from starlette.types import Scope

TINKER_PREFIX = "/api/v1"
OPENAI_PREFIXES = ("/v1", "/oai/api/v1")

HEALTH_PATH = f"{TINKER_PREFIX}/healthz"
# These routes need no key, because they check the signature in their URL instead.
SIGNED_LINK_PREFIXES = (f"{TINKER_PREFIX}/downloads/", f"{TINKER_PREFIX}/uploads/")


def is_openai_path(path: str) -> bool:
    return path.startswith(OPENAI_PREFIXES)


def route_pattern(scope: Scope) -> str:
    """Returns a request's route, such as "/sessions/{session_id}", for logs and metrics.

    The path itself may hold an id, or the token of a signed link.
    """
    route = scope.get("route")
    if route is None:
        return "none"
    pattern: str = route.path.removeprefix(TINKER_PREFIX)
    if is_openai_path(scope["path"]) and pattern not in OPENAI_PREFIXES:
        return f"/v1{pattern}"  # The route of a mounted app lacks the mount's prefix.
    return pattern
