"""Finds the checkpoint that the user means, in a run's folder or on a server, and fetches it."""

import dataclasses
import logging
import os
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.remote.download import RemoteCheckpoint
from tinsmith.store.checkpoints import copying
from tinsmith.store.checkpoints.pointer import SCHEME, server_path
from tinsmith.store.run_folder.layout import find_intact_policy, is_run_folder
from tinsmith.store.run_folder.recorded_chat import recorded_chat
from tinsmith.system.files import link_or_copy

logger = logging.getLogger(__name__)


class ExportSource:
    """A checkpoint to export. Its `folder` is None for a `tinker://` path.

    A run that trained on a server has only a pointer to each checkpoint in its folder. The API key
    goes only to the server that the user names, and never to one that a pointer names.
    """

    def __init__(self, checkpoint: str, server: str, key: str) -> None:
        self.folder = None if checkpoint.startswith(SCHEME) else _find_weights(checkpoint)
        path = server_path(str(self.folder or checkpoint))
        self._remote = _open_on_server(path, server, key) if path else None

    def fetch(self, name: str, target: Path) -> None:
        """Downloads or links a file into `target`. A run that is still going may delete its own."""
        if self._remote:
            self._remote.fetch(name, target)
        elif self.folder and (self.folder / name).is_file():
            link_or_copy(self.folder / name, target / name)
        else:
            raise UserError(
                f"{self.folder} has no {name}. Give a run's folder, or one of its checkpoints"
            )

    def chat_format(self, template: str | None) -> ChatFormat:
        """Returns the checkpoint's chat format, with any `template` in the place of its own."""
        chat = ChatFormat()
        if self.folder:  # It has the chat format even if it only points to weights on a server.
            chat = recorded_chat(self.folder, "Name it with --chat-template", template)
        elif self._remote:
            chat = self._remote.chat_format()
        return dataclasses.replace(chat, template=template or chat.template, from_client=False)

    def served_base_model(self) -> str | None:
        """Returns the folder or the OWNER/NAME under which a server has the checkpoint's base."""
        name = self._remote.base_model() if self._remote else ""
        return name if "/" in name else None  # A short name means nothing outside that server.


def _find_weights(checkpoint: str) -> Path:
    folder = os.path.expanduser(checkpoint)
    if not os.path.isdir(folder):
        raise UserError(
            f"there is no folder {checkpoint!r}, and it is not tinker://RUN/KIND/NAME. "
            "Give a run's folder, which by default is runs/ and its config's name"
        )
    weights = Path(find_intact_policy(folder))
    if is_run_folder(Path(folder)):  # The run may have stopped early, or still be going.
        logger.info("Exporting the run's newest checkpoint, %s", weights.parent.name)
    return weights


def _open_on_server(path: str, server: str, key: str) -> RemoteCheckpoint:
    if not server:
        raise UserError(
            f"{path} is on a server, and TINKER_BASE_URL is not set. "
            "Set it to what `tinsmith serve` printed"
        )
    remote = RemoteCheckpoint(server, key, CheckpointPath.parse(path))
    if copying.is_encrypted(remote):
        raise UserError(f"{path} is encrypted. Export the checkpoint that it was made from")
    return remote
