"""Describes the database's records in the JSON shapes that the SDK expects."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from tinsmith.core.checkpoints import CheckpointKind
from tinsmith.core.lora_options import shown_targets
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.registry import EngineRegistry
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.db.records import RunRecord, SessionRecord

# The SDK's name for each kind of checkpoint.
CHECKPOINT_TYPES: dict[CheckpointKind, str] = {
    "weights": "training",
    "sampler_weights": "sampler",
    "external_weights": "external",
}


def user_urn(user: str) -> str:
    return f"tml:user:{user}"


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def metadata_as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Turns each value into text, because the SDK sends any JSON value but takes back only text."""
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in metadata.items()
    }


def describe_lora(spec: ModelSpec) -> dict[str, Any]:
    """Describes what a model trains. The SDK reads the first two fields, and drops the rest."""
    if not spec.is_lora:
        return {"is_lora": False, "lora_rank": None}
    return {
        "is_lora": True,
        "lora_rank": spec.rank,
        "lora_alpha": spec.alpha,
        "use_rslora": spec.use_rslora,
        "target_modules": shown_targets(spec),
    }


def describe_checkpoint(checkpoint: CheckpointRecord, engines: EngineRegistry) -> dict[str, Any]:
    path = checkpoint.path
    expires_at = checkpoint.expires_at
    return {
        "checkpoint_id": f"{path.kind}/{path.name}",
        "checkpoint_type": CHECKPOINT_TYPES[path.kind],
        "tinker_path": str(path),
        "base_model": engines.tinker_name(checkpoint.base_model),
        "size_bytes": checkpoint.size_bytes,
        "public": checkpoint.public,
        "user_metadata": checkpoint.metadata or None,
        "time": to_datetime(checkpoint.created_at),
        "expires_at": None if expires_at is None else to_datetime(expires_at),
    }


def describe_run(
    run: RunRecord,
    last_state: CheckpointRecord | None,
    last_for_sampler: CheckpointRecord | None,
    engines: EngineRegistry,
) -> dict[str, Any]:
    """Describes a run, with its newest training checkpoint and its newest one for sampling."""
    return {
        "training_run_id": run.id,
        "base_model": engines.tinker_name(run.base_model),
        "model_owner": user_urn(run.owner),
        **describe_lora(run.spec),
        "last_request_time": to_datetime(run.last_request_at),
        "last_checkpoint": last_state and describe_checkpoint(last_state, engines),
        "last_sampler_checkpoint": last_for_sampler
        and describe_checkpoint(last_for_sampler, engines),
        "user_metadata": metadata_as_text(run.metadata) or None,
    }


def describe_session(
    session: SessionRecord, checkpoints: list[CheckpointRecord], *, active: bool
) -> dict[str, Any]:
    """Describes a session. One that is neither active nor finished has no status."""
    status: dict[str, Any] | None = None
    if session.finished:
        reason = {"type": session.finish_reason or "unknown"}
        status = {"type": "client_finished", "reason": reason, "detail": session.finish_detail}
    elif active:
        status = {"type": "active"}
    return {
        "session_id": session.id,
        "created_at": to_datetime(session.created_at),
        "owner": user_urn(session.owner),
        "project_id": session.project,
        "status": status,
        "checkpoints_count": len(checkpoints),
        "checkpoint_storage_bytes": sum(checkpoint.size_bytes for checkpoint in checkpoints),
        "display_name": session.display_name,
        "user_metadata": metadata_as_text(session.metadata) or None,
    }
