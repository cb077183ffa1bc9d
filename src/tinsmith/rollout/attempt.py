"""Runs one rollout against the clock, and turns whatever goes wrong into a `Failure`."""

import asyncio
import contextlib
import sysconfig
import traceback
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Failure, Trajectory

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_LONGEST_MESSAGE = 500


class Attempt:
    """Its clock stops while it waits for the model, because that time says only how busy the sampler is."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._left = seconds
        self._clock: asyncio.Timeout | None = None
        self._pauses = 0

    async def run(self, rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
        """The rollout is a task that is never waited for once cancelled, so it cannot hold on by ignoring that."""
        task = asyncio.create_task(_guarded(rollout))
        try:
            async with asyncio.timeout(self._seconds) as self._clock:
                await asyncio.wait([task])
        except TimeoutError:
            cause = f"the environment took more than {self._seconds:g} s in one episode (rollout.timeout)"
            return Failure(cause, timed_out=True)
        finally:
            self._clock = None
            task.cancel()
        return task.result()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses may overlap."""
        loop = asyncio.get_running_loop()
        if self._clock and not self._clock.expired() and (deadline := self._clock.when()) is not None:
            self._left = deadline - loop.time()
            self._clock.reschedule(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._clock and not self._clock.expired() and not self._pauses:
                self._clock.reschedule(loop.time() + self._left)


async def _guarded(rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
    try:
        return await rollout()
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # a user's code can raise the last two as well
        return Failure(_cause(error))


def _cause(error: BaseException) -> str:
    message = str(error)[:_LONGEST_MESSAGE]
    if not isinstance(error, UserError):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    frame = max(reversed(frames), key=_nearness_to_the_user)
    return f"{message} ({frame.filename}, line {frame.lineno})" if _nearness_to_the_user(frame) else message


def _nearness_to_the_user(frame: traceback.FrameSummary) -> int:
    """2 in the user's own files, 1 in an installed package, and 0 in Python or here."""
    path = Path(frame.filename)
    if path.is_relative_to(_PACKAGE) or frame.filename.startswith("<frozen"):
        return 0
    if {"site-packages", "dist-packages"} & set(path.parts):
        return 1
    return 0 if path.is_relative_to(_STANDARD_LIBRARY) else 2
