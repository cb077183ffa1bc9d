"""What the dashboard shows of a server: the caller's own models and queue, and the totals that `/metrics` has too."""

import time
from typing import Any

import numpy as np
import psutil
from fastapi import APIRouter, Response

from tinsmith.dashboard.pages import as_json
from tinsmith.engine.activity import MODELS, PERIOD_SECONDS, Records
from tinsmith.engine.ids import session_of
from tinsmith.engine.sessions import Sessions
from tinsmith.server.backlog import Load
from tinsmith.server.identity import Calling
from tinsmith.server.intake import Backlogs
from tinsmith.server.metrics import session_counts
from tinsmith.store.records import Run

_LIVE_SECONDS = 60
_USES = ("trained", "sampled")


def dashboard_routes(sessions: Sessions, backlogs: Backlogs) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    async def steps_of(user: str) -> dict[str, int]:
        def look(records: Records) -> dict[str, int]:
            return {model_id: curve.steps for model_id, curve in records.curves[user].items()}

        return {key: value for engine in sessions.engines for key, value in (await engine.activity.read(look)).items()}

    def describe(run: Run, step: int) -> dict[str, Any]:
        session, age = session_of(run.id), time.time() - run.last_request_at
        state = "active" if sessions.is_active(session) else "parked" if session in sessions else "finished"
        name = run.metadata.get("name") or f"{session[:8]}:{run.id.rpartition(':')[2]}"
        about = {"id": run.id, "name": str(name), "model": run.base_model, "rank": run.spec.rank, "state": state}
        return about | {"step": step, "age": age, "live": state == "active" and age < _LIVE_SECONDS}

    @router.get("/about")
    async def about(caller: Calling) -> Response:
        return as_json({"views": ["server", "runs"], "user": caller.user if caller.key_id else None})

    @router.get("/runs")
    async def list_runs(caller: Calling) -> Response:
        """The newest, and any older one that has curves."""
        steps, records = await steps_of(caller.user), sessions.store.records
        runs, _ = await records.runs(caller.user, MODELS, 0, None)
        runs += [await records.run(each) for each in sorted(steps.keys() - {run.id for run in runs})]
        return as_json([describe(run, steps.get(run.id, 0)) for run in runs])

    @router.get("/runs/{run}")
    async def curves(run: str, caller: Calling, cursor: str = "") -> Response:
        def look(records: Records) -> dict[str, Any] | None:
            if not (curve := records.curves[caller.user].get(run)):
                return None
            whole = cursor != (now := str(curve.stepped_at))
            return {"cursor": now, "whole": whole, "tables": {"metrics": curve.columns() if whole else {}}}

        record = await sessions.store.records.run(run)
        found = [each for engine in sessions.engines if (each := await engine.activity.read(look))]
        settings = {"model": record.base_model, **vars(record.spec), "user_metadata": record.metadata}
        return as_json((found[0] if found else {"cursor": "", "whole": True, "tables": {}}) | {"settings": settings})

    @router.get("/server")
    async def server(caller: Calling) -> Response:
        now = time.monotonic()

        def look(records: Records) -> tuple[list[list[int]], list[list[int]]]:
            sharing = [[records.asked[kind], records.computed[kind]] for kind in ("passes", "prompts")]
            return [records.recent(use, now) for use in _USES], sharing

        found = [await engine.activity.read(look) for engine in sessions.engines]
        tokens, sharing = (np.sum(each, axis=0).tolist() for each in zip(*found, strict=True))
        queues, memory = {"training": backlogs.training, "sampling": backlogs.sampling}, psutil.virtual_memory()
        return as_json(
            {
                "models": [engine.info.name for engine in sessions.engines],
                "sessions": session_counts(sessions),
                "queued": {kind: sum(load.count for load in each.loads.values()) for kind, each in queues.items()},
                "own_queued": sum(each.loads.get(caller.user, Load()).count for each in queues.values()),
                "period": PERIOD_SECONDS,
                "tokens": dict(zip(_USES, tokens, strict=True)),
                "sharing": dict(zip(("passes", "prompts"), sharing, strict=True)),
                "memory": {"used": psutil.Process().memory_info().rss, "free": memory.available},
            }
        )

    return router
