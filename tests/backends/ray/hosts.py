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


class Host:
    """It has only loopback, until it is linked to another."""

    def __init__(self, stack, home):
        self._stack = stack
        holder = subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        stack.enter_context(holder)
        holder.stdin.write(b"\n")
        holder.stdin.flush()
        holder.stdout.readline()  # so the namespace exists
        self.pid, self.home = holder.pid, home
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("RAY_")
        }
        self.environment |= {
            "HOME": str(home),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
        }
        self.environment |= {
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        home.mkdir()
        stack.callback(self.kill)
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command, **options):
        done = subprocess.run(
            [*self.prefix, *command],
            env=self.environment,
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *command, **options):
        process = subprocess.Popen(
            [*self.prefix, *command], env=self.environment, text=True, **options
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def link(self, address, other, other_address):
        self.run(
            "ip",
            "link",
            "add",
            "wire",
            "type",
            "veth",
            "peer",
            "name",
            "wire",
            "netns",
            str(other.pid),
        )
        for host, own in ((self, address), (other, other_address)):
            host.run("ip", "address", "add", f"{own}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")

    def processes(self):
        """All that run here. Only this test knows the namespace, so it started each of them."""
        ours, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == ours:
                    found.append(process)
        return found

    def workers(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::TinsmithWorker"):
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def host(home, *programs):
    needs.modules("ray")
    for program in ("unshare", "nsenter", "ip", *programs):
        if not shutil.which(program):
            needs.lacking(f"needs {program}")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        needs.lacking("needs the right to make a network namespace")
    with contextlib.ExitStack() as stack:
        yield Host(stack, home)


def program(name):
    return sys.executable, "-P", "-m", f"tests.backends.ray.{name}"


def until(condition):
    deadline = time.monotonic() + 300  # only so that a failure is not a hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
