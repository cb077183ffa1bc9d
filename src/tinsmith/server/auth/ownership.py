"""Checks each id that a request names, before its route runs. Another user's is answered as one that does not exist.

Every id begins with its session's, and the session has the owner. Ids are found by the name of their field, so a new
route is covered as long as it uses these names.
"""

from typing import Any

from fastapi import Request

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.ids import session_of
from tinsmith.server.auth.access import Access
from tinsmith.store.db.checkpoints import checkpoint_not_found
from tinsmith.store.store import Store

_IDS = {
    "session_id": "session",
    "model_id": "model",
    "run": "training run",
    "sampler_id": "sampler",
    "sampling_session_id": "sampler",
    "request_id": "request",
}
_CHECKPOINTS_TO_READ = ("path", "model_path", "source_path", "tinker_path")
_OTHER_BODIES = (
    "/forward_backward",  # protobuf, so its route makes the check
    "/search",  # an id only narrows the caller's own records
    "/telemetry",  # never read
)


def sessionless_scope(user: str) -> str:
    """Takes the place of the session in the id of a request that has none."""
    return f"@{user}"


async def owns(store: Store, user: str, any_id: str) -> bool:
    session_id = session_of(any_id)
    return session_id == sessionless_scope(user) or await store.records.owner(session_id) == user


async def check_owned(store: Store, user: str, what: str, any_id: str) -> None:
    if not await owns(store, user, any_id):
        raise NotFoundError(f"{what} {any_id[:200]!r} does not exist on this server")


async def check_readable(store: Store, user: str, path: CheckpointPath) -> None:
    """Whether the user's own checkpoint exists is left for later, since its save may still be in the queue."""
    if not await owns(store, user, path.run) and not (await store.find(path)).public:
        raise checkpoint_not_found(path)


class Ownership:
    def __init__(self, store: Store, access: Access) -> None:
        self._store = store
        self._access = access

    async def __call__(self, request: Request) -> None:
        store, user = self._store, request.state.caller.user
        in_url, in_body = dict(request.path_params), await _fields(request)
        if "kind" in in_url:
            path = CheckpointPath.parse("tinker://{run}/{kind}/{name}".format(**in_url))
            if request.method == "GET":
                await check_readable(store, user, path)
            elif not await owns(store, user, path.run):
                raise checkpoint_not_found(path)
            del in_url["run"]
        for name, value in [*in_url.items(), *in_body.items()]:
            if name in _IDS:
                await check_owned(store, user, _IDS[name], value)
            elif name in _CHECKPOINTS_TO_READ and value.startswith("tinker://"):
                await check_readable(
                    store, self._reader(user, in_body), CheckpointPath.parse(value)
                )

    def _reader(self, user: str, fields: dict[str, str]) -> str:
        if "weights_access_token" not in fields:
            return user
        if lender := self._access.caller(fields["weights_access_token"]):
            return lender.user
        raise UserError("weights_access_token is not a key of this server")


async def _fields(request: Request) -> dict[str, str]:
    """Those that hold text. A body that is not a JSON object has none, and its route will refuse it."""
    try:
        body: Any = None if request.scope["path"].endswith(_OTHER_BODIES) else await request.json()
    except (ValueError, RecursionError):
        return {}
    return (
        {name: value for name, value in body.items() if isinstance(value, str)}
        if isinstance(body, dict)
        else {}
    )
