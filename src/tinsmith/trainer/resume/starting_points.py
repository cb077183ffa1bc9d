"""Finds the checkpoints that a run or an evaluation will load, and rejects any that is damaged."""

import os
from dataclasses import dataclass

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import find_intact_policy
from tinsmith.trainer.config.schema import Config


@dataclass(frozen=True)
class StartingPoint:
    """The weights that one of a run's models is loaded from."""

    role: str  # "policy", "critic", "reference" or "teacher".
    checkpoint: str  # A folder or a `tinker://` path.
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
            return
        with errors.collect():
            if "://" not in checkpoint and not os.path.isdir(checkpoint):
                raise UserError(f"{key}: {checkpoint} is not a folder")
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
    add("teacher", "teacher.checkpoint", config.teacher.checkpoint)
    return points
