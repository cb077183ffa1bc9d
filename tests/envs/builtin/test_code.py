"""Programs are graded by their tests, in the real sandbox."""

import asyncio
import gzip
import json

import pytest

from tests import needs
from tests.envs.helpers import environments, play, play_all, play_in, row, scores
from tinsmith.core.errors import UserError
from tinsmith.sandbox.base import Ran, SandboxError

pytestmark = pytest.mark.usefixtures("bwrap")


def block(program):
    return f"Here it is.\n```python\n{program}\n```"


def stdio(*cases):
    return json.dumps(
        [{"input": given, "output": output, "testtype": "stdin"} for given, output in cases]
    )


def calls(*cases):
    kind = {"testtype": "functional", "metadata": {"func_name": "solve"}}
    return json.dumps([{"input": given, "output": output, **kind} for given, output in cases])


def assert_scores(tests, right, wrong):
    programs = [*right, *wrong]
    got = scores([(tests, block(program)) for program in programs], env_class="lcb")
    assert dict(zip(programs, got, strict=True)) == {
        program: program in right for program in programs
    }


def test_printed_output_is_compared_by_line_and_by_value():
    right = [
        "a, b = map(int, input().split())\nif __name__ == '__main__':\n    print((a + b) / 2, "
        "'\\n')\n    exit()",
        "print(reduce(add, map(int, os.read(0, os.fstat(0).st_size).split())) / 2)",
    ]
    wrong = [
        "print(1.5)",
        "print(sum(map(int, input().split())) / 2); raise ValueError",
        "print(1.5); print(1.5)",
    ]
    assert_scores(stdio(("1 2\n", "1.50\n"), ("4 4", "4")), right, wrong)


def test_a_function_or_a_method_is_called_with_json():
    right = [
        "class Solution:\n    def solve(self, xs: List[int], s):\n        print('noise')\n"
        "        return xs[0], s"
    ]
    wrong = ["def solve(xs, s): return [str(xs[0]), s]", "def other(xs, s): return [xs[0], s]"]
    assert_scores(calls(('[3, 4]\n"é"', '[3, "é"]')), right, wrong)


def test_asserts_keep_pythons_equality():
    tests = [
        "assert solve(1) == {1: (2.0, {3}), 'b': [b'x', None]}",
        "def check(candidate):\n    assert candidate(1)['b'] == [b'x', None]\n"
        "    assert len(candidate(2)) > 1",
        "check(solve)",
    ]
    program = (
        "def solve(n): return defaultdict(int, {{1: {}, 'b': [b'x', None]}} if n <= {} else {{}})"
    )
    right = [program.format("(2, {3})", 2) + "\nif __name__ == '__main__': input()"]
    assert_scores(tests, right, [program.format("[2, {3}]", 2), program.format("(2, {3})", 1)])


@pytest.mark.parametrize(
    "tests", [calls(("1", "")), "assert solve(1) == ''", "assert not solve(1)"]
)
def test_crashing_or_leaving_early_earns_nothing(tests):
    right = "def solve(x): return ''"
    assert_scores(
        tests,
        [right],
        ["def solve(x): raise ValueError", f"{right}\nsys.exit(0)", f"{right}\nos._exit(0)"],
    )


@pytest.mark.parametrize(
    "tests", [calls(("1", "7")), "assert solve(1) == 7", "assert 7 == solve(1)"]
)
def test_an_object_that_equals_everything_earns_nothing(tests):
    assert_scores(
        tests,
        [],
        ["class Any(int):\n    def __eq__(self, other): return True\ndef solve(x): return Any()"],
    )


@pytest.mark.parametrize(
    "tests",
    [
        '"""Tests."""\ndef test_one():\n    assert solve(1) == 2',
        "assert True\ndef test_one():\n    assert solve(1) > 1\nif __name__ == '__main__':\n"
        "    pytest.main()",
        "['assert solve(1) == 2', \"assert solve(2) == 3\"]",
    ],
)
def test_functions_for_pytest_are_called_and_a_list_may_be_pythons(tests):
    assert_scores(tests, ["def solve(x): return x + 1"], ["pass"])


def test_nothing_passes_if_no_assert_ran():
    assert_scores(
        "for each in solve():\n    assert each > 0",
        ["def solve(): return [1]"],
        ["def solve(): return []"],
    )


def test_leading_zeros_count():
    assert_scores(stdio(("", "0101 2")), ["print('0101', 2.0)"], ["print(101, 2)"])


class RecordingSandbox:
    """Records each request, and pretends that the runner started unless it is "unlucky"."""

    requests = []  # noqa: RUF012

    def __init__(self, limits):
        pass

    async def run(self, command, *, folder, stdin, timeout):
        self.requests.append(f"{command} {stdin}")
        return (
            Ran(127, "", "python: not found")
            if "unlucky" in stdin
            else Ran(0, stdin, "the program starts here\n")
        )


OWN_SANDBOX = {"env_class": "code", "config": {"code": {"sandbox": f"{__name__}:RecordingSandbox"}}}


def test_expected_results_stay_outside_the_sandbox():
    formats = [
        stdio(("tin", "hidden")),
        calls(('"tin"', '"hidden"')),
        "assert solve('tin') == 'hidden'",
    ]
    RecordingSandbox.requests.clear()
    assert scores([(tests, block("pass")) for tests in formats], **OWN_SANDBOX) == [0, 0, 0]
    assert [
        ("hidden" in request) for request in RecordingSandbox.requests if "pass" in request[-400:]
    ] == [False] * 3


def test_a_python_that_does_not_start_is_no_wrong_answer():
    with pytest.raises(SandboxError, match="python: not found"):
        play(row("assert f() == 1"), block("unlucky"), **OWN_SANDBOX)


def test_the_last_block_after_the_thinking_counts():
    one = row(stdio(("", "1")))
    right = block("print(1)")
    wrong = block("print(2)")
    replies = [
        wrong + right,
        right + wrong,
        f"<think>{right}</think>print(1)",
        f"{right}\n```\n1\n```\n```bash\nls\n```",
    ]
    played = play_all([(one, reply) for reply in replies], env_class="code")
    assert [(each.rewards[0], each.metrics["has_code"]) for each in played] == [
        (1, 1),
        (0, 1),
        (0, 0),
        (1, 1),
    ]
    assert "```python" in played[0].episode.prompt[0]["content"]


DOUBLE = "def double(x):\n    return 2 * x"
SCRIPT = f"{DOUBLE}\nprint(double(int(input())))"


# The tests, the reply's code blocks, and the reward.
SEVERAL_BLOCKS = [
    ("assert double(4) == 8", [DOUBLE, "print(double(3))"], 1),
    (
        "assert double(4) == 8",
        [DOUBLE, "from solution import double\ndef main():\n    print(double(3))"],
        1,
    ),
    ("assert double(4) == 8", [SCRIPT], 1),
    ("assert double(4) == 8", [f"{DOUBLE}\nprint(double(your_number))"], 1),
    ("assert double(4) == 8", [f"{DOUBLE}\nassert double(1) == 3"], 1),
    ("assert double(4) == 9", [f"{DOUBLE}\nassert double(1) == 3"], 0),
    ("assert double(4) == 8", [f"{DOUBLE}\nimport unittest\nunittest.main()"], 1),
    ("assert double(4) == 8", [f"{DOUBLE}\n>>> double(3)\n6"], 1),
    ("assert double(4) == 8", [DOUBLE, "def double(x):", "return 2 * x"], 1),
    (
        stdio(("4", "8")),
        ["n = int(input())\nprint(2 * n)", "n = int(input())", "print(2 * n)"],
        1,
    ),
    (
        "assert double(4) == 8",
        ["TWO = 2\ndef mul(x): return TWO * x\nexit()", "def double(x): return mul(x)"],
        1,
    ),
    (
        "assert double(4) == 8\nassert half(4) == 2",
        [DOUBLE, "def half(x): return x / 2", "half(2)"],
        1,
    ),
    ("assert double(4) == 8", [DOUBLE, "def double(x): return x", "print(double(3))"], 0),
    ("assert double(4) == 8", [DOUBLE, "def double(x): return ("], 0),
    (
        calls(("4", "8")),
        ["class Solution:\n    def solve(self, x): return 2 * x", "Solution().solve(1)"],
        1,
    ),
    (
        stdio(("4", "8")),
        [SCRIPT, "print(double(3))", ">>> double(3)\n6", "# Prints (for 3):\n6"],
        1,
    ),
    (stdio(("4", "8")), [DOUBLE, "print(double(int(input())))"], 1),
    (stdio(("4", "8")), ["def main(): print(2 * int(input()))", "main()"], 1),
    (
        stdio(("4", "8")),
        ["import sys\nn = input()\nprint(n)", "print(2 * int(sys.stdin.read()))"],
        1,
    ),
]


def test_the_solution_is_told_from_its_drafts_helpers_and_examples():
    pairs = [(tests, "".join(map(block, blocks))) for tests, blocks, _ in SEVERAL_BLOCKS]
    rewards = scores(pairs, env_class="code")
    misjudged = [
        case for case, reward in zip(SEVERAL_BLOCKS, rewards, strict=True) if reward != case[2]
    ]
    assert misjudged == []


def test_mbpps_set_up_runs_after_the_program_and_its_function_is_named():
    program = "class Box:\n    items = [1, 2]\ndef size(box):\n    return len(box.items)"
    columns = {
        "test_list": ["assert abs(size(box)) == pi // 1.5"],
        "test_imports": ["from math import pi"],
    }
    one = row(None, "Find the size of a box.", test_setup_code="box = Box()", **columns)
    played = play_all(
        [(one, block(program)), (one, program), (one, block(f"{program} + 1"))], env_class="code"
    )
    assert [each.rewards for each in played] == [[1], [1], [0]]
    assert "like this: size(box)\n" in played[0].episode.prompt[0]["content"]


def test_set_up_code_is_not_ignored_beside_other_tests():
    with pytest.raises(UserError, match="set-up code goes only with assert"):
        play(row(stdio(("", "1")), test_setup_code="x = 1"), **OWN_SANDBOX)


@pytest.mark.parametrize(
    ("tests", "program"),
    [
        ({"inputs": ["4\n", ["5"]], "outputs": ["8\n", ["10"]]}, SCRIPT),
        ({"inputs": [[4], [5]], "outputs": [[8], 10], "fn_name": "double"}, DOUBLE),
        ({"inputs": ["4"], "outputs": ["8"], "fn_name": "double"}, DOUBLE),
    ],
)
def test_verls_rows_of_programs_are_run(tests, program):
    one = row(None, data_source="apps", reward_model={"ground_truth": json.dumps(tests)})
    played = play_all([(one, block(program)), (one, block(program.replace("2", "3")))])
    assert [each.rewards for each in played] == [[1], [0]]


@pytest.mark.parametrize(
    ("question", "form"),
    [("Put it in <code></code> tags.", "<code>\n{}\n</code>"), ("Return only the code.", "{}")],
)
def test_a_prompts_own_format_is_left_alone_and_read(question, form):
    played = play(row(stdio(("4", "8")), question), form.format(SCRIPT), env_class="code")
    assert (played.episode.prompt[0]["content"], played.rewards) == (question, [1])


def humaneval():
    with gzip.open(needs.shared("data/humaneval/HumanEval.jsonl.gz")) as lines:
        problems = [json.loads(line) for line in lines]
    return [
        (row(None, each.pop("prompt"), **each), each["canonical_solution"]) for each in problems
    ]


def test_every_reference_solution_of_humaneval_passes():
    async def run(games):
        with environments(env_class="code") as envs:
            await envs.check([one for one, _ in games])
            return await asyncio.gather(*(play_in(envs, *game) for game in games))

    assert [played.rewards[0] for played in asyncio.run(run(humaneval()))] == [1] * 164


def test_a_reply_may_continue_humanevals_prompt_or_write_the_function_again():
    one, body = humaneval()[32]  # its tests use a helper that only the prompt defines
    function = f"def find_zero(xs):\n{body}"
    right = [
        block(body),
        body.strip(),
        block(function),
        function,
        block(one.prompt[0]["content"] + body),
    ]
    wrong = ["    return 0.5", block("pass"), "I cannot.", ""]
    played = play_all([(one, reply) for reply in right + wrong], env_class="code")
    assert [each.rewards[0] for each in played] == [1] * len(right) + [0] * len(wrong)


def test_a_program_that_never_ends_is_wrong():
    reply = block("print(1, flush=True)\nimport time\ntime.sleep(60)")
    played = play(row(stdio(("", "1"))), reply, env_class="code", config={"code": {"timeout": 0.7}})
    assert (played.rewards, played.metrics["over_limit"]) == ([0], 1)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("[]", "should be assert statements"),
        ("print(1)", "no assert statement"),
        ("assert (", "neither JSON nor Python"),
        ("def check(f):\n    assert f() == 1\nprint()", "nothing calls check"),
        ("def test_f(fixture):\n    assert f() == 1", "nothing calls test_f"),
        ("assert f\nclass T(TestCase):\n    def test(self): self.fail()", "nothing calls T"),
        (stdio(("1", "\n")), "a program that does nothing would pass"),
        (calls(("1", "True")), "should be JSON, not 'True'"),
        ('[{"input": "1", "output": "1", "testtype": "functional"}]', "func_name"),
        ('[{"input": "1"}]', "text as its output"),
    ],
)
def test_unusable_tests_are_refused_at_the_start(tests, message):
    with pytest.raises(UserError, match=f"train.csv, line 3: .*{message}"):
        play(row(tests), **OWN_SANDBOX)
