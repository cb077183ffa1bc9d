"""Child processes, and their own children, end when they should."""

import signal
import subprocess
import sys

import psutil
import pytest

from tinsmith.system import processes

# It starts a child in a session of its own, prints that child's pid, and then waits.
PARENT_OF_AN_ESCAPED_CHILD = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, getattr(signal, sys.argv[1]))
print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid, flush=True)
time.sleep(300)
"""
OWNER_OF_A_GROUP = """
import time
from tinsmith.system.processes import process_group
with process_group(["sleep", "300"]) as child:
    print(child.pid, flush=True)
    time.sleep(300)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def read_child(process):
    with process.stdout:
        return psutil.Process(int(process.stdout.readline()))


def assert_exits(process):
    processes.wait_for_exit([process], 60)
    try:
        assert process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return


def test_the_end_of_the_block_kills_even_a_child_that_left_the_group():
    command = python(PARENT_OF_AN_ESCAPED_CHILD, "SIG_DFL")
    with processes.process_group(command, stdout=subprocess.PIPE) as process:
        child = read_child(process)
    assert process.wait() == -signal.SIGKILL
    assert_exits(child)


@pytest.mark.parametrize(
    ("handler", "grace_seconds", "fatal_signal"),
    [("SIG_DFL", 60, signal.SIGTERM), ("SIG_IGN", 0.05, signal.SIGKILL)],
)
def test_stopping_asks_first_and_then_kills_the_tree(handler, grace_seconds, fatal_signal):
    command = python(PARENT_OF_AN_ESCAPED_CHILD, handler)
    process = processes.start_process(command, stdout=subprocess.PIPE)
    child = read_child(process)
    processes.stop_tree(process, grace_seconds)
    assert process.returncode == -fatal_signal
    assert_exits(child)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills the group")
def test_a_group_dies_with_an_owner_that_is_killed():
    with subprocess.Popen(python(OWNER_OF_A_GROUP), stdout=subprocess.PIPE) as owner:
        child = read_child(owner)
        owner.kill()
    assert_exits(child)
