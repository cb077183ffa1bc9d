"""Keeps a group of workers running: after a fault it starts another, and replays each tenant when it is next used."""

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from tinsmith.backends.ray.forward_backward import Request, Run
from tinsmith.backends.ray.history import History
from tinsmith.backends.ray.launcher import (
    GroupError,
    StartGroup,
    WorkerLostError,
    WorkerMemoryError,
)
from tinsmith.backends.ray.worker import Recipe
from tinsmith.backends.ray.worker_group import WorkerGroup
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TRIES = 4


class Faults:
    """Those that one request has met."""

    def __init__(self) -> None:
        self.count = 0

    def bear(self, error: GroupError) -> None:
        """Raises once there have been so many that the request is the likely cause."""
        self.count += 1
        summary = str(error).strip().rpartition("\n")[2]
        if self.count < _TRIES:
            logger.warning(
                "The workers are started again, and nothing is lost. The cause: %s", summary
            )
        elif isinstance(error, WorkerLostError | WorkerMemoryError):
            raise UserError(
                f"the workers failed {_TRIES} times on this request, "
                "so it was given up and changed nothing. "
                "The usual cause is a lack of memory: send less at once. The last failure: "
                f"{summary}"
            ) from None
        else:
            raise RuntimeError(
                f"the workers failed {_TRIES} times on this request. The last time:\n{error}"
            ) from None


class Supervisor:
    def __init__(self, start: StartGroup, recipe: Recipe) -> None:
        self._start = start
        self._recipe = recipe
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._abandoned: deque[Run] = deque()
        self._pauses = threading.local()
        try:
            self.workers = WorkerGroup(start(lambda: None), recipe, None)
        except WorkerMemoryError:
            raise UserError(
                "the base model does not fit in the workers' memory. Use more workers"
            ) from None
        except WorkerLostError as error:
            raise UserError(
                f"{error}, while loading the base model. The usual cause is a lack of memory"
            ) from None

    def close(self) -> None:
        self.workers.close()

    @contextlib.contextmanager
    def ready(self, history: History | None, pause: Pause | None = None) -> Iterator[WorkerGroup]:
        """Workers that hold this tenant, for the caller alone. Raises `GroupError` if there are none yet."""
        with self._lock:
            if pause:
                self._pauses.last = pause
            if self.workers.closed:
                self._restart(pause)
            while self._abandoned:
                if (run := self._abandoned.popleft()).workers is self.workers:
                    self.workers.together("abandon", self.workers.alike(run.number))
            if history and history.key not in self.workers:
                self._replay(history, pause)
            yield self.workers

    def persist(
        self, history: History | None, work: Callable[[WorkerGroup], T], pause: Pause | None = None
    ) -> T:
        """Does the work again after a fault."""
        faults = Faults()
        while True:
            try:
                with self.ready(history, pause) as workers:
                    return work(workers)
            except GroupError as error:
                faults.bear(error)

    def run(self, history: History, request: Request) -> Run:
        return Run(next(self._numbers), self.workers, history.key, request)

    def abandon(self, run: Run) -> None:
        """The workers hear of it before their next call, because the garbage collector may be the caller."""
        self._abandoned.append(run)

    def tidy(self, work: Callable[[WorkerGroup], object]) -> None:
        """For work that frees memory, which workers that have failed need not be started again for."""
        with self._lock, contextlib.suppress(GroupError):
            if not self.workers.closed:
                with self.ready(None) as workers:
                    work(workers)

    def _restart(self, pause: Pause | None) -> None:
        # A lost node may take hours to return. A call that has no pause of its own borrows its thread's last, so that
        # sampling goes on meanwhile, and the server can stop.
        group = self._start(getattr(self._pauses, "last", lambda: None))
        self.workers = WorkerGroup(group, self._recipe, pause)

    def _replay(self, history: History, pause: Pause | None) -> None:
        workers = self.workers
        workers.add(history.key, history.state or history.spec, pause)
        try:
            for index, done in enumerate(history.since):
                if isinstance(done, Request):
                    try:
                        self.run(history, done).finish(pause)
                    except WorkerMemoryError:  # there was more room the first time
                        history.since[index] = done.smaller() or done
                        raise
                else:
                    workers.together("step", workers.alike(history.key, done), pause)
        except BaseException:
            workers.close()  # they hold the tenant as it was at some earlier time
            raise
