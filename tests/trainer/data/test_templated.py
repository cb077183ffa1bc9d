"""Prompts that have already been through a chat template, and rows that are far too long."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

import tinsmith
from tests import tiny
from tests.chat.vocabularies import byte_level
from tests.data.sample_rows import load_examples, load_rows
from tests.rollout.scripted import (
    CHATML,
    ScriptedEnvironments,
    ScriptedEpisode,
    ScriptedSampler,
    make_text_runner,
    segment_texts,
    tokenizer_with,
    user,
)
from tinsmith import UserError
from tinsmith.cli.app import app
from tinsmith.data.sources import DataSource
from tinsmith.trainer.data.loss_masks import tokenise

PROMPT = "<|turn|>user\n2+2?<|over|>\n<|turn|>assistant\n"
AS_IT_IS = 'data.train={source = "rows.jsonl", templated = true}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatml")
    tiny.model().save_pretrained(folder)
    byte_level(CHATML).save_pretrained(folder)
    return folder


@pytest.fixture
def check(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, *arguments):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = ["check", f"model={model}", "data.train=rows.jsonl", *arguments, "--json"]
        output = CliRunner().invoke(app, command, catch_exceptions=False).stdout
        return list(map(json.loads, output.splitlines()))

    return run


@pytest.mark.parametrize(("method", "column"), [("sft", "completion"), ("rl", "answer")])
def test_the_error_names_a_way_that_gives_the_prompt_as_it_is(check, method, column):
    rows = [{"prompt": PROMPT, column: "4"}]
    with pytest.raises(
        UserError, match=r"line 1: the prompt begins with '<\|turn\|>'.*templated = true"
    ):
        check(rows, f"method={method}")
    (line,) = check(rows, f"method={method}", AS_IT_IS)
    assert line["prompt"].removesuffix("4<|over|>") == PROMPT


@pytest.mark.parametrize("completion", ["four", "four<|over|>", "four<|over|>\n"])
def test_a_templated_example_has_the_tokens_of_the_plain_one(completion):
    tokenizer = tokenizer_with(CHATML)

    def tokens(prompt, completion, **options):
        (example,) = load_examples(
            DataSource(source=[{"prompt": prompt, "completion": completion}], **options)
        )
        (segment,) = tokenise(example, tokenizer, train_on="all", variables={})
        return segment.tokens.tolist(), segment.sampled.tolist()

    assert tokens(PROMPT, completion, templated=True) == tokens("2+2?", "four")


def test_the_template_writes_the_later_turns_of_a_templated_prompt():
    (row,) = load_rows(DataSource(source=[{"prompt": PROMPT}], templated=True))
    tokenizer = tokenizer_with(CHATML)
    runner = make_text_runner(
        ScriptedEnvironments(lambda row: ScriptedEpisode(row.prompt, ["2+2?"])), tokenizer
    )
    (trajectory,) = asyncio.run(
        runner.group(row, ScriptedSampler(tokenizer, "a<|over|>"), [0])
    ).trajectories
    assert segment_texts(tokenizer, trajectory.segments) == [
        f"{PROMPT}«a<|over|>»\n{PROMPT}«a<|over|>»"
    ]
    assert trajectory.segments[0].tokens.tolist() == tokenizer.encode(
        f"{PROMPT}a<|over|>\n{PROMPT}a<|over|>"
    )


def test_a_run_trains_a_templated_completion(model, tmp_path):
    source = {"source": [{"prompt": PROMPT, "completion": "z<|over|>"}], "templated": True}
    config = {
        "model": str(model),
        "method": "sft",
        "run_dir": str(tmp_path),
        "batch_size": 1,
        "steps": 1,
    }
    tinsmith.train(config, data={"train": source}, progress=False)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["tokens"] == 2


@pytest.mark.parametrize(
    ("columns", "setting", "complaint"),
    [
        ({"system": "Be brief."}, "seed=0", "have the roles system, user"),
        ({"choices": ["4", "5"]}, "seed=0", "choices cannot be added"),
        ({"tools": [{"name": "f", "parameters": {}}]}, "seed=0", "no tools"),
        ({}, 'environment.config.answer.instruction="Be brief."', "cannot add an instruction"),
        (
            {},
            'agent={name = "harness", command = ["true"]}',
            "harness agent writes its own prompts",
        ),
    ],
    ids=["system", "choices", "tools", "instruction", "agent"],
)
def test_nothing_is_added_to_a_templated_prompt(check, columns, setting, complaint):
    with pytest.raises(UserError, match=complaint):
        check([{"prompt": PROMPT, "answer": "4", **columns}], AS_IT_IS, setting)


@pytest.mark.parametrize("method", ["sft", "rl"])
def test_a_row_far_over_the_context_is_dropped_without_being_tokenized(check, method, encoded):
    lines = check(
        [{"prompt": [user(text)], "answer": "4"} for text in ("word " * 10**6, "hi")],
        f"method={method}",
    )
    assert [line["prompt"].startswith("<|turn|>user\nhi") for line in lines] == [True]
    assert max(encoded) < 10**5
