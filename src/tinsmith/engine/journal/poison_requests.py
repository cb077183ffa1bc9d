"""Finds a request that keeps killing the process, without blaming those that only happened to be running."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest
from tinsmith.store.journal.in_flight_log import InFlightLog

logger = logging.getLogger(__name__)

Release: TypeAlias = Callable[[], None]

# A strike is a crash while the work was unfinished. The first two prove nothing, and running alone is slow.
_ALONE_FROM = 2
_GUILTY_FROM = 4
_REMEMBER_SECONDS = 3600


def fingerprint(*parts: bytes) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def sample_fingerprint(request: SampleRequest) -> str:
    """By content, because the SDK sends a sample again under a new number."""
    settings = (
        request.params,
        request.num_samples,
        request.top_logprobs,
        request.scoring.top_k,
        request.scoring.num_alternatives,
    )
    return fingerprint(
        repr(settings).encode(), request.prompt.tobytes(), *(image.data for image in request.images)
    )


class Suspects:
    def __init__(self, ledger: InFlightLog) -> None:
        self._ledger = ledger
        self._strikes = dict(ledger.counts)
        if (
            _ALONE_FROM + 1 in self._strikes.values()
        ):  # one has now died alone, which clears the others
            for name in [name for name, strikes in self._strikes.items() if strikes <= _ALONE_FROM]:
                del self._strikes[name]
                ledger.set(name, 0)
        self._forget_at = time.monotonic() + _REMEMBER_SECONDS
        self._held: Counter[str] = Counter()
        self._door = asyncio.Lock()  # shut while a suspect runs alone, or waits to
        self._line = (
            asyncio.Lock()
        )  # one suspect at a time comes to the door, so other work gets in between them
        self._empty = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._held)

    @property
    def isolating(self) -> bool:
        return self._door.locked()

    async def admit(self, name: str) -> Release:
        """Like `hold`, but a suspect first waits for all other work to end, and all other work for a suspect."""
        if self._strikes_of(name) < _ALONE_FROM:
            if not self.isolating:
                return self.hold(name)
            async with self._door:
                return self.hold(name)
        with contextlib.ExitStack() as stack:
            for lock in (self._line, self._door):
                await lock.acquire()
                stack.callback(lock.release)
            while self._held:
                self._empty.clear()
                await self._empty.wait()
            stack.callback(self.hold(name))
            return stack.pop_all().close

    def stand_down(self) -> None:
        """The process is ending in good order, which counts against nothing."""
        for name in self._held:
            self._ledger.set(name, self._strikes.get(name, 0))

    def hold(self, name: str) -> Release:
        """Until it is released, a crash counts against `name`. Raises `UserError` if too many already have."""
        strikes = self._strikes_of(name)
        if strikes >= _GUILTY_FROM:
            logger.error(
                "Refused work %s: the server has died %d times while it ran, lately alone.",
                name,
                strikes,
            )
            raise UserError(
                f"the server died each of the {strikes} times that it ran this request, "
                "even with nothing else "
                "running, so it will not be run again. It may need more memory than there is"
            )
        self._held[name] += 1
        self._ledger.set(name, strikes + 1)

        def release() -> None:
            self._strikes.pop(name, None)
            self._held[name] -= 1
            if not self._held[name]:
                del self._held[name]
                self._ledger.set(name, 0)
            if not self._held:
                self._empty.set()

        return release

    def _strikes_of(self, name: str) -> int:
        if self._strikes and time.monotonic() > self._forget_at:
            for old in self._strikes.keys() - self._held.keys():
                self._ledger.set(old, 0)
            self._strikes.clear()
        return self._strikes.get(name, 0)
