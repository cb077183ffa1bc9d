"""Completes a config's table from the checkpoints that it names, before it is validated."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.store.checkpoints import hub
from tinsmith.store.checkpoints.user_folder import named_base_model
from tinsmith.store.run_folder.layout import check_is_folder, find_policy

logger = logging.getLogger(__name__)


def complete_from_checkpoints(table: dict[str, Any], stored: Mapping[str, Any] | None) -> None:
    """Pins each adapter on the Hub to a commit, and takes a missing `model` from `checkpoint`.

    `stored` is the config of the run that resumes, if one does. It then has the answers, so that
    the run depends neither on the Hub nor on the folder that it began from.
    """
    stored = stored or {}
    _pin(table.get("teacher"), stored.get("teacher"))
    _pin(table, stored)
    checkpoint = table.get("checkpoint")
    if "model" in table or not isinstance(checkpoint, str) or "://" in checkpoint:
        return
    with error_prefix("the config lacks model, and checkpoint does not tell it"):
        model = stored.get("model") or _base_model_of(checkpoint)
    if model:
        logger.info("The base model is %s, which the checkpoint names.", model)
        table["model"] = model


def _pin(table: Any, stored: Any) -> None:
    """Pins a table's `checkpoint` if it is a Hub name. Either table may be missing or invalid."""
    name = table.get("checkpoint") if isinstance(table, dict) else None
    if not isinstance(name, str):
        return
    stored_name = stored.get("checkpoint") if isinstance(stored, dict) else None
    if hub.is_pin_of(str(stored_name), name):
        table["checkpoint"] = stored_name
    elif stored_name is None and hub.is_hub_name(name):
        with contextlib.suppress(UserError):  # The checks report it, with any other errors.
            table["checkpoint"] = hub.pin(name)


def _base_model_of(checkpoint: str) -> str | None:
    if hub.is_hub_name(checkpoint):
        checkpoint = hub.pin(checkpoint)
    else:
        check_is_folder(checkpoint)
    return named_base_model(Path(find_policy(checkpoint) or checkpoint))
