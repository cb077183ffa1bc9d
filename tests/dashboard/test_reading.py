"""Run folders as the dashboard reads them: live, resumed, damaged, and from an earlier release."""

import json
import os
import shutil

import pytest
from fastapi.testclient import TestClient

from tests.dashboard.run_folders import RELEASED, open_run_folder
from tinsmith import UserError, train
from tinsmith.dashboard.app import create_app
from tinsmith.dashboard.runs import RunIndex
from tinsmith.dashboard.trajectories import read_step


def client(*folders, key=None):
    return TestClient(
        create_app(RunIndex(folders), key), base_url="http://127.0.0.1/dashboard/data"
    )


def reader(folder):
    """Returns a function that gets a data route of the only run in the folder."""
    http = client(folder)
    (run,) = http.get("/runs").json()
    return lambda path="", **query: http.get(f"/runs/{run['id']}{path}", params=query).json()


def test_a_folder_of_the_first_release_opens_whole():
    read = reader(RELEASED)
    curves = read()
    assert (curves["problems"], curves["settings"]["rollout"]["n_samples_per_prompt"]) == ([], 2)
    for log, table in curves["tables"].items():
        rows = list(map(json.loads, (RELEASED / f"{log}.jsonl").read_text().splitlines()))
        assert table == {name: [row[name] for row in rows] for name in rows[0]}
    assert read("/trajectories") == {"metrics": [1, 2], "eval": [0, 2]}
    lines = list(
        map(json.loads, (RELEASED / "trajectories/step-000002.jsonl").read_bytes().splitlines())
    )
    (listed,) = read("/trajectories/metrics/2")["groups"]
    assert listed == {
        "row": 1,
        "prompt": "Say something 1",
        "rewards": [line["reward"] for line in lines],
    }
    group = read("/trajectories/metrics/2/1")
    for line, attempt in zip(lines, group["attempts"], strict=True):
        messages = group["prompt"] + attempt["messages"]
        assert [each["text"] for each in messages] == [each["content"] for each in line["messages"]]
        assert [each["turn"]["reward"] for each in messages[1::2]] == [
            turn["reward"] for turn in line["turns"]
        ]
        assert attempt["trained"]


def test_a_run_in_epochs_has_a_length_and_is_over_at_its_last_step(model_folder, tmp_path):
    rows = [{"input_ids": [1, 2, last], "loss_mask": [0, 1, 1]} for last in (3, 4, 5)]
    config = {
        "model": str(model_folder),
        "method": "sft",
        "epochs": 2,
        "batch_size": 3,
        "data": {"train": rows},
    }
    train(config, run_dir=str(tmp_path / "run"), progress=False)
    (run,) = client(tmp_path).get("/runs").json()
    assert (run["step"], run["steps"], run["live"]) == (2, 2, False)


def test_only_the_metrics_that_are_asked_for_are_sent_and_all_are_named():
    read = reader(RELEASED)
    few = read(only=["reward/mean", "loss"])
    assert few["tables"] == {
        "metrics": {"step": [1, 2], "reward/mean": [0.5, 0.25]},
        "eval": {"step": [0, 2]},
    }
    assert few["names"] == [
        name for table in read()["tables"].values() for name in table if name != "step"
    ]


def test_a_live_run_sends_only_its_new_rows_and_a_resumed_one_all_again(tmp_path):
    with open_run_folder(tmp_path) as folder:
        folder.log("metrics", {"step": 1, "loss": 3})
        read = reader(tmp_path)
        cursor = read()["cursor"]
        with (tmp_path / "metrics.jsonl").open("a", buffering=1) as file:
            print(
                '{"step": 2, "loss": NaN, "new": 1}\n{"step": 3, "lo', end="", file=file, flush=True
            )
            half = read(cursor=cursor)
            print('ss": 1}', file=file)
    assert (half["whole"], half["problems"]) == (False, [])
    assert half["tables"]["metrics"] == {"step": [2], "loss": [None], "new": [1]}
    rest = read(cursor=half["cursor"])
    assert rest["tables"]["metrics"] == {"step": [3], "loss": [1], "new": [None]}
    with open_run_folder(tmp_path) as folder:  # with no checkpoint, so from the start
        for step in range(1, 9):
            folder.log("metrics", {"step": step, "loss": 7})
    again = read(cursor=rest["cursor"])
    assert (again["whole"], again["tables"]["metrics"]) == (
        True,
        {"step": [*range(1, 9)], "loss": [7] * 8},
    )


@pytest.mark.parametrize(
    ("name", "change", "steps", "words"),
    [
        (
            "metrics.jsonl",
            lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n").rstrip(),
            [1, 2],
            None,
        ),
        ("metrics.jsonl", lambda text: text[:-20], [1], "metrics.jsonl: one line is left out"),
        (
            "metrics.jsonl",
            lambda text: b'\0\0\n[]\n{"step": "x"}\n{"step": NaN}\n' + text,
            [1, 2],
            "(1, 2, 3, 4)",
        ),
        ("metrics.jsonl", lambda text: text.decode().encode("utf-16"), None, "UTF-8"),
        ("config.toml", lambda text: text + b"= [", [1, 2], "config.toml cannot be read"),
        ("run.json", lambda text: text[:9], [1, 2], "run.json is damaged"),
        ("run.json", lambda text: b'{"format_version": 9, "id": ""}', [1, 2], "format version 9"),
    ],
)
def test_damage_is_named_and_the_rest_is_shown(tmp_path, name, change, steps, words):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    os.utime(tmp_path / "metrics.jsonl", (0, 0))
    curves = reader(tmp_path)()
    assert curves["tables"]["metrics"].get("step") == steps
    assert [words in each for each in curves["problems"]] == ([True] if words else [])


def test_lost_turns_damaged_lines_and_lone_surrogates_do_not_hide_a_group(tmp_path):
    turns = [{"pieces": ["lost", "<end>"]}, {"pieces": ["b", "<end>"]}]
    messages = [
        {"role": "assistant", "content": "shot"},
        {"role": "user", "content": [{"text": "\ud83d"}]},
    ]
    messages.append({"role": "assistant", "content": "<think>b"})
    with open_run_folder(tmp_path) as folder:
        lines = [
            {"row": 0, "reward": 1, "messages": messages, "turns": turns},
            {"row": 0, "messages": 5},
        ]
        folder.log("metrics", {"step": 1}, lines)
    read = reader(tmp_path)
    assert "(2)" in read("/trajectories/metrics/1")["problems"][0]
    group = read("/trajectories/metrics/1/0")
    assert [each["text"] for each in group["prompt"]] == ["shot", "?"]
    kept, lost = (each["turn"] for each in group["attempts"][0]["messages"])
    assert (kept["number"], kept["opening"], lost["number"]) == (2, "<think>", 1)
    assert "step-000002.jsonl cannot be read" in read("/trajectories/metrics/2")["detail"]


@pytest.mark.parametrize(
    ("reply", "pieces", "stop", "opening"),
    [
        ("hahaha", ["ha", "ha", "ha"], "length", ""),
        ("<think>hahaha", ["ha", "ha", "ha"], "length", "<think>"),
        ("<think>a", ["a"], "length", "<think>"),
        ("<think>", ["<end>"], "stop", "<think>"),
        ("a\ufffd", ["a", "", "\ufffd<end>"], "stop", ""),  # it ended within a character
    ],
)
def test_a_reply_is_shown_once_and_as_it_was_written(tmp_path, reply, pieces, stop, opening):
    line = {
        "row": 0,
        "messages": [{"role": "assistant", "content": reply}],
        "turns": [{"pieces": pieces, "stop": stop}],
    }
    with open_run_folder(tmp_path) as folder:
        folder.log("metrics", {"step": 1}, [line])
    group = reader(tmp_path)("/trajectories/metrics/1/0")
    (message,) = group["prompt"] + group["attempts"][0]["messages"]
    assert (message["role"], message["turn"]["opening"]) == ("assistant", opening)


def test_runs_are_found_once_each_and_as_they_appear(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        RunIndex([tmp_path / "missing"])
    for name in ("a/x", "b/x"):
        shutil.copytree(RELEASED, tmp_path / name)
    http = client(tmp_path / "a", tmp_path / "b", tmp_path / "b" / "x")
    shutil.copytree(RELEASED, tmp_path / "b" / "later")
    assert [run["name"] for run in http.get("/runs").json()] == ["a/x", "b/later", "b/x"]


def test_data_is_for_this_machines_own_pages_or_for_the_key():
    foreign = [{}, {"Host": "rebound.example"}, {"Origin": "http://other.example"}]
    assert [client(RELEASED).get("/runs", headers=each).status_code for each in foreign] == [
        200,
        403,
        403,
    ]
    keyed = client(RELEASED, key="tml-right")
    keys = ["tml-right", "tml-local", ""]
    assert [keyed.get("/runs", headers={"X-Api-Key": each}).status_code for each in keys] == [
        200,
        401,
        401,
    ]
    assert keyed.get("http://127.0.0.1/dashboard/files/..%2Fapp.py").status_code == 404


@pytest.mark.parametrize(
    ("valid", "broken"),
    [
        ('<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>', "<tool_call>f</tool_call>"),
        ("<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value>", "<tool_call>f<arg_key>x"),
        ('[TOOL_CALLS]f[ARGS]{"x": 1}', "[TOOL_CALLS]f[ARGS]{"),
        ('<|channel|>commentary to=functions.f<|message|>{"x": 1}', " to=f<|channel|>a<|message|>"),
    ],
)
def test_a_groups_calls_are_read_in_the_format_of_its_valid_ones(tmp_path, valid, broken):
    attempts = [
        {"row": 0, "messages": [{"role": "assistant", "content": text}]} for text in (broken, valid)
    ]
    file = tmp_path / "step.jsonl"
    file.write_text("\n".join(map(json.dumps, attempts)))
    first, second = (each["messages"][0]["calls"] for each in read_step(file).group(0)["attempts"])
    assert [(call["kind"], call["text"]) for call in first] == [("malformed", broken)]
    assert second == [{"name": "f", "arguments": {"x": 1}}]
