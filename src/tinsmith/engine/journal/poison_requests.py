"""Finds a poison request, which keeps killing the process, without blaming those beside it.

Each command, sample, snapshot and autosave is listed in the `InFlightLog` on disk while it runs. So
after a crash, the next process knows how many crashes each piece of work has been present at. After
two crashes the work runs alone, and after four it is refused.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest
from tinsmith.store.journal.in_flight_log import InFlightLog

logger = logging.getLogger(__name__)

Release: TypeAlias = Callable[[], None]  # Marks a piece of work as ended.

# Being present at the first two crashes proves nothing, and running alone is slow.
_CRASHES_TO_ISOLATE = 2
_CRASHES_TO_REFUSE = 4
_FORGET_AFTER_SECONDS = 3600


def work_id(*parts: bytes) -> str:
    """Returns a name for a piece of work, which must be the same in the next process."""
    digest = hashlib.blake2b(digest_size=12)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def sample_work_id(request: SampleRequest) -> str:
    """Names a sample by its content, because the SDK retries it under a new number."""
    settings = (
        request.params,
        request.num_samples,
        request.top_logprobs,
        request.scoring.top_k,
        request.scoring.num_alternatives,
    )
    image_files = [image.data for image in request.images]
    return work_id(repr(settings).encode(), request.prompt.tobytes(), *image_files)


class PoisonRequestGuard:
    """Tracks all running work, and isolates or refuses what was running at earlier crashes."""

    def __init__(self, in_flight_log: InFlightLog) -> None:
        self._log = in_flight_log
        self._crashes = dict(in_flight_log.counts)  # By work id.
        self._forget_at = time.monotonic() + _FORGET_AFTER_SECONDS
        self._running: Counter[str] = Counter()
        self._all_work_ended = asyncio.Event()
        # This is held while isolated work runs or waits to, and it keeps all other work out.
        self._isolation_lock = asyncio.Lock()
        # Only one piece of work at a time may wait for isolation, so others get in between them.
        self._isolation_queue = asyncio.Lock()
        self._clear_bystanders()

    @property
    def has_running_work(self) -> bool:
        return bool(self._running)

    @property
    def is_isolating(self) -> bool:
        return self._isolation_lock.locked()

    @contextlib.asynccontextmanager
    async def guard(self, work: str) -> AsyncIterator[None]:
        """Admits the work with this id, and releases it when the block ends."""
        release = await self.admit(work)
        try:
            yield
        finally:
            release()

    async def admit(self, work: str) -> Release:
        """Waits until the work with this id may run, and then tracks it as `track` does.

        Work that must run alone waits for all other work to end, and new work then waits for it.
        """
        if self._crash_count(work) >= _CRASHES_TO_ISOLATE:
            return await self._admit_alone(work)
        if not self.is_isolating:
            return self.track(work)
        async with self._isolation_lock:
            return self.track(work)

    def track(self, work: str) -> Release:
        """Makes any crash count against the work with this id, until it is released.

        Raises `UserError` if too many crashes already have.
        """
        crashes = self._crash_count(work)
        if crashes >= _CRASHES_TO_REFUSE:
            logger.error(
                "Refused work %s: the server has died %d times while it ran, lately alone.",
                work,
                crashes,
            )
            raise UserError(
                f"the server died each of the {crashes} times that it ran this request, even with "
                "nothing else running, so it will not be run again. "
                "It may need more memory than there is"
            )
        self._running[work] += 1
        self._log.set(work, crashes + 1)  # The next crash is counted in advance.

        def release() -> None:
            self._crashes.pop(work, None)
            self._running[work] -= 1
            if not self._running[work]:
                del self._running[work]
                self._log.set(work, 0)
            if not self._running:
                self._all_work_ended.set()

        return release

    def record_clean_shutdown(self) -> None:
        """Takes back the crash that was counted in advance against work that is still running."""
        for work in self._running:
            self._log.set(work, self._crashes.get(work, 0))

    async def _admit_alone(self, work: str) -> Release:
        """Waits until nothing else runs. The result also frees the locks that keep others out."""
        with contextlib.ExitStack() as cleanup:
            for lock in (self._isolation_queue, self._isolation_lock):
                await lock.acquire()
                cleanup.callback(lock.release)
            while self._running:
                self._all_work_ended.clear()
                await self._all_work_ended.wait()
            cleanup.callback(self.track(work))
            return cleanup.pop_all().close

    def _clear_bystanders(self) -> None:
        """Resets the counts of the work that has not crashed alone, if other work just has."""
        first_crash_alone = _CRASHES_TO_ISOLATE + 1
        if first_crash_alone not in self._crashes.values():
            return
        for work, crashes in list(self._crashes.items()):
            if crashes <= _CRASHES_TO_ISOLATE:
                del self._crashes[work]
                self._log.set(work, 0)

    def _crash_count(self, work: str) -> int:
        """Returns the work's count of crashes. An hour after the start, all are reset."""
        if self._crashes and time.monotonic() > self._forget_at:
            for old_work in self._crashes.keys() - self._running.keys():
                self._log.set(old_work, 0)
            self._crashes.clear()
        return self._crashes.get(work, 0)
