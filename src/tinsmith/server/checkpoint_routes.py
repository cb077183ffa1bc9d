"""The routes that look after a saved checkpoint."""

import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.core.weights import GROUPS
from tinsmith.engine.sessions import Sessions
from tinsmith.server import schemas
from tinsmith.server.descriptions import describe_rank
from tinsmith.server.identity import Calling
from tinsmith.server.signing import Signer

ONE = "/training_runs/{run}/checkpoints/{kind}/{name}"


async def _path(run: str, kind: str, name: str, request: Request) -> CheckpointPath:
    if request.scope["query_string"]:  # the SDK does not quote a name, so "a?b" would act on "a"
        raise UserError("a '?' in a checkpoint's name must be written as %3F here")
    return CheckpointPath.parse(f"tinker://{run}/{kind}/{name}")


PathInUrl = Annotated[CheckpointPath, Depends(_path)]


def checkpoint_routes(sessions: Sessions, signer: Signer) -> APIRouter:
    router = APIRouter()

    @router.post("/weights_info")
    async def weights_info(body: schemas.WeightsInfo) -> Any:
        checkpoint = await sessions.store.find(CheckpointPath.parse(body.tinker_path))
        spec = checkpoint.spec
        targets = {group: getattr(spec, group) for group in GROUPS}
        base_model = checkpoint.base_model
        fingerprint = await sessions.store.base_fingerprint(checkpoint)
        with contextlib.suppress(UserError):  # a client makes its model under this name, and the folder may have moved
            base_model = sessions.engines.of_weights(base_model, fingerprint).info.name
        return {"base_model": base_model, **describe_rank(spec), **targets}

    @router.post("/copy_weights")
    async def copy_weights(
        body: schemas.CopyWeights, caller: Calling, x_idempotency_key: Annotated[str, Header()] = ""
    ) -> Any:
        source, key = CheckpointPath.parse(body.source_path), signer.id_for(caller.user, x_idempotency_key)
        copy = await sessions.checkpoints.copy(source, body.destination_project_id, body.ttl_seconds, key, caller.user)
        return {"tinker_path": str(copy)}

    @router.delete(ONE)
    async def delete(path: PathInUrl) -> Any:
        await sessions.store.delete(path)
        return {}

    @router.put(f"{ONE}/ttl")
    async def set_ttl(path: PathInUrl, body: schemas.Ttl) -> Any:
        await sessions.store.catalog.set_ttl(path, body.ttl_seconds)
        return {}

    @router.post(f"{ONE}/publish")
    async def publish(path: PathInUrl) -> Any:
        await sessions.store.catalog.set_public(path, True)
        return {}

    @router.delete(f"{ONE}/publish")
    async def unpublish(path: PathInUrl) -> Any:
        await sessions.store.catalog.set_public(path, False)
        return {}

    return router
