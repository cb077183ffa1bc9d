"""Restarts the workers after a fault, and replays each model on them when it is next used.

All the workers are restarted, because one that was left inside a collective cannot be trusted.
"""

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from tinsmith.backends.ray.forward_backward import RequestAttempt, SplitRequest
from tinsmith.backends.ray.launcher import (
    StartProcesses,
    WorkerGroupError,
    WorkerLostError,
    WorkerMemoryError,
)
from tinsmith.backends.ray.worker import WorkerConfig
from tinsmith.backends.ray.worker_group import WorkerGroup
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec, ModelState

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_FAULTS = 4  # for one request
_MAX_REPLAY_SECONDS = 60
_MAX_REPLAY_BYTES = 2**28
_MIN_WORK_PER_SNAPSHOT = 10  # At most a tenth of the time goes to taking snapshots.


class ReplayLog:
    """What the driver keeps to rebuild a model on new workers: a state, and the calls since."""

    def __init__(self, model_key: str, spec: ModelSpec, state: ModelState | None = None) -> None:
        self.model_key = model_key  # the model's id on the workers
        self.spec = spec
        self.shrink = 0  # the entry of `SHRINK_LEVELS` that the model's requests start at
        self.reset_to(state, 0)

    @property
    def is_too_long(self) -> bool:
        """Whether a replay would cost so much that it is time for a new snapshot."""
        return self._seconds > self._max_seconds or self._nbytes > _MAX_REPLAY_BYTES

    def reset_to(self, state: ModelState | None, snapshot_seconds: float) -> None:
        """Replaces the log with a state, which nothing may change later. None is a new model.

        `snapshot_seconds` is how long the state took to gather. A slow one puts off the next.
        """
        self.state = state
        self.calls: list[SplitRequest | AdamParams] = []
        self._max_seconds = max(_MAX_REPLAY_SECONDS, _MIN_WORK_PER_SNAPSHOT * snapshot_seconds)
        self.reset_cost()

    def reset_cost(self) -> None:
        """Counts the cost of a replay from zero again, which puts off the next snapshot."""
        self._seconds = 0.0
        self._nbytes = 0

    def append(self, call: SplitRequest | AdamParams, seconds: float) -> None:
        """Records a `forward_backward` or an optimizer step that changed the model."""
        self.calls.append(call)
        self._seconds += seconds
        if isinstance(call, SplitRequest):
            self._nbytes += call.nbytes


class FaultCounter:
    """Counts the faults that one request has met, and decides when to give it up."""

    def __init__(self) -> None:
        self.count = 0

    def record(self, error: WorkerGroupError) -> None:
        """Logs the fault, or raises if there were so many that the request is the likely cause."""
        self.count += 1
        last_line = str(error).strip().rpartition("\n")[2]
        if self.count < _MAX_FAULTS:
            logger.warning(
                "The workers are started again, and nothing is lost. The cause: %s", last_line
            )
        elif isinstance(error, WorkerLostError | WorkerMemoryError):
            raise UserError(
                f"the workers failed {_MAX_FAULTS} times on this request, "
                "so it was given up and changed nothing. "
                "The usual cause is a lack of memory: send less at once. "
                f"The last failure: {last_line}"
            ) from None
        else:
            raise RuntimeError(
                f"the workers failed {_MAX_FAULTS} times on this request. The last time:\n{error}"
            ) from None


class WorkerSupervisor:
    """Owns the current `WorkerGroup`, lends it to one caller at a time, and replaces it."""

    def __init__(self, start_processes: StartProcesses, config: WorkerConfig) -> None:
        self._start_processes = start_processes
        self._config = config
        self._lock = threading.RLock()
        self._attempt_ids = itertools.count()
        self._cancelled: deque[RequestAttempt] = deque()
        self._thread_state = threading.local()
        try:
            self.workers = WorkerGroup(start_processes(lambda: None), config, None)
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
    def acquire(self, log: ReplayLog | None, pause: Pause | None = None) -> Iterator[WorkerGroup]:
        """Yields running workers that hold the log's model, for the caller's use alone.

        Raises `WorkerGroupError` if restarting them or replaying the model fails.
        """
        with self._lock:
            if pause:
                self._thread_state.last_pause = pause
            if self.workers.closed:
                self._restart(pause)
            while self._cancelled:
                attempt = self._cancelled.popleft()
                if attempt.workers is self.workers:
                    self.workers.collective_rpc("cancel_forward_backward", attempt.id)
            if log and log.model_key not in self.workers:
                self._replay(log, pause)
            yield self.workers

    def call_with_recovery(
        self, log: ReplayLog | None, call: Callable[[WorkerGroup], T], pause: Pause | None = None
    ) -> T:
        """Makes the call inside `acquire`, and makes it again on new workers after a fault."""
        faults = FaultCounter()
        while True:
            try:
                with self.acquire(log, pause) as workers:
                    return call(workers)
            except WorkerGroupError as error:
                faults.record(error)

    def call_if_running(self, call: Callable[[WorkerGroup], object]) -> None:
        """Makes a call that only frees memory, which is no reason to restart failed workers."""
        with self._lock, contextlib.suppress(WorkerGroupError):
            if not self.workers.closed:
                with self.acquire(None) as workers:
                    call(workers)

    def new_attempt(self, log: ReplayLog, request: SplitRequest) -> RequestAttempt:
        return RequestAttempt(next(self._attempt_ids), self.workers, log.model_key, request)

    def cancel_later(self, attempt: RequestAttempt) -> None:
        """Cancels the attempt before the workers' next call.

        No RPC is made now, because the caller may be the garbage collector, closing a generator.
        """
        self._cancelled.append(attempt)

    def _restart(self, pause: Pause | None) -> None:
        # A lost node may take hours to return. A call that has no `pause` of its own borrows its
        # thread's last one, so that sampling goes on meanwhile and the server can stop.
        last_pause = getattr(self._thread_state, "last_pause", lambda: None)
        processes = self._start_processes(last_pause)
        self.workers = WorkerGroup(processes, self._config, pause)

    def _replay(self, log: ReplayLog, pause: Pause | None) -> None:
        workers = self.workers
        workers.add(log.model_key, log.state or log.spec, pause)
        try:
            for index, call in enumerate(log.calls):
                if not isinstance(call, SplitRequest):
                    workers.collective_rpc("step", log.model_key, call, pause=pause)
                    continue
                try:
                    self.new_attempt(log, call).run_to_end(pause)
                except WorkerMemoryError:
                    # More memory was free the first time, so the next replay takes less at once.
                    log.calls[index] = call.with_smaller_micro_batches() or call
                    raise
        except BaseException:
            workers.close()  # They hold the model as it was at some earlier time.
            raise
