"""`tinsmith data show`."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.data.readers.test_files import EQUIVALENT_FILES
from tests.data.sample_rows import HI, SKYRL, YO, tool_chat
from tinsmith.cli.app import app
from tinsmith.core.errors import UserError


def show(*arguments):
    return CliRunner().invoke(app, ["data", "show", *arguments], catch_exceptions=False).stdout


def test_the_preview_shows_a_few_rows_and_counts_all(save):
    file = save("a.csv", "prompt,answer\n" + f'"one\ntwo\x1b[2J",{"7" * 5000}\n' * 1200)
    shown = show(file)
    assert shown.startswith(
        f"{file}, line 2\n  [user]       one\n               two\\x1b[2J\n  data_source  a\n"
    )
    assert shown.endswith("1,200 rows for RL, of which the first 3 are shown\n")
    assert len(shown) < 3000
    assert show(file, "--sft", "--limit", "4").count("[assistant]") == 4


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("a.csv", EQUIVALENT_FILES["title.csv"], 4),
        ("a.parquet", [SKYRL] * 5, 5),
        (
            "a.jsonl",
            [{"Question": "a\u2028b", "answer": 1, "system": "Go.", "n": 0.5}, {"prompt": [HI]}],
            2,
        ),
        ("a.parquet", [tool_chat("f", "a"), tool_chat("g", "b")], 2),
        ("a.jsonl", [{"messages": [HI, YO]}, {"instruction": "a", "output": "b"}], 2),
        (
            "a.jsonl",
            [{"question": "a", "choices": ["b", "c"], "answer": 1, "history": [["d", "e"]]}],
            1,
        ),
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


@pytest.mark.parametrize(
    ("content", "flags", "advice"),
    [
        ("note,label\na,b\n", [], "--prompt-column NAME"),
        ("prompt,label\na,b\n", ["--sft"], "--answer-column NAME"),
        (
            "body,question\na b,c\n",
            [],
            "--prompt-column body --prompt-column question.*--ignore-column body",
        ),
        ("prompt\né\n".encode("cp1252"), [], "--encoding NAME"),
        ("prompt\na\n", ["--encoding", "klingon"], "^--encoding: 'klingon'"),
        ([{"messages": [{**HI, "id": 1}, YO]}], [], "--ignore-field id.*--template-field id"),
    ],
)
def test_advice_names_flags_and_not_the_configs_keys(save, content, flags, advice):
    with pytest.raises(UserError, match=advice) as raised:
        show(save("a.csv", content), *flags)
    assert " = " not in str(raised.value)


def test_the_flags_do_what_the_advice_says(save):
    file = save(
        "a.csv", "body,question,image,x,y,answer\nŘ,Which?,a.png,no,yes,1\n".encode("cp1250")
    )
    flags = (
        "--prompt-column body --prompt-column question --choices-column x --choices-column y "
        "--ignore-column image"
    )
    row = json.loads(show(file, "--json", "--encoding", "cp1250", *flags.split()))
    assert (row["prompt"][0]["content"], row["reward_spec"]["ground_truth"]) == (
        "Ř\n\nWhich?\n\nA. no\nB. yes",
        "B",
    )


def test_rows_with_nothing_to_train_on_are_counted_as_a_run_counts_them(save):
    bad = {"prompt": "hi", "completion": "no", "label": False}
    assert "which a run drops: 1" in show(save("a.jsonl", [{"messages": [HI, YO]}, bad]))
    with pytest.raises(UserError, match="no row has a reply to train on"):
        show(save("b.jsonl", [{"messages": [HI]}, bad]))
