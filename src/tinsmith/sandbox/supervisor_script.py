"""A script that runs one command under limits, and reports how it ended.

It reads a request from its standard input, and gives up as soon as that has more to say or closes, as it does when the
trainer is killed. If `isolated`, it is the first process of a PID namespace, so its exit ends every other one.
A `lasting` command stops itself when it has dealt with its input. That is reported as an ending of None, and it stays
frozen, with all that it started, until there is more.
Its arguments are the mount points of the tmpfs file systems that the command may fill, each up to the limit on disk.
It starts once for each command, without site-packages, and so imports only the quick parts of the standard library.
"""

import contextlib
import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

MB = 1 << 20
BLOCK = 4096  # the least that a file counts for, so that empty ones are not free
TICK = 0.02  # seconds between looks at memory and disk
PATIENCE = 5  # a command that is kept waiting for a core gets at most this many times its time
CLONE_NEWUSER = 0x10000000
STARTED = b"\0started\0"  # on this script's standard error, once the command is about to run


class Job:
    command: list[str]
    environment: dict[str, str]
    folder: str
    lasting: bool
    timeout: float  # of the input in hand
    queued: float = 0  # the seconds that the command had waited for a core before that
    isolated: bool
    scratch: list[str]
    user: int | None  # whom root becomes
    memory_mb: int
    processes: int
    output_mb: int
    disk_mb: int


def framed(message: "tuple[object, ...] | dict[str, object]") -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(8) + body


def next_frame() -> bytes:
    return receive(int.from_bytes(receive(8)))


def receive(size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        received += os.read(0, min(MB, size - len(received))) or sys.exit(
            "the request was cut short"
        )
    return bytes(received)


def disk_used(folder: str) -> float:
    """A folder that cannot be measured counts as full."""
    used, pending = 0, [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        used += max(BLOCK, entry.stat(follow_symlinks=False).st_size)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return float("inf")
    return used


def scratch_overfilled(job: Job) -> bool:
    """The kernel's count takes no time to read, and includes files that are open but deleted."""
    counts = map(os.statvfs, job.scratch)
    return any((each.f_blocks - each.f_bfree) * each.f_frsize > job.disk_mb * MB for each in counts)


def unlock(folder: str) -> None:
    """The last command may have taken away its own right to be there."""
    with contextlib.suppress(OSError):
        if (mode := os.stat(folder).st_mode) & 0o700 != 0o700:
            os.chmod(folder, mode | 0o700)


def memory_used() -> int:
    """Over the other processes of this PID namespace, leaving out the pages that files back."""
    kilobytes = 0
    for pid in os.listdir("/proc"):
        if pid.isdigit() and pid != "1":
            with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
                kilobytes += sum(
                    int(line.split()[1])
                    for line in status
                    if line.startswith((b"RssAnon", b"RssShmem"))
                )
    return kilobytes * 1024


def seconds_queued(pid: int) -> float:
    """How long the process has been ready to run with no core free, where the system tells."""
    try:
        with open(f"/proc/{pid}/schedstat", "rb") as counts:
            return int(counts.read().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0


def restrict(job: Job, disk_full: bool) -> None:
    os.setsid()
    # In a full folder a command can still read and delete.
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 0 if disk_full else job.disk_mb * MB}
    if sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = job.memory_mb * MB
    if job.isolated:
        # In a user namespace of its own, RLIMIT_NPROC counts this command alone, and the supervisor cannot be traced.
        # As no user is mapped into it, it grants nothing after `exec`, and no further one can be made.
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER):
            raise OSError(f"cannot make a user namespace: {os.strerror(ctypes.get_errno())}")
        limits[resource.RLIMIT_NPROC] = job.processes
    for kind, wanted in limits.items():
        hard = resource.getrlimit(kind)[1]
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)


def start(job: Job, disk_full: bool) -> tuple[int, int, int, int]:
    """Gives the process's id, and our ends of its three streams."""
    (its_in, stdin), (stdout, its_out), (stderr, its_err), (faults, its_faults) = (
        os.pipe() for _ in range(4)
    )
    if not (pid := os.fork()):
        try:
            restrict(job, disk_full)
            os.write(2, STARTED)
            for number, stream in enumerate((its_in, its_out, its_err)):
                os.dup2(stream, number)
            try:
                os.execvpe(job.command[0], job.command, job.environment)
            except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError) as error:
                os.write(2, f"cannot run {job.command[0]!r}: {error}\n".encode(errors="replace"))
        except BaseException as error:
            os.write(its_faults, ascii(error).encode())
        finally:
            os._exit(127)
    for end in (its_in, its_out, its_err, its_faults):
        os.close(end)
    if fault := os.read(faults, MB):
        sys.exit(f"cannot start the command: {fault.decode()}")
    return pid, stdin, stdout, stderr


class Streams:
    """Feeds the command and collects what it prints, without ever blocking on it."""

    def __init__(self, stdin: int, stdout: int, stderr: int, woken: int, lasting: bool) -> None:
        os.set_blocking(stdin, False)
        self.stdin, self.lasting, self.unsent = stdin, lasting, memoryview(b"")
        self.printed = {stdout: bytearray(), stderr: bytearray()}
        self.reading, self.writing = [0, woken, stdout, stderr], list[int]()

    def begin(self, unsent: bytes) -> None:
        self.unsent, self.writing = memoryview(unsent), [self.stdin]
        self.printed = {stream: bytearray() for stream in self.printed}

    def size(self) -> int:
        return sum(map(len, self.printed.values()))

    def pump(self, patience: float) -> bool:
        """Says whether the command printed anything."""
        before = self.size()
        readable, writable, _ = select.select(self.reading, self.writing, [], patience)
        for stream in readable:
            if stream == 0:
                sys.exit("the caller has gone")
            if not (chunk := os.read(stream, 1 << 16)):
                self.reading.remove(stream)
            elif stream in self.printed:
                self.printed[stream] += chunk
        for stream in writable:
            try:
                self.unsent = self.unsent[os.write(stream, self.unsent) :]
            except BlockingIOError:
                continue
            except BrokenPipeError:
                self.unsent = self.unsent[:0]
            if not self.unsent:
                self.writing.pop()
                if not self.lasting:
                    os.close(stream)
        return self.size() > before


def signal_all(job: Job, pid: int, number: int) -> None:
    """From the first process of a namespace, -1 reaches every other one in it, and none outside."""
    with contextlib.suppress(OSError):
        os.kill(-1 if job.isolated and os.getpid() == 1 else -pid, number)


def watch(job: Job, pid: int, streams: Streams, disk_allowed: float) -> int | str | None:
    """Gives the exit code, the name of the limit that the command passed, or None if it waits for more input."""
    began = next_look = time.monotonic()
    code, done, changes = None, False, os.WNOHANG | (os.WUNTRACED if job.lasting else 0)
    while True:
        printed = streams.pump(0 if done else TICK)
        if streams.size() > job.output_mb * MB:
            return "output"
        if job.isolated and scratch_overfilled(job):
            return "disk"
        if done and not printed:
            return "disk" if disk_used(job.folder) > disk_allowed else code
        while not done and (ended := os.waitpid(-1, changes))[0]:  # orphans are ours to reap too
            if (done := ended[0] == pid) and os.WIFSTOPPED(ended[1]):
                signal_all(job, pid, signal.SIGSTOP)
            elif done:
                code = os.waitstatus_to_exitcode(ended[1])
        now = time.monotonic()
        if now - began > job.timeout * PATIENCE:
            return "time"
        if (
            not done
            and now - began > job.timeout
            and now - began - (seconds_queued(pid) - job.queued) > job.timeout
        ):
            return "time"
        if job.isolated and memory_used() > job.memory_mb * MB:
            return "memory"
        if now >= next_look:
            if disk_used(job.folder) > disk_allowed:
                return "disk"
            next_look = (
                now + TICK + 5 * (time.monotonic() - now)
            )  # a large folder is measured less often


def report(job: Job, ending: int | str | None, streams: Streams) -> None:
    printed = (bytes(each[: job.output_mb * MB]) for each in streams.printed.values())
    sys.stdout.buffer.write(framed((ending, *printed)))
    sys.stdout.buffer.flush()


def main() -> None:
    job = Job()
    vars(job).update(marshal.loads(next_frame()))
    job.scratch = sys.argv[1:]
    # If the machine runs out of memory, the kernel takes the command before the trainer.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    if job.user is not None:
        os.setgroups([])
        os.setgid(job.user)
        os.setuid(job.user)
    unlock(job.folder)
    os.chdir(job.folder)

    # A first process gets from within its namespace only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    unsent, job.timeout = marshal.loads(next_frame())
    used = disk_used(job.folder)
    pid, stdin, stdout, stderr = start(job, disk_full=used >= job.disk_mb * MB)
    try:
        streams = Streams(stdin, stdout, stderr, woken, job.lasting)
        streams.begin(unsent)
        while (
            ending := watch(job, pid, streams, disk_allowed=max(used, job.disk_mb * MB))
        ) is None:
            report(job, ending, streams)
            unsent, job.timeout = marshal.loads(next_frame())
            streams.begin(unsent)
            unlock(job.folder)
            used, job.queued = disk_used(job.folder), seconds_queued(pid)
            signal_all(job, pid, signal.SIGCONT)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    report(job, ending, streams)


if __name__ == "__main__":
    main()
