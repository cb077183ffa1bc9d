"""Rejects weights that were trained on another base model than the one that is in use."""

import functools
import logging
import os
import re

from tinsmith.core.errors import UserError
from tinsmith.core.weights import canonical_name
from tinsmith.formats.fingerprint import are_different_models, fingerprint_of

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# A parameter count, such as "8B" or "135m", which the name of a published model usually has.
_MODEL_SIZE = re.compile(r"(?<![a-z\d])\d+(\.\d+)?[bm](?![a-z\d])", re.IGNORECASE)
# How the name of a model's copy in bitsandbytes' form ends.
_QUANTIZED_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_MIRROR_OWNER = "unsloth/"  # Unsloth swaps a model's name for that of its own copy as it loads it.
_HUB_CACHE_PATH = re.compile(r".*/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+")


def check_fingerprint(
    trained_on: str, trained_on_fingerprint: str | None, base_model: str, fingerprint: str | None
) -> None:
    """Raises `UserError` if the two models' fingerprints are both known and differ."""
    if not are_different_models(trained_on_fingerprint, fingerprint):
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


def check_base_model(
    trained_on: str,
    trained_on_fingerprint: str | None,
    base_model: str,
    fingerprint: str | None,
    *,
    named_in: str,
    written_by_tinsmith: bool,
) -> None:
    """Raises `UserError` unless `trained_on` is `base_model`, by the best evidence that there is.

    That is the recorded fingerprint, or else the files of the model `trained_on`, or else the two
    names. `fingerprint` is that of `base_model`. `named_in` is the file that names `trained_on`,
    and `written_by_tinsmith` says whether that is a checkpoint's manifest.
    """
    trained_on = canonical_name(trained_on)
    has_same_name = trained_on == base_model
    if trained_on_fingerprint is None and has_same_name:
        return
    if trained_on_fingerprint is None and is_quantized_copy(trained_on, base_model):
        _warn_of_assumption(named_in, trained_on, base_model)
        return
    trained_on_fingerprint = trained_on_fingerprint or fingerprint_of(trained_on)
    check_fingerprint(trained_on, trained_on_fingerprint, base_model, fingerprint)
    have_compared_fingerprints = bool(trained_on_fingerprint and fingerprint)
    if have_compared_fingerprints or has_same_name:
        return
    if not _may_name_same_model(trained_on, base_model, written_by_tinsmith):
        raise UserError(
            f"it was trained on {trained_on}, not on {base_model}. "
            f"If those are the same weights, change the name in {named_in}"
        )
    _warn_of_assumption(named_in, trained_on, base_model)


def is_quantized_copy(one: str, other: str) -> bool:
    """Returns whether two names are of one model, of which at least one is a quantised copy.

    Their files differ, so only the names can tell. A QLoRA adapter is commonly used on either.
    """
    is_quantized = any(_QUANTIZED_SUFFIX.search(_bare_name(name)) for name in (one, other))
    return is_quantized and _normalised_name(one) == _normalised_name(other)


def _may_name_same_model(trained_on: str, base_model: str, written_by_tinsmith: bool) -> bool:
    """Returns whether two different names could be one model's, with no fingerprints to go by."""
    is_mirror = trained_on.lower().startswith(_MIRROR_OWNER) and not written_by_tinsmith
    if _is_hub_name(trained_on) and _is_hub_name(base_model) and not is_mirror:
        return trained_on.lower() == base_model.lower()
    looks_published = _is_hub_name(trained_on) or _MODEL_SIZE.search(_bare_name(trained_on))
    if looks_published and not written_by_tinsmith:
        return _normalised_name(trained_on) == _normalised_name(base_model)
    # A folder may have been renamed, and what an earlier release saved must still open.
    return True


# The cache makes it warn only once, though a run checks both before and after the model loads.
@functools.lru_cache(maxsize=8)
def _warn_of_assumption(named_in: str, trained_on: str, base_model: str) -> None:
    logger.warning(
        "%s names %s, which is taken to be the same model as %s.", named_in, trained_on, base_model
    )


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.isdir(name)


def _normalised_name(name: str) -> str:
    plain = _QUANTIZED_SUFFIX.sub("", _bare_name(name).lower())
    # Llama 3 is published both with and without its maker's name before it.
    return re.sub(r"[^a-z0-9]", "", plain.removeprefix("meta-"))


def _bare_name(name: str) -> str:
    """Returns the model's name without its owner or parent folders."""
    in_hub_cache = _HUB_CACHE_PATH.fullmatch(name)
    if in_hub_cache:
        return in_hub_cache[1]
    return os.path.basename(name.rstrip("/")).rpartition("--")[2]
