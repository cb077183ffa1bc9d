"""Finds the checkpoints that a run or an evaluation will load, and rejects any that is damaged."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import error_prefix
from tinsmith.core.lora_options import describe_spec
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.weights import ModelSpec
from tinsmith.store.checkpoints.peft_import import read_dropout
from tinsmith.store.checkpoints.user_folder import is_peft_adapter
from tinsmith.store.checkpoints.vocabulary import check_added_tokens
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import fetch_checkpoint, find_intact_policy
from tinsmith.trainer.config.schema import Config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """The weights that one of a run's models is loaded from."""

    role: str  # "policy", "critic", "reference" or "teacher".
    checkpoint: str | None  # A folder, a `tinker://` path, or None for the base model.
    spec: ModelSpec | None  # Of the model that trains from them, or None if they stay fixed.


def trained_roles(config: Config) -> tuple[str, ...]:
    """Returns the roles of the models that the run trains, and saves in each checkpoint."""
    if config.method == "rl" and config.algorithm.needs_critic:
        return ("policy", "critic")
    return ("policy",)


def find_starting_points(
    config: Config, folder: RunFolder | None, errors: ErrorCollector, *, evaluating: bool
) -> list[StartingPoint]:
    """Returns the checkpoints to be loaded, and records an error for each missing or damaged one.

    A run that has saved a step reads its own folder, so what its config names may be gone by then.
    """
    points = []

    def add(role: str, key: str, checkpoint: str | None, spec: ModelSpec | None = None) -> None:
        if folder and folder.has_frozen(role):
            checkpoint = str(folder.frozen(role))
        if checkpoint is None:
            if spec:
                points.append(StartingPoint(role, None, spec))
            return
        with errors.collect():
            with error_prefix(key):
                checkpoint = fetch_checkpoint(checkpoint)
            points.append(StartingPoint(role, find_intact_policy(checkpoint), spec))

    if evaluating:
        add("policy", "checkpoint", config.checkpoint)
        return points
    if folder and folder.resume_point.folder:
        for role in trained_roles(config):
            spec = config.lora.spec(config.seed, value_head=role == "critic")
            points.append(StartingPoint(role, str(folder.resume_point.folder / role), spec))
        if config.method == "rl" and config.algorithm.needs_reference:
            add("reference", "checkpoint", config.checkpoint)
    else:
        add("policy", "checkpoint", config.checkpoint, config.lora.spec(config.seed))
        if "critic" in trained_roles(config):  # It starts from the base model.
            spec = config.lora.spec(config.seed, value_head=True)
            points.append(StartingPoint("critic", None, spec))
    add("teacher", "teacher.checkpoint", config.teacher.checkpoint)
    return points


def check_tokenizer(point: StartingPoint, tokenizer: Tokenizer) -> None:
    """Raises `UserError` if the policy starts from an adapter that needs other tokens."""
    if point.role == "policy" and point.checkpoint:
        with error_prefix(f"checkpoint {point.checkpoint}"):
            check_added_tokens(Path(point.checkpoint), tokenizer)


def log_imported_adapter(checkpoint: str | None, spec: ModelSpec) -> None:
    """Says how a model will be trained, if it starts from an adapter that PEFT made."""
    if checkpoint is None or not is_peft_adapter(Path(checkpoint)):
        return
    logger.info("The adapter trains on as %s.", describe_spec(spec))
    dropout = read_dropout(Path(checkpoint))
    if dropout:
        logger.warning(
            "The adapter was trained with lora_dropout = %g. It computes the same here, "
            "but no dropout is applied as it trains on.",
            dropout,
        )
