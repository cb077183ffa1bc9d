"""The routes that look after saved checkpoints."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.server import schemas
from tinsmith.store import Checkpoint, Store

_TYPES = {"weights": "training", "sampler_weights": "sampler"}
_ONE = "/training_runs/{run}/checkpoints/{kind}/{name}"


async def _path(run: str, kind: str, name: str) -> CheckpointPath:
    return CheckpointPath.parse(f"tinker://{run}/{kind}/{name}")


PathInUrl = Annotated[CheckpointPath, Depends(_path)]
Count = Annotated[int, Query(ge=0, lt=2**31)]


def checkpoint_routes(store: Store) -> APIRouter:
    router = APIRouter()

    @router.post("/weights_info")
    async def weights_info(body: schemas.WeightsInfo) -> Any:
        checkpoint = await store.find(CheckpointPath.parse(body.tinker_path))
        spec = checkpoint.spec
        targets = {"train_attn": spec.train_attn, "train_mlp": spec.train_mlp, "train_unembed": spec.train_unembed}
        return {"base_model": checkpoint.base_model, "is_lora": spec.is_lora, "lora_rank": spec.rank or None, **targets}

    @router.get("/checkpoints")
    async def list_all(limit: Count = 100, offset: Count = 0) -> Any:
        page, total = await store.page(limit, offset)
        cursor = {"offset": offset, "limit": limit, "total_count": total}
        return {"checkpoints": list(map(_describe, page)), "cursor": cursor}

    @router.get("/training_runs/{run}/checkpoints")
    async def list_of_run(run: str) -> Any:
        return {"checkpoints": list(map(_describe, await store.of_run(run)))}

    @router.delete(_ONE)
    async def delete(path: PathInUrl) -> Any:
        await store.delete(path)
        return {}

    @router.put(f"{_ONE}/ttl")
    async def set_ttl(path: PathInUrl, body: schemas.Ttl) -> Any:
        await store.set_ttl(path, body.ttl_seconds)
        return {}

    return router


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    path, expiry = checkpoint.path, checkpoint.expires_at
    return {
        "checkpoint_id": f"{path.kind}/{path.name}",
        "checkpoint_type": _TYPES[path.kind],
        "tinker_path": str(path),
        "base_model": checkpoint.base_model,
        "size_bytes": checkpoint.size_bytes,
        "user_metadata": checkpoint.metadata or None,
        "time": datetime.fromtimestamp(checkpoint.created_at, UTC),
        "expires_at": None if expiry is None else datetime.fromtimestamp(expiry, UTC),
    }
