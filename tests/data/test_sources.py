"""The ways to name a source, and data sets through the real `datasets` library, offline."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.data.sample_rows import load_examples, load_rows, tool_chat
from tinsmith.core.errors import UserError
from tinsmith.core.settings import Settings
from tinsmith.data.sft_examples import example_fields
from tinsmith.data.sources import DataSource, Sources

ROW = {"source": "olympiads", "question": "hi", "answer": "007"}


class Config(Settings):
    train: Sources


@pytest.mark.parametrize(
    ("value", "sources"),
    [
        ("a.csv", ["a.csv"]),
        (Path("a.csv"), ["a.csv"]),
        (
            {"source": "org/set:test", "subset": "main", "weight": 2, "columns": {"prompt": "p"}},
            ["org/set:test"],
        ),
        (
            ["a.csv", {"source": Path("b.csv")}, DataSource(source="c.csv"), [ROW]],
            ["a.csv", "b.csv", "c.csv", [ROW]],
        ),
        ([ROW, ROW], [[ROW, ROW]]),
        (
            {"source": "reasoning-gym:countdown", "options": {"size": 5}},
            ["reasoning-gym:countdown"],
        ),
        ([], []),
    ],
)
def test_every_form_validates_again_when_dumped(value, sources):
    config = Config.parse({"train": value})
    assert [each.source for each in config.train] == sources
    assert (
        Config.parse(config.model_dump())
        == Config.model_validate_json(config.model_dump_json())
        == config
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "train.0.source: should be a file, a Hub name"),
        ([ROW, "a.csv"], "row 2 should be a dict"),
        ([{"source": "a.csv", "wieght": 1}], "Did you mean 'weight'"),
        ([{"source": "a.csv", "prompt": "problem", "answer": "solution"}], "unknown key 'prompt'"),
        ([{"source": "a.csv", "weight": 1}, "b.csv"], "train: source 2 has no weight"),
        ({"source": "a.csv", "weight": 0}, "train.0.weight: should be greater than 0"),
        ({"source": "a.csv", "options": {"size": 5}}, "options has no effect"),
        ({"source": "reasoning-gym:countdown", "subset": "a"}, "subset has no effect"),
    ],
)
def test_a_bad_source_is_rejected_with_its_cause(value, message):
    with pytest.raises(UserError, match=message):
        Config.parse({"train": value})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/trian.csv", "no such file. Did you mean 'train.csv'"),
        ("data/train", "no such file. Did you mean 'train.csv'"),
        ("dta/train.csv", "no such file$"),
        ("dta/train.jsnl", "no such file$"),
        ("gsm8k", "no such file. A data set on the Hub is named owner/name"),
        ("data/train.csv:test", "is one file, so it has no split 'test'"),
        ("s3://bucket/a.csv", "a URL cannot be read"),
        ("org/set", r"pip install 'tinsmith\[datasets\]'"),
    ],
)
def test_a_mistyped_file_is_not_sought_on_the_hub(save, tmp_path, monkeypatch, source, message):
    save("data/train.csv", "prompt\nhi\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=message):
        load_rows(DataSource(source=source))


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub.constants

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def answers(source, **keys):
    return [
        row.extras["reward_spec"]["ground_truth"]
        for row in load_rows(DataSource(source=source, **keys))
    ]


@pytest.fixture
def quiz(save, tmp_path):
    """A data set as the Hub lays one out, with two subsets."""
    card = "".join(
        f"- config_name: {subset}\n  data_dir: {subset}\n" for subset in ("easy", "hard")
    )
    save("quiz/README.md", f"---\nconfigs:\n{card}---\n")
    for subset in ("easy", "hard"):
        for split in ("train", "test"):
            save(
                f"quiz/{subset}/{split}.parquet",
                [{**ROW, "answer": f"{subset} {split} {n}"} for n in range(2)],
            )
    return str(tmp_path / "quiz")


def test_a_folders_subsets_and_splits(datasets, quiz):
    assert answers(quiz, subset="easy") == ["easy train 0", "easy train 1"]
    assert answers(f"{quiz}:test[1:]", subset="hard") == ["hard test 1"]
    with pytest.raises(UserError, match=r"\['easy', 'hard'\]. Name one with subset"):
        answers(quiz)
    with pytest.raises(UserError, match='Unknown split "dev"'):
        answers(f"{quiz}:dev", subset="easy")


def test_a_hub_name_from_the_cache(datasets, quiz, tmp_path):
    datasets.load_dataset(quiz, "hard")
    shutil.move(tmp_path / "cache/quiz", tmp_path / "cache/org___quiz")
    first, _ = load_rows(DataSource(source="org/quiz:test", subset="hard"))
    assert (first.origin, first.data_source) == ("org/quiz:test, row 1", "org/quiz")
    assert first.extras["reward_spec"]["ground_truth"] == "hard test 0"
    with pytest.raises(
        UserError, match="org/other: no such file, and the Hub's data set cannot be loaded"
    ):
        answers("org/other")


def test_a_csv_file_on_the_hub_keeps_its_text(datasets, save, tmp_path, monkeypatch):
    save("codes/train.csv", "prompt,answer,zip,count\na,007,00501,3\nb,1.50,12345,4\nc,NA,,5\n")
    save("codes/test.csv", "prompt,answer,zip,count\na,1,1,1\n")
    load = datasets.load_dataset
    with monkeypatch.context() as patch:  # the folder stands in for the Hub's repository
        patch.setattr(
            datasets,
            "load_dataset",
            lambda _, *rest, **keys: load(str(tmp_path / "codes"), *rest, **keys),
        )
        assert answers("org/codes:train[1:]") == ["1.50", "NA"]
    shutil.move(tmp_path / "cache/codes", tmp_path / "cache/org___codes")
    loaded = [
        (row.answer, row.extras["zip"], row.extras["count"])
        for row in load_rows(DataSource(source="org/codes"))
    ]
    assert loaded == [("007", "00501", 3), ("1.50", "12345", 4), ("NA", None, 5)]

    (as_text,) = (tmp_path / "cache/org___codes").glob("default-*")
    shutil.rmtree(as_text)
    with pytest.raises(
        UserError, match="the cache has its CSV cells only as `datasets` guessed them"
    ):
        answers("org/codes")


@pytest.mark.parametrize(
    "value", [["2024-01-02", "2024-01-03 10:00:00"], ["007", "1e5", "1.50", 7, ["x"]]]
)
def test_a_json_file_on_the_hub_keeps_its_text(datasets, save, tmp_path, monkeypatch, value):
    save("codes/train.jsonl", [{"prompt": "a", "answer": answer} for answer in value])
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, *rest, **keys: load(str(tmp_path / "codes"), *rest, **keys),
    )
    assert answers("org/codes") == [str(answer) if answer == 7 else answer for answer in value]


@pytest.mark.parametrize("saved", ["parquet", "folder"])
def test_json_columns_are_decoded_at_any_depth(datasets, tmp_path, saved):
    def stored(row, features):
        dataset = datasets.Dataset.from_list([row], datasets.Features(features))
        path = str(tmp_path / f"{next(iter(row))}.{saved}")
        (dataset.to_parquet if saved == "parquet" else dataset.save_to_disk)(path)
        return DataSource(source=path)

    text = datasets.Value("string")
    any_json = datasets.Json()
    chat = tool_chat("f", "a", default=None)
    chat["messages"][1]["tool_calls"][0]["function"]["arguments"]["b"] = None
    (example,) = load_examples(
        stored(chat, {"messages": datasets.List(any_json), "tools": any_json})
    )
    assert example_fields(example) == chat

    prompt = [{"role": "system", "content": "1.50"}, {"role": "user", "content": '{"a": 1}'}]
    row = {
        "prompt": prompt,
        "tools": chat["tools"],
        "answer": "007",
        "extra_info": {"hint": {"a": [None]}},
    }
    features = {
        "prompt": datasets.List({"role": text, "content": any_json}),
        "tools": datasets.List({"type": text, "function": {"name": text, "parameters": any_json}}),
        "answer": any_json,
        "extra_info": {"hint": any_json},
    }
    (read,) = load_rows(stored(row, features))
    assert [read.prompt, read.tools, read.answer, read.extras["extra_info"]] == list(row.values())


def test_answers_in_a_folder_of_text_files_stay_text(datasets, save, tmp_path):
    save("quiz/train.csv", "prompt,answer\na,007\n")
    save("quiz/test.csv", "prompt,answer\na,1.50\n")
    assert answers(f"{tmp_path}/quiz") + answers(f"{tmp_path}/quiz:test") == ["007", "1.50"]


def test_a_data_set_saved_to_disk(datasets, tmp_path):
    datasets.DatasetDict(test=datasets.Dataset.from_list([ROW])).save_to_disk(tmp_path / "saved")
    assert answers(f"{tmp_path}/saved:test") == answers(f"{tmp_path}/saved/test") == ["007"]
    with pytest.raises(UserError, match=r"unknown split 'train'.* Known: test"):
        answers(f"{tmp_path}/saved")
