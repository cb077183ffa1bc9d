"""Assembles the routes and the middleware into one ASGI app."""

from typing import Any

from fastapi import Depends, FastAPI
from prometheus_client import CollectorRegistry

from tinsmith.dashboard.static_files import DATA_PREFIX, page_routes
from tinsmith.server.auth.ownership import OwnershipCheck
from tinsmith.server.errors import add_exception_handlers
from tinsmith.server.middleware.admission import AdmissionMiddleware
from tinsmith.server.middleware.auth import AuthMiddleware
from tinsmith.server.middleware.body_limit import BodyLimitMiddleware
from tinsmith.server.middleware.faults import FaultMiddleware
from tinsmith.server.middleware.request_metrics import RequestMetrics, RequestMetricsMiddleware
from tinsmith.server.openai.routes import create_openai_app
from tinsmith.server.routes.checkpoints import checkpoint_routes
from tinsmith.server.routes.dashboard import dashboard_routes
from tinsmith.server.routes.identity import identity_routes
from tinsmith.server.routes.listing import listing_routes
from tinsmith.server.routes.metrics import metrics_routes
from tinsmith.server.routes.sampling import sampling_routes
from tinsmith.server.routes.sessions import session_routes
from tinsmith.server.routes.training import training_routes
from tinsmith.server.routes.transfer import signed_link_routes, transfer_routes
from tinsmith.server.state import ServerState
from tinsmith.server.urls import HEALTH_PATH, OPENAI_PREFIXES, TINKER_PREFIX


def create_app(state: ServerState) -> FastAPI:
    """Returns the app with the Tinker API, the OpenAI API, the dashboard and the metrics."""
    app = FastAPI(title="Tinsmith", openapi_url=None, redirect_slashes=False)
    prometheus_registry = CollectorRegistry()
    request_metrics = RequestMetrics(prometheus_registry)

    check_ownership = [Depends(OwnershipCheck(state.store, state.access))]
    for make_router in (
        session_routes,
        training_routes,
        sampling_routes,
        identity_routes,
        checkpoint_routes,
        listing_routes,
        transfer_routes,
    ):
        app.include_router(make_router(state), prefix=TINKER_PREFIX, dependencies=check_ownership)
    app.include_router(signed_link_routes(state), prefix=TINKER_PREFIX)
    app.include_router(metrics_routes(state, prometheus_registry))
    app.include_router(page_routes())
    app.include_router(dashboard_routes(state), prefix=DATA_PREFIX, dependencies=check_ownership)
    openai_app = create_openai_app(state)
    for prefix in OPENAI_PREFIXES:
        app.mount(prefix, openai_app)

    @app.get(HEALTH_PATH)
    async def healthz() -> Any:
        return {"status": "ok"}

    add_exception_handlers(app)

    # A request passes through these from the last to the first.
    app.add_middleware(BodyLimitMiddleware, limits=state.access.limits, backlogs=state.backlogs)
    app.add_middleware(AuthMiddleware, access=state.access)
    app.add_middleware(FaultMiddleware)
    app.add_middleware(AdmissionMiddleware)
    app.add_middleware(RequestMetricsMiddleware, metrics=request_metrics)
    return app
