"""The default sandbox: Linux namespaces that bubblewrap sets up.

A command sees the system's programs and this Python, read-only, and its working folder.
"""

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
from tinsmith.sandbox.local import SUPERVISOR_PATH, LaunchSpec, LocalSandbox

NOBODY = 65534  # a user id

# These paths are as a command sees them.
_WORKING_FOLDER = "/sandbox"
_TEMP_FOLDERS = ("/tmp", "/dev/shm")
_SUPERVISOR_MOUNT = "/run/supervisor.py"

# The whole of /usr is not shown, because containers keep projects in /usr/src.
_SYSTEM_PATHS = (
    *(
        f"{prefix}/{name}"
        for prefix in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib64", "libexec")
    ),
    "/usr/include",
    "/usr/share",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)


class BubblewrapSandbox(LocalSandbox):
    """Runs each command's supervisor as the first process of new namespaces, with no network."""

    def __init__(self, limits: SandboxLimits) -> None:
        super().__init__(limits)
        program = shutil.which("bwrap")
        if not program:
            raise SandboxError("`bwrap` is not on the PATH")
        # RLIMIT_NPROC does not bind root, even in a user namespace, so root becomes nobody.
        self._user_id = NOBODY if _is_root() else None
        self._can_limit_tmpfs = _supports_size_flag(program)
        self._base_command = [
            program,
            *self._isolation_flags(),
            *_system_mounts(),
            *_python_mounts(),
        ]

    @contextlib.asynccontextmanager
    async def _prepare_launch(self, folder: Path | None) -> AsyncIterator[LaunchSpec]:
        if folder and self._user_id:
            await asyncio.to_thread(_change_owner, folder, self._user_id)
        command = list(self._base_command)
        tmpfs_mounts = list(_TEMP_FOLDERS)
        if folder:
            command += ["--bind", str(folder), _WORKING_FOLDER]
        else:
            command += self._tmpfs_flags(_WORKING_FOLDER)
            tmpfs_mounts.append(_WORKING_FOLDER)
        command += ["--ro-bind", SUPERVISOR_PATH, _SUPERVISOR_MOUNT]
        command += ["--remount-ro", "/dev", "--remount-ro", "/"]
        command += ["--", sys.executable, "-I", "-S", _SUPERVISOR_MOUNT, *tmpfs_mounts]
        yield LaunchSpec(command, _WORKING_FOLDER, isolated=True, user_id=self._user_id)

    def _isolation_flags(self) -> list[str]:
        flags = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
        flags += ["--unshare-cgroup-try", "--hostname", "sandbox"]
        flags += ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
        if self._user_id:
            flags += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            flags += ["--unshare-user"]
        flags += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        for path in _TEMP_FOLDERS:
            flags += self._tmpfs_flags(path)
        return flags

    def _tmpfs_flags(self, path: str) -> list[str]:
        size = ["--size", str(self.limits.disk_mb << 20)] if self._can_limit_tmpfs else []
        return [*size, "--perms", "1777", "--tmpfs", path]


def _supports_size_flag(program: str) -> bool:
    """Returns whether this bubblewrap can limit the size of a tmpfs.

    Ubuntu 22.04's version 0.6 cannot. There the supervisor stops a command that overfills one.
    """
    command = [program, "--size", "4096", "--version"]
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError as error:
        raise SandboxError(f"cannot start {program}: {error}") from error


def _is_root() -> bool:
    """Returns whether the kernel sees root. A rootless container's root is an ordinary user."""
    if os.geteuid() != 0:
        return False
    return Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def _change_owner(folder: Path, user_id: int) -> None:
    """Gives a folder and all that it holds to the user.

    No link is followed, because the model's commands may be changing the folder meanwhile.
    """
    try:
        os.chown(folder, user_id, user_id)
    except OSError as error:
        raise SandboxError(f"cannot use the working folder: {error}") from error
    # Python's own walks recurse, so a command could make them fail by nesting folders. The exit
    # status is ignored, because a file that has gone is no fault.
    command = ["chown", "-RPh", f"{user_id}:{user_id}", "--", str(folder)]
    subprocess.run(command, capture_output=True, check=False)


def _read_only_mount(path: str) -> list[str]:
    # Without --dir, the parent folders would be closed to everyone but their owner.
    return ["--dir", os.path.dirname(path), "--ro-bind", path, path]


def _system_mounts() -> Iterator[str]:
    """Yields the flags that show the system's programs and libraries."""
    for path in filter(os.path.exists, _SYSTEM_PATHS):
        yield from _read_only_mount(path)


def _python_mounts() -> Iterator[str]:
    """Yields the flags that show the interpreter and its libraries.

    No prefix is shown whole, because it may be the home folder, and a venv may be the project.
    """
    interpreter = os.path.realpath(sys.executable)
    prefixes = {
        sys.base_prefix,
        os.path.realpath(sys.base_prefix),
        os.path.dirname(os.path.dirname(interpreter)),
    }
    if sys.prefix != sys.base_prefix:
        # A venv may have its own copy of the interpreter.
        prefixes.discard(os.path.realpath(sys.prefix))
    paths = {
        interpreter,
        f"{sys.prefix}/pyvenv.cfg",
        sysconfig.get_path("purelib"),
        sysconfig.get_path("platlib"),
    }
    paths |= {f"{prefix}/{name}" for prefix in prefixes for name in ("lib", sys.platlibdir)}
    for path in sorted(filter(os.path.exists, paths)):
        if not _is_system_path(path):
            yield from _read_only_mount(path)
    bin_folder = os.path.dirname(sys.executable)
    links = {sys.executable, f"{bin_folder}/python", f"{bin_folder}/python3"} - {interpreter}
    for link in sorted(links):
        if not _is_system_path(link):
            yield from ("--dir", bin_folder, "--symlink", interpreter, link)


def _is_system_path(path: str) -> bool:
    return any(Path(path).is_relative_to(system_path) for system_path in _SYSTEM_PATHS)
