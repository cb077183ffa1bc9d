"""The bodies of searches for sessions and checkpoints, and which records each matches.

A filter that is None matches everything. The records have already been narrowed to those that the
caller may see, and come newest first.
"""

from typing import Literal

from pydantic import AwareDatetime, Field

from tinsmith.core.weights import canonical_name
from tinsmith.engine.registry import EngineRegistry
from tinsmith.server.codecs.records import CHECKPOINT_TYPES, metadata_as_text, to_datetime, user_urn
from tinsmith.server.codecs.schemas import StrictBody
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.db.records import SessionRecord


class _OwnerFilter(StrictBody):
    type: Literal["own", "accessible", "user"] = "own"
    owner_urns: tuple[str, ...] = ()

    def matches(self, owner: str, caller: str) -> bool:
        if self.type == "user":
            return user_urn(owner) in self.owner_urns
        return self.type == "accessible" or owner == caller


class _StatusFilter(StrictBody):
    # This server never marks a session as cancelled or failed, so those match nothing.
    type: Literal["active", "cancelled", "failed", "client_finished"]
    reasons: list[Literal["success", "errored", "interrupted"]] | None = None

    def matches(self, session: SessionRecord, *, active: bool) -> bool:
        if not session.finished:
            return self.type == "active" and active
        reason_matches = self.reasons is None or session.finish_reason in self.reasons
        return self.type == "client_finished" and reason_matches


class _SessionCursor(StrictBody):
    last_created_at: AwareDatetime
    last_id: str = Field(alias="last_session_id")


class _CheckpointCursor(StrictBody):
    last_created_at: AwareDatetime
    last_id: str = Field(alias="last_checkpoint_uuid")


class _Search(StrictBody):
    """The filters that both searches have."""

    project_ids: list[str] | None = None
    user_metadata: dict[str, str] = Field(default_factory=dict)
    owner: _OwnerFilter = _OwnerFilter()
    limit: int = Field(50, ge=1, le=200)

    def _matches_shared_filters(
        self,
        record: SessionRecord | CheckpointRecord,
        caller: str,
        cursor: _SessionCursor | _CheckpointCursor | None,
    ) -> bool:
        if cursor is not None:
            position = (to_datetime(record.created_at), record.id)
            if position >= (cursor.last_created_at, cursor.last_id):  # It was on an earlier page.
                return False
        if self.project_ids is not None and record.project not in self.project_ids:
            return False
        if not self.owner.matches(record.owner, caller):
            return False
        return self.user_metadata.items() <= metadata_as_text(record.metadata).items()


class SessionSearch(_Search):
    """The body of `sessions/search`."""

    session_id: str | None = None
    display_name: str | None = None
    statuses: list[_StatusFilter] | None = None
    cursor: _SessionCursor | None = None

    def matches(self, session: SessionRecord, caller: str, *, active: bool) -> bool:
        if not self._matches_shared_filters(session, caller, self.cursor):
            return False
        if not self._matches_id_or_name(session):
            return False
        if self.statuses is None:
            return True
        return any(status.matches(session, active=active) for status in self.statuses)

    def _matches_id_or_name(self, session: SessionRecord) -> bool:
        """Matches the id, or a display name with every word given. Either one is enough."""
        if self.display_name is None:
            return self.session_id in (None, session.id)
        name = (session.display_name or "").casefold()
        words = self.display_name.casefold().split()
        return session.id == self.session_id or all(word in name for word in words)


class CheckpointSearch(_Search):
    """The body of `checkpoints/search`."""

    checkpoint_type: Literal["training", "sampler", "external"] | None = None
    base_models: list[str] | None = None
    cursor: _CheckpointCursor | None = None

    def matches(self, checkpoint: CheckpointRecord, caller: str, engines: EngineRegistry) -> bool:
        if not self._matches_shared_filters(checkpoint, caller, self.cursor):
            return False
        if self.checkpoint_type not in (None, CHECKPOINT_TYPES[checkpoint.path.kind]):
            return False
        if self.base_models is None:
            return True
        if engines.served_name(checkpoint.base_model) in self.base_models:
            return True
        return checkpoint.base_model in map(canonical_name, self.base_models)
