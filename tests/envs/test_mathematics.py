"""The math graders, and the processes that they run in."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.envs.playing import environments, play_all, play_in, row, scores
from tinsmith.core.grader_errors import GraderError
from tinsmith.envs.worker_pool import WorkerPool

CASES = [
    ("1/3", r"\boxed{\frac{1}{3}}", 1),
    ("1/3", r"\boxed{\frac{1}{4}}", 0),
    ("1/3", r"So the answer is $\dfrac13$ of it.", 1),
    ("42", "Final Answer: The final answer is $42$. I hope it is correct.", 1),
    ("25", "**Answer:** **025**", 1),
    ("0.5", r"\frac{1}{2}", 1),
    ("(x+1)^2", r"\boxed{x^2 + 2x + 1}", 1),
    ("(1,2]", r"\boxed{[1,2]}", 0),
    (r"Halve it to get $\boxed{2\sqrt{2}}$.", r"\boxed{\sqrt{8}}", 1),
    ("Add them.\n#### 1,000", "Answer: 1000 apples.", 1),
    (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
    (2.5e-05, r"\boxed{0.000025}", 1),
    ("2", r"\boxed{2}, or rather \boxed{3}", 0),
    ("2", "Answer: $2$ or $3$", 0),
    ("2", "First we take 2", 0),
    ("2", r"\boxed{\frac{}}", 0),
    ("2", "", 0),
    ("0.5", "The final answer is:\n$$\n\\frac{1}{2}\n$$", 1),
    ("5", "The answer is 5, since 2 + 3 = 5.", 1),
    ("5", "Answer: 5 million", 0),
    ("5", "Answer: 5 squared", 0),
    ("5", r"\boxed{5 \text{ million}}", 0),
    ("5", "Answer: 5 meters squared", 1),
    ("east", r"\boxed{seat}", 0),
    ("east", r"\boxed{\text{East}}", 1),
    ("ABC", r"\boxed{CAB}", 0),
    ("xy", r"\boxed{yx}", 1),
    ("0.0000001", r"\boxed{0.0000004}", 0),
    ("10^{-7}", r"\boxed{0.0}", 0),
    ("10^{-7}", r"\boxed{0.0000001}", 1),
    ("1/3", r"\boxed{0.333333}", 1),
    (r"\infty", r"\boxed{+\infty}", 1),
    (
        r"\begin{pmatrix} 0.5 \\ 2i \end{pmatrix}",
        r"\boxed{\begin{pmatrix} 1/2 \\ 2i \end{pmatrix}}",
        1,
    ),
]


def graders():
    return [
        child
        for child in psutil.Process().children()
        if "tinsmith.envs.worker_pool" in child.cmdline()
    ]


def until(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.02)
    pytest.fail("it never happened")


def test_math_is_graded_by_value_and_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        rewards = pool.submit(scores, [case[:2] for case in CASES], env_class="math").result()
    assert [(*case[:2], reward) for case, reward in zip(CASES, rewards, strict=True)] == CASES
    assert not graders()


def test_aime_agrees_with_skyrl_gym():
    replies = [
        "Answer: 540",
        "So:\nAnswer: $540$",
        r"Answer: \boxed{540}",
        "Answer: 54",
        "Answer: 1\nAnswer: 540",
        "Hm",
    ]
    games = [(row(None, reward_model={"ground_truth": "540"}), reply) for reply in replies]
    ours, theirs = (
        [each.rewards for each in play_all(games, env_class=name)]
        for name in ("aime", "skyrl_gym/aime")
    )
    assert ours == theirs == [[1], [1], [1], [-1], [1], [-1]]


def test_an_exploding_answer_times_out_and_is_not_scored():
    async def run():
        with environments(env_class="math", config={"math": {"timeout": 0.5}}) as envs:
            with pytest.raises(TimeoutError, match=r"more than 0\.5 s"):
                await play_in(envs, row(), r"\boxed{9^{9^{9^{9}}}}")
            assert not graders()

    asyncio.run(run())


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
    async def run():
        workers = WorkerPool("tests.envs.misbehaving:misbehave", 1, ("pid",))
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
        workers = WorkerPool("tests.envs.misbehaving:misbehave", 1000, ("pid",))
        task = asyncio.create_task(workers.call(str(tmp_path / "pid")))
        await asyncio.to_thread(until, (tmp_path / "pid").exists)
        task.cancel()
        await asyncio.wait([task])
        assert not graders()

    asyncio.run(run())


def test_a_worker_dies_with_a_killed_script_that_has_no_main_guard(tmp_path):
    marker, script = tmp_path / "pid", tmp_path / "script.py"
    script.write_text(
        f"import asyncio, sys; sys.path[:] = {sys.path!r}; print('ran', flush=True)\n"
        "from tinsmith.envs.worker_pool import Workers\n"
        "asyncio.run(Workers('tests.envs.misbehaving:misbehave', 20, "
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
