"""The bodies of searches, and what each matches."""

from typing import Literal

from pydantic import AwareDatetime, Field

from tinsmith.core.weights import canonical_name
from tinsmith.server.codecs.records import CHECKPOINT_TYPES, moment, texts
from tinsmith.server.codecs.schemas import Strict
from tinsmith.server.routes.identity import urn
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.db.records import SessionRecord


class _Owner(Strict):
    type: Literal["own", "accessible", "user"] = "own"
    owner_urns: tuple[str, ...] = ()

    def matches(self, owner: str, user: str) -> bool:
        """Among the records that the user may see."""
        return (
            urn(owner) in self.owner_urns
            if self.type == "user"
            else self.type == "accessible" or owner == user
        )


class _SessionCursor(Strict):
    last_created_at: AwareDatetime
    last_id: str = Field(alias="last_session_id")


class _CheckpointCursor(Strict):
    last_created_at: AwareDatetime
    last_id: str = Field(alias="last_checkpoint_uuid")


class _Status(Strict):
    type: Literal["active", "cancelled", "failed", "client_finished"]
    reasons: list[Literal["success", "errored", "interrupted"]] | None = None

    def matches(self, session: SessionRecord, *, active: bool) -> bool:
        """No session is ever cancelled or failed by this server."""
        if session.finished:
            return self.type == "client_finished" and (
                self.reasons is None or session.finish_reason in self.reasons
            )
        return self.type == "active" and active


class _Search(Strict):
    project_ids: list[str] | None = None
    user_metadata: dict[str, str] = Field(default_factory=dict)
    owner: _Owner = _Owner()
    limit: int = Field(50, ge=1, le=200)

    def _admits(
        self,
        found: SessionRecord | CheckpointRecord,
        user: str,
        cursor: _SessionCursor | _CheckpointCursor | None,
    ) -> bool:
        return (
            (
                cursor is None
                or (moment(found.created_at), found.id) < (cursor.last_created_at, cursor.last_id)
            )
            and self.owner.matches(found.owner, user)
            and (self.project_ids is None or found.project in self.project_ids)
            and self.user_metadata.items() <= texts(found.metadata).items()
        )


class SessionSearch(_Search):
    session_id: str | None = None
    display_name: str | None = None
    statuses: list[_Status] | None = None
    cursor: _SessionCursor | None = None

    def matches(self, session: SessionRecord, user: str, *, active: bool) -> bool:
        namings = [] if self.session_id is None else [session.id == self.session_id]
        if self.display_name is not None:
            name = (session.display_name or "").casefold()
            namings.append(all(word in name for word in self.display_name.casefold().split()))
        return (
            self._admits(session, user, self.cursor)
            and (not namings or any(namings))
            and (
                self.statuses is None
                or any(status.matches(session, active=active) for status in self.statuses)
            )
        )


class CheckpointSearch(_Search):
    checkpoint_type: Literal["training", "sampler", "external"] | None = None
    base_models: list[str] | None = None
    cursor: _CheckpointCursor | None = None

    def matches(self, checkpoint: CheckpointRecord, user: str) -> bool:
        return (
            self._admits(checkpoint, user, self.cursor)
            and self.checkpoint_type in (None, CHECKPOINT_TYPES[checkpoint.path.kind])
            and (
                self.base_models is None
                or checkpoint.base_model in map(canonical_name, self.base_models)
            )
        )
