"""This process's one connection to Ray: to a cluster that is given, or to a local one that stays on loopback."""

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
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from tinsmith.core.errors import UserError

_CONNECT_SECONDS = 10
_LONGEST_TEMP = (
    16  # characters; Ray's sockets lie far below it, and a socket's path has at most 107
)
_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray listens on the address that leads to the internet
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # each would be a Python process that nothing uses
    "RAY_prestart_worker_first_driver": "0",
}


@dataclass(frozen=True)
class Cluster:
    """`address` is None for the local one, which is this machine alone."""

    address: str | None
    folder: str | None = None  # the local one's, which goes when it ends

    @property
    def is_local(self) -> bool:
        return self.address is None

    @property
    def gpus(self) -> int:
        import ray

        return int(ray.cluster_resources().get("GPU", 0))


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.cluster = Cluster(None)
        self.stack = contextlib.ExitStack()


_shared = _Shared()


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[Cluster]:
    """Joins the cluster at `address`, or starts a local one. Any thread may, and the last to leave disconnects.

    If the program has called `ray.init` itself, that connection is used and left open.
    """
    with _shared.lock:
        if not _shared.users:
            with contextlib.ExitStack() as stack:
                _shared.cluster = _open(address, stack)
                _shared.stack = stack.pop_all()
        elif address not in (None, _shared.cluster.address):
            joined = _shared.cluster.address or "a local cluster"
            raise UserError(
                f"this process is connected to Ray at {joined}, so it cannot also join {address}"
            )
        _shared.users += 1
    try:
        yield _shared.cluster
    finally:
        with _shared.lock:
            _shared.users -= 1
            if not _shared.users:
                _shared.stack.close()


def _open(address: str | None, stack: contextlib.ExitStack) -> Cluster:
    try:
        import ray
        from ray._private import ray_constants, worker
    except ImportError:
        raise UserError(
            "worker processes need Ray. In Tinsmith's folder, run pip install '.[ray]'"
        ) from None
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", joined):
            raise UserError(
                f"this process is connected to Ray at {joined}, so it cannot also join {address}"
            )
        return Cluster(address or joined)
    # Ray reads these settings from the environment as it is imported, which the user's program may have done already.
    # Its handler of fatal signals takes SIGTERM for one, and under `uv run` it would upload the working folder.
    constants: dict[str, Any] = {
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    }
    # Even with its logs off, Ray reports each death on our standard output, which scripts read.
    stack.enter_context(mock.patch.object(worker, "_worker_logs_enabled", False, create=True))
    folder = None
    if address is None:
        local, folder = stack.enter_context(_local_cluster())
        with mock.patch.multiple(ray_constants, create=True, ENABLE_RAY_CLUSTER=False, **constants):
            _join(local, runtime_env={"env_vars": {"HOME": str(Path.home())}})
    else:
        _check_reachable(address)
        with mock.patch.multiple(ray_constants, create=True, **constants):
            _join(address)
    stack.callback(ray.shutdown)
    return Cluster(address, folder)


def _join(address: str, **options: Any) -> None:
    import ray

    native: Any = ray._raylet
    native.AuthenticationTokenLoader.instance().reset_cache()  # it may hold an earlier cluster's
    # On the main thread, `init` would put its own handler on SIGTERM.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        joined = thread.submit(
            ray.init, address, log_to_driver=False, logging_level=logging.ERROR, **options
        )
    try:
        joined.result()
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise UserError(
            f"cannot join the Ray cluster at {address}. "
            "This machine must be one of its nodes (`ray start`), "
            f"with the same versions of Ray and Python. Ray says: {error}"
        ) from error


def _check_reachable(address: str) -> None:
    """Ray itself tries for many minutes."""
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


@contextlib.contextmanager
def _local_cluster() -> Iterator[tuple[str, str]]:
    """Its address and folder. It has a session of its own, so a Ctrl-C reaches only the server, which then saves."""
    roomy = len(tempfile.gettempdir()) <= _LONGEST_TEMP
    folder = Path(tempfile.mkdtemp(prefix="tinsmith-", dir=None if roomy else "/tmp"))
    # Without this file in its HOME, Ray asks the clouds' metadata services where it runs. Workers get the real HOME.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "token").write_text(secrets.token_hex(32))  # keeps this machine's other accounts out
    token = {"RAY_AUTH_TOKEN_PATH": str(folder / "token")}
    paths = {
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path),
    }
    with (
        _variables({"RAY_AUTH_TOKEN": None, **token}),
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.local_head", str(folder)],
            env={**os.environ, **_LOCAL_VARIABLES, **paths},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as head,
    ):
        assert head.stdout is not None
        if not (address := head.stdout.readline().strip()):
            log.seek(0)
            raise UserError(f"a local Ray cluster could not be started: {log.read()[-2000:]}")
        yield address, str(folder)


@contextlib.contextmanager
def _variables(values: dict[str, str | None]) -> Iterator[None]:
    def put(chosen: dict[str, str | None]) -> None:
        for name, value in chosen.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    put(values)
    try:
        yield
    finally:
        put(before)
