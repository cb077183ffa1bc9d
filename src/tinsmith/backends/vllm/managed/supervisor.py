"""Keeps one replica's server running: a thread that starts it, watches it and starts it again."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from concurrent.futures import Future
from typing import Any

import ray

from tinsmith.backends.vllm.managed.launch_config import Launch
from tinsmith.backends.vllm.managed.placement import Site
from tinsmith.backends.vllm.managed.server_process import Server
from tinsmith.core.errors import UserError

logger = logging.getLogger(__name__)


class Supervisor:
    """Only a failure of the first start is raised, by `started`."""

    def __init__(self, name: str, launch: Launch, site: Site) -> None:
        self.started: Future[None] = Future()
        self._name, self._launch, self._site, self._patience = name, launch, site, launch.patience
        self._stopping = threading.Event()
        self._changing = (
            threading.Condition()
        )  # held while the server starts, stops, falls asleep or wakes
        self._actor: Any = None
        self._url = ""
        self._is_running = False
        self._asleep = False  # the trainer has the memory, so nothing may start
        self._thread = threading.Thread(target=self._run, name="tinsmith-vllm", daemon=True)
        self._thread.start()

    def url(self) -> str:
        """The latest, which a restart changes."""
        return self._url

    def is_running(self) -> bool:
        """Says whether the port of `url` is still this replica's."""
        return self._is_running

    def set_asleep(self, asleep: bool) -> None:
        """Waits for a start that is in progress. A server that fails here is stopped, which frees its memory too."""
        with self._changing:
            self._asleep = asleep
            if actor := self._actor:
                try:
                    self._result(
                        (actor.sleep if asleep else actor.wake).remote(), self._patience.answer
                    )
                except UserError as error:
                    self._give_up_on(actor, error)
            self._changing.notify()

    def stop(self) -> None:
        """Returns at once, so that many can stop together."""
        self._stopping.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            with self._changing:
                self._start()
        except Exception as error:
            self.started.set_exception(error)
            return
        self._launch = dataclasses.replace(self._launch, marker=None)
        self.started.set_result(None)
        delay = 0.0
        while not self._stopping.is_set():
            began = time.monotonic()
            self._watch()
            steady = time.monotonic() - began > self._patience.longest_backoff
            delay = min(
                max(0 if steady else 2 * delay, self._patience.poll), self._patience.longest_backoff
            )
            if not self._stopping.wait(delay):
                self._restart()
        with self._changing:
            self._discard()

    def _start(self) -> None:
        # `stop` must get in beside a `start` or a `check` that is stuck, and `sleep` beside a `check`.
        self._actor = (
            ray.remote(Server).options(num_cpus=0, max_concurrency=4, **self._site.options).remote()
        )
        try:
            self._url = self._result(
                self._actor.start.remote(self._launch, self._site.variables), math.inf
            )
        except Exception:
            self._discard()
            raise
        self._is_running = True

    def _watch(self) -> None:
        while (actor := self._actor) and not self._stopping.wait(self._patience.poll):
            try:
                self._result(actor.check.remote(), 2 * self._patience.answer)
            except UserError as error:
                self._give_up_on(actor, error)

    def _restart(self) -> None:
        with self._changing:
            while self._asleep and not self._stopping.is_set():
                self._changing.wait(self._patience.poll)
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

    def _give_up_on(self, actor: Any, error: UserError) -> None:
        with self._changing:
            if actor is self._actor and not self._stopping.is_set():
                logger.warning("%s will start again: %s", self._name, error)
                self._discard()

    def _discard(self) -> None:
        self._is_running = False
        actor, self._actor = self._actor, None
        if actor:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(actor.stop.remote(), timeout=3 * self._patience.exit)
            ray.kill(actor)  # whatever is left of the server dies with it

    def _result(self, call: Any, seconds: float) -> Any:
        """`seconds` is the actor's own limit, which it has a little longer to report."""
        deadline = time.monotonic() + seconds + 3 * self._patience.exit
        while not ray.wait([call], timeout=0.2)[0]:
            if self._stopping.is_set():
                raise UserError("the server is stopping")
            if time.monotonic() > deadline:
                raise UserError("its Ray actor does not answer")
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise UserError(
                str(cause) if isinstance(cause, UserError) else f"its Ray actor failed: {error}"
            ) from None
