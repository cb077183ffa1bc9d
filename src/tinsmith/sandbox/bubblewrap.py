"""The built-in sandbox: Linux namespaces, set up by bubblewrap, with a view of the system's programs and of Python."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from tinsmith.sandbox.base import SandboxError, SandboxLimits
from tinsmith.sandbox.local import SUPERVISOR, Launch, LocalSandbox

NOBODY = 65534
WORK = "/sandbox"
SCRATCH = ("/tmp", "/dev/shm")
# Not the whole of /usr, since containers keep projects in /usr/src.
SYSTEM = (
    *(
        f"{top}/{name}"
        for top in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib64", "libexec")
    ),
    *("/usr/include", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache"),
)


class BubblewrapSandbox(LocalSandbox):
    def __init__(self, limits: SandboxLimits) -> None:
        super().__init__(limits)
        if not (program := shutil.which("bwrap")):
            raise SandboxError("`bwrap` is not on the PATH")
        # RLIMIT_NPROC does not bind root, even in a user namespace, so root becomes nobody.
        self._user = NOBODY if _is_root() else None
        self._can_size = _takes_size(program)
        self._flags = [program, *self._isolation(), *_system(), *_python()]

    @contextlib.asynccontextmanager
    async def _launch(self, folder: Path | None) -> AsyncIterator[Launch]:
        if folder and self._user:
            await asyncio.to_thread(_hand_over, folder, self._user)
        working = ["--bind", str(folder), WORK] if folder else self._scratch(WORK)
        sealed = [
            "--ro-bind",
            SUPERVISOR,
            "/run/supervisor.py",
            "--remount-ro",
            "/dev",
            "--remount-ro",
            "/",
        ]
        launcher = [
            *self._flags,
            *working,
            *sealed,
            "--",
            sys.executable,
            "-I",
            "-S",
            "/run/supervisor.py",
        ]
        launcher += SCRATCH if folder else [*SCRATCH, WORK]
        yield Launch(launcher, WORK, isolated=True, user=self._user)

    def _isolation(self) -> list[str]:
        flags = [
            "--unshare-pid",
            "--unshare-net",
            "--unshare-ipc",
            "--unshare-uts",
            "--unshare-cgroup-try",
        ]
        flags += ["--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
        flags += (
            ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            if self._user
            else ["--unshare-user"]
        )
        flags += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        return [*flags, *(flag for path in SCRATCH for flag in self._scratch(path))]

    def _scratch(self, path: str) -> list[str]:
        size = ["--size", str(self.limits.disk_mb << 20)] if self._can_size else []
        return [*size, "--perms", "1777", "--tmpfs", path]


def _takes_size(program: str) -> bool:
    """Ubuntu 22.04's bubblewrap 0.6 cannot bound a tmpfs. There the supervisor stops a command that overfills one."""
    try:
        return (
            subprocess.run(
                [program, "--size", "4096", "--version"], capture_output=True, check=False
            ).returncode
            == 0
        )
    except OSError as error:
        raise SandboxError(f"cannot start {program}: {error}") from error


def _is_root() -> bool:
    """The root of a rootless container is an ordinary user to the kernel."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def _hand_over(folder: Path, user: int) -> None:
    """Never through a link, since the model's commands may be changing the folder meanwhile."""
    try:
        os.chown(folder, user, user)
    except OSError as error:
        raise SandboxError(f"cannot use the working folder: {error}") from error
    # Python's own walks recurse, so a command could make them fail by nesting folders. A file that is gone is no fault.
    subprocess.run(
        ["chown", "-RPh", f"{user}:{user}", "--", folder], capture_output=True, check=False
    )


def _show(source: str, path: str) -> list[str]:
    # Left to bubblewrap, the folders above would be closed to everyone but their owner.
    return ["--dir", os.path.dirname(path), "--ro-bind", source, path]


def _system() -> Iterator[str]:
    for path in filter(os.path.exists, SYSTEM):
        yield from _show(path, path)


def _python() -> Iterator[str]:
    """The interpreter and its libraries, and no more: a prefix may be the home folder, and a venv the project."""
    real = os.path.realpath(sys.executable)
    prefixes = {
        sys.base_prefix,
        os.path.realpath(sys.base_prefix),
        os.path.dirname(os.path.dirname(real)),
    }
    if sys.prefix != sys.base_prefix:
        prefixes.discard(
            os.path.realpath(sys.prefix)
        )  # a venv may have its own copy of the interpreter
    paths = {
        real,
        f"{sys.prefix}/pyvenv.cfg",
        sysconfig.get_path("purelib"),
        sysconfig.get_path("platlib"),
    }
    paths |= {f"{prefix}/{name}" for prefix in prefixes for name in ("lib", sys.platlibdir)}
    for path in sorted(filter(os.path.exists, paths)):
        if not _in_system(path):
            yield from _show(path, path)
    home = os.path.dirname(sys.executable)
    for link in sorted({sys.executable, f"{home}/python", f"{home}/python3"} - {real}):
        if not _in_system(link):
            yield from ("--dir", home, "--symlink", real, link)


def _in_system(path: str) -> bool:
    return any(Path(path).is_relative_to(shown) for shown in SYSTEM)
