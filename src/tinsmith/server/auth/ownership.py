"""Checks that the caller owns each id that a request names, before its route runs.

Another user's id is answered just as one that does not exist. Every id begins with its session's,
and the session has the owner. Ids are found by the name of their field, so a new route is covered
as long as it uses these names.
"""

from fastapi import Request

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.ids import session_of
from tinsmith.server.auth.access import Access
from tinsmith.store.db.checkpoints import checkpoint_not_found
from tinsmith.store.store import Store

# The fields that hold an id, and what to call it in an error.
_ID_FIELDS = {
    "session_id": "session",
    "model_id": "model",
    "run": "training run",
    "sampler_id": "sampler",
    "sampling_session_id": "sampler",
    "request_id": "request",
}
# The fields that may name a checkpoint to read.
_CHECKPOINT_FIELDS = ("path", "model_path", "source_path", "tinker_path")
_ROUTES_WITH_UNCHECKED_BODY = (
    "/forward_backward",  # Its body is protobuf, so its route makes the check.
    "/search",  # An id there only narrows the caller's own records.
    "/telemetry",  # Its body is never read.
)


def sessionless_scope(user: str) -> str:
    """Returns what takes the place of the session in the id of a request that has none."""
    return f"@{user}"


async def check_owned(store: Store, user: str, noun: str, any_id: str) -> None:
    """Raises `NotFoundError`, which calls the id a `noun`, unless the id is the user's."""
    if not await _owns(store, user, any_id):
        raise NotFoundError(f"{noun} {any_id[:200]!r} does not exist on this server")


async def check_readable(store: Store, user: str, path: CheckpointPath) -> None:
    """Raises `NotFoundError` unless a checkpoint is the user's own, or has been published.

    The user's own need not exist yet, since its save may still be in the queue.
    """
    if await _owns(store, user, path.run):
        return
    checkpoint = await store.find(path)
    if not checkpoint.public:
        raise checkpoint_not_found(path)


async def _owns(store: Store, user: str, any_id: str) -> bool:
    session_id = session_of(any_id)
    return session_id == sessionless_scope(user) or await store.records.owner(session_id) == user


class OwnershipCheck:
    """A FastAPI dependency that checks the ids in a request's URL and JSON body."""

    def __init__(self, store: Store, access: Access) -> None:
        self._store = store
        self._access = access

    async def __call__(self, request: Request) -> None:
        user = request.state.caller.user
        url_fields = dict(request.path_params)
        body_fields = await _text_fields_of_body(request)
        if "kind" in url_fields:
            # The URL names a checkpoint, which may be a published one in another user's run.
            path = CheckpointPath.parse("tinker://{run}/{kind}/{name}".format(**url_fields))
            await self._check_checkpoint_in_url(user, path, request.method)
            del url_fields["run"]
        for name, value in [*url_fields.items(), *body_fields.items()]:
            if name in _ID_FIELDS:
                await check_owned(self._store, user, _ID_FIELDS[name], value)
            elif name in _CHECKPOINT_FIELDS and value.startswith("tinker://"):
                reader = self._checkpoint_reader(user, body_fields)
                await check_readable(self._store, reader, CheckpointPath.parse(value))

    async def _check_checkpoint_in_url(self, user: str, path: CheckpointPath, method: str) -> None:
        if method == "GET":
            await check_readable(self._store, user, path)
        elif not await _owns(self._store, user, path.run):
            raise checkpoint_not_found(path)

    def _checkpoint_reader(self, user: str, body_fields: dict[str, str]) -> str:
        """Returns the user whose right to read a checkpoint is checked.

        That is the caller, unless the body has another user's key in `weights_access_token`.
        """
        if "weights_access_token" not in body_fields:
            return user
        lender = self._access.authenticate(body_fields["weights_access_token"])
        if lender is None:
            raise UserError("weights_access_token is not a key of this server")
        return lender.user


async def _text_fields_of_body(request: Request) -> dict[str, str]:
    """Returns the top-level fields of a JSON body that hold text.

    A body that is not a JSON object has none, and its route will reject it.
    """
    if request.scope["path"].endswith(_ROUTES_WITH_UNCHECKED_BODY):
        return {}
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        return {}
    if not isinstance(body, dict):
        return {}
    return {name: value for name, value in body.items() if isinstance(value, str)}
