"""This process's one connection to Ray: to the user's cluster, or to a local one on loopback."""

import concurrent.futures
import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tinsmith.backends.ray import internals
from tinsmith.core.errors import UserError
from tinsmith.system.processes import python_path, start_process

_CONNECT_SECONDS = 10
# Ray's sockets lie far below the temporary folder, and a socket's path has at most 107 characters.
_MAX_TEMP_DIR_LENGTH = 16
_LOCAL_HEAD_ENVIRONMENT = {
    # Without this, Ray listens on the address that leads to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Each prestarted worker would be a Python process that nothing uses.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@dataclass(frozen=True)
class RayCluster:
    """The cluster that this process is connected to."""

    address: str | None  # None for the local cluster, which is this machine alone
    folder: str | None = None  # the local cluster's private folder, which is deleted when it ends

    @property
    def is_local(self) -> bool:
        return self.address is None

    @property
    def num_gpus(self) -> int:
        import ray

        return int(ray.cluster_resources().get("GPU", 0))


class _SharedConnection:
    """Counts the users of the connection: the first opens it, and the last closes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_users = 0
        self._cluster = RayCluster(None)
        self._cleanup = contextlib.ExitStack()

    def acquire(self, address: str | None) -> RayCluster:
        with self._lock:
            if not self._num_users:
                with contextlib.ExitStack() as stack:
                    self._cluster = _open(address, stack)
                    self._cleanup = stack.pop_all()
            elif address not in (None, self._cluster.address):
                raise _already_connected_error(self._cluster.address or "a local cluster", address)
            self._num_users += 1
            return self._cluster

    def release(self) -> None:
        with self._lock:
            self._num_users -= 1
            if not self._num_users:
                self._cleanup.close()


_connection = _SharedConnection()


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[RayCluster]:
    """Joins the cluster at `address`, or starts a local one if that is None.

    Any thread may call this, and the last to leave disconnects. If the program has called
    `ray.init` itself, that connection is used and left open.
    """
    cluster = _connection.acquire(address)
    try:
        yield cluster
    finally:
        _connection.release()


def is_connected() -> bool:
    """Returns whether this process is on a cluster, which `connect` would use with no address."""
    ray = sys.modules.get("ray")  # Importing it takes a second, and no program connects without.
    return bool(ray and ray.is_initialized())


def _open(address: str | None, stack: contextlib.ExitStack) -> RayCluster:
    """Connects to Ray, and pushes what undoes that onto `stack`."""
    try:
        import ray
    except ImportError:
        raise UserError(
            "worker processes need Ray. In Tinsmith's folder, run pip install '.[ray]'"
        ) from None
    if ray.is_initialized():
        current_address = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current_address):
            raise _already_connected_error(current_address, address)
        return RayCluster(address or current_address)
    stack.enter_context(internals.silence_worker_logs())
    folder = None
    if address is None:
        folder = _make_private_folder()
        local_address = stack.enter_context(_run_local_head(folder))
        # The head has the private folder as its HOME, but the workers need the real one.
        runtime_env = {"env_vars": {"HOME": str(Path.home())}}
        with internals.driver_settings(loopback_only=True):
            _init_ray(local_address, runtime_env=runtime_env)
    else:
        _check_reachable(address)
        with internals.driver_settings(loopback_only=False):
            _init_ray(address)
    stack.callback(ray.shutdown)
    return RayCluster(address, str(folder) if folder else None)


def _init_ray(address: str, **options: Any) -> None:
    import ray

    internals.forget_auth_token()
    # On the main thread, `ray.init` would put its own handler on SIGTERM.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        initialized = thread.submit(
            ray.init, address, log_to_driver=False, logging_level=logging.ERROR, **options
        )
    try:
        initialized.result()
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise UserError(
            f"cannot join the Ray cluster at {address}. "
            "This machine must be one of its nodes (`ray start`), "
            f"with the same versions of Ray and Python. Ray says: {error}"
        ) from error


def _check_reachable(address: str) -> None:
    """Raises `UserError` at once for a wrong address, which Ray would try for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise UserError(
            f"the Ray address should be HOST:PORT, as for `ray start`, or auto, not {address!r}"
        ) from None
    except OSError as error:
        raise UserError(
            f"no Ray cluster answers at {address} ({error}). Start one with `ray start --head`"
        ) from None


def _already_connected_error(current: str, wanted: str | None) -> UserError:
    return UserError(
        f"this process is connected to Ray at {current}, so it cannot also join {wanted}"
    )


def _make_private_folder() -> Path:
    """Makes the local cluster's folder, which only this account can enter."""
    is_temp_dir_short = len(tempfile.gettempdir()) <= _MAX_TEMP_DIR_LENGTH
    parent = None if is_temp_dir_short else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="tinsmith-", dir=parent))
    # Without this file in its HOME, Ray asks the clouds' metadata services where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    # The token keeps this machine's other accounts out of the cluster.
    (folder / "token").write_text(secrets.token_hex(32))
    return folder


@contextlib.contextmanager
def _run_local_head(folder: Path) -> Iterator[str]:
    """Runs `local_head.py`, and yields its cluster's address.

    The head has a session of its own, so a Ctrl-C reaches only the server, which then saves.
    """
    auth = {"RAY_AUTH_TOKEN": None, "RAY_AUTH_TOKEN_PATH": str(folder / "token")}
    paths = {"HOME": str(folder), "PYTHONPATH": python_path()}
    with (
        _changed_environment(auth),
        tempfile.TemporaryFile("w+") as log,
        start_process(
            [sys.executable, "-P", "-m", f"{__package__}.local_head", str(folder)],
            env={**os.environ, **_LOCAL_HEAD_ENVIRONMENT, **paths},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as head,
    ):
        assert head.stdout is not None
        address: str = head.stdout.readline().strip()
        if not address:
            log.seek(0)
            raise UserError(f"a local Ray cluster could not be started: {log.read()[-2000:]}")
        yield address


@contextlib.contextmanager
def _changed_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets this process's environment variables inside the block. None unsets one."""
    originals = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(originals)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
