"""Keeps one managed server running, with a thread that starts it, checks it and restarts it."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from concurrent.futures import Future
from typing import Any

import ray

from tinsmith.backends.vllm.managed.launch_config import LaunchConfig
from tinsmith.backends.vllm.managed.placement import ActorPlacement
from tinsmith.backends.vllm.managed.server_process import VllmProcess
from tinsmith.core.errors import UserError

logger = logging.getLogger(__name__)

_STOP_CHECK_SECONDS = 0.2


class ServerSupervisor:
    """Owns one replica's `VllmProcess` actor.

    A failure of the first start is raised by `started`. Later ones are logged, and tried again.
    """

    def __init__(self, name: str, config: LaunchConfig, placement: ActorPlacement) -> None:
        self.started: Future[None] = Future()
        self._name = name
        self._config = config
        self._placement = placement
        self._timeouts = config.timeouts
        self._stopping = threading.Event()
        # This is held while the server starts, stops, falls asleep or wakes.
        self._transition = threading.Condition()
        self._actor: Any = None
        self._url = ""
        self._is_running = False
        self._asleep = False  # The trainer has the memory, so nothing may start.
        self._thread = threading.Thread(target=self._run, name="tinsmith-vllm", daemon=True)
        self._thread.start()

    def url(self) -> str:
        """Returns the server's latest URL, which a restart changes."""
        return self._url

    def is_running(self) -> bool:
        """Says whether the port of `url` is still this replica's."""
        return self._is_running

    def set_asleep(self, asleep: bool) -> None:
        """Puts the server to sleep or wakes it, after any start that is in progress.

        A server that fails here is stopped, which frees its memory too.
        """
        with self._transition:
            self._asleep = asleep
            actor = self._actor
            if actor:
                method = actor.sleep if asleep else actor.wake
                try:
                    self._wait_for(method.remote(), self._timeouts.response)
                except UserError as error:
                    self._handle_failure(actor, error)
            self._transition.notify()

    def request_stop(self) -> None:
        """Returns at once, so that many servers can stop together. `join` waits for the stop."""
        self._stopping.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            with self._transition:
                self._start()
        except Exception as error:
            self.started.set_exception(error)
            return
        # The marker folder is deleted once every replica has started.
        self._config = dataclasses.replace(self._config, marker_folder=None)
        self.started.set_result(None)
        delay = 0.0
        while not self._stopping.is_set():
            started_at = time.monotonic()
            self._monitor()
            delay = self._next_restart_delay(delay, uptime=time.monotonic() - started_at)
            if not self._stopping.wait(delay):
                self._restart()
        with self._transition:
            self._stop_actor()

    def _next_restart_delay(self, last_delay: float, uptime: float) -> float:
        """Doubles the delay after each early failure, and starts over after a long uptime."""
        delay = 0 if uptime > self._timeouts.max_backoff else 2 * last_delay
        return min(max(delay, self._timeouts.poll), self._timeouts.max_backoff)

    def _start(self) -> None:
        # `stop` must be able to run beside a `start` or a `check` that is stuck, and `sleep` beside
        # a `check`.
        options = {"num_cpus": 0, "max_concurrency": 4, **self._placement.actor_options}
        self._actor = ray.remote(VllmProcess).options(**options).remote()
        try:
            call = self._actor.start.remote(self._config, self._placement.environment)
            self._url = self._wait_for(call, math.inf)
        except Exception:
            self._stop_actor()
            raise
        self._is_running = True

    def _monitor(self) -> None:
        """Checks the server until it has failed, or until a stop is requested."""
        while True:
            actor = self._actor
            if not actor or self._stopping.wait(self._timeouts.poll):
                return
            try:
                self._wait_for(actor.check.remote(), 2 * self._timeouts.response)
            except UserError as error:
                self._handle_failure(actor, error)

    def _restart(self) -> None:
        with self._transition:
            while self._asleep and not self._stopping.is_set():
                self._transition.wait(self._timeouts.poll)
            if self._stopping.is_set():
                return
            try:
                self._start()
            except Exception as error:
                if not self._stopping.is_set():
                    logger.warning(
                        "%s could not start again, and will try later: %s", self._name, error
                    )
            else:
                logger.warning("%s is back.", self._name)

    def _handle_failure(self, actor: Any, error: UserError) -> None:
        """Stops the actor that failed, unless another thread has already replaced it."""
        with self._transition:
            if actor is self._actor and not self._stopping.is_set():
                logger.warning("%s will start again: %s", self._name, error)
                self._stop_actor()

    def _stop_actor(self) -> None:
        self._is_running = False
        actor = self._actor
        self._actor = None
        if actor:
            with contextlib.suppress(ray.exceptions.RayError):
                # `stop` waits for the server, its children and its log, each for up to `exit`.
                ray.get(actor.stop.remote(), timeout=3 * self._timeouts.exit)
            ray.kill(actor)  # Whatever is left of the server dies with its actor.

    def _wait_for(self, call: Any, actor_timeout: float) -> Any:
        """Returns the result of a call to the actor, or raises `UserError`.

        `actor_timeout` is the actor's own time limit, and it gets a little longer to report that.
        """
        deadline = time.monotonic() + actor_timeout + 3 * self._timeouts.exit
        while True:
            ready, _ = ray.wait([call], timeout=_STOP_CHECK_SECONDS)
            if ready:
                break
            if self._stopping.is_set():
                raise UserError("the server is stopping")
            if time.monotonic() > deadline:
                raise UserError("its Ray actor does not answer")
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, UserError):
                raise UserError(str(cause)) from None
            raise UserError(f"its Ray actor failed: {error}") from None
