"""Connecting to Ray, and reserving resources on its cluster."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests import needs
from tests.backends.ray import hosts
from tinsmith.backends.ray.actors import launch_on_ray
from tinsmith.backends.ray.connection import connect
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions


def test_a_local_cluster_is_shared_takes_no_signal_and_ends_with_a_program_that_is_killed(tmp_path):
    # Ray's workers look in the working folder first, so this makes Tinsmith seem not installed.
    (tmp_path / "tinsmith.py").write_text("raise ImportError('not here')")
    with hosts.host(tmp_path / "home") as host, open(tmp_path / "log", "w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        program = host.start(
            *hosts.program("local_cluster_program"), cwd=tmp_path, start_new_session=True, **pipes
        )
        line = program.stdout.readline()
        assert (tmp_path / "log").read_text() == ""
        observations = json.loads(line)
        assert observations["shared"]
        assert observations["home"] == str(host.home)
        assert "AuthenticationError" in observations["another token"]
        assert os.stat(observations["folder"]).st_mode & 0o077 == 0
        assert (
            "1 worker(s) need 1 GPU(s), but this machine has 0 GPU(s)" in observations["too small"]
        )
        assert "cannot also join 127.0.0.1:1" in observations["elsewhere"]
        assert (
            "the worker on 127.0.0.1 cannot import it (not here)" in observations["not installed"]
        )
        assert observations["after a signal"] == 1
        assert len(host.processes()) > 3
        program.kill()
        hosts.until(lambda: not host.processes())
        assert not os.path.exists(observations["folder"])
        assert not list(host.home.iterdir())


@pytest.mark.parametrize("address", ["127.0.0.1", "ray://127.0.0.1:10001", "127.0.0.1:port"])
def test_an_address_of_another_form_is_refused(address):
    needs.modules("ray")
    with pytest.raises(UserError, match="should be HOST:PORT"), connect(address):
        pass


def test_an_address_where_nothing_listens_is_refused_at_once():
    needs.modules("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            pytest.raises(UserError, match="no Ray cluster answers"),
            connect(f"127.0.0.1:{closed.getsockname()[1]}"),
        ):
            pass


def test_a_missing_ray_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match=r"pip install '\.\[ray\]'"), connect(None):
        pass


def test_one_gpu_cannot_be_named():
    with (
        pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"),
        launch_on_ray(ModelOptions("", "cuda:1"), 1),
    ):
        pass
