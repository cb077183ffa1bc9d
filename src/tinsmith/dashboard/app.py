"""The HTTP server behind `tinsmith dashboard`."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse

from tinsmith.core.errors import HttpError, NotFoundError, UserError
from tinsmith.dashboard.runs import RunIndex
from tinsmith.dashboard.static_files import DATA_PREFIX, json_response, page_routes
from tinsmith.dashboard.trajectories import StepTrajectories, read_step
from tinsmith.store.run_folder.layout import LOGS, LogName, steps_with_trajectories, trajectory_file
from tinsmith.system import addresses
from tinsmith.system.peer_accounts import identifying_protocol, reject_other_accounts


def serve(
    folders: Sequence[Path],
    host: str,
    port: int,
    ready: Callable[[str, int], None],
    *,
    keyed: bool = False,
) -> None:
    """Serves the dashboard for the runs in these folders, until Ctrl-C.

    `ready` is called with the URL and the number of runs. If `keyed`, or if the host is not
    loopback, the data needs a new key, which is part of that URL.
    """
    runs = RunIndex(folders)
    address = addresses.parse_host(host)
    key = f"tml-{secrets.token_urlsafe(24)}" if keyed or not address.is_loopback else None
    config = uvicorn.Config(
        create_app(runs, key),
        http=identifying_protocol(),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
    )
    with addresses.bind(address, port) as socket, contextlib.suppress(KeyboardInterrupt):
        url = addresses.listen(socket)
        ready(f"{url}/#key={key}" if key else url, len(runs.scan()))
        threading.Thread(target=runs.preload, daemon=True).start()
        uvicorn.Server(config).run([socket])


def create_app(runs: RunIndex, key: str | None) -> FastAPI:
    """Creates the app. Without a key, it answers only this account, and no other site's pages."""

    async def check_account(request: Request) -> None:
        if key is None:
            await reject_other_accounts(
                request.scope, "Make a key by starting it with `tinsmith dashboard --key`"
            )

    def authorize_data(request: Request) -> None:
        if key is None:
            addresses.reject_web_pages(request.headers)
            return
        presented_key = request.headers.get("x-api-key", "")
        if not secrets.compare_digest(presented_key.encode(), key.encode()):
            raise HttpError(
                "give the key that `tinsmith dashboard` printed", 401, "invalid_api_key"
            )

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check_account)])
    app.include_router(page_routes())
    app.include_router(
        _data_routes(runs), prefix=DATA_PREFIX, dependencies=[Depends(authorize_data)]
    )

    @app.exception_handler(UserError)
    async def error_response(request: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, _status_of(error))

    return app


def _status_of(error: UserError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return 404 if isinstance(error, NotFoundError) else 400


def _data_routes(runs: RunIndex) -> APIRouter:
    """Returns the routes of the page's data. They read files, so none of them is `async`."""
    router = APIRouter()

    def read_trajectories(run: str, log: LogName, step: int) -> StepTrajectories:
        return read_step(runs[run].folder / trajectory_file(log, step))

    @router.get("/about")
    def about() -> Response:
        return json_response({"views": ["runs", "trajectories"]})

    @router.get("/runs")
    def list_runs() -> Response:
        return json_response([run.summary() for run in runs.scan()])

    @router.get("/runs/{run}")
    def get_curves(
        run: str, only: Annotated[list[str], Query(default_factory=list)], cursor: str = ""
    ) -> Response:
        return json_response(runs[run].curves(cursor, only))

    @router.get("/runs/{run}/trajectories")
    def list_steps(run: str) -> Response:
        return json_response({log: steps_with_trajectories(runs[run].folder, log) for log in LOGS})

    @router.get("/runs/{run}/trajectories/{log}/{step}")
    def list_groups(run: str, log: LogName, step: int) -> Response:
        return json_response(read_trajectories(run, log, step).overview())

    @router.get("/runs/{run}/trajectories/{log}/{step}/{row}")
    def get_group(run: str, log: LogName, step: int, row: int) -> Response:
        return json_response(read_trajectories(run, log, step).group(row))

    return router
