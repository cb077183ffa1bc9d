"""Joins the processes through `jax.distributed`, carries their messages, and watches for a loss."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from tinsmith.backends.jax.multihost import internals
from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.system.addresses import is_loopback

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 300
_HEARTBEAT_SECONDS = 1
_MAX_MISSED_HEARTBEATS = 15
# After this silence JAX itself aborts every process. It is the only watch while the model loads.
_JAX_HEARTBEAT_TIMEOUT_SECONDS = 60
_HOUR_SECONDS = 3600
# The reason is stored among the heartbeats, so that one read of the store returns both.
_ABORT_REASON_KEY = "heartbeat/abort"


class HostConnection:
    """One process's connection to the others, for its whole life.

    JAX cannot go on without one of its hosts, so any failure here ends this process, and the
    others then end too. Messages are values in the coordinator's key-value store.
    """

    def __init__(self, address: str, num_processes: int, process_id: int) -> None:
        """Waits until all the processes have joined the coordinator at `address`."""
        self.num_processes = num_processes
        self.process_id = process_id
        # Until all have loaded the model, a slow read of a file can hold up a heartbeat.
        self.all_loaded = False
        self._store: Any = None
        self._abort_lock = threading.Lock()
        self._closing = threading.Event()
        host, _, port = address.rpartition(":")
        host = host.strip("[]")
        own_address = _own_address(host, int(port))
        if process_id == 0:
            _check_port_is_free(own_address if is_loopback(host) else "", int(port))
        _configure_network(host, own_address)
        logger.info(
            "Process %d is waiting for all %d to meet at %s", process_id, num_processes, address
        )
        self._join(address, bind_address=address if is_loopback(host) else None)
        self._heartbeat_thread = threading.Thread(
            target=self._exchange_heartbeats, name="tinsmith-hosts", daemon=True
        )
        self._heartbeat_thread.start()

    def put(self, key: str, value: bytes) -> None:
        with self.abort_on_error():
            self._store.key_value_set_bytes(f"tinsmith/{key}", value)

    def get(self, key: str, timeout_seconds: float | None = None) -> bytes:
        """Waits for a key's value, for ever by default. Returns b"" if the timeout passes."""
        timeout_ms = round(1000 * (timeout_seconds or _HOUR_SECONDS))
        with self.abort_on_error():
            while True:
                try:
                    value = self._store.blocking_key_value_get_bytes(f"tinsmith/{key}", timeout_ms)
                    return bytes(value)
                except jax.errors.JaxRuntimeError as error:
                    if not str(error).startswith("DEADLINE_EXCEEDED"):
                        raise
                    if timeout_seconds:
                        return b""

    def delete_folder(self, folder: str) -> None:
        """Deletes every key that begins with `folder` and a slash."""
        with self.abort_on_error():
            self._store.key_value_delete(f"tinsmith/{folder}/")

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Ends every process if the block raises."""
        try:
            yield
        except KeyboardInterrupt:
            self._abort(f"process {self.process_id} was interrupted")
        except UserError as error:
            self._abort(f"process {self.process_id} on {socket.gethostname()}: {error}")
        except Exception as error:
            self.abort_with(error)

    def abort_with(self, error: Exception) -> NoReturn:
        """Ends every process because of an unexpected error."""
        summary = str(error).partition("\n")[0]
        if any(sign in summary.lower() for sign in ("unavailable", "gloo", "nccl")):
            self._abort(f"process {self.process_id} has lost another process ({summary})")
        logger.error("Process %d failed", self.process_id, exc_info=error)
        self._abort(
            f"process {self.process_id} on {socket.gethostname()} failed "
            f"({type(error).__name__}: {summary})"
        )

    def close(self) -> None:
        """Leaves in good order. Every process must call it."""
        self._closing.set()
        self._heartbeat_thread.join()
        jax.distributed.shutdown()

    def _abort(self, reason: str) -> NoReturn:
        """Exits as in a crash, so no request fails and the journal has them all for a restart."""
        self._abort_lock.acquire()  # never released, so that a second thread waits for the exit
        try:
            with contextlib.suppress(Exception):
                reason = self._publish_reason(reason)
            logger.error("Stopping, and every process must be started again: %s", reason)
            if self._store and self.process_id == 0:
                time.sleep(2 * _HEARTBEAT_SECONDS)  # so that the others can read the reason
        finally:
            os._exit(1)

    def _publish_reason(self, reason: str) -> str:
        """Returns the first reason that any process has published, which is the real cause."""
        store_is_lost = "UNAVAILABLE" in reason
        if not self._store or store_is_lost:
            return reason
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # another process was first
            self._store.key_value_set(_ABORT_REASON_KEY, reason)
        return str(self._store.key_value_try_get(_ABORT_REASON_KEY))

    def _join(self, address: str, bind_address: str | None) -> None:
        # JAX's own timeout aborts with no word of what to do, so this thread keeps a shorter one.
        joined = threading.Event()

        def initialize() -> None:
            with self.abort_on_error():
                jax.distributed.initialize(
                    address,
                    self.num_processes,
                    self.process_id,
                    cluster_detection_method="deactivate",  # it would ask cloud metadata servers
                    initialization_timeout=_HOUR_SECONDS,
                    heartbeat_timeout_seconds=_JAX_HEARTBEAT_TIMEOUT_SECONDS,
                    coordinator_bind_address=bind_address,
                )
            joined.set()

        threading.Thread(target=initialize, daemon=True).start()
        with self.abort_on_error():
            joined.wait(_JOIN_SECONDS)
        if not joined.is_set():
            count = self.num_processes
            self._abort(
                f"the {count} processes did not all meet at {address} within {_JOIN_SECONDS} s. "
                "One must be the server or the run, and each other "
                f"`tinsmith worker --coordinator-address {address} --num-processes {count}` "
                f"with its own --process-id, from 1 to {count - 1}"
            )
        self._store = internals.key_value_store()

    def _exchange_heartbeats(self) -> None:
        """Sends this process's heartbeats. Process 0 also aborts if it misses another's.

        Silence is counted in our own heartbeats, so a pause of this process blames no other.
        """
        previous: dict[str, str] = {}
        missed: Counter[int] = Counter()
        with self.abort_on_error():
            while not self._closing.wait(_HEARTBEAT_SECONDS):
                own_key = f"heartbeat/{self.process_id}"
                self._store.key_value_set(own_key, str(time.monotonic()), allow_overwrite=True)
                current = dict(self._store.key_value_dir_get("heartbeat/"))
                if _ABORT_REASON_KEY in current:
                    self._abort(current[_ABORT_REASON_KEY])
                if self.process_id == 0 and self.all_loaded:
                    self._check_heartbeats(previous, current, missed)
                previous = current

    def _check_heartbeats(
        self, previous: dict[str, str], current: dict[str, str], missed: Counter[int]
    ) -> None:
        for other in range(1, self.num_processes):
            key = f"heartbeat/{other}"
            missed[other] = missed[other] + 1 if current.get(key) == previous.get(key) else 0
            if missed[other] >= _MAX_MISSED_HEARTBEATS:
                seconds = _MAX_MISSED_HEARTBEATS * _HEARTBEAT_SECONDS
                self._abort(f"process 0 has lost process {other}, silent for {seconds} s")


def _own_address(host: str, port: int) -> str:
    """Returns the address from which this host reaches the coordinator."""
    with translate_os_errors(f"there is no way to the coordinator's host {host!r}"):
        family, kind, _, _, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as datagram_socket:
            datagram_socket.connect(target)  # which only chooses a route, and sends nothing
            return str(datagram_socket.getsockname()[0])


def _check_port_is_free(host: str, port: int) -> None:
    """Refuses a port in use. gRPC would share it, and two coordinators would split the workers."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with translate_os_errors(f"coordinator_address: cannot listen on port {port}"):
        socket.create_server((host, port), family=family).close()


def _configure_network(coordinator_host: str, own_address: str) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    os.environ.setdefault("no_grpc_proxy", coordinator_host)
    jax.config.update("jax_check_proxy_envs", False)  # it would warn of that very variable
    if is_loopback(coordinator_host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Only process 0 writes to the cache. GPUs that autotune a program together would then wait
        # for ever for the one that loaded it.
        jax.config.update("jax_enable_compilation_cache", False)
    internals.bind_cpu_collectives(own_address)
