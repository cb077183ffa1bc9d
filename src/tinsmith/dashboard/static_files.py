"""Serves the page's files, which hold no data and so need no key, and encodes the page's data."""

from pathlib import Path
from typing import Any

import pydantic_core
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.datastructures import Headers
from starlette.types import Scope

DATA_PREFIX = "/dashboard/data"
_FILES_PREFIX = "/dashboard/files/"
_PAGE_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With this rule, a browser refuses to parse any string as markup, whatever a script asks.
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def asks_for_page(scope: Scope) -> bool:
    """Returns whether a request is for one of the page's files.

    Only a browser gets the page at `/`. To a program, that is an unknown path like any other.
    """
    if scope["path"] == "/":
        return "text/html" in Headers(scope=scope).get("accept", "")
    return bool(scope["path"].startswith(_FILES_PREFIX))


def page_routes() -> APIRouter:
    """Returns the routes of the page's files, which are read into memory now."""
    router = APIRouter(include_in_schema=False)
    contents = {
        file.relative_to(_PAGE_FOLDER).as_posix(): file.read_bytes()
        for file in _PAGE_FOLDER.rglob("*")
        if file.suffix in _MEDIA_TYPES
    }
    # Without preloading, a browser learns of each module from its importer, a round trip later.
    modules = [name for name in contents if name.endswith(".js") and "/" not in name]
    preload_links = ", ".join(f"<.{_FILES_PREFIX}{name}>; rel=modulepreload" for name in modules)

    @router.get(_FILES_PREFIX + "{name:path}")
    async def get_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        media_type = _MEDIA_TYPES[Path(name).suffix]
        return Response(contents[name], headers=_HEADERS, media_type=media_type)

    @router.get("/")
    async def get_index(request: Request) -> Response:
        if not asks_for_page(request.scope):
            raise HTTPException(404)
        page = await get_file("index.html")
        page.headers["Link"] = preload_links
        return page

    return router


def json_response(content: Any) -> Response:
    """Encodes data for the page. NaN and infinity become null, which a chart shows as a gap."""
    body = pydantic_core.to_json(content, inf_nan_mode="null")
    return Response(body, headers=_HEADERS, media_type="application/json")
