"""Supervises a fake vLLM on a real local Ray cluster, which is told that it has three GPUs."""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests import needs
from tests.backends.ray.hosts import until
from tinsmith.backends.ray.connection import connect
from tinsmith.backends.vllm.client import VllmUnreachableError
from tinsmith.backends.vllm.managed.launch_config import LaunchConfig, SupervisionTimeouts
from tinsmith.backends.vllm.managed.servers import start_servers
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement, ModelOptions

QUICK = SupervisionTimeouts(exit=1, poll=0.05)
CPU = [DevicePlacement(None, None)]


def have_exited(*pids):
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@pytest.fixture(scope="module")
def cluster():
    needs.modules("ray")
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 3}')
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            stack.enter_context(connect(None))
        yield


class Harness:
    """Starts managed servers that run `fake_program.py`, and reads that program's log."""

    def __init__(self, folder):
        self.folder = folder
        self.program = folder / "vllm"
        script = Path(__file__).with_name("fake_program.py")
        self.program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{script}" "$@"\n')
        self.program.chmod(0o755)
        (folder / "events").touch()

    @contextlib.contextmanager
    def servers(
        self, replicas=1, trainer_placements=CPU, timeouts=QUICK, lora_base=None, **settings
    ):
        settings = ManagedSettings(
            replicas=replicas, **{"executable": str(self.program), **settings}
        )
        options = ModelOptions(str(self.folder), "cuda" if trainer_placements[0].gpu else "cpu")
        try:
            with start_servers(
                settings, options, trainer_placements, lora_base, timeouts
            ) as servers:
                self.client = servers.create_clients()[0]
                yield servers
        finally:
            assert have_exited(*(pid for start in self.starts for pid in (start.pid, start.child)))

    @property
    def events(self):
        return [
            SimpleNamespace(**json.loads(line))
            for line in (self.folder / "events").read_text().splitlines()
        ]

    @property
    def starts(self):
        return [each for each in self.events if each.event == "start"]

    def assert_replaced_after(self, harm):
        """Calls `harm` with the one replica's start event, and waits for a new server."""
        before = self.starts[-1]
        url = self.client.url
        harm(before)
        until(lambda: self.client.url != url)
        assert httpx.get(f"{self.client.url}/health", trust_env=False).is_success
        assert have_exited(before.pid, before.child)


@pytest.fixture
def harness(cluster, tmp_path):
    return Harness(tmp_path)


def test_a_server_is_replaced_whatever_happens_to_it(harness, caplog):
    with harness.servers(timeouts=SupervisionTimeouts(response=3, exit=1, poll=0.05)) as servers:
        (start,) = harness.starts
        assert harness.client.url == f"http://127.0.0.1:{start.port}"
        assert start.flags["host"] == start.environment["VLLM_HOST_IP"] == "127.0.0.1"
        assert start.environment["VLLM_API_KEY"] == servers._api_key
        assert servers._api_key not in " ".join(psutil.Process(start.pid).cmdline())
        extensions_folder, _, users_path = start.environment["PYTHONPATH"].partition(os.pathsep)
        assert users_path == os.environ.get("PYTHONPATH", "")
        for flag in ("middleware", "worker-extension-cls"):
            assert Path(extensions_folder, start.flags[flag].partition(".")[0] + ".py").is_file()
        assert start.umask == 0o077
        (log,) = {each.path for each in psutil.Process(start.actor).open_files() if each.fd == 2}
        assert os.stat(log).st_mode & 0o077 == 0
        assert "CUDA_VISIBLE_DEVICES" not in start.environment
        for harm, cause in [
            (lambda start: os.kill(start.pid, signal.SIGKILL), "was killed by signal 9"),
            (lambda start: os.kill(start.actor, signal.SIGKILL), "its Ray actor failed"),
            (lambda start: os.kill(start.pid, signal.SIGSTOP), "did not answer"),
            (
                lambda start: (harness.folder / f"fail is_sleeping {start.port}").touch(),
                "with status 500",
            ),
            (lambda start: (harness.folder / f"die {start.port}").touch(), "has lost its engine"),
        ]:
            harness.assert_replaced_after(harm)
            assert cause in caplog.text


def test_failed_restarts_are_tried_again_and_a_stop_does_not_wait_for_one(harness, caplog):
    def crash_twice(start):
        (harness.folder / "crash").touch()
        os.kill(start.pid, signal.SIGKILL)
        until(lambda: caplog.text.count("could not start again") >= 2)
        with pytest.raises(VllmUnreachableError, match="being started again"):
            asyncio.run(harness.client.get("/health"))
        (harness.folder / "crash").unlink()

    with harness.servers():
        harness.assert_replaced_after(crash_twice)
        (harness.folder / "stall").touch()
        starts = harness.starts
        os.kill(starts[-1].pid, signal.SIGKILL)
        until(lambda: len(harness.starts) > len(starts))


def test_nothing_starts_while_the_trainer_has_the_memory(harness, caplog):
    def refuse_to_sleep(start):
        (harness.folder / f"fail sleep?level=1 {start.port}").touch()
        asyncio.run(servers.set_asleep(True))
        assert have_exited(start.pid, start.child)
        time.sleep(10 * QUICK.poll)  # A restart would have made its actor in this time.
        assert servers._supervisors[0]._actor is None
        assert harness.starts[-1] == start
        asyncio.run(servers.set_asleep(False))

    async def sleep_during_a_restart():
        (harness.folder / "stall").touch()
        os.kill(harness.starts[-1].pid, signal.SIGKILL)
        until(lambda: len(harness.starts) == 3)
        sleeping = asyncio.create_task(servers.set_asleep(True))
        assert (await asyncio.wait([sleeping], timeout=0.3))[1]
        (harness.folder / "stall").unlink()
        await sleeping
        await servers.set_asleep(False)

    with harness.servers(colocate=True) as servers:
        harness.assert_replaced_after(refuse_to_sleep)
        asyncio.run(sleep_during_a_restart())
    sleep = "/sleep?level=1"
    assert [each.event for each in harness.events] == [
        "start",
        sleep,
        "start",
        "start",
        sleep,
        "/wake_up",
    ]


def test_a_failed_start_gives_the_cause_and_the_end_of_the_log(harness):
    (harness.folder / "crash").touch()
    with pytest.raises(UserError) as failure, harness.servers():
        pass
    assert re.search(
        r"status 1.*ValueError: the first cause.*line 99.*the last word",
        str(failure.value),
        re.DOTALL,
    )
    assert "line 50" not in str(failure.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executable": "no-such-vllm"}, r"no program 'no-such-vllm'.*pip install '\.\[vllm\]'"),
        ({"lora_base": __file__}, "cannot write to lora_base"),
        ({"timeouts": SupervisionTimeouts(silence=1, exit=1, poll=0.05)}, "wrote nothing for 1 s"),
        (
            {"trainer_placements": [DevicePlacement(None, "0")], "replicas": 3},
            "need 3 GPU.*the trainer has 1 of the 3.*colocate",
        ),
        (
            {"trainer_placements": [DevicePlacement(None, "0")], "replicas": 2, "colocate": True},
            "need 1 GPU.* each.*only the trainer's 1",
        ),
    ],
)
def test_what_cannot_start_is_explained(harness, options, message):
    (harness.folder / "stall").touch()
    with pytest.raises(UserError, match=message), harness.servers(**options):
        pass


def test_replicas_keep_off_the_trainers_gpu_unless_they_are_colocated(harness):
    def gpus(**options):
        before = len(harness.starts)
        with harness.servers(**options):
            return sorted(
                start.environment["CUDA_VISIBLE_DEVICES"] for start in harness.starts[before:]
            )

    assert gpus(replicas=2, trainer_placements=[DevicePlacement(None, "1")]) == ["0", "2"]
    trainer_placements = [DevicePlacement(None, "2"), DevicePlacement(None, "0")]
    assert gpus(
        trainer_placements=trainer_placements,
        colocate=True,
        engine_args={"tensor_parallel_size": 2},
    ) == ["2,0"]
    assert "enable-sleep-mode" in harness.starts[-1].flags


def test_a_node_that_does_not_share_lora_base_is_refused():
    needs.modules("ray")
    from tinsmith.backends.vllm.managed.server_process import VllmProcess

    config = LaunchConfig("true", [], "", "/the/drivers/marker", False, False, 1, "", QUICK)
    with pytest.raises(
        UserError, match=r"cannot see what is written to /the/drivers\. Set lora_base"
    ):
        VllmProcess().start(config, {})


def test_colocated_replicas_never_span_nodes():
    needs.modules("ray")
    from tinsmith.backends.vllm.managed.placement import divide_trainer_gpus

    trainer_placements = [DevicePlacement(node, gpu) for node in "ab" for gpu in "012"]
    assert divide_trainer_gpus(trainer_placements, 2, 2) == [("a", ["0", "1"]), ("b", ["0", "1"])]
    assert divide_trainer_gpus(
        [placement._replace(gpu=None) for placement in trainer_placements], 2, 0
    ) == [
        ("a", []),
        ("b", []),
    ]
    with pytest.raises(UserError, match=r"trainer's 3 \+ 3"):
        divide_trainer_gpus(trainer_placements, 3, 2)
