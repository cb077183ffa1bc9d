"""The dashboard's data on a server: the caller's own models and queue, and anonymous totals."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
from fastapi import APIRouter, Response

from tinsmith.core.lora_options import describe_spec, shown_targets
from tinsmith.dashboard.static_files import json_response
from tinsmith.engine.activity import (
    MAX_MODELS_PER_USER,
    METRICS,
    PERIOD_SECONDS,
    Activity,
    Curve,
    TokenUse,
)
from tinsmith.engine.ids import session_of
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.routes.metrics import count_sessions
from tinsmith.server.state import ServerState
from tinsmith.store.db.records import RunRecord

_LIVE_SECONDS = 60  # A run is shown as live for this long after a request.


def dashboard_routes(state: ServerState) -> APIRouter:
    """Returns the routes that the dashboard's page polls."""
    router = APIRouter(include_in_schema=False)

    @router.get("/about")
    async def about(caller: CurrentCaller) -> Response:
        user = caller.user if caller.key_id else None
        return json_response({"views": ["server", "runs"], "user": user})

    @router.get("/runs")
    async def list_runs(caller: CurrentCaller) -> Response:
        """Lists the caller's newest runs, and any older one that has a curve."""
        curves = _curves_of(state, caller.user)
        runs, _ = await state.store.records.runs(caller.user, MAX_MODELS_PER_USER, 0, None)
        for run_id in sorted(curves.keys() - {run.id for run in runs}):
            runs.append(await state.store.records.run(run_id))
        return json_response([_describe_run(state, run, curves.get(run.id)) for run in runs])

    @router.get("/runs/{run}")
    async def get_run(run: str, caller: CurrentCaller, cursor: str = "") -> Response:
        """Sends a run's whole curve if it has stepped since `cursor`, because points merge."""
        record = await state.store.records.run(run)
        curve = _curves_of(state, caller.user).get(run)
        new_cursor = str(curve.last_step_at) if curve else ""
        has_changed = cursor != new_cursor
        settings = {
            "model": state.engines.tinker_name(record.base_model),
            **{name: value for name, value in vars(record.spec).items() if name != "modules"},
            "target_modules": shown_targets(record.spec),
            "user_metadata": record.metadata,
        }
        body = {
            "cursor": new_cursor,
            "whole": has_changed,
            "tables": {"metrics": curve.columns()} if curve and has_changed else {},
            "names": METRICS if curve else (),
            "settings": settings,
        }
        return json_response(body)

    @router.get("/server")
    async def get_server(caller: CurrentCaller) -> Response:
        return json_response(_describe_server(state, caller.user))

    return router


def _curves_of(state: ServerState, user: str) -> dict[str, Curve]:
    """Returns the curves of a user's models that have taken a step, by model id."""
    curves = {}
    for engine in state.engines:
        for model_id, curve in engine.activity.curves[user].items():
            if curve.steps:
                curves[model_id] = curve
    return curves


def _describe_run(state: ServerState, run: RunRecord, curve: Curve | None) -> dict[str, Any]:
    session_id = session_of(run.id)
    if state.sessions.is_active(session_id):
        status = "active"
    elif session_id in state.sessions:
        status = "parked"
    else:
        status = "finished"
    model_number = run.id.rpartition(":")[2]
    name = run.metadata.get("name") or f"{session_id[:8]}:{model_number}"
    idle_seconds = time.time() - run.last_request_at
    return {
        "id": run.id,
        "name": str(name),
        "model": state.engines.tinker_name(run.base_model),
        "weights": describe_spec(run.spec),
        "state": status,
        "step": curve.steps if curve else 0,
        "age": idle_seconds,
        "live": status == "active" and idle_seconds < _LIVE_SECONDS,
    }


def _describe_server(state: ServerState, user: str) -> dict[str, Any]:
    activities = [engine.activity for engine in state.engines]
    own_queued = 0
    for backlog in (state.backlogs.training, state.backlogs.sampling):
        if user in backlog.users:
            own_queued += backlog.users[user].queued_count
    return {
        "models": [state.engines.tinker_name(engine.info.name) for engine in state.engines],
        "named": {
            name: state.engines.tinker_name(checkpoint.engine.info.name)
            for name, checkpoint in state.engines.named_checkpoints.items()
        },
        "sessions": count_sessions(state),
        "queued": state.backlogs.totals(lambda totals: totals.queued_count),
        "own_queued": own_queued,
        "period": PERIOD_SECONDS,
        "rates": {
            "trained": _total_rates(activities, "trained"),
            "sampled": _total_rates(activities, "sampled"),
        },
        "saved": {
            "passes": _share_of_tokens_saved(activities, "passes"),
            "prompts": _share_of_tokens_saved(activities, "prompts"),
        },
        "memory": {
            "used": psutil.Process().memory_info().rss,
            "free": psutil.virtual_memory().available,
        },
    }


def _total_rates(activities: Sequence[Activity], use: TokenUse) -> list[float]:
    rates: list[float] = np.sum([activity.rates(use) for activity in activities], axis=0).tolist()
    return rates


def _share_of_tokens_saved(activities: Sequence[Activity], kind: str) -> float | None:
    """Returns the share of requested tokens that sharing prefixes spared the model from running."""
    requested = sum(activity.requested_tokens[kind] for activity in activities)
    computed = sum(activity.computed_tokens[kind] for activity in activities)
    return 1 - computed / requested if requested else None
