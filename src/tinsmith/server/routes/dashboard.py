"""What the dashboard shows of a server: the caller's own models and queue, and totals that name nobody."""

import time
from typing import Any

import numpy as np
import psutil
from fastapi import APIRouter, Response

from tinsmith.dashboard.static_files import json_response
from tinsmith.engine.activity import MAX_MODELS_PER_USER, METRICS, PERIOD_SECONDS, Curve
from tinsmith.engine.ids import session_of
from tinsmith.engine.sessions import Sessions
from tinsmith.server.backlog import Load
from tinsmith.server.metrics import session_counts
from tinsmith.server.middleware.body_limit import Backlogs
from tinsmith.server.routes.identity import Calling
from tinsmith.store.db.records import RunRecord

_LIVE_SECONDS = 60


def dashboard_routes(sessions: Sessions, backlogs: Backlogs) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def curves_of(user: str) -> dict[str, Curve]:
        owned = (engine.activity.curves[user] for engine in sessions.engines)
        return {model_id: curve for own in owned for model_id, curve in own.items() if curve.steps}

    def describe(run: RunRecord, step: int) -> dict[str, Any]:
        session, age = session_of(run.id), time.time() - run.last_request_at
        state = (
            "active"
            if sessions.is_active(session)
            else "parked"
            if session in sessions
            else "finished"
        )
        name = run.metadata.get("name") or f"{session[:8]}:{run.id.rpartition(':')[2]}"
        about = {
            "id": run.id,
            "name": str(name),
            "model": run.base_model,
            "rank": run.spec.rank,
            "state": state,
        }
        return about | {"step": step, "age": age, "live": state == "active" and age < _LIVE_SECONDS}

    @router.get("/about")
    async def about(caller: Calling) -> Response:
        return json_response(
            {"views": ["server", "runs"], "user": caller.user if caller.key_id else None}
        )

    @router.get("/runs")
    async def list_runs(caller: Calling) -> Response:
        """The newest, and any older one that has curves."""
        drawn, records = curves_of(caller.user), sessions.store.records
        runs, _ = await records.runs(caller.user, MAX_MODELS_PER_USER, 0, None)
        runs += [
            await records.run(each) for each in sorted(drawn.keys() - {run.id for run in runs})
        ]
        return json_response(
            [describe(run, drawn[run.id].steps if run.id in drawn else 0) for run in runs]
        )

    @router.get("/runs/{run}")
    async def curves(run: str, caller: Calling, cursor: str = "") -> Response:
        """Points merge as a curve grows, so after any step it is sent whole."""
        record, curve = await sessions.store.records.run(run), curves_of(caller.user).get(run)
        now = str(curve.stepped_at) if curve else ""
        tables = {"metrics": curve.columns()} if curve and cursor != now else {}
        settings = {
            "model": record.base_model,
            **vars(record.spec),
            "user_metadata": record.metadata,
        }
        news = {"cursor": now, "whole": cursor != now, "tables": tables}
        return json_response(news | {"names": METRICS if curve else (), "settings": settings})

    @router.get("/server")
    async def server(caller: Calling) -> Response:
        activities = [engine.activity for engine in sessions.engines]
        queues = {"training": backlogs.training, "sampling": backlogs.sampling}

        def rates(use: str) -> Any:
            return np.sum([each.rates(use) for each in activities], axis=0).tolist()

        def saved(kind: str) -> float | None:
            asked = sum(each.asked[kind] for each in activities)
            return 1 - sum(each.computed[kind] for each in activities) / asked if asked else None

        return json_response(
            {
                "models": [engine.info.name for engine in sessions.engines],
                "sessions": session_counts(sessions),
                "queued": {
                    kind: sum(load.count for load in each.loads.values())
                    for kind, each in queues.items()
                },
                "own_queued": sum(
                    each.loads.get(caller.user, Load()).count for each in queues.values()
                ),
                "period": PERIOD_SECONDS,
                "rates": {"trained": rates("trained"), "sampled": rates("sampled")},
                "saved": {"passes": saved("passes"), "prompts": saved("prompts")},
                "memory": {
                    "used": psutil.Process().memory_info().rss,
                    "free": psutil.virtual_memory().available,
                },
            }
        )

    return router
