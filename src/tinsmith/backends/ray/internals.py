"""Every use of Ray's private names, each for a setting that `ray.init` has no option for.

Ray copies three of these settings from the environment into constants when it is imported. The
user's program may have imported it already, so setting the variables would come too late.

`tests/backends/ray/test_internals.py` fails if Ray stops using any of these names.
"""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def driver_settings(*, loopback_only: bool) -> Iterator[None]:
    """Changes Ray's constants for the length of a call to `ray.init`."""
    from ray._private import ray_constants

    constants = {
        # Ray's handler of fatal signals takes SIGTERM for a crash, so the server could not save.
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        # Under `uv run`, Ray would upload the working folder.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    }
    if loopback_only:
        # Otherwise the driver listens on the address that leads to the internet.
        constants["ENABLE_RAY_CLUSTER"] = False
    with contextlib.ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(_overridden(ray_constants, name, value))
        yield


@contextlib.contextmanager
def silence_worker_logs() -> Iterator[None]:
    """Keeps Ray's reports of dead workers off standard output, which scripts read.

    Ray prints those even with `log_to_driver=False`.
    """
    from ray._private import worker

    with _overridden(worker, "_worker_logs_enabled", False):
        yield


def forget_auth_token() -> None:
    """Makes Ray read the token again. It caches the first, which may be an earlier cluster's."""
    import ray

    native: Any = ray._raylet
    native.AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _overridden(module: object, name: str, value: bool) -> Iterator[None]:
    original = getattr(module, name, None)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
