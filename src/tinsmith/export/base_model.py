"""Says what may be published of a base model: its name, and the licence that it passes on."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

CARD = "README.md"

_HUB_CACHE_PATH = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")
_LICENCE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_LICENCE_KEYS = ("license", "license_name", "license_link")


def hub_name(model: str) -> str | None:
    """Returns a model's name on the Hub, or None for a folder that is not in the Hub's cache."""
    cached = _HUB_CACHE_PATH.fullmatch(model)
    name = cached[1].replace("--", "/") if cached else model
    try:
        validate_repo_id(name)
    except HFValidationError:
        return None
    return name


def public_name(model: str) -> str:
    """Returns a model's name on the Hub, or else the last part of its path, in plain characters."""
    return hub_name(model) or re.sub(r"[^\w.+-]", "_", os.path.basename(model))


def copy_licence(model: str, output: Path) -> dict[str, str]:
    """Copies a model's licence files, and returns what its card's metadata says of the licence.

    The result is empty if those files cannot be had.
    """
    metadata = {}
    # The Hub's client passes on the errors of its several transports, and a card may hold any text.
    with contextlib.suppress(Exception):
        folder = Path(model)
        if not folder.is_dir():
            patterns = [CARD, *_LICENCE_FILES]
            folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
        for pattern in _LICENCE_FILES:
            for file in filter(Path.is_file, folder.glob(pattern)):
                shutil.copyfile(file, output / file.name)
        metadata = huggingface_hub.metadata_load(folder / CARD) or {}
    return {key: metadata[key] for key in _LICENCE_KEYS if isinstance(metadata.get(key), str)}
