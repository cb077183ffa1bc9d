"""`tinsmith data show`."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.data.test_files import SAME
from tests.data.test_rows import HI, SKYRL, YO, calling
from tinsmith.cli.app import app


def show(*arguments):
    return CliRunner().invoke(app, ["data", "show", *arguments], catch_exceptions=False).stdout


def test_the_preview_shows_a_few_rows_and_counts_all(save):
    file = save("a.csv", "prompt,answer\n" + f'"one\ntwo\x1b[2J",{"7" * 5000}\n' * 1200)
    shown = show(file)
    assert shown.startswith(f"{file}, line 2\n  [user]       one\n               two\\x1b[2J\n  data_source  a\n")
    assert shown.endswith("1,200 rows for RL, of which the first 3 are shown\n")
    assert len(shown) < 3000
    assert show(file, "--sft", "--limit", "4").count("[assistant]") == 4


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("a.csv", SAME["title.csv"], 4),
        ("a.parquet", [SKYRL] * 5, 5),
        ("a.jsonl", [{"Question": "a\u2028b", "answer": 1, "system": "Go.", "n": 0.5}, {"prompt": [HI]}], 2),
        ("a.parquet", [calling("f", "a"), calling("g", "b")], 2),
        ("a.jsonl", [{"messages": [HI, YO]}, {"instruction": "a", "output": "b"}], 2),
        ("a.jsonl", [{"input_ids": [1, 2], "loss_mask": [0, 1]}], 1),
    ],
)
def test_json_has_every_row_and_loads_again_as_the_same(save, name, content, count):
    printed = show(save(name, content), "--json")
    assert len([json.loads(line) for line in printed.splitlines()]) == count
    assert show(save("other.jsonl", printed), "--json") == printed


def test_it_imports_nothing_slow_and_prints_only_rows(save):
    file = save("quiz.csv", "Week 3\nProblem,Result\nhi,007\n")
    flags = ["--json", "--prompt-column", "Problem", "--answer-column", "Result"]
    command = [sys.executable, "-X", "importtime", "-m", "tinsmith", "data", "show", file, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    spec = {"method": "rule", "ground_truth": "007"}
    assert json.loads(done.stdout) == {"prompt": [HI], "data_source": "quiz", "reward_spec": spec}
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "pyarrow", "datasets", "reasoning_gym"}
