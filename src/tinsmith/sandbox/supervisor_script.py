"""The script that runs one command under limits, and reports how it ended.

Its standard input brings a `Job`, and then the command's input with a time limit. Its standard
output takes a report of the outcome and the command's output. Each message is one frame. The
script kills a running command and exits if more input arrives, which asks it to stop, or if its
input closes, as when the trainer is killed.

A persistent command stops itself when it has dealt with an input. That is reported as an outcome
of None, and the command stays frozen, with all that it started, until the next input.

The arguments are the mount points of the tmpfs file systems that the command may fill, each up to
the limit on disk.

The script starts once for each command, without site-packages, so it imports only the quick parts
of the standard library.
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
HEADER_BYTES = 8  # A frame begins with the length of its body.
MIN_FILE_BYTES = 4096  # Every file counts for this much, so that empty ones are not free.
POLL_SECONDS = 0.02  # between checks of memory and disk
# Waits for a core do not count towards the time limit, but wall time is capped at this multiple.
MAX_WALL_TIME_FACTOR = 5
CLONE_NEWUSER = 0x10000000
STARTED = b"\0started\0"  # goes to this script's standard error just before the command runs


class Job:
    """A command and its limits. This is no dataclass, because that module is slow to import."""

    command: list[str]
    environment: dict[str, str]
    folder: str
    persistent: bool  # whether the command takes several inputs
    isolated: bool  # whether this is the first process of a PID namespace, which its exit ends
    user_id: int | None  # the user that root becomes
    memory_mb: int
    processes: int
    output_mb: int
    disk_mb: int

    # The first frame brings the fields above, and `main` sets those below.
    tmpfs_mounts: list[str]
    timeout: float  # seconds for the current input
    queued_before: float = 0  # seconds that the command waited for a core before that input


def encode_frame(message: "tuple[object, ...] | dict[str, object]") -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(HEADER_BYTES) + body


def read_frame() -> bytes:
    """Returns the body of the next frame on standard input."""
    size = int.from_bytes(read_exactly(HEADER_BYTES))
    return read_exactly(size)


def read_exactly(size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        chunk = os.read(0, min(MB, size - len(received)))
        if not chunk:
            sys.exit("the request was cut short")
        received += chunk
    return bytes(received)


def disk_used(folder: str) -> float:
    """Returns the bytes in a folder, or infinity if it cannot be measured."""
    used = 0
    pending = [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        used += max(MIN_FILE_BYTES, entry.stat(follow_symlinks=False).st_size)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return float("inf")
    return used


def is_tmpfs_overfilled(job: Job) -> bool:
    """Returns whether any tmpfs is over the limit on disk.

    The kernel's count takes no time to read, and includes files that are open but deleted.
    """
    for mount in job.tmpfs_mounts:
        stats = os.statvfs(mount)
        if (stats.f_blocks - stats.f_bfree) * stats.f_frsize > job.disk_mb * MB:
            return True
    return False


def restore_owner_access(folder: str) -> None:
    """Gives the folder's owner back the rights that the last command may have taken away."""
    with contextlib.suppress(OSError):
        mode = os.stat(folder).st_mode
        if mode & 0o700 != 0o700:
            os.chmod(folder, mode | 0o700)


def memory_used() -> int:
    """Returns the bytes that this PID namespace's other processes use, without mapped files."""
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
    """Returns how long the process has waited for a core, or 0 if the system does not say."""
    try:
        with open(f"/proc/{pid}/schedstat", "rb") as counts:
            return int(counts.read().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0


def apply_limits(job: Job, disk_full: bool) -> None:
    """Restricts the forked process that is about to become the command."""
    os.setsid()
    # In a full folder a command can still read and delete.
    max_file_bytes = 0 if disk_full else job.disk_mb * MB
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: max_file_bytes}
    if sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = job.memory_mb * MB
    if job.isolated:
        # In a user namespace of its own, RLIMIT_NPROC counts this command alone, and the supervisor
        # cannot be traced. No user is mapped into the namespace, so it grants nothing after `exec`,
        # and no further one can be made.
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER):
            raise OSError(f"cannot make a user namespace: {os.strerror(ctypes.get_errno())}")
        limits[resource.RLIMIT_NPROC] = job.processes
    for kind, wanted in limits.items():
        hard_limit = resource.getrlimit(kind)[1]
        limit = wanted if hard_limit == resource.RLIM_INFINITY else min(wanted, hard_limit)
        resource.setrlimit(kind, (limit, limit))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)


class Streams:
    """Our ends of a command's pipes, which are written and read without ever blocking on it.

    `wakeup` becomes readable when a child changes state, and so ends a wait early.
    """

    def __init__(self, stdin: int, stdout: int, stderr: int, wakeup: int, persistent: bool) -> None:
        os.set_blocking(stdin, False)
        self.stdin = stdin
        self.persistent = persistent
        self.unsent = memoryview(b"")
        self.output = {stdout: bytearray(), stderr: bytearray()}
        self.reading = [0, wakeup, stdout, stderr]
        self.writing: list[int] = []

    def begin_input(self, data: bytes) -> None:
        """Queues the next input, and forgets the output of the last."""
        self.unsent = memoryview(data)
        self.writing = [self.stdin]
        self.output = {stream: bytearray() for stream in self.output}

    def output_size(self) -> int:
        return sum(map(len, self.output.values()))

    def transfer(self, timeout: float) -> bool:
        """Moves what is ready within `timeout` seconds. Returns whether there was new output."""
        size_before = self.output_size()
        readable, writable, _ = select.select(self.reading, self.writing, [], timeout)
        for stream in readable:
            self._read(stream)
        if writable:
            self._write()
        return self.output_size() > size_before

    def _read(self, stream: int) -> None:
        if stream == 0:  # The script's own input has closed, or has a request to stop.
            sys.exit("the caller has gone")
        chunk = os.read(stream, 1 << 16)
        if not chunk:
            self.reading.remove(stream)
        elif stream in self.output:
            self.output[stream] += chunk

    def _write(self) -> None:
        try:
            written = os.write(self.stdin, self.unsent)
        except BlockingIOError:
            return
        except BrokenPipeError:  # The command has closed its input, so the rest is dropped.
            written = len(self.unsent)
        self.unsent = self.unsent[written:]
        if not self.unsent:
            self.writing.pop()
            if not self.persistent:
                os.close(self.stdin)


def start_command(job: Job, wakeup: int, disk_full: bool) -> tuple[int, Streams]:
    """Forks the command, and returns its process id and its streams."""
    child_stdin, stdin = os.pipe()
    stdout, child_stdout = os.pipe()
    stderr, child_stderr = os.pipe()
    # This pipe closes on `exec`. Before that, it carries any fault of the set-up.
    setup_errors, child_setup_errors = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            apply_limits(job, disk_full)
            os.write(2, STARTED)
            for number, stream in enumerate((child_stdin, child_stdout, child_stderr)):
                os.dup2(stream, number)
            exec_command(job)
        except BaseException as error:
            os.write(child_setup_errors, ascii(error).encode())
        finally:
            os._exit(127)
    for child_end in (child_stdin, child_stdout, child_stderr, child_setup_errors):
        os.close(child_end)
    setup_error = os.read(setup_errors, MB)
    if setup_error:
        sys.exit(f"cannot start the command: {setup_error.decode()}")
    return pid, Streams(stdin, stdout, stderr, wakeup, job.persistent)


def exec_command(job: Job) -> None:
    """Becomes the command. A program that cannot run is the command's fault, as in a shell."""
    try:
        os.execvpe(job.command[0], job.command, job.environment)
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError) as error:
        os.write(2, f"cannot run {job.command[0]!r}: {error}\n".encode(errors="replace"))


def signal_all(job: Job, pid: int, signal_number: int) -> None:
    """Signals the command and all that it started."""
    # From the first process of a namespace, -1 reaches every other one in it, and none outside.
    target = -1 if job.isolated and os.getpid() == 1 else -pid
    with contextlib.suppress(OSError):
        os.kill(target, signal_number)


def reap_children(job: Job, pid: int) -> int | None:
    """Reaps ended children, orphans too. Returns the command's wait status once it has one."""
    options = os.WNOHANG | (os.WUNTRACED if job.persistent else 0)
    while True:
        child, status = os.waitpid(-1, options)
        if child == 0:
            return None
        if child == pid:
            return status


def is_out_of_time(job: Job, pid: int, elapsed: float) -> bool:
    """Returns whether the command has had its time, not counting its waits for a core."""
    if elapsed <= job.timeout:
        return False
    queued = seconds_queued(pid) - job.queued_before
    return elapsed - queued > job.timeout


def watch(job: Job, pid: int, streams: Streams, disk_allowed: float) -> int | str | None:
    """Watches the command deal with one input. Its folder may hold `disk_allowed` bytes.

    Returns its exit code, the name of the limit that it exceeded, or None if it waits for more.
    """
    started = next_disk_check = time.monotonic()
    exit_code = None
    done = False  # The command has exited or stopped, but may have output still to be read.
    while True:
        has_new_output = streams.transfer(0 if done else POLL_SECONDS)
        if streams.output_size() > job.output_mb * MB:
            return "output"
        if job.isolated and is_tmpfs_overfilled(job):
            return "disk"
        if done and not has_new_output:
            return "disk" if disk_used(job.folder) > disk_allowed else exit_code

        status = None if done else reap_children(job, pid)
        if status is not None:
            done = True
            if os.WIFSTOPPED(status):
                signal_all(job, pid, signal.SIGSTOP)
            else:
                exit_code = os.waitstatus_to_exitcode(status)

        now = time.monotonic()
        if now - started > job.timeout * MAX_WALL_TIME_FACTOR:
            return "time"
        if not done and is_out_of_time(job, pid, now - started):
            return "time"
        if job.isolated and memory_used() > job.memory_mb * MB:
            return "memory"
        if now >= next_disk_check:
            if disk_used(job.folder) > disk_allowed:
                return "disk"
            # A large folder is slow to measure, and so is measured less often.
            next_disk_check = now + POLL_SECONDS + 5 * (time.monotonic() - now)


def send_report(job: Job, outcome: int | str | None, streams: Streams) -> None:
    stdout, stderr = (bytes(data[: job.output_mb * MB]) for data in streams.output.values())
    sys.stdout.buffer.write(encode_frame((outcome, stdout, stderr)))
    sys.stdout.buffer.flush()


def enter_folder_as_user(job: Job) -> None:
    """Gives up root, if the job asks for that, and enters the working folder."""
    if job.user_id is not None:
        os.setgroups([])
        os.setgid(job.user_id)
        os.setuid(job.user_id)
    restore_owner_access(job.folder)
    os.chdir(job.folder)


def set_up_signals() -> int:
    """Returns a file descriptor that becomes readable when a child changes state."""
    # A namespace's first process gets from within only the signals that it handles. With no handler
    # for SIGINT, the command cannot interrupt it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    wakeup, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return wakeup


def main() -> None:
    """Reads the job, starts its command, and reports on each input."""
    job = Job()
    vars(job).update(marshal.loads(read_frame()))
    job.tmpfs_mounts = sys.argv[1:]
    # If the machine runs out of memory, the kernel kills the command before the trainer.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    enter_folder_as_user(job)
    wakeup = set_up_signals()

    data, job.timeout = marshal.loads(read_frame())
    disk_limit = job.disk_mb * MB
    used = disk_used(job.folder)
    pid, streams = start_command(job, wakeup, disk_full=used >= disk_limit)
    try:
        while True:
            streams.begin_input(data)
            outcome = watch(job, pid, streams, disk_allowed=max(used, disk_limit))
            if outcome is not None:
                break
            send_report(job, outcome, streams)
            data, job.timeout = marshal.loads(read_frame())
            restore_owner_access(job.folder)
            used = disk_used(job.folder)
            job.queued_before = seconds_queued(pid)
            signal_all(job, pid, signal.SIGCONT)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    send_report(job, outcome, streams)


if __name__ == "__main__":
    main()
