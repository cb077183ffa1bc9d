"""The processes that graders run in, and how each kind of failure ends one."""

import asyncio
import subprocess
import sys
import time

import psutil
import pytest

from tests.envs.helpers import worker_processes
from tinsmith.core.grader_errors import GraderError
from tinsmith.envs.worker_pool import WorkerPool


def until(condition):
    for _ in range(3000):
        result = condition()
        if result:
            return result
        time.sleep(0.02)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("sleep", TimeoutError, "more than 1 s"),
        ("raise", GraderError, "raised ValueError: broken"),
        ("die", GraderError, "ended with status 3"),
        pytest.param(
            "swell",
            GraderError,
            "MemoryError",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
        ),
    ],
)
def test_a_worker_that_fails_is_replaced(how, error, message):
    timeout = 1 if how == "sleep" else 1000

    async def run():
        workers = WorkerPool("tests.envs.faulty_grader:misbehave", timeout, ("pid",))
        first = await workers.call("pid")
        assert await workers.call("pid") == first
        with pytest.raises(error, match=message):
            await workers.call(how)
        assert not psutil.pid_exists(first)
        second = await workers.call("pid")
        workers.close()
        assert not psutil.pid_exists(second)

    asyncio.run(run())


def test_a_cancelled_call_ends_its_worker(tmp_path):
    async def run():
        workers = WorkerPool("tests.envs.faulty_grader:misbehave", 1000, ("pid",))
        task = asyncio.create_task(workers.call(str(tmp_path / "pid")))
        await asyncio.to_thread(until, (tmp_path / "pid").exists)
        task.cancel()
        await asyncio.wait([task])
        assert not worker_processes()

    asyncio.run(run())


def test_a_worker_dies_with_a_killed_script_that_has_no_main_guard(tmp_path):
    marker = tmp_path / "pid"
    script = tmp_path / "script.py"
    script.write_text(
        f"import asyncio, sys; sys.path[:] = {sys.path!r}; print('ran', flush=True)\n"
        "from tinsmith.envs.worker_pool import WorkerPool\n"
        "asyncio.run(WorkerPool('tests.envs.faulty_grader:misbehave', 20, "
        f"('pid',)).call({str(marker)!r}))\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as main:
        try:
            worker = psutil.Process(int(until(lambda: marker.exists() and marker.read_text())))
        finally:
            main.kill()
        assert main.stdout.read() == "ran\n"

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(gone)
