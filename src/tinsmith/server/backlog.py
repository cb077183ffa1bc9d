"""Limits each user's queued work and unread replies, by count and by bytes.

Each request has a `Reservation` in its user's backlog, which goes through three states:

- *queued*, from before its body is read until its work is done;
- *unread*, while its reply waits to be fetched;
- *cached*, while the fetched reply is kept in case it was lost on its way.

The first two count against the limits. Cached replies hold up no request: they have a budget of
their own, past which the oldest are dropped.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tinsmith.core.errors import HttpError
from tinsmith.core.limits import Limits
from tinsmith.system.futures import wait_until_done

_FETCH_SECONDS = 0.25  # A client that is polling fetches a reply sooner than this.


@dataclass
class UserBacklog:
    """One user's totals in a backlog."""

    queued_count: int = 0
    queued_bytes: int = 0
    unread_count: int = 0
    unread_bytes: int = 0
    # For each cached reply, the function that drops it. The oldest is first.
    cached: dict["Reservation", Callable[[], None]] = field(default_factory=dict)
    cached_bytes: int = 0
    # A future for each request that has sent its headers and has not yet had its response.
    arriving: set[asyncio.Future[None]] = field(default_factory=set)
    # When a request was last rejected, after its wait, because of the user's other queued work.
    last_rejected_at: float = -math.inf
    space_freed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Backlog:
    """The limits on one kind of work, and each user's totals.

    A user with nothing queued or unread is never rejected, so any request can run in the end.
    """

    noun: str  # What is counted, for error messages.
    max_count: int
    max_bytes: int
    max_wait_seconds: float  # How long a request waits for space, with its body unread.
    retry_after: int  # In seconds, for the header of that name.
    users: defaultdict[str, UserBacklog] = field(default_factory=lambda: defaultdict(UserBacklog))

    async def reserve(self, user: str, num_bytes: int) -> "Reservation":
        """Reserves space for one request. Raises a 429 `HttpError` if none comes free in time."""
        reservation = Reservation(self, self.users[user])
        await reservation.wait_and_resize(1, num_bytes)
        return reservation

    def retries_expected_until(self, user: str) -> float:
        """Returns the monotonic time by which a user's client will have retried any rejection."""
        return self.users[user].last_rejected_at + self.retry_after + 1

    @contextlib.contextmanager
    def track_arrival(self, user: str) -> Iterator[None]:
        """Marks a request as arriving, from its headers until its response."""
        answered = asyncio.get_running_loop().create_future()
        self.users[user].arriving.add(answered)
        try:
            yield
        finally:
            self.users[user].arriving.remove(answered)
            answered.set_result(None)

    async def wait_for_arrivals(self, user: str) -> None:
        """Waits until the user's requests that are arriving now have been accepted or rejected."""
        await wait_until_done(*self.users[user].arriving)


@dataclass(frozen=True)
class Backlogs:
    """A server's two backlogs."""

    training: Backlog
    sampling: Backlog

    @classmethod
    def for_limits(cls, limits: Limits) -> "Backlogs":
        """Returns backlogs in which a training request waits for space, and a sample does not.

        The SDK retries a rejected sample without end, but a training call only for some minutes.
        """
        training = Backlog(
            "training requests",
            limits.queued_requests,
            limits.queued_bytes,
            max_wait_seconds=40,
            retry_after=30,
        )
        sampling = Backlog(
            "samples", limits.queued_samples, limits.queued_bytes, max_wait_seconds=0, retry_after=1
        )
        return cls(training, sampling)

    def totals(self, measure: Callable[[UserBacklog], int]) -> dict[str, int]:
        """Returns the sum of a measure over all users, for "training" and for "sampling"."""
        return {
            "training": sum(map(measure, self.training.users.values())),
            "sampling": sum(map(measure, self.sampling.users.values())),
        }


class Reservation:
    """One request's part of its user's backlog."""

    def __init__(self, backlog: Backlog, totals: UserBacklog) -> None:
        self.queued_bytes = 0
        self.outlives_response = False
        self._backlog = backlog
        self._totals = totals
        self._queued_count = 0
        self._unread_count = 0
        self._reply_bytes = 0

    async def wait_and_resize(self, count: int, num_bytes: int) -> None:
        """Calls `resize`, after waiting for space for as long as the backlog allows."""
        max_wait_seconds = self._backlog.max_wait_seconds
        deadline = time.monotonic() + max_wait_seconds
        with contextlib.suppress(TimeoutError):
            while max_wait_seconds and not self._fits(count, num_bytes):
                seconds = deadline - time.monotonic()
                if not self._others_queued:  # Only a fetch can free space, so it is soon or never.
                    seconds = min(seconds, _FETCH_SECONDS)
                async with asyncio.timeout(seconds):
                    await self._totals.space_freed.wait()
        if self._others_queued and not self._fits(count, num_bytes):
            self._totals.last_rejected_at = time.monotonic()
        self.resize(count=count, num_bytes=num_bytes)

    def resize(self, *, count: int | None = None, num_bytes: int | None = None) -> None:
        """Changes what the request has queued. Raises a 429 `HttpError` if that does not fit."""
        count = self._queued_count if count is None else count
        num_bytes = self.queued_bytes if num_bytes is None else num_bytes
        if not self._fits(count, num_bytes):
            raise self._backlog_full_error()
        self._totals.queued_count += count - self._queued_count
        self._totals.queued_bytes += num_bytes - self.queued_bytes
        self._queued_count = count
        self.queued_bytes = num_bytes

    def keep_after_response(self) -> None:
        """Keeps the reservation until `release`, for work that goes on after the response."""
        self.outlives_response = True

    def release_unless_kept(self) -> None:
        if not self.outlives_response:
            self.release()

    def mark_unread(self, reply_bytes: int, *, bytes_only: bool = False) -> None:
        """Makes the reply count against the limits in the place of the finished work.

        With `bytes_only`, it counts against the limit on bytes, but not that on requests.
        """
        count = 0 if bytes_only else self._queued_count
        self.release()
        self._unread_count = count
        self._reply_bytes = reply_bytes
        self._totals.unread_count += count
        self._totals.unread_bytes += reply_bytes

    def mark_cached(self, drop_reply: Callable[[], None]) -> None:
        """Stops counting the reply. `drop_reply` is called if newer ones need its memory."""
        totals = self._totals
        reply_bytes = self._reply_bytes
        self.release()
        self._reply_bytes = reply_bytes
        totals.cached[self] = drop_reply
        totals.cached_bytes += reply_bytes
        while totals.cached_bytes > self._backlog.max_bytes and len(totals.cached) > 1:
            oldest, drop_oldest = next(iter(totals.cached.items()))
            oldest.release()
            drop_oldest()

    def release(self) -> None:
        """Gives back all that the request holds in any state, and wakes those that wait."""
        totals = self._totals
        self.resize(count=0, num_bytes=0)
        if totals.cached.pop(self, None):
            totals.cached_bytes -= self._reply_bytes
        else:
            totals.unread_count -= self._unread_count
            totals.unread_bytes -= self._reply_bytes
        self._unread_count = 0
        self._reply_bytes = 0
        # This wakes those who are waiting now, and leaves later ones to wait for the next release.
        totals.space_freed.set()
        totals.space_freed.clear()

    @property
    def _others_queued(self) -> int:
        return self._totals.queued_count - self._queued_count

    def _fits(self, count: int, num_bytes: int) -> bool:
        """Returns whether the request may have this size.

        `count` is its share of `max_count`, such as its number of samples. A request may always
        shrink, and one that is alone may exceed the limits.
        """
        other_count = self._others_queued + self._totals.unread_count
        other_bytes = self._totals.queued_bytes - self.queued_bytes + self._totals.unread_bytes
        if not other_count and not other_bytes:
            return True
        count_fits = (
            count <= self._queued_count
            or not other_count
            or other_count + count <= self._backlog.max_count
        )
        bytes_fit = (
            num_bytes <= self.queued_bytes or other_bytes + num_bytes <= self._backlog.max_bytes
        )
        return count_fits and bytes_fit

    def _backlog_full_error(self) -> HttpError:
        backlog = self._backlog
        usage = f"{self._others_queued} {backlog.noun} queued"
        remedy = "Try again when some are done"
        if self._totals.unread_bytes:
            usage += f" and {self._totals.unread_bytes} bytes of replies that have not been fetched"
            remedy += " and fetched"
        message = (
            f"you have {usage}, and this server's limit for a user is {backlog.max_count} of them "
            f"or {backlog.max_bytes} bytes. {remedy}"
        )
        retry_after = backlog.retry_after if self._others_queued else 1
        return HttpError(message, 429, "rate_limit_exceeded", {"Retry-After": str(retry_after)})
