"""Puts a real bubblewrap on the PATH, and finds the processes that a sandbox started."""

import os
import sys

import psutil
import pytest

from tests.store.services import find_program


@pytest.fixture
def bwrap(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("bubblewrap needs Linux")
    program = find_program("bwrap", "bubblewrap")
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    return program


def processes_with(mark):
    """Returns the live processes that have `mark` as an argument."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if mark in (process.info["cmdline"] or ())
    ]
