"""Ray still reads the private names that `internals.py` sets, and they are put back afterwards."""

import importlib
import io
from pathlib import Path

import pytest

from tests import needs
from tinsmith.backends.ray import internals


@pytest.fixture(autouse=True)
def ray():
    needs.modules("ray")
    return importlib.import_module("ray")


@pytest.mark.parametrize(
    ("name", "value", "reader"),
    [
        ("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, "_raylet.so"),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, "_private/worker.py"),
        ("ENABLE_RAY_CLUSTER", False, "_private/services.py"),
    ],
)
def test_ray_has_each_constant_that_the_driver_sets(ray, name, value, reader):
    ray_constants = ray._private.ray_constants
    original = getattr(ray_constants, name)
    with internals.driver_settings(loopback_only=True):
        assert getattr(ray_constants, name) is value
    assert getattr(ray_constants, name) is original
    assert name.encode() in Path(ray.__file__).parent.joinpath(reader).read_bytes()


def test_rays_reports_are_silenced_only_inside_the_block(ray):
    worker = ray._private.worker

    def report():
        output = io.StringIO()
        worker.print_worker_logs({"pid": "raylet", "lines": ["a worker died"]}, output, True)
        return output.getvalue()

    with internals.silence_worker_logs():
        assert report() == ""
    assert "a worker died" in report()


def test_ray_reads_its_token_again_once_it_is_forgotten(ray, monkeypatch):
    loader = ray._raylet.AuthenticationTokenLoader.instance()
    tokens = []
    for token, forget in [("first", True), ("second", False), ("third", True)]:
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        if forget:
            internals.forget_auth_token()
        tokens.append(loader.get_raw_token(ignore_auth_mode=True))
    internals.forget_auth_token()
    assert tokens == ["first", "first", "third"]
