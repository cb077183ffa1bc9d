"""Downloads a PEFT adapter from the Hugging Face Hub, into the Hub's own cache.

Its name is `OWNER/NAME`, or `OWNER/NAME@REVISION`. A *pinned* name ends in `@` and a commit's hash.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tinsmith.core.errors import UserError
from tinsmith.formats import model_files
from tinsmith.formats.peft_layout import ADAPTER, CONFIG
from tinsmith.store.checkpoints import chat_files
from tinsmith.store.checkpoints.peft_import import check_config

_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@[^@\s]+)??(@(?P<revision>[^@\s]+))?")
_COMMIT = re.compile("[0-9a-f]{40}")
_SMALL_FILES = [CONFIG, model_files.TOKENIZER, *chat_files.NAMES, *model_files.TEMPLATE_PATTERNS]


class NotAnAdapterError(UserError):
    """A repository on the Hub holds no adapter, though it may hold a whole model."""


def is_hub_name(checkpoint: str, folder: Path = Path()) -> bool:
    """Returns whether a checkpoint is named as a repository, and not as a path in `folder`.

    A missing `OWNER/NAME` is a mistyped path if `OWNER` is there or is `runs`, and must not fetch a
    stranger's adapter. A revision settles it the other way.
    """
    match = _NAME.fullmatch(checkpoint)
    if not match or os.path.lexists(folder / checkpoint):
        return False
    is_local = match["owner"] == "runs" or os.path.isdir(folder / match["owner"])
    return bool(match["revision"]) or not is_local


def pin(name: str) -> str:
    """Downloads all of an adapter but its weights, and returns the name pinned to that commit."""
    suffix = f"@{_download_small_files(name).name}"
    return name.removesuffix(suffix) + suffix


def is_pin_of(pinned: str, name: str) -> bool:
    """Returns whether `pin` may have returned `pinned` for this name."""
    unpinned, _, commit = pinned.rpartition("@")
    return name in (pinned, unpinned) and bool(_COMMIT.fullmatch(commit))


def cached_folder(name: str) -> Path | None:
    """Returns the adapter's folder in the cache, which may not have the weights yet."""
    repo, revision = _split(name)
    config = huggingface_hub.try_to_load_from_cache(repo, CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def download_adapter(name: str) -> Path:
    """Returns a folder with the adapter's config, chat format and weights."""
    folder = _download_small_files(name)
    repo, _ = _split(name)
    with _translate_errors(name):
        huggingface_hub.hf_hub_download(repo, ADAPTER, revision=folder.name)
    return folder


def _download_small_files(name: str) -> Path:
    """Returns the folder of the adapter's commit, or raises `UserError` if it cannot be used."""
    repo, revision = _split(name)
    with _translate_errors(name):
        snapshot = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=_SMALL_FILES
        )
    folder = Path(snapshot)
    if not (folder / CONFIG).exists():
        raise NotAnAdapterError(
            f"{name} is not a PEFT adapter, since it has no {CONFIG}. "
            "A whole model is named as the base model"
        )
    check_config(folder)
    return folder


def _split(name: str) -> tuple[str, str | None]:
    """Returns the repository, and the last revision in the name."""
    match = _NAME.fullmatch(name)
    assert match
    return match["repo"], match["revision"]


@contextlib.contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.RevisionNotFoundError as error:
        raise UserError(f"{name} names a revision that the repository does not have") from error
    except hub_errors.RepositoryNotFoundError as error:  # It includes a gated repository.
        raise UserError(
            f"{name} is not a folder, nor a repository on the Hub that you may read. "
            "For a private or gated one, set HF_TOKEN"
        ) from error
    except hub_errors.RemoteEntryNotFoundError as error:
        raise UserError(
            f"{name} has no {ADAPTER}. Weights in a pickle, such as a .bin file, are never opened"
        ) from error
    except Exception as error:  # The client passes on the errors of its several transports.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder, and it cannot be downloaded from the Hub: {reason}"
        ) from error
