"""Makes the sandbox that a config names, and refuses at the start of a run one that does not work here."""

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
# Before Linux 5.14 the limit on processes counts all of the user's, and so no thread could start.
_TRIAL = "import threading; threading.Thread(target=print, args=[input()]).start()"


class SandboxSettings(SandboxLimits):
    sandbox: plugins.Plugin = "bubblewrap"
    """`bubblewrap`, `unsafe`, or your own as `module:name`."""

    @model_validator(mode="after")
    def _known(self) -> Self:
        if (
            isinstance(self.sandbox, str)
            and ":" not in self.sandbox
            and self.sandbox not in _BUILT_INS
        ):
            raise ValueError(
                f'sandbox should be "bubblewrap", "unsafe" or "module:name", not {self.sandbox!r}'
            )
        if self.sandbox == "unsafe":
            self.reject_ineffective(["processes"], 'sandbox is other than "unsafe"')
        return self


class ConfiguredSandbox:
    """`table` is where the config has `settings`."""

    def __init__(self, settings: SandboxSettings, table: str) -> None:
        self._name, self._key = plugins.name_of(settings.sandbox), f"{table}.sandbox"
        make = _BUILT_INS.get(self._name) or plugins.load(settings.sandbox, self._key)
        try:
            self._sandbox = make(
                SandboxLimits(**settings.model_dump(include=set(SandboxLimits.model_fields)))
            )
        except Exception as error:
            raise self._refusal(error) from error

    async def check(self) -> None:
        try:
            ran = await self.run(["python", "-c", _TRIAL], stdin="ready\n", timeout=60)
        except Exception as error:
            raise self._refusal(error) from error
        if ran.exit_code != 0 or ran.stdout.strip() != "ready":
            raise UserError(
                f"{self._key}: Python does not run in {self._name} with these limits: "
                f"{ran.complaint()}"
            )

    async def run(
        self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float
    ) -> Ran:
        return await ran_by(self._sandbox.run, command, folder=folder, stdin=stdin, timeout=timeout)

    @property
    def has_interpreter(self) -> bool:
        return hasattr(self._sandbox, "interpreter")

    async def interpreter(self, folder: Path) -> Interpreter:
        """A user's may have sync methods, so call them by way of `ran_by` and `plugins.call`."""
        made: Interpreter = await plugins.call(self._sandbox.interpreter, folder)
        return made

    def _refusal(self, error: Exception) -> UserError:
        if self._name != "bubblewrap":
            cause = (
                str(error)
                if isinstance(error, SandboxError)
                else f"{type(error).__name__}: {error}"
            )
            return UserError(f"{self._key}: {self._name} does not work: {cause}")
        remedy = "It needs Linux."
        if sys.platform == "linux":
            remedy = (
                "Install version 0.5 or later (apt install bubblewrap), "
                "and let it make namespaces: Ubuntu needs an "
                "AppArmor profile for it, and a container needs privileges (docs/sandbox.md)."
            )
        return UserError(
            "code that the model writes runs only in a sandbox, "
            f"and bubblewrap cannot make one here: {error}. "
            f'{remedy} Or set {self._key} to your own, as "module:name", or to "unsafe", '
            "which gives that code your "
            "files and network"
        )


@contextlib.contextmanager
def as_sandbox_error() -> Iterator[None]:
    """A user's sandbox may raise anything, and none of it is the model's doing."""
    try:
        yield
    except SandboxError:
        raise
    except Exception as error:
        raise SandboxError(f"{type(error).__name__}: {error}") from error


async def ran_by(run: Callable[..., Any], *args: Any, timeout: float, **kwargs: Any) -> Ran:
    """The command can take only `timeout` seconds, so any more are the sandbox's."""
    with as_sandbox_error(), attempt_clock.external(after=timeout):
        ran = await plugins.call(run, *args, timeout=timeout, **kwargs)
    if not isinstance(ran, Ran):
        raise SandboxError(f"run should return a tinsmith.Ran, not {ran!r:.80}")
    return ran
