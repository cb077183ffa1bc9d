"""A source gives its good rows, all of its problems, and the columns that nothing read."""

import hashlib
import json
import re

import pytest

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import MultipleErrors, UserError
from tinsmith.data.loading import read_source
from tinsmith.data.sources import DataSource
from tinsmith.trainer.data.stream import digest_rows


@pytest.mark.parametrize("sft", [False, True])
def test_every_bad_row_is_reported_and_the_good_ones_are_kept(save, sft):
    problems = ErrorCollector()
    loaded = read_source(
        DataSource(source=save("a.csv", "prompt,answer\n,1\na,2\nb,\nc,4\n")),
        sft=sft,
        problems=problems,
    )
    assert [row.origin[-6:] for row in loaded.rows] == ["line 3", "line 5"]
    with pytest.raises(
        MultipleErrors, match=r"(?s)line 2: 'prompt' is empty.*line 4: 'answer' is empty"
    ):
        problems.raise_if_any()


@pytest.mark.parametrize("sft", [False, True])
def test_unread_columns_have_the_users_own_names(sft):
    row = {
        "Question": "hi",
        "Answer": "yo",
        "system": "Be brief.",
        "Topic": "greetings",
        "note": "",
    }
    assert read_source(
        DataSource(source=[row]), sft=sft, problems=ErrorCollector()
    ).unread_columns == ("Topic",)


def test_an_ignored_column_is_not_listed_and_still_reaches_the_environment():
    row = {"prompt": "hi", "context": "for the grader", "topic": "greetings", "answer": "wrong"}
    source = DataSource.parse({"source": [row], "columns": {"ignore": ["context", "answer"]}})
    loaded = read_source(source, sft=False, problems=ErrorCollector())
    assert loaded.unread_columns == ("topic",)
    assert loaded.rows[0].extras == {
        "data_source": "default",
        "context": "for the grader",
        "topic": "greetings",
    }


@pytest.mark.parametrize(
    ("name", "text", "good", "bad"),
    [
        (
            "a.jsonl",
            '{"prompt": "a"}\n{"prompt": "b\noops\n{"prompt": 1, "prompt": 2}\n{"prompt": "c"}',
            [1, 5],
            [2, 3, 4],
        ),
        ("a.json", '[\n{"prompt": "a"},\nnull,\n{"prompt": "c"}]', [2, 4], [3]),
        ("a.csv", 'prompt,answer\na,1\nb\n"c" d,3\ne,4\n', [2, 5], [3, 4]),
    ],
)
def test_reading_goes_on_after_a_bad_line(save, name, text, good, bad):
    problems = ErrorCollector()
    loaded = read_source(DataSource(source=save(name, text)), sft=False, problems=problems)
    assert [int(row.origin.split()[-1]) for row in loaded.rows] == good
    with pytest.raises(UserError) as raised:
        problems.raise_if_any()
    assert [int(line) for line in re.findall(rf"{name}, line (\d+)", str(raised.value))] == bad


def test_rows_that_were_always_read_rightly_keep_the_digest_that_run_folders_store():
    question = {"role": "user", "content": "hi", "weight": 0.0}
    reply = {"role": "assistant", "content": "yo", "loss": True, "thinking": "hm", "name": "Al"}
    messages = [question, reply]
    padded = {"input_ids": [5, 6, 0], "labels": [-100, 6, -100], "attention_mask": [1, 1, 0]}
    loaded = read_source(
        DataSource(source=[{"messages": messages}, padded]), sft=True, problems=ErrorCollector()
    )
    stored = json.dumps([messages, []]) + json.dumps([[5, 6, 0], [0, 1, 0]]) + "\n"
    assert digest_rows([loaded.rows]) == hashlib.sha256(stored.encode()).hexdigest()
