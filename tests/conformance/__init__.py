"""The suites that every backend and every sampler passes.

A test file subclasses one, and gives it a fixture.
"""

import pytest

pytest.register_assert_rewrite("tests.conformance.backend", "tests.conformance.sampler")
