"""Every part of a question reaches the model, or is refused by name."""

import json

import pytest

from tests.data.sample_rows import HI, YO, examples, rows
from tinsmith.core.errors import UserError

SHOWN = "Which?\n\nA. Lead\nB. Zinc"


def prompts_and_answers(source, **keys):
    return [
        (row["prompt"][-1]["content"], row["reward_spec"]["ground_truth"])
        for row in rows(source, **keys)
    ]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["Lead", "Zinc"], "answer": 1},
        {"Options": '["Lead", "Zinc"]', "answer": "1"},
        {"options": ["(A) Lead", "(B) Zinc"], "correct": "B"},
        {"options": "a ) Lead , b ) Zinc", "answer": "B"},
        {"options": {"B": "Zinc", "A": "Lead", "C": None}, "answer_idx": "B"},
        {"choices": {"text": ["Lead", "Zinc"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "A", "text": "Lead"}, {"label": "B", "text": "Zinc"}], "label": 1},
    ],
)
def test_choices_are_lettered_and_an_index_becomes_its_letter(columns):
    source_rows = [{"question": "Which?", **columns}]
    assert prompts_and_answers(source_rows) == [(SHOWN, "B")]
    assert [message["content"] for message in examples(source_rows)[0]["messages"]] == [SHOWN, "B"]


def test_choices_in_columns_of_their_own(save):
    file = save("a.csv", "question,A,B,C,answer\nWhich?,Lead,Zinc,,1\n")
    with pytest.raises(UserError, match=r'columns.choices = \["a", "b", "c"\]'):
        rows(file)
    assert prompts_and_answers(file, columns={"choices": ["A", "B", "C"]}) == [(SHOWN, "B")]


def test_choices_that_the_prompt_has_are_not_shown_twice():
    lettered = {"question": "Which? (A) Lead (B) Zinc", "choices": ["Lead", "Zinc"], "answer": 0}
    own = {
        "prompt": "1. Lead 2. Zinc",
        "choices": ["Lead", "Zinc"],
        "reward_spec": {"ground_truth": "2"},
    }
    assert prompts_and_answers([lettered, own]) == [
        (lettered["question"], "A"),
        (own["prompt"], "2"),
    ]


def test_a_number_among_numbers_is_read_as_the_rest_of_the_file_shows(save):
    def answers(*cells):
        lines = "".join(f'Which?,"[3, 1, 2, 8]",{cell}\n' for cell in cells)
        return [
            answer
            for _, answer in prompts_and_answers(save("a.csv", f"question,choices,answer\n{lines}"))
        ]

    assert answers(3, 0) == ["D", "A"]
    assert answers(3, 8) == ["3", "8"]
    with pytest.raises(
        UserError, match="line 2: the answer 3 may be an index or the text of a choice"
    ):
        answers(3)
    with pytest.raises(
        UserError, match="line 2: the answer 4 is none of the choices, nor an index from 0 to 3"
    ):
        answers(4)
    typed = [{"question": "Which?", "choices": ["3", "1", "2", "8"], "answer": 3}]
    assert prompts_and_answers(typed)[0][1] == "D"


@pytest.mark.parametrize("load", [rows, examples])
@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("Body", "Al has 3.", r'not see the column .Body.*columns.prompt = \["Body", "question"\]'),
        ("passage", "Al has 3.", "not see the column 'passage'"),
        ("context", ["Al has 3.", "How many?"], "not see the column 'context'"),
        ("premises", "Al has 3.", "not see the column 'premises'"),
        ("ctxs", [{"text": "Al has 3."}], "not see the column 'ctxs'"),
        ("distractor1", "two", "put the choices in the prompt"),  # these lack the right one
        ("endings", ["one", "two"], 'columns.choices = "endings"'),
        ("choices", "['one' 'two']", "'choices' should be a list of choices"),
        ("chat_template_kwargs", {"enable_thinking": False}, "would change the chat template"),
        ("images", ["a.png"], "images, audio or video in 'images'"),
        ("file_name", "scans/a.JPG", "images, audio or video in 'file_name'"),
        ("reading_passage", "Al has 3.", "not see the column 'reading_passage'"),
        ("audio_path", "a.wav", "images, audio or video in 'audio_path'"),
        ("scan", {"bytes": b"\x89PNG", "path": None}, "images, audio or video in 'scan'"),
    ],
)
def test_a_column_that_the_model_would_not_see_is_refused_until_it_is_ignored(
    load, column, value, cause
):
    source_rows = [{column: value, "question": "How many?", "answer": "3"}]
    with pytest.raises(
        UserError, match=rf'row 1 of the list: .*{cause}.*columns.ignore = \["{column}"\]'
    ):
        load(source_rows)
    assert (
        next(iter(load(source_rows, columns={"ignore": [column]})[0].values()))[0]["content"]
        == "How many?"
    )


def test_several_columns_make_one_prompt():
    source_rows = [
        {"Body": body, "Question": "How many?", "Answer": 3} for body in ("Al has 3.", "")
    ]
    assert prompts_and_answers(source_rows, columns={"prompt": ["Body", "Question"]}) == [
        ("Al has 3.\n\nHow many?", "3"),
        ("How many?", "3"),
    ]
    with pytest.raises(UserError, match="there is no 'Bdy' column"):
        rows(source_rows, columns={"prompt": ["Bdy", "Question"], "ignore": "Body"})
    with pytest.raises(UserError, match=r"unknown column to ignore 'Bdy'\. Did you mean 'Body'"):
        rows(source_rows, columns={"ignore": "Bdy"})


@pytest.mark.parametrize(
    "columns",
    [
        {"question": "hi", "context": " ", "images": [], "image": None, "choices": []},
        {"text": "### Instruction:\nhi\n\n### Response:\nyo"},
        {
            "id": 1,
            "topic": "greetings",
            "solution": "Say yo.",
            "docker_image": "python",
            "problem": 12,
        },
        {"options": {"timeout": 5}, "a": 3, "b": 4},
        {"options": {"n": 5, "k": 2}, "image": "python:3.11", "file_name": "notes.txt"},
    ],
)
def test_columns_that_are_shown_or_empty_or_no_part_of_the_question_pass(columns):
    source_rows = [{"prompt": "hi", "answer": "yo", **columns}]
    assert (rows(source_rows)[0]["prompt"], examples(source_rows)[0]["messages"]) == (
        [HI],
        [HI, YO],
    )


@pytest.mark.parametrize(
    "encode", [lambda tool: tool, json.dumps, lambda tool: json.dumps(json.dumps([tool]))]
)
def test_a_lone_or_twice_encoded_schema_is_shown_in_rl(encode):
    function = {"name": "f", "parameters": {"type": "object"}}
    (row,) = rows([{"prompt": "hi", "tools": encode(function)}])
    assert row["tools"] == [{"type": "function", "function": function}]


def test_a_letter_beyond_the_choices_is_refused():
    with pytest.raises(
        UserError, match="row 1 of the list: the answer is C, but the choices end at B"
    ):
        rows([{"question": "Which?", "choices": ["Lead", "Zinc"], "answer": "C"}])
    assert (
        prompts_and_answers([{"question": "Which?", "choices": ["C", "N"], "answer": "C"}])[0][1]
        == "C"
    )
