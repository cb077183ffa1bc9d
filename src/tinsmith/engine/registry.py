"""Finds the engine for a base model, a live model or a checkpoint, among a server's engines."""

import contextlib
from collections.abc import Iterable, Iterator

from tinsmith.core.errors import UserError
from tinsmith.core.weights import canonical_name
from tinsmith.engine.engine import Engine
from tinsmith.formats.fingerprint import is_same_model
from tinsmith.store.db.checkpoints import CheckpointRecord


class EngineRegistry:
    """A server's engines, one for each base model, in the order that the operator named them."""

    def __init__(self, engines: Iterable[Engine]) -> None:
        self._engines = tuple(engines)

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._engines)

    def by_name(self, base_model: str) -> Engine:
        """Returns the engine of a base model. Raises `UserError` if that model is not served."""
        for engine in self._engines:
            if engine.info.name in (base_model, canonical_name(base_model)):
                return engine
        served = " and ".join(repr(engine.info.name) for engine in self._engines)
        raise UserError(
            f"base_model {base_model[:200]!r} is not served here; this server has {served}"
        )

    def find_model(self, model_id: str) -> Engine | None:
        """Returns the engine that has this model, or None if none does."""
        return next((engine for engine in self._engines if model_id in engine), None)

    def for_model(self, model_id: str) -> Engine:
        """Returns the engine to send a model's calls to.

        If none has the model, that is the first engine, whose calls then raise `NotFoundError`.
        """
        return self.find_model(model_id) or self._engines[0]

    def for_weights(self, trained_on: str, fingerprint: str | None) -> Engine:
        """Returns the engine for weights that record this base model's name and fingerprint.

        If the name is not served, the fingerprint may find the same model under another name.
        """
        with contextlib.suppress(UserError):
            return self.by_name(trained_on)
        if fingerprint:
            for engine in self._engines:
                if engine.fingerprint and is_same_model(fingerprint, engine.fingerprint):
                    return engine
        return self.by_name(trained_on)  # This raises the error that lists what is served.

    def for_checkpoint(
        self, checkpoint: CheckpointRecord, base_model: str | None, fingerprint: str | None
    ) -> Engine:
        """Returns a checkpoint's engine. Raises `UserError` if `base_model` names another."""
        engine = self.for_weights(checkpoint.base_model, fingerprint)
        if base_model is None or base_model == checkpoint.base_model:
            return engine
        if self.by_name(base_model) is not engine:
            raise UserError(
                f"checkpoint {checkpoint.path} belongs to {engine.info.name!r}, "
                f"not to {base_model!r}"
            )
        return engine
