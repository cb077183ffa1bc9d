"""Refuses weights that were trained on another base model than the one that they are about to be used with."""

import functools
import logging
import os
import re

from tinsmith.core.errors import UserError
from tinsmith.core.weights import canonical_name
from tinsmith.formats.fingerprint import are_different_models, fingerprint_of

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_STATES_A_SIZE = re.compile(
    r"(?<![a-z\d])\d+(\.\d+)?[bm](?![a-z\d])", re.IGNORECASE
)  # as published names do
_IN_HUB_CACHE = re.compile(r".*/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+")


def check_fingerprint(
    trained_on: str, recorded: str | None, base_model: str, fingerprint: str | None
) -> None:
    """Raises `UserError` if the `recorded` fingerprint of the model `trained_on` is not that of `base_model`."""
    if not are_different_models(recorded, fingerprint):
        return
    if canonical_name(trained_on) == base_model:
        raise UserError(
            "it was trained on another base model: "
            f"{base_model} has had its weights replaced since. "
            "Use a copy of the weights that it was trained on"
        )
    raise UserError(
        f"it was trained on {trained_on}, not on {base_model}, "
        "which is a base model with other weights. "
        "Use the model that it was trained on, or a copy of it"
    )


def check_base(
    trained_on: str,
    recorded: str | None,
    base_model: str,
    fingerprint: str | None,
    *,
    named_in: str,
    is_ours: bool,
) -> None:
    """Raises `UserError` unless the model `trained_on` is `base_model`, by the best evidence that there is.

    That is the `recorded` fingerprint, or else the files of the model `trained_on`, or else the two names. `named_in`
    is the file that names the model, and `is_ours` says whether Tinsmith wrote it.
    """
    trained_on = canonical_name(trained_on)
    if recorded is None and trained_on == base_model:
        return
    recorded = recorded or fingerprint_of(trained_on)
    check_fingerprint(trained_on, recorded, base_model, fingerprint)
    if (recorded and fingerprint) or trained_on == base_model:
        return
    if _is_hub_name(trained_on) and _is_hub_name(base_model):
        is_plausible = trained_on.lower() == base_model.lower()
    elif not is_ours and (
        _is_hub_name(trained_on) or _STATES_A_SIZE.search(_last_name(trained_on))
    ):
        is_plausible = _short_name(trained_on) == _short_name(base_model)
    else:
        is_plausible = True  # a folder may have been renamed, and what an earlier release saved must go on opening
    if not is_plausible:
        raise UserError(
            f"it was trained on {trained_on}, not on {base_model}. "
            f"If those are the same weights, change the name in {named_in}"
        )
    _say_assumed(named_in, trained_on, base_model)


@functools.lru_cache(maxsize=8)  # a run checks a folder before the model loads, and again after
def _say_assumed(named_in: str, trained_on: str, base_model: str) -> None:
    logger.warning(
        "%s names %s, which is taken to be the same model as %s.", named_in, trained_on, base_model
    )


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.isdir(name)


def _short_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _last_name(name).lower())


def _last_name(name: str) -> str:
    """Returns the name without its owner or parent folders, as a download of the model would be called."""
    cached = _IN_HUB_CACHE.fullmatch(name)
    return cached[1] if cached else os.path.basename(name.rstrip("/")).rpartition("--")[2]
