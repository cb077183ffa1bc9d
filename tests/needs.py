"""What a test does without something that it needs: it skips with its reason, but fails in CI."""

import importlib.util
import os

import pytest

from tests.paths import ROOT


def lacking(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def modules(*names):
    """Call it in a test or a fixture, or at the top of a test file, before the imports that need
    them.
    """
    for name in names:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            lacking(f"needs {name}")


def shared(name):
    """Returns the path of a data set that lies beside the repository."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        lacking(f"needs ../shared/{name}")
    return path
