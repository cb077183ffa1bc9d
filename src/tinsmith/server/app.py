"""Assembles the routes, and turns errors into the statuses that the SDK does not retry."""

from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.core.errors import HttpError, NotFoundError, UserError
from tinsmith.dashboard.static_files import DATA_PREFIX, page_routes
from tinsmith.engine.sessions import Sessions
from tinsmith.server.auth.access import Access
from tinsmith.server.auth.ownership import Ownership
from tinsmith.server.errors import TINKER_PREFIX, refusal_response
from tinsmith.server.futures import Futures, report_fault
from tinsmith.server.metrics import Measuring, Metrics, route_of
from tinsmith.server.middleware.admission import Pacing
from tinsmith.server.middleware.auth import Gate
from tinsmith.server.middleware.body_limit import Backlogs, Intake
from tinsmith.server.openai import mount_openai
from tinsmith.server.routes.checkpoints import checkpoint_routes
from tinsmith.server.routes.dashboard import dashboard_routes
from tinsmith.server.routes.identity import identity_routes
from tinsmith.server.routes.listing import listing_routes
from tinsmith.server.routes.sampling import sampling_routes
from tinsmith.server.routes.sessions import session_routes
from tinsmith.server.routes.training import training_routes
from tinsmith.server.routes.transfer import transfer_routes
from tinsmith.server.session_finisher import Finishing


def create_app(sessions: Sessions, futures: Futures, access: Access) -> FastAPI:
    app = FastAPI(title="Tinsmith", openapi_url=None, redirect_slashes=False)
    backlogs = Backlogs(access.limits)
    metrics = Metrics(sessions, backlogs)
    transfers, links = transfer_routes(sessions, access)
    owned = [Depends(Ownership(sessions.store, access))]
    for router in [
        session_routes(sessions, futures, access, Finishing(sessions, futures, backlogs.training)),
        *(routes(sessions, futures, access) for routes in (training_routes, sampling_routes)),
        identity_routes(access),
        checkpoint_routes(sessions, access.signer),
        listing_routes(sessions),
        transfers,
    ]:
        app.include_router(router, prefix=TINKER_PREFIX, dependencies=owned)
    app.include_router(links, prefix=TINKER_PREFIX)
    app.include_router(metrics.routes())
    app.include_router(page_routes())
    app.include_router(dashboard_routes(sessions, backlogs), prefix=DATA_PREFIX, dependencies=owned)
    mount_openai(app, sessions, access.limits)

    @app.get(f"{TINKER_PREFIX}/healthz")
    async def healthz() -> Any:
        return {"status": "ok"}

    @app.exception_handler(UserError)
    async def user_error(request: Request, error: UserError) -> JSONResponse:
        if isinstance(error, HttpError):
            return refusal_response(error, request.scope["path"])
        return _error(404 if isinstance(error, NotFoundError) else 400, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        complaint = (
            "this option is not offered" if first["type"] == "extra_forbidden" else first["msg"]
        )
        return _error(400, f"{'.'.join(map(str, first['loc'][1:])) or 'body'}: {complaint}")

    @app.exception_handler(StarletteHTTPException)
    async def refused(request: Request, error: StarletteHTTPException) -> JSONResponse:
        if error.status_code in (404, 405):
            return _error(404, f"{request.method} {request.url.path} is not offered by this server")
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)

    # A request passes through these from the last to the first.
    app.add_middleware(Intake, limits=access.limits, backlogs=backlogs)
    app.add_middleware(Gate, access=access)
    app.add_middleware(_Faults)
    app.add_middleware(Pacing)
    app.add_middleware(Measuring, metrics=metrics)
    return app


class _Faults:
    """Answers a fault with its id. The SDK would repeat a 5xx for minutes, or on a poll for ever, and not show it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except HttpError as refusal:
            await refusal_response(refusal, scope["path"])(scope, receive, send)
        except Exception as error:
            response = _error(
                424, report_fault(route_of(scope), error)
            )  # the path of a link would be a key to it
            await response(scope, receive, send)


def _error(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status)
