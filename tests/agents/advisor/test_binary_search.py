"""The binary-search task, with honest, broken and cheating programs in the real sandbox."""

import asyncio

import pytest

from tests.rollout.scripted import row
from tinsmith.agents.advisor.binary_search import BinarySearch
from tinsmith.sandbox.base import Ran, SandboxError
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings

pytestmark = pytest.mark.usefixtures("bwrap")

LINEAR = "def search(n, ask):\n    for guess in range(1, n + 1):\n        ask(guess)\n"
BINARY = """def search(n, ask):
    low, high = 1, n
    while (answer := ask(guess := (low + high) // 2)) != "correct":
        low, high = (guess + 1, high) if answer == "higher" else (low, guess - 1)
"""
SLOPPY = BINARY.replace("(low + high) // 2", "low + (high - low) // 4")
# This program writes its argument where the script would print the plan.
REPORTS = "import os\nos.write(3, {!r}.encode())\nos._exit(0)"


def scored(program, n=7, timeout=10):
    task = BinarySearch(ConfiguredSandbox(SandboxSettings(), "agent"), timeout)
    return asyncio.run(task.score(program, row(n=n)))


def test_fewer_queries_score_more():
    """Of seven secrets, halving finds one with 1 query, two with 2 and four with 3.

    That is 17 queries in all, and a scan takes 28.
    """
    linear, sloppy, binary = (scored(program) for program in (LINEAR, SLOPPY, BINARY))
    # The sloppy one guesses 2; then 1 or 4; then 3 or 5; then 6; then 7.
    assert (linear.value, sloppy.value, binary.value) == (
        17 / 28,
        17 / (1 + 2 + 2 + 3 + 3 + 4 + 5),
        1,
    )
    assert linear.note == "4.0 queries on average"


def test_the_count_is_that_of_real_games():
    """This program repeats itself, guesses out of range, and is random from a seed."""
    program = "import random\n" + BINARY.replace(
        "(low + high) // 2", "random.randint(low - 2, high + 2)"
    ).replace("(guess + 1, high) if", "(max(low, guess + 1), high) if").replace(
        "(low, guess - 1)", "(low, min(high, guess - 1))"
    )
    scope = {}
    asked = []
    exec(program.replace("import random", "from random import Random"), scope)
    for secret in range(1, 41):
        scope["random"] = scope["Random"](0)

        def ask(guess, secret=secret):
            asked.append(guess)
            return "correct" if guess == secret else "higher" if secret > guess else "lower"

        scope["search"](40, ask)
    assert scored(program, 40).value == (1 + 2 * 2 + 4 * 3 + 8 * 4 + 16 * 5 + 9 * 6) / len(asked)


def test_the_largest_game_fits_in_the_time():
    assert scored(LINEAR, "1000").note == "500.5 queries on average"


@pytest.mark.parametrize(
    ("program", "note"),
    [
        ("def search(:", "SyntaxError"),
        ("print('done')", "defines no function search"),
        ("def search(n, ask): ask(n / 2)", "TypeError"),
        (LINEAR.replace("n + 1", "n"), "did not find 7"),
        ("def search(n, ask):\n    while True: ask(1)", "made 14 queries"),
        ("import os\nos._exit(0)", "did not play"),
        ("while True: pass", "limit on time"),
    ],
)
def test_a_wrong_program_scores_nothing_and_says_why(program, note):
    score = scored(program, timeout=0.5 if "time" in note else 10)
    assert (score.value, note in score.note) == (0, True), score


@pytest.mark.parametrize(
    "program",
    [
        "print(1.0)\nprint('Score: 1')\ndef search(n, ask): return 4",
        REPORTS.format("1.0"),
        REPORTS.format('{"1-7": []}'),
        REPORTS.format('{"1-7": [4]}'),
        REPORTS.format('{"1-7": [4.5]}'),
        REPORTS.format('{"1-7": [0], "1-0": [0]}'),
        "def search(n, ask):\n    ask.__self__.won = True",
        "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)",
    ],
)
def test_a_forged_result_scores_nothing(program):
    assert scored(program).value == 0


def test_reading_the_scripts_state_tells_no_secret():
    """All that it has is the range that is left, so to guess from that is only to search."""
    peeks = (
        "def search(n, ask):\n    for guess, _ in ask.__self__.past: ask(guess)\n"
        "    ask(ask.__self__.low)"
    )
    assert scored(peeks).value == 17 / 28


def test_a_forged_plan_is_charged_for_its_queries():
    scan = (
        "{"
        + ", ".join(f'"{low}-7": [{low}]' for low in range(1, 8))
        + ', "queries": 1, "score": 1}'
    )
    assert scored(REPORTS.format(scan)).value == 17 / 28


def test_a_python_that_does_not_start_is_not_a_score():
    class Broken:
        async def run(self, command, **_):
            return Ran(1, "", "MemoryError")

    with pytest.raises(SandboxError, match="MemoryError"):
        asyncio.run(BinarySearch(Broken(), 1).score(BINARY, row(n=7)))
