"""Serves the page's files, which hold no data and so need no key, and gives its data the form that it reads."""

from pathlib import Path
from typing import Any

import pydantic_core
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.datastructures import Headers
from starlette.types import Scope

DATA_PREFIX = "/dashboard/data"
_FILES = "/dashboard/files/"
_FOLDER = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With the last rule, a browser refuses to make markup of any string, whatever a script asks.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def asks_for_page(scope: Scope) -> bool:
    """Only a browser gets it at `/`. To a program, that is a path like any other that is not offered."""
    if scope["path"] == "/":
        return "text/html" in Headers(scope=scope).get("accept", "")
    return bool(scope["path"].startswith(_FILES))


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {
        each.relative_to(_FOLDER).as_posix(): (each.read_bytes(), _TYPES[each.suffix])
        for each in _FOLDER.rglob("*")
        if each.suffix in _TYPES
    }
    # Without this, a browser learns of each module from the one that imports it, a round trip later.
    modules = [name for name in files if name.endswith(".js") and "/" not in name]
    preloads = ", ".join(f"<.{_FILES}{name}>; rel=modulepreload" for name in modules)

    @router.get(_FILES + "{name:path}")
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, kind = files[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    @router.get("/")
    async def index(request: Request) -> Response:
        if not asks_for_page(request.scope):
            raise HTTPException(404)
        page = await file("index.html")
        page.headers["Link"] = preloads
        return page

    return router


def json_response(content: Any) -> Response:
    """A number that is not finite becomes null, which a chart shows as a gap."""
    body = pydantic_core.to_json(content, inf_nan_mode="null")
    return Response(body, headers=_HEADERS, media_type="application/json")
