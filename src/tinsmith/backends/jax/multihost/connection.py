"""Joins the processes through `jax.distributed`, carries their messages, and ends them all when one is lost."""

import contextlib
import functools
import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jax._src import (
    distributed,
    xla_bridge,
)  # the store's client and gloo's address have no public names
from jaxlib import _jax

from tinsmith.core.errors import UserError
from tinsmith.system.addresses import is_loopback

logger = logging.getLogger(__name__)

JOIN_SECONDS = 300
_PULSE_SECONDS = 1
_SILENT_PULSES = 15
_JAX_SILENT_SECONDS = (
    60  # then JAX aborts every process. It is the only watch while the model loads.
)
_HOUR = 3600
_ENDING = "pulse/ending"


class Link:
    """A process has one for its whole life. JAX cannot go on without a host, so any failure here ends the process."""

    def __init__(self, address: str, count: int, index: int) -> None:
        self.count, self.index = count, index
        self.is_loaded = False  # until then, a slow read of a file can hold up a process's pulse
        self._client: Any = None
        self._ending, self._closing = threading.Lock(), threading.Event()
        host, _, port = address.rpartition(":")
        own = _own_address(host := host.strip("[]"), int(port))
        if index == 0:
            _check_port(own if is_loopback(host) else "", int(port))
        _configure(host, own)
        logger.info("Process %d is waiting for all %d to meet at %s", index, count, address)
        self._join(address, bind=address if is_loopback(host) else None)
        self._watcher = threading.Thread(target=self._watch, name="tinsmith-hosts", daemon=True)
        self._watcher.start()

    def put(self, key: str, value: bytes) -> None:
        with self.vital():
            self._client.key_value_set_bytes(f"tinsmith/{key}", value)

    def get(self, key: str, seconds: float | None = None) -> bytes:
        """Waits for it, for ever unless `seconds` are given. It is empty if they pass."""
        with self.vital():
            while True:
                try:
                    return bytes(
                        self._client.blocking_key_value_get_bytes(
                            f"tinsmith/{key}", _ms(seconds or _HOUR)
                        )
                    )
                except jax.errors.JaxRuntimeError as error:
                    if not str(error).startswith("DEADLINE_EXCEEDED"):
                        raise
                    if seconds:
                        return b""

    def forget(self, folder: str) -> None:
        with self.vital():
            self._client.key_value_delete(f"tinsmith/{folder}/")

    @contextlib.contextmanager
    def vital(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.end(f"process {self.index} was interrupted")
        except UserError as error:
            self.end(f"process {self.index} on {socket.gethostname()}: {error}")
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        said = str(error).partition("\n")[0]
        if any(sign in said.lower() for sign in ("unavailable", "gloo", "nccl")):
            self.end(f"process {self.index} has lost another process ({said})")
        logger.error("Process %d failed", self.index, exc_info=error)
        self.end(
            f"process {self.index} on {socket.gethostname()} failed ({type(error).__name__}: "
            f"{said})"
        )

    def end(self, reason: str) -> NoReturn:
        """Like a crash, so no request is told, and the journal has them all for the next start."""
        self._ending.acquire()
        try:
            with contextlib.suppress(Exception):  # the first process to give a reason has the cause
                if self._client and "UNAVAILABLE" not in reason:  # that is the store itself
                    with contextlib.suppress(jax.errors.JaxRuntimeError):
                        self._client.key_value_set(_ENDING, reason)
                    reason = self._client.key_value_try_get(_ENDING)
            logger.error("Stopping, and every process must be started again: %s", reason)
            if self._client and self.index == 0:
                time.sleep(2 * _PULSE_SECONDS)  # for the others to read it
        finally:
            os._exit(1)

    def close(self) -> None:
        """Every process must call it."""
        self._closing.set()
        self._watcher.join()
        jax.distributed.shutdown()

    def _join(self, address: str, bind: str | None) -> None:
        joined = threading.Event()

        def join() -> None:
            with self.vital():
                jax.distributed.initialize(
                    address,
                    self.count,
                    self.index,
                    cluster_detection_method="deactivate",  # it would ask cloud metadata servers
                    initialization_timeout=_HOUR,  # at which it aborts, with no word of what to do
                    heartbeat_timeout_seconds=_JAX_SILENT_SECONDS,
                    coordinator_bind_address=bind,
                )
            joined.set()

        threading.Thread(target=join, daemon=True).start()
        with self.vital():
            joined.wait(JOIN_SECONDS)
        if not joined.is_set():
            self.end(
                f"the {self.count} processes did not all meet at {address} within {JOIN_SECONDS} "
                "s. One must be the "
                "server or the run, and each other `tinsmith worker --coordinator-address "
                f"{address} "
                f"--num-processes {self.count}` with its own --process-id, "
                f"from 1 to {self.count - 1}"
            )
        self._client = distributed.global_state.client

    def _watch(self) -> None:
        """Silence is counted in our own pulses, so a pause of this process blames no other."""
        pulses: dict[str, str] = {}
        silent: Counter[int] = Counter()
        with self.vital():
            while not self._closing.wait(_PULSE_SECONDS):
                self._client.key_value_set(
                    f"pulse/{self.index}", str(time.monotonic()), allow_overwrite=True
                )
                before, pulses = pulses, dict(self._client.key_value_dir_get("pulse/"))
                if _ENDING in pulses:
                    self.end(pulses[_ENDING])
                for other in range(1, self.count) if self.index == 0 and self.is_loaded else ():
                    key = f"pulse/{other}"
                    silent[other] = silent[other] + 1 if pulses.get(key) == before.get(key) else 0
                    if silent[other] >= _SILENT_PULSES:
                        self.end(
                            f"process 0 has lost process {other}, "
                            f"silent for {_SILENT_PULSES * _PULSE_SECONDS} s"
                        )


def _ms(seconds: float) -> int:
    return round(1000 * seconds)


def _own_address(host: str, port: int) -> str:
    """The one from which this host reaches the coordinator. Connecting a datagram socket sends nothing."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UserError(
            f"there is no way to the coordinator's host {host!r}: {error.strerror}"
        ) from error


def _check_port(host: str, port: int) -> None:
    """gRPC would share it with another coordinator, and each would get some of the workers."""
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise UserError(
            f"coordinator_address: cannot listen on port {port}: {error.strerror}"
        ) from error


def _configure(host: str, own: str) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    os.environ.setdefault("no_grpc_proxy", host)
    jax.config.update("jax_check_proxy_envs", False)  # it would warn of that very variable
    if is_loopback(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Only process 0 writes to it, and GPUs that tune a program together would wait for one that had it already.
        jax.config.update("jax_enable_compilation_cache", False)
    xla_bridge.register_backend_factory(
        "cpu", functools.partial(_cpu_client, own), priority=0, fail_quietly=False
    )


def _cpu_client(own: str) -> Any:
    """Left alone, gloo listens on whatever the host's name resolves to."""
    client: Any = distributed.global_state.client
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=own))
