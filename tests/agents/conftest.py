"""Offers the `bwrap` fixture to the tests in this folder."""

from tests.sandbox.helpers import bwrap  # noqa: F401
