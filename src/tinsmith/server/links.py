"""Links to a checkpoint's files."""

import asyncio
import secrets
import time

from tinsmith.core.errors import NotFoundError
from tinsmith.store import Checkpoint

_LINK_SECONDS = 3600


class Links:
    """A link's token cannot be guessed, so it needs no key. It stands for one version of one checkpoint."""

    def __init__(self) -> None:
        self._checkpoints: dict[str, Checkpoint] = {}

    def issue(self, checkpoint: Checkpoint) -> tuple[str, float]:
        """A token, and when it expires."""
        token = secrets.token_urlsafe()
        self._checkpoints[token] = checkpoint
        asyncio.get_running_loop().call_later(_LINK_SECONDS, self._checkpoints.pop, token)
        return token, time.time() + _LINK_SECONDS

    def follow(self, token: str) -> Checkpoint:
        if token not in self._checkpoints:
            raise NotFoundError("this link has expired, or the server has restarted. Ask for a new one.")
        return self._checkpoints[token]
