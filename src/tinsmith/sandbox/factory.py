"""Makes the sandbox that a config names, and checks at the start of a run that it works here."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from tinsmith.core.errors import UserError
from tinsmith.sandbox.base import Interpreter, Ran, SandboxError, SandboxLimits
from tinsmith.sandbox.bubblewrap import BubblewrapSandbox
from tinsmith.sandbox.local import LocalSandbox
from tinsmith.system import attempt_clock, plugins

_BUILT_INS = {"bubblewrap": BubblewrapSandbox, "unsafe": LocalSandbox}
# The self-check starts a thread, so that it fails before Linux 5.14. There the limit on processes
# counts all of the user's, and a sandboxed command could start none.
_SELF_CHECK = "import threading; threading.Thread(target=print, args=[input()]).start()"


class SandboxSettings(SandboxLimits):
    """The choice of a sandbox, with its limits."""

    sandbox: plugins.Plugin = "bubblewrap"
    """`bubblewrap`, `unsafe`, or your own as `module:name`."""

    @model_validator(mode="after")
    def _check_sandbox_name(self) -> Self:
        is_bare_name = isinstance(self.sandbox, str) and ":" not in self.sandbox
        if is_bare_name and self.sandbox not in _BUILT_INS:
            raise ValueError(
                f'sandbox should be "bubblewrap", "unsafe" or "module:name", not {self.sandbox!r}'
            )
        if self.sandbox == "unsafe":
            self.reject_ineffective(["processes"], 'sandbox is other than "unsafe"')
        return self


class ConfiguredSandbox:
    """A built-in or user's sandbox, whose methods are all async and raise only `SandboxError`.

    `table` names the config's table that holds `settings`, for error messages.
    """

    def __init__(self, settings: SandboxSettings, table: str) -> None:
        self._name = plugins.name_of(settings.sandbox)
        self._config_key = f"{table}.sandbox"
        create = _BUILT_INS.get(self._name) or plugins.load(settings.sandbox, self._config_key)
        limits = settings.model_dump(include=set(SandboxLimits.model_fields))
        try:
            self._sandbox = create(SandboxLimits(**limits))
        except Exception as error:
            raise self._startup_error(error) from error

    async def check(self) -> None:
        """Runs a small Python program, and raises `UserError` if that does not work."""
        try:
            result = await self.run(["python", "-c", _SELF_CHECK], stdin="ready\n", timeout=60)
        except Exception as error:
            raise self._startup_error(error) from error
        if result.exit_code != 0 or result.stdout.strip() != "ready":
            raise UserError(
                f"{self._config_key}: Python does not run in {self._name} with these limits: "
                f"{result.complaint()}"
            )

    async def run(
        self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float
    ) -> Ran:
        """Runs a command, as `Sandbox.run` describes."""
        return await call_run_method(
            self._sandbox.run, command, folder=folder, stdin=stdin, timeout=timeout
        )

    @property
    def has_interpreter(self) -> bool:
        return hasattr(self._sandbox, "interpreter")

    async def interpreter(self, folder: Path) -> Interpreter:
        """Opens an interpreter whose working folder is `folder`.

        A user's interpreter may have sync methods, so call them through `call_run_method` and
        `plugins.call`.
        """
        interpreter: Interpreter = await plugins.call(self._sandbox.interpreter, folder)
        return interpreter

    def _startup_error(self, error: Exception) -> UserError:
        if self._name != "bubblewrap":
            cause = str(error)
            if not isinstance(error, SandboxError):
                cause = f"{type(error).__name__}: {error}"
            return UserError(f"{self._config_key}: {self._name} does not work: {cause}")
        remedy = "It needs Linux."
        if sys.platform == "linux":
            remedy = (
                "Install version 0.5 or later (apt install bubblewrap), and let it make "
                "namespaces: Ubuntu needs an AppArmor profile for it, and a container needs "
                "privileges (docs/sandbox.md)."
            )
        return UserError(
            "code that the model writes runs only in a sandbox, and bubblewrap cannot make one "
            f'here: {error}. {remedy} Or set {self._config_key} to your own, as "module:name", '
            'or to "unsafe", which gives that code your files and network'
        )


@contextlib.contextmanager
def as_sandbox_error() -> Iterator[None]:
    """Turns whatever a user's sandbox raises into a `SandboxError`, so the model is not blamed."""
    try:
        yield
    except SandboxError:
        raise
    except Exception as error:
        raise SandboxError(f"{type(error).__name__}: {error}") from error


async def call_run_method(
    run: Callable[..., Any], *args: Any, timeout: float, **kwargs: Any
) -> Ran:
    """Calls the sync or async `run` of a sandbox or an interpreter, and checks its result.

    The command can take only `timeout` seconds, so any further time is blamed on the sandbox.
    """
    with as_sandbox_error(), attempt_clock.external(after=timeout):
        result = await plugins.call(run, *args, timeout=timeout, **kwargs)
    if not isinstance(result, Ran):
        raise SandboxError(f"run should return a tinsmith.Ran, not {result!r:.80}")
    return result
