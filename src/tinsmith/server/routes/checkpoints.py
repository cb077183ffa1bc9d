"""The routes that look after a saved checkpoint."""

import contextlib
from collections.abc import Iterable
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, Request

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import LAYER_GROUPS
from tinsmith.engine.sessions import Sessions
from tinsmith.server.auth.signing import Signer
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.records import describe_rank
from tinsmith.server.routes.identity import Calling
from tinsmith.store.db.checkpoints import CheckpointRecord

ONE = "/training_runs/{run}/checkpoints/{kind}/{name}"


async def _path(run: str, kind: str, name: str, request: Request) -> CheckpointPath:
    if request.scope["query_string"]:  # the SDK does not quote a name, so "a?b" would act on "a"
        raise UserError("a '?' in a checkpoint's name must be written as %3F here")
    return CheckpointPath.parse(f"tinker://{run}/{kind}/{name}")


PathInUrl = Annotated[CheckpointPath, Depends(_path)]


def _refuse_ambiguous(path: CheckpointPath, others: Iterable[CheckpointRecord]) -> None:
    """Unquoted, "a#b" arrives as "a". So a request to delete it, or even to unpublish it, would delete "a"."""
    for other in others:
        name = other.path.name
        arrives_as = unquote(name.partition("#")[0].removesuffix("?"))
        if other.path.kind == path.kind and name != path.name and arrives_as == path.name:
            raise UserError(
                f"this request may be for {path.name!r} or for {name!r}, "
                "because the SDK does not quote a name. "
                f"Write the first as {_fully_quoted(path.name)}, "
                f"or the second as {_fully_quoted(name)}"
            )


def _fully_quoted(name: str) -> str:
    return "".join(f"%{byte:02X}" for byte in name.encode())


def checkpoint_routes(sessions: Sessions, signer: Signer) -> APIRouter:
    router = APIRouter()

    @router.post("/weights_info")
    async def weights_info(body: schemas.WeightsInfo) -> Any:
        checkpoint = await sessions.store.find(CheckpointPath.parse(body.tinker_path))
        spec = checkpoint.spec
        targets = {group: getattr(spec, group) for group in LAYER_GROUPS}
        base_model = checkpoint.base_model
        fingerprint = await sessions.store.base_fingerprint(checkpoint)
        with contextlib.suppress(
            UserError
        ):  # a client makes its model under this name, and the folder may have moved
            base_model = sessions.engines.of_weights(base_model, fingerprint).info.name
        return {"base_model": base_model, **describe_rank(spec), **targets}

    @router.post("/copy_weights")
    async def copy_weights(
        body: schemas.CopyWeights, caller: Calling, x_idempotency_key: Annotated[str, Header()] = ""
    ) -> Any:
        source, key = (
            CheckpointPath.parse(body.source_path),
            signer.id_for(caller.user, x_idempotency_key),
        )
        copy = await sessions.checkpoints.copy(
            source, body.destination_project_id, body.ttl_seconds, key, caller.user
        )
        return {"tinker_path": str(copy)}

    @router.delete(ONE)
    async def delete(
        path: PathInUrl, request: Request, x_stainless_retry_count: Annotated[int, Header()] = 0
    ) -> Any:
        is_quoted = request.scope["raw_path"].rpartition(b"/")[2].startswith(b"%")
        if not is_quoted:
            _refuse_ambiguous(path, await sessions.store.registry.of_run(path.run))
        try:
            await sessions.store.delete(path)
        except NotFoundError:
            if (
                not x_stainless_retry_count
            ):  # a repeat, whose first reply was lost, finds the checkpoint gone
                raise
        return {}

    @router.put(f"{ONE}/ttl")
    async def set_ttl(path: PathInUrl, body: schemas.Ttl) -> Any:
        await sessions.store.registry.set_ttl(path, body.ttl_seconds)
        return {}

    @router.post(f"{ONE}/publish")
    async def publish(path: PathInUrl) -> Any:
        await sessions.store.registry.set_public(path, True)
        return {}

    @router.delete(f"{ONE}/publish")
    async def unpublish(path: PathInUrl) -> Any:
        await sessions.store.registry.set_public(path, False)
        return {}

    return router
