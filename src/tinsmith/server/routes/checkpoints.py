"""The routes that describe, copy, delete and publish a saved checkpoint, and set its lifetime."""

import contextlib
from collections.abc import Iterable
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, Request

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import LAYER_GROUPS
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.records import describe_lora
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.state import ServerState
from tinsmith.store.db.checkpoints import CheckpointRecord

CHECKPOINT_ROUTE = "/training_runs/{run}/checkpoints/{kind}/{name}"


async def _checkpoint_in_url(run: str, kind: str, name: str, request: Request) -> CheckpointPath:
    if request.scope["query_string"]:  # The SDK does not quote a name, so "a?b" would act on "a".
        raise UserError("a '?' in a checkpoint's name must be written as %3F here")
    return CheckpointPath.parse(f"tinker://{run}/{kind}/{name}")


# A parameter of this type gets the checkpoint that a URL under `CHECKPOINT_ROUTE` names.
CheckpointInUrl = Annotated[CheckpointPath, Depends(_checkpoint_in_url)]


def checkpoint_routes(state: ServerState) -> APIRouter:
    """Returns the routes that act on one checkpoint, apart from downloading it."""
    router = APIRouter()
    store = state.store

    @router.post("/weights_info")
    async def weights_info(body: schemas.WeightsInfo) -> Any:
        checkpoint = await store.find(CheckpointPath.parse(body.tinker_path))
        manifest = await store.manifest(checkpoint)
        fingerprint = manifest.base_fingerprint if manifest else None
        # The record has its run's present spec, which a later `load_state` may have changed.
        spec = manifest.spec if manifest else checkpoint.spec
        base_model = checkpoint.base_model
        # A client makes its model under this name, and the base model's folder may have moved.
        with contextlib.suppress(UserError):
            engine = state.engines.for_weights(base_model, fingerprint)
            base_model = state.engines.tinker_name(engine.info.name)
        trained_groups = {group: getattr(spec, group) for group in LAYER_GROUPS}
        return {"base_model": base_model, **describe_lora(spec), **trained_groups}

    @router.post("/copy_weights")
    async def copy_weights(
        body: schemas.CopyWeights,
        caller: CurrentCaller,
        x_idempotency_key: Annotated[str, Header()] = "",
    ) -> Any:
        source = CheckpointPath.parse(body.source_path)
        idempotency_key = state.access.signer.id_for(caller.user, x_idempotency_key)
        copy = await state.checkpoints.copy(
            source, body.destination_project_id, body.ttl_seconds, idempotency_key, caller.user
        )
        return {"tinker_path": str(copy)}

    @router.delete(CHECKPOINT_ROUTE)
    async def delete(
        path: CheckpointInUrl,
        request: Request,
        x_stainless_retry_count: Annotated[int, Header()] = 0,
    ) -> Any:
        raw_name = request.scope["raw_path"].rpartition(b"/")[2]
        if not raw_name.startswith(b"%"):
            _reject_ambiguous_name(path, await store.registry.of_run(path.run))
        try:
            await store.delete(path)
        except NotFoundError:
            # A retry whose first reply was lost finds the checkpoint gone, and has succeeded.
            if not x_stainless_retry_count:
                raise
        return {}

    @router.put(f"{CHECKPOINT_ROUTE}/ttl")
    async def set_ttl(path: CheckpointInUrl, body: schemas.SetTtl) -> Any:
        await store.registry.set_ttl(path, body.ttl_seconds)
        return {}

    @router.post(f"{CHECKPOINT_ROUTE}/publish")
    async def publish(path: CheckpointInUrl) -> Any:
        await store.registry.set_public(path, True)
        return {}

    @router.delete(f"{CHECKPOINT_ROUTE}/publish")
    async def unpublish(path: CheckpointInUrl) -> Any:
        await store.registry.set_public(path, False)
        return {}

    return router


def _reject_ambiguous_name(path: CheckpointPath, siblings: Iterable[CheckpointRecord]) -> None:
    """Raises `UserError` if a request for another of the run's checkpoints would look the same.

    The SDK does not quote a name, so "a#b" arrives as "a". A request to delete it, or even to
    unpublish it, would then delete "a".
    """
    for sibling in siblings:
        name = sibling.path.name
        arrives_as = unquote(name.partition("#")[0].removesuffix("?"))
        if sibling.path.kind == path.kind and name != path.name and arrives_as == path.name:
            raise UserError(
                f"this request may be for {path.name!r} or for {name!r}, because the SDK does not "
                f"quote a name. Write the first as {_quote_every_byte(path.name)}, "
                f"or the second as {_quote_every_byte(name)}"
            )


def _quote_every_byte(name: str) -> str:
    return "".join(f"%{byte:02X}" for byte in name.encode())
