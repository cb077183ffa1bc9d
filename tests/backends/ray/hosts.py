"""Network namespaces that stand for machines, and the processes that a test starts on them."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import psutil

from tests import needs
from tests.paths import ROOT


class NetworkHost:
    """A network namespace, which has only loopback until it is linked to another."""

    def __init__(self, stack, home):
        self._stack = stack
        holder = subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        stack.enter_context(holder)
        holder.stdin.write(b"\n")
        holder.stdin.flush()
        holder.stdout.readline()  # The echo shows that the namespace exists.
        self.pid = holder.pid
        self.home = home
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("RAY_")
        }
        self.environment |= {
            "HOME": str(home),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "RAY_worker_niceness": "0",  # As in conftest.py.
        }
        home.mkdir()
        stack.callback(self.kill)
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command, **options):
        completed = subprocess.run(
            [*self.prefix, *command],
            env=self.environment,
            capture_output=True,
            text=True,
            **options,
        )
        assert completed.returncode == 0, completed.stdout + completed.stderr
        return completed.stdout

    def start(self, *command, **options):
        process = subprocess.Popen(
            [*self.prefix, *command], env=self.environment, text=True, **options
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def link(self, address, other, other_address):
        """Joins the two hosts with a virtual cable, and gives each end its address."""
        self.run(*f"ip link add wire type veth peer name wire netns {other.pid}".split())
        for host, host_address in ((self, address), (other, other_address)):
            host.run("ip", "address", "add", f"{host_address}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")

    def processes(self):
        """Returns the namespace's processes. Only this test knows it, so it started them all."""
        namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        matches = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if (
                    process.pid != self.pid
                    and os.readlink(f"/proc/{process.pid}/ns/net") == namespace
                ):
                    matches.append(process)
        return matches

    def workers(self):
        """Returns the processes of the Ray actors that train."""
        matches = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::TinsmithWorker"):
                    matches.append(process)
        return matches

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def host(home, *programs):
    """Yields a new host, or skips the test if namespaces or any of `programs` are missing."""
    needs.modules("ray")
    for program in ("unshare", "nsenter", "ip", *programs):
        if not shutil.which(program):
            needs.lacking(f"needs {program}")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        needs.lacking("needs the right to make a network namespace")
    with contextlib.ExitStack() as stack:
        yield NetworkHost(stack, home)


def program(name):
    """Returns the command that runs a module of this folder."""
    return sys.executable, "-P", "-m", f"tests.backends.ray.{name}"


def until(condition):
    deadline = time.monotonic() + 300  # only so that a failure is not a hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
