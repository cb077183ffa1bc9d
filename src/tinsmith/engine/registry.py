"""A server's engines, one for each base model, in the order that they were named."""

import contextlib

from tinsmith.core.errors import UserError
from tinsmith.core.weights import canonical_name
from tinsmith.engine.engine import Engine
from tinsmith.formats.fingerprint import is_same_model
from tinsmith.store.db.checkpoints import CheckpointRecord


class EngineRegistry(tuple[Engine, ...]):
    def named(self, base_model: str) -> Engine:
        for engine in self:
            if engine.info.name in (base_model, canonical_name(base_model)):
                return engine
        served = " and ".join(repr(engine.info.name) for engine in self)
        raise UserError(
            f"base_model {base_model[:200]!r} is not served here; this server has {served}"
        )

    def holding(self, model_id: str) -> Engine:
        """If none does, the first, which will say so."""
        return next((engine for engine in self if model_id in engine), self[0])

    def of_weights(self, trained_on: str, fingerprint: str | None) -> Engine:
        """Finds the engine with the name that some weights record, or else with that model under another name."""
        with contextlib.suppress(UserError):
            return self.named(trained_on)
        for engine in self:
            if (
                fingerprint
                and engine.fingerprint
                and is_same_model(fingerprint, engine.fingerprint)
            ):
                return engine
        return self.named(trained_on)

    def for_checkpoint(
        self, checkpoint: CheckpointRecord, base_model: str | None, fingerprint: str | None = None
    ) -> Engine:
        engine = self.of_weights(checkpoint.base_model, fingerprint)
        if (
            base_model is not None
            and base_model != checkpoint.base_model
            and self.named(base_model) is not engine
        ):
            raise UserError(
                f"checkpoint {checkpoint.path} belongs to {engine.info.name!r}, "
                f"not to {base_model!r}"
            )
        return engine
