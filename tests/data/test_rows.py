"""Columns get their meaning, for RL and for supervised training."""

import datetime
import decimal
import json

import numpy as np
import pytest

from tests.data.sample_rows import (
    BRIEF,
    HI,
    SKYRL,
    YO,
    examples,
    load_examples,
    load_rows,
    rows,
    tool_chat,
)
from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource


def truth(answer):
    return {"method": "rule", "ground_truth": answer}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_skyrls_format_loads_as_it_is(save, name):
    (row,) = load_rows(DataSource(source=save(name, [SKYRL])))
    assert (row.prompt, row.env_class, row.data_source) == ([BRIEF, HI], "text2sql", "shop")
    assert row.extras == {
        key: value for key, value in SKYRL.items() if key not in ("prompt", "env_class")
    }


def test_skyrls_format_in_a_csv_file_from_pandas(tmp_path):
    import pandas

    pandas.DataFrame([SKYRL]).drop(columns=["db_Id", "answer"]).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert rows(tmp_path / "a.csv") == [
        {key: SKYRL[key] for key in SKYRL.keys() - {"db_Id", "answer"}}
    ]


def test_the_source_overrides_a_row_and_the_file_names_the_rest(save):
    file = save("quiz.v2.jsonl", [SKYRL, {"prompt": "hi"}, {"broken": 1}])
    assert [(row.get("env_class"), row["data_source"]) for row in rows(file, limit=2)] == [
        ("text2sql", "shop"),
        (None, "quiz.v2"),
    ]
    source_rows = rows(file, limit=2, env_class="math", data_source="mine")
    assert [(row["env_class"], row["data_source"]) for row in source_rows] == [("math", "mine")] * 2


def test_the_users_own_columns(save):
    file = save(
        "a.csv", "Quiz\nProblem,Final Value,answer,prompt,System\nhi,007,worked,old,Be brief.\n"
    )
    columns = {"prompt": "Problem", "answer": "Final Value"}
    others = {"data_source": "a", "answer": "worked", "original_prompt": "old"}
    assert rows(file, columns=columns) == [
        {"prompt": [BRIEF, HI], "reward_spec": truth("007"), **others}
    ]
    assert examples(file, columns=columns) == [
        {"messages": [BRIEF, HI, {"role": "assistant", "content": "007"}]}
    ]
    with pytest.raises(UserError, match="line 3: there is no 'final' column"):
        rows(file, columns={"answer": "final"})


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (0, "0"),
        (False, "false"),
        (np.float32(0.1), "0.1"),
        (decimal.Decimal("1.50"), "1.50"),
        (["a", "b"], ["a", "b"]),
    ],
)
def test_typed_answers_become_text(tmp_path, answer, text):
    import pyarrow.parquet

    columns = {"prompt": ["hi"], "answer": [answer], "asked": [datetime.date(2020, 1, 2)]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    expected = {
        "prompt": [HI],
        "data_source": "a",
        "asked": "2020-01-02",
        "reward_spec": truth(text),
    }
    assert rows(tmp_path / "a.parquet") == [expected]


def test_rows_from_python():
    source_rows = [{"prompt": np.array([HI]), "answer": np.int64(7)}]
    assert rows(source_rows) == [
        {"prompt": [HI], "data_source": "default", "answer": 7, "reward_spec": truth("7")}
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [HI, YO], "system": "Be brief.", "tools": None}, [BRIEF, HI, YO]),
        (
            {"messages": [BRIEF, {"role": "User", "content": "hi"}, YO], "system": "Be brief."},
            [BRIEF, HI, YO],
        ),
        ({"messages": json.dumps([HI, YO]), "prompt": "hi"}, [HI, YO]),
        ({"instruction": "hi", "input": "", "output": "yo"}, [HI, YO]),
        (
            {"instruction": "Greet", "input": "Al", "output": "yo"},
            [{"role": "user", "content": "Greet\n\nAl"}, YO],
        ),
        ({"question": "hi", "answer": "yo"}, [HI, YO]),
        ({"prompt": [HI], "completion": [YO]}, [HI, YO]),
        ({"prompt": [HI, YO, HI], "completion": "yo"}, [HI, {**YO, "weight": 0}, HI, YO]),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
            [HI, YO],
        ),
    ],
)
def test_each_form_of_conversation_is_read(row, expected):
    assert examples([row]) == [{"messages": expected}]


@pytest.mark.parametrize(
    ("extra", "output", "columns"),
    [
        ("context", "output", {}),
        ("input", "response", {}),
        ("input", "reply", {"answer": "reply"}),
        ("context", "response", {"prompt": "instruction", "answer": "response"}),
    ],
)
def test_an_instruction_keeps_its_input(extra, output, columns, caplog):
    source_rows = [{"instruction": "Greet", extra: "Al", output: "yo"}]
    assert examples(source_rows, columns=columns) == [
        {"messages": [{"role": "user", "content": "Greet\n\nAl"}, YO]}
    ]
    assert not caplog.messages


def test_a_system_column_joins_messages():
    assert rows([{"prompt": [HI, YO, HI], "system": "Be brief."}])[0]["prompt"] == [
        BRIEF,
        HI,
        YO,
        HI,
    ]
    assert rows([{"question": "hi", "system_prompt": "Be brief."}])[0]["prompt"] == [BRIEF, HI]


def test_a_prompt_that_ends_in_a_reply_is_refused():
    with pytest.raises(UserError, match="row 1 of the list: 'prompt' ends in an assistant message"):
        rows([{"prompt": [HI, YO]}])


def test_a_row_has_one_answer():
    verl = {"prompt": "hi", "reward_model": {"ground_truth": "5"}, "answer": "worked"}
    source_rows = [
        verl,
        {**verl, "reward_spec": truth(0)},
        {**verl, "reward_model": {"style": "rule"}},
        {"prompt": [HI]},
    ]
    assert [row.answer for row in load_rows(DataSource(source=source_rows))] == [
        "5",
        0,
        "worked",
        None,
    ]
    assert (
        load_rows(DataSource.parse({"source": [verl], "columns": {"answer": "answer"}}))[0].answer
        == "worked"
    )


def test_tools_are_schemas_as_a_list_or_as_text():
    tools = tool_chat("f", "a")["tools"]
    source_rows = [
        {"prompt": "hi", "Tools": each} for each in (tools, json.dumps(tools), ["python"], "python")
    ]
    assert [row.tools for row in load_rows(DataSource(source=source_rows))] == [
        tools,
        tools,
        (),
        (),
    ]


def test_token_ids_are_read_from_any_format(save):
    row = {"input_ids": [5, 0, 7], "loss_mask": [0, 1, 1]}
    for file in (
        save("a.parquet", [row]),
        save("a.csv", 'input_ids,loss_mask\n"[5, 0, 7]","[false, true, true]"'),
    ):
        assert examples(file) == [row]
    assert examples([{"input_ids": [5, 0, 7], "labels": [-100, 0, 7]}]) == [row]


@pytest.mark.parametrize(
    ("columns", "ids", "mask"),
    [
        ({"labels": [2, 2, 7, 2], "attention_mask": [1, 1, 1, 0]}, [2, 2, 7, 2], [1, 1, 1, 0]),
        ({"loss_mask": [1, 1, 1, 1], "attention_mask": [0, 1, 1, 1]}, [2, 7, 2], [1, 1, 1]),
        ({"labels": [2, 2, 7, 2], "completion_mask": [0, 0, 1, 1]}, [2, 2, 7, 2], [0, 0, 1, 1]),
        (
            {"assistant_masks": [0, 1, 1, 0], "position_ids": [0, 1, 2, 3]},
            [2, 2, 7, 2],
            [0, 1, 1, 0],
        ),
        ({"labels": [2, 2, 7, 2], "label": False}, [2, 2, 7, 2], [0, 0, 0, 0]),
    ],
)
def test_padding_and_masked_tokens_are_not_trained(columns, ids, mask):
    assert examples([{"input_ids": [2, 2, 7, 2], **columns}]) == [
        {"input_ids": ids, "loss_mask": mask}
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2], "loss_mask": [1]}, "input_ids has 2 entries, but loss_mask has 1"),
        ({"input_ids": [1, 2], "loss_mask": [1, 0.5]}, "loss_mask should be a list of 0s and 1s"),
        ({"input_ids": [-100], "loss_mask": [1]}, "input_ids should be a list of token ids"),
        (
            {"input_ids": [1, 2, 3], "labels": [1, 2, 3], "attention_mask": [1, 0, 1]},
            "attention_mask has a 0 between",
        ),
        (
            {"input_ids": [1, 2, 3], "labels": [1, 2, 3], "position_ids": [0, 1, 0]},
            "position_ids says .* several",
        ),
        (
            {"input_ids": [1], "labels": [1], "pixel_values": [[0.5]]},
            "there are images.* in 'pixel_values'",
        ),
        ({"input_ids": [1]}, "there is no 'loss_mask' or 'labels' column"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "labels should repeat input_ids, unshifted"),
        (
            {"messages": [HI, {"role": "host", "content": "yo"}]},
            "message 2 of 'messages' has the role 'host'",
        ),
        ({"messages": [{"speaker": "human"}]}, "message 1 of 'messages' should be like"),
        ({"messages": [HI, {"role": "assistant"}]}, "message 2 of 'messages' has no content"),
        ({"messages": []}, "'messages' should be a list of messages"),
        (
            {"messages": [BRIEF, HI, YO], "system": "Go on."},
            "'system' differs from the system message",
        ),
        ({"messages": [HI, YO], "tools": "f(a)"}, "'tools' should hold JSON"),
        ({"instruction": "hi", "output": ""}, "'output' is empty"),
        (
            {"instruction": "hi", "output": "yo", "history": [["a"]]},
            "'history' should be a list of pairs",
        ),
        (
            {"prompt": "hi", "response": "yo"},
            "there is no 'completion' or 'answer' column.*columns.answer",
        ),
        ({"text": "hi"}, "there is no 'messages' or .* The columns are: 'text'"),
    ],
)
def test_a_bad_example_is_rejected_with_its_cause(row, message):
    with pytest.raises(UserError, match=f"row 1 of the list: {message}"):
        examples([row])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_arrow_adds_no_nulls_to_tools_or_their_calls(save, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source_rows = [tool_chat("f", "a"), tool_chat("g", "b", default="y")]
    file = save(name, source_rows)
    assert examples(file) == source_rows
    first = load_examples(DataSource(source=file))[0]
    template = "{{ tools | tojson }}{{ messages | tojson }}"
    (rendered,), _ = render_jinja_template(
        [first.messages], tools=first.tools, chat_template=template
    )
    assert ('"a": {"type": "string"}' in rendered, "null" in rendered) == (True, False)
    prompts = save(f"rl-{name}", [{"prompt": "hi", "tools": each["tools"]} for each in source_rows])
    assert [row["tools"] for row in rows(prompts)] == [each["tools"] for each in source_rows]


def test_json_keeps_the_nulls_that_mean_something(save):
    meant = tool_chat("f", "a", default=None)
    meant["messages"][1]["tool_calls"][0]["function"]["arguments"]["a"] = None
    exported = json.loads(json.dumps(meant))
    exported["tools"][0]["function"]["parameters"]["properties"]["b"] = None
    exported["messages"][0]["tool_calls"] = None
    assert examples(save("a.jsonl", [meant, exported])) == [meant, meant]


def test_published_layouts_load_for_rl():
    mathematics = {"problem": "hi", "solution": "So it is 7.", "answer": "7", "level": 2}
    humaneval = {
        "task_id": "H/0",
        "prompt": "hi",
        "entry_point": "f",
        "canonical_solution": "pass",
        "test": "...",
    }
    mbpp = {
        "text": "hi",
        "code": "pass",
        "test_list": ["assert f()"],
        "test_setup_code": "",
        "task_id": 1,
    }
    assert rows([mathematics])[0]["reward_spec"] == truth("7")
    assert [rows([row])[0]["prompt"] for row in (mathematics, humaneval, mbpp)] == [[HI]] * 3
    assert rows([mbpp])[0]["test_list"] == ["assert f()"]
