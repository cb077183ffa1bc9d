"""Uploads an export to the Hugging Face Hub, or to whatever `HF_ENDPOINT` names."""

import contextlib
import fnmatch
import logging
import shlex
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError

from tinsmith.core.errors import UserError
from tinsmith.export.base_model import CARD, hub_name
from tinsmith.export.gguf_files import MODELFILE
from tinsmith.export.model_card import is_unedited_card
from tinsmith.formats import model_files, peft_layout
from tinsmith.store.checkpoints import chat_files
from tinsmith.store.checkpoints.peft_import import read_base_model

logger = logging.getLogger(__name__)

_CARD_BESIDE_README = "TINSMITH.md"
# The files of a Hugging Face model or an adapter. Old ones would be loaded with the new ones.
_MODEL_FILE_PATTERNS = (
    *model_files.CONFIG_AND_TOKENIZER_PATTERNS,
    *chat_files.NAMES,
    peft_layout.CONFIG,
    "*.safetensors",
    "*.safetensors.index.json",
    "pytorch_model*.bin*",
    "adapter_model.bin",
)


class HubRepository:
    """A model's repository. Making one checks its name and the user's token, and writes nothing."""

    def __init__(self, name: str, *, public: bool) -> None:
        if hub_name(name) != name or "/" not in name:
            raise UserError(f"a repository on the Hub is named OWNER/NAME, not {name!r}")
        if not huggingface_hub.get_token():
            raise UserError(f"pushing to {name} needs a token. Run `hf auth login` or set HF_TOKEN")
        self.name = name
        self._public = public
        self._api = huggingface_hub.HfApi()
        with self._translating_errors():
            self._api.whoami()
            with contextlib.suppress(RepositoryNotFoundError):
                self._list_files()

    def create(self) -> None:
        """Creates the repository if it is missing, and raises `UserError` unless it is writable."""
        with self._translating_errors():
            self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            self._api.auth_check(self.name, write=True)

    def upload(self, folder: Path) -> str:
        """Replaces the repository's model with an export in one commit, and returns its URL."""
        files = {name: folder / name for name in _files_to_upload(folder)}
        try:
            with self._translating_errors():
                # It may have been made public while the export was being written.
                existing = self._list_files()
                if CARD in existing and self._would_lose_writing(files[CARD]):
                    files[_CARD_BESIDE_README] = files.pop(CARD)
                    logger.warning(
                        "The repository's %s has been edited, so it stays. The new card is %s.",
                        CARD,
                        _CARD_BESIDE_README,
                    )
                stale = _find_stale([name for name in existing if name not in files], files)
                additions = [huggingface_hub.CommitOperationAdd(*item) for item in files.items()]
                deletions = [huggingface_hub.CommitOperationDelete(name) for name in stale]
                self._api.create_commit(
                    self.name, [*additions, *deletions], commit_message="Upload a trained model"
                )
        except UserError as error:
            retry = ["tinsmith", "push", str(folder), self.name]
            if self._public:
                retry.append("--public")
            raise UserError(
                f"{error}. The export is whole in {folder}. Try again with: {shlex.join(retry)}"
            ) from error
        return f"{self._api.endpoint}/{self.name}"

    def _would_lose_writing(self, card: Path) -> bool:
        """Returns whether a card that Tinsmith wrote would replace one that a person did."""
        if not is_unedited_card(card):
            return False
        with tempfile.TemporaryDirectory() as cache:
            existing = self._api.hf_hub_download(self.name, CARD, cache_dir=cache)
            return not is_unedited_card(Path(existing))

    def _list_files(self) -> list[str]:
        """Returns the repository's files. Raises `UserError` if it is not as visible as asked."""
        info = self._api.model_info(self.name)
        if not info.private and not self._public:
            raise UserError(f"{self.name} is public. Add --public to push to it, or name another")
        if info.private and self._public:
            raise UserError(
                f"{self.name} is private, and --public would show its whole history. "
                "Leave --public out, or make it public on the Hub first"
            )
        return [file.rfilename for file in info.siblings or ()]

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The client passes on the errors of its several transports.
            reason = " ".join(str(error).split()).rstrip(".")
            raise UserError(f"cannot push to {self.name}: {reason}") from error


def check_publishable(folder: Path) -> None:
    """Raises `UserError` unless the folder is an export that others could load."""
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.gguf"))
    if not (has_weights and (folder / CARD).is_file()):
        raise UserError(f"{folder} is not a folder that `tinsmith export` wrote")
    if (folder / peft_layout.CONFIG).is_file():
        check_base_is_published(read_base_model(folder) or "")


def check_base_is_published(base_model: str) -> None:
    """Raises `UserError` if an adapter would name a folder of this machine as its base."""
    if hub_name(base_model) != base_model:
        raise UserError(
            f"the adapter's base is the folder {base_model}, which nobody else could load. "
            "Export it with --base-model OWNER/NAME, or with --merge"
        )


def _files_to_upload(folder: Path) -> list[str]:
    """Returns the paths in the folder, but for hidden ones such as `.env` and those in `.git`."""
    paths = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    visible = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    return sorted(path.as_posix() for path in visible)


def _find_stale(old_files: list[str], new_files: Collection[str]) -> list[str]:
    """Returns the old files that a program would load together with the new ones.

    A GGUF file stands alone, so it neither replaces other weights nor is replaced by them.
    """
    stale = _matching(old_files, _CARD_BESIDE_README)
    if _matching(new_files, "*.safetensors"):
        stale += _matching(old_files, *_MODEL_FILE_PATTERNS)
    if _matching(new_files, "*.gguf"):
        stale += _matching(old_files, MODELFILE)
    if stale:
        logger.info("Replacing the earlier model, and so deleting %s", ", ".join(stale))
    kept = [name for name in _matching(old_files, "*.gguf", "*.safetensors") if name not in stale]
    if kept:
        logger.warning("These stay, and may be of another checkpoint: %s", ", ".join(kept))
    return stale


def _matching(names: Collection[str], *patterns: str) -> list[str]:
    """Returns the paths that match any of the patterns, in which `*` matches no `/`."""
    return [
        name
        for name in names
        if any(
            fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
            for pattern in patterns
        )
    ]
