"""Finds the engine for a base model, a live model or a checkpoint, among a server's engines."""

from collections.abc import Iterable, Iterator, Mapping

from tinsmith.core.errors import UserError
from tinsmith.core.weights import canonical_name
from tinsmith.engine.engine import Engine
from tinsmith.engine.named_checkpoint import NamedCheckpoint
from tinsmith.formats.fingerprint import is_same_model
from tinsmith.store.db.checkpoints import CheckpointRecord


class EngineRegistry:
    """A server's engines, one for each base model, in the order that the operator named them.

    An engine's own name says where its model's files are, and is the one that is stored. Clients
    may also use the name that `served_names` maps it to.
    """

    def __init__(
        self,
        engines: Iterable[Engine],
        served_names: Mapping[str, str] | None = None,
        named_checkpoints: Iterable[NamedCheckpoint] = (),
    ) -> None:
        self._engines = tuple(engines)
        self._served_names = served_names or {}
        self.named_checkpoints = {checkpoint.name: checkpoint for checkpoint in named_checkpoints}

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._engines)

    def by_name(self, base_model: str) -> Engine:
        """Returns the engine of a base model. Raises `UserError` if that model is not served."""
        if base_model in self.named_checkpoints:
            its_base = self.tinker_name(self.named_checkpoints[base_model].engine.info.name)
            raise UserError(
                f"{base_model!r} is a trained model, which is served for sampling only. "
                f"Its base model is {its_base!r}"
            )
        # A served name comes first, since a folder in the working directory may have that name too.
        for engine in self._engines:
            if self.served_name(engine.info.name) == base_model:
                return engine
        for engine in self._engines:
            if engine.info.name in (base_model, canonical_name(base_model)):
                return engine
        served = " and ".join(map(repr, self.all_names()))
        raise UserError(
            f"base_model {base_model[:200]!r} is not served here; this server has {served}"
        )

    def all_names(self) -> list[str]:
        """Returns the names of the named checkpoints, and then the served names of the bases."""
        base_names = [self.served_name(engine.info.name) for engine in self._engines]
        return [*self.named_checkpoints, *base_names]

    def served_name(self, stored_name: str) -> str:
        """Returns the name under which the OpenAI routes list a base model."""
        return self._served_names.get(stored_name, stored_name)

    def tinker_name(self, stored_name: str) -> str:
        """Returns the name by which the Tinker API reports a base model.

        The SDK loads the tokenizer by that name, so a served name is used only if it is a Hub name.
        """
        name = self.served_name(stored_name)
        return name if "/" in name else stored_name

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
        for engine in self._engines:
            if engine.info.name in (trained_on, canonical_name(trained_on)):
                return engine
        if fingerprint:
            for engine in self._engines:
                if engine.fingerprint and is_same_model(fingerprint, engine.fingerprint):
                    return engine
        return self.by_name(trained_on)  # This tries the served names, or else lists them.

    def for_checkpoint(
        self, checkpoint: CheckpointRecord, base_model: str | None, fingerprint: str | None
    ) -> Engine:
        """Returns a checkpoint's engine. Raises `UserError` if `base_model` names another."""
        engine = self.for_weights(checkpoint.base_model, fingerprint)
        if base_model is None or base_model == checkpoint.base_model:
            return engine
        if self.by_name(base_model) is not engine:
            raise UserError(
                f"checkpoint {checkpoint.path} belongs to {self.tinker_name(engine.info.name)!r}, "
                f"not to {base_model!r}"
            )
        return engine
