"""Supervised training never imitates a reply that its row marks as bad."""

import pytest

from tests.data.sample_rows import BRIEF, HI, YO, examples
from tinsmith.core.errors import UserError

GOOD = {"role": "assistant", "content": "good"}
BAD = {"role": "assistant", "content": "bad"}
SKIPPED = {**YO, "weight": 0}


def trained(source, **keys):
    messages = [message for example in examples(source, **keys) for message in example["messages"]]
    return [
        each["content"]
        for each in messages
        if each["role"] == "assistant" and each.get("weight") != 0
    ]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "False"),
        ("kto_tag", 1, 0),
        ("label", "good", "bad"),
        ("rejected", False, True),
        ("label", "WAHR", "FALSCH"),
        ("labels", True, False),
        ("label", "👍", "👎"),
        ("is_negative", False, True),
        ("correctness", "correct", "incorrect"),
    ],
)
def test_a_row_marked_bad_trains_nothing(column, good, bad):
    source_rows = [
        {"prompt": "hi", "completion": "right", column: good},
        {"messages": [HI, YO, HI, YO], column: bad},
    ]
    assert trained(source_rows) == ["right"]


def test_a_label_that_is_a_class_or_the_answer_is_no_mark():
    assert (
        trained([{"prompt": "hi", "completion": "yo", "label": number} for number in range(3)])
        == ["yo"] * 3
    )
    assert trained([{"prompt": "hi", "completion": "Bad", "label": "bad", "verdict": "bad"}]) == [
        "Bad"
    ]
    assert trained([{"prompt": "hi", "label": False}], columns={"answer": "label"}) == ["false"]
    assert trained(
        [{"prompt": "hi", "completion": "yo", "label": False}], columns={"ignore": "label"}
    ) == ["yo"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [HI, YO, HI], "chosen": "good", "rejected": "bad"},
        {"prompt": [HI, YO, HI], "chosen": [GOOD], "rejected": [BAD], "answer": "7"},
        {"prompt": [HI, YO, HI], "chosen": [HI, YO, HI, GOOD], "rejected": [HI, YO, HI, BAD]},
        {"prompt": "hi", "chosen": [HI, YO, HI, GOOD], "rejected": [HI, YO, HI, BAD]},
        {"chosen": [HI, YO, HI, GOOD], "rejected": [HI, YO, HI, BAD]},
        {
            "conversations": [HI, YO, HI],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": BAD,
        },
        {"messages": [HI, YO, HI, BAD], "chosen": "good", "rejected": "bad"},
        {"messages": [HI, YO, HI, GOOD], "rejected_response": "bad"},
        {"messages": [HI, YO, HI], "completion": "good"},
        {"instruction": "hi", "history": [["hi", "yo"]], "chosen": "good", "rejected": "bad"},
        {
            "input": {"messages": [HI, YO, HI]},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_preference_pair_trains_only_the_chosen_reply(save, name, row):
    assert examples(save(name, [{**row, "system": "Be brief."}])) == [
        {"messages": [BRIEF, HI, SKIPPED, HI, GOOD]}
    ]


def test_alpacas_history_is_part_of_the_conversation():
    row = {"instruction": "hi", "input": "", "output": "good"}
    source_rows = [
        {**row, "history": history}
        for history in ([["hi", "yo"]], '[["hi", "yo"]]', [HI, YO], "[]")
    ]
    assert [each["messages"] for each in examples(source_rows)] == [[HI, YO, HI, GOOD]] * 3 + [
        [HI, GOOD]
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"prompt": "hi", "completion": "yo", "label": 0},
            "'label' is 0, which may mark the reply as bad",
        ),
        ({"messages": [HI, YO], "label": "negative"}, "'label' is negative, which may mark"),
        (
            {"messages": [HI, YO], "labels": [True, False]},
            r"'labels' is \[True, False\], which may mark",
        ),
        ({"messages": [HI, YO], "resolved": False}, "'resolved' is False, which may mark"),
        (
            {"messages": [HI, YO], "feedback": "thumbs_down"},
            "'feedback' is 'thumbs_down', which may mark",
        ),
        ({"messages": [HI, YO], "reward": -1.0}, "'reward' is not above 0"),
        ({"messages": [HI, YO], "sample_weight": 0.2}, "'sample_weight' would weight the row"),
        ({"messages": [HI, YO], "loss_mask": [0, 0]}, "'loss_mask' says what to train on"),
        ({"prompt": "hi", "answer": "yo", "thinking": "hm"}, "'thinking' would not be learned"),
        (
            {"chosen": "Human: hi Assistant: yo", "rejected": "Human: hi"},
            "'chosen' has a reply, but no column has",
        ),
        ({"prompt": "hi", "chosen": "", "rejected": "bad"}, "'chosen' is empty"),
        (
            {"messages": [HI, YO], "chosen": "good", "rejected": "bad"},
            "'messages' ends in a reply that is not",
        ),
        (
            {"prompt": "hi", "response_a": "x", "response_b": "y", "chosen": "A"},
            "'response_a' looks like one of",
        ),
    ],
)
def test_feedback_that_cannot_be_honoured_is_refused_by_name(row, cause):
    with pytest.raises(UserError, match=f"row 1 of the list: {cause}"):
        examples([row])


def test_a_column_of_reasoning_is_refused_but_not_one_that_names_the_mode():
    assert trained([{"messages": [HI, YO], "reasoning": mode} for mode in ("on", "off")]) == [
        "yo",
        "yo",
    ]
    with pytest.raises(UserError, match="'Complex_CoT' would not be learned"):
        trained([{"question": "hi", "Complex_CoT": "They greet me.", "answer": "yo"}])


@pytest.mark.parametrize(
    "reply", ['[{"from": "Oslo", "to": "Rome"}]', '[{"role": "cook"}]', '[{"content": "Tin"}]']
)
def test_a_reply_in_json_is_not_taken_for_messages(reply):
    assert trained([{"instruction": "hi", "output": reply}]) == [reply]


def test_a_conversation_in_a_column_of_another_name_is_trained_whole():
    assert trained([{"chat": [HI, YO, HI, GOOD]}], columns={"prompt": "chat"}) == ["yo", "good"]
