"""The graders that read a final answer: the default one and GSM8K's."""

import json
import re

import pytest

from tests import needs
from tests.envs.helpers import play, play_all, row, scores
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row


@pytest.fixture(scope="module")
def solutions():
    path = needs.shared("data/gsm8k/test.jsonl")
    return [json.loads(line)["answer"] for line in path.read_text().splitlines()]


def number(solution):
    return solution.rpartition("#### ")[2].replace(",", "")


def altered(solution):
    work, truth = solution.rpartition("#### ")[0], int(number(solution))
    return [f"{work}#### {wrong}" for wrong in (truth + 1, f"{truth}1", f"{truth}.5", -truth or 1)]


def test_every_reference_solution_is_right_and_no_altered_one(solutions):
    right = [(solution, solution) for solution in solutions]
    wrong = [(solution, reply) for solution in solutions for reply in altered(solution)]
    assert scores(right, env_class="gsm8k") == scores(right) == [1] * 1319
    assert set(scores(wrong, env_class="gsm8k")) == {0}
    # The default environment hands these rows to gsm8k, so a few show that it does.
    assert set(scores(wrong[:100])) == {0}


def test_gsm8k_agrees_with_skyrl_gym(solutions):
    needs.modules("skyrl_gym")
    from skyrl_gym.envs.gsm8k.utils import compute_score

    pairs = [
        (number(each), reply)
        for each in solutions
        for reply in (each, altered(each)[0], each.split("####")[0])
    ]
    assert scores(pairs, env_class="gsm8k") == [
        compute_score(reply, truth) for truth, reply in pairs
    ]


@pytest.mark.parametrize(
    ("truth", "reply", "reward"),
    [
        ("42", "#### 42" + " and so on" * 48, 1),
        ("70000", "#### $70,000.", 1),
        ("42", "#### 420", 0),
        (42, "####42.00", 1),
        ("-5", "#### **-$5**", 1),
        ("5", "#### -5", 0),
        ("1", "#### 1/2", 0),
        ("1", "#### 12/5", 0),
        ("123", "#### 1,23", 0),
        ("42", "#### 41\n#### 42", 0),
        ("42", "It is 42.", 0),
        ("42", "#### 1. Find the cost\nIt is 42.\n#### 42", 1),
        ("1", "#### 1. Find the cost", 0),
        ("18", "#### 1: Find cost\n#### 18", 1),
        ("2", "#### 1: Find cost\nSo.\n#### 2: Add", 0),
        ("5", "#### 1. Add\n#### 5. That is the answer", 1),
        ("70000", "#### 70 000", 1),
        ("70000", "#### 70{,}000", 1),
        ("70", "#### 70 000", 0),
        ("70", "#### 70{,}000", 0),
        ("18", "#### 18 + 2 = 20", 0),
        ("18", "#### 18 or 19", 0),
        ("18", "#### **18** dollars (9 eggs at 2 each)\n19 was wrong.", 1),
        ("2", "#### 2 million", 0),
        ("18", "#### $\\boxed{18}$", 1),
        ("18", "#### Final Answer: 18", 1),
        ("18", "#### number 18", 1),
        ("18", "#### 1\ufe0f\u20e3 Count the eggs\n#### Answer:\n9 eggs at 2 each.\n#### 18", 1),
        ("42", "<think>#### 41?</think>#### 42", 1),
        ("42", "<think>#### 42", 0),
        ("42", "#### " + "9" * 10_000, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_gsm8k_reads_the_marked_number(truth, reply, reward):
    assert scores([(truth, reply)], env_class="gsm8k") == [reward]


@pytest.mark.parametrize(
    "replies", [("no idea", "#### 1", "#### 42"), ("#### 1", "#### 2", "what?", "#### 3")]
)
def test_multi_turn_gsm8k_agrees_with_skyrl_gym(replies):
    ours, theirs = (
        play(row(), *replies, env_class=name, max_turns=4)
        for name in ("gsm8k_multi_turn", "skyrl_gym/gsm8k_multi_turn")
    )
    assert ours.rewards == theirs.rewards
    assert ours.rewards[1] == 0.05
    assert [(len(step.observations), step.done) for step in ours.steps] == [(1, False)] * (
        len(replies) - 1
    ) + [(0, True)]


def test_the_format_is_stated_only_where_the_prompt_does_not_state_it():
    def asked(question, **config):
        played = play(row("So 42.\n#### 42", question), config={"answer": config})
        return played.episode.prompt[0]["content"]

    assert re.fullmatch(r"How many\?\n\n.*#### number.*", asked("How many?"))
    assert asked('How many? Put it after "####".') == 'How many? Put it after "####".'
    assert asked("How many?", instruction="") == "How many?"
    assert asked("Combien ? ####", instruction="En français.") == "Combien ? ####\n\nEn français."


def test_an_instruction_joins_a_message_of_parts():
    parts = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "What is it?"}]
    (message,) = play(Row([{"role": "user", "content": parts}], {"answer": "cat"})).episode.prompt
    assert message["content"][:2] == parts
    assert "Answer:" in message["content"][2]["text"]


@pytest.mark.parametrize(
    ("truth", "reply", "reward"),
    [
        ("007", "007", 1),
        ("007", "7", 0),
        ("7", "Answer: 007", 0),
        ("1.10", "Answer: 1.1", 1),
        ("1000", "1,000", 1),
        ("1,000", "Answer: $1000.00!", 1),
        ("-0.5", "Answer: \u2212.50", 1),
        (1e-05, "0.00001", 1),
        ("$5", "£5", 0),
        ("123", "1,23", 0),
        ("01234", "1,234", 0),
        ("1.2.0", "1.2", 0),
        ("12345678901234567890123456789012", "12345678901234567890123456789013", 0),
        ("Paris", "Answer: Paris!", 1),
        ("Paris", "Answer: **Paris**! I hope that helps.", 1),
        ("Paris", "Answer: Paris?", 0),
        ("Paris", "\\boxed{Rome} or \\boxed{Paris}", 0),
        ("5", "$x = \\boxed{4}$ or $x = \\boxed{5}$", 0),
        ("5", "$x = \\boxed{4}$ and $y = \\boxed{5}$", 1),
        ("5", "\\[\n\\boxed{4}\n\\]\nor\n\\[\n\\boxed{5}\n\\]", 0),
        ("5", "\\boxed{5}\n\n**Answer:** There are 5 apples.", 1),
        ("5", "\\boxed{5}\n\n**Answer:** There are 50 apples.", 0),
        ("5", "\\boxed{5}, which is in \\boxed{} as asked.", 1),
        ("1000", "Answer\uff1a1\u202f000", 1),
        ("Paris", '"Answer: Paris".', 1),
        ("Paris", "It is on the Seine.\n### Final Answer\nParis", 1),
        ("Paris", "Answer: Paris. Or maybe Rome.", 0),
        ("Paris", "Answer: Paris. Actually, it is Rome.", 0),
        ("5!", "Answer: 5", 0),
        ("5!", "Answer: 5!", 1),
        ("B", "B. Paris", 1),
        ("B", "Answer: B. Paris or C. Rome", 0),
        ("Paris", "Let me think.\nAnswer: paris.\nI hope that helps!", 1),
        ("Paris", "**Answer:** Paris", 1),
        ("Paris", "**Answer**: **Paris**.", 1),
        ("Paris", "**Answer: Paris**", 1),
        ("Paris", 'The answer is "Paris".', 1),
        ("Paris", "The answer is \\boxed{\\text{Paris}}", 1),
        ("Paris", "Answer: Paris\nThis answer is well known.", 1),
        ("Paris", "<think>Answer: Rome</think> <answer> Paris </answer>", 1),
        ("Paris", "Answer: Paris\n#### Why\nIt is the capital.", 1),
        ("Paris", "The capital.\n#### Paris\n", 1),
        ("Paris", "Answer: Paris\n\n#### Explanation", 1),
        ("Paris", "The answer is Paris. Hope this helps!", 1),
        ("Paris", "Final Answer: The final answer is Paris.", 1),
        ("St. Kitts and Nevis", "The answer is St. Kitts and Nevis.", 1),
        ("5", "Answer:\n\\[\n5\n\\]", 1),
        ("5", "Answer: $$5$$ or $$6$$", 0),
        ("42", "$$\\boxed{42}$$\n\nLet me double check the answer: yes it works.", 1),
        ("42", "\\boxed{41}, but my final answer: 42", 1),
        ("B", "Answer: (B)", 1),
        ("1, 2", "Answer: (1, 2)", 0),
        ("O'Neil", "Answer: \u201cO\u2019Neil\u201d", 1),
        ("18.0", "Answer: 18", 1),
        ("Paris", "Answer: Paris or Rome", 0),
        ("Paris", "Answer: Paris\nAnswer: Rome", 0),
        ("Paris", "It is not Paris", 0),
        ("Paris", "\\boxed{Paris", 0),
        ("Paris", "", 0),
        ("C", "Answer: C++", 0),
        ("5", "Answer: -5", 0),
        ("5", "Answer: .5", 0),
        ("*", "**Answer:** *", 1),
        ("two\nlines", "Answer: two\nlines", 1),
        ("Answer: B", "Answer: B", 1),
        (0, "Answer: 0", 1),
        (["NYC", "New York"], "Answer:\nnew  york", 1),
    ],
)
def test_the_default_grader_compares_text(truth, reply, reward):
    assert scores([(truth, reply)]) == [reward]


CAPITALS = "Which is in France?\nA. Rome\nB. Paris\nC. Oslo\nD. Both A and C"
PICKS = [
    "B",
    "b",
    "(B)",
    "B)",
    "B.",
    "[B]",
    "B. Paris",
    "(B) Paris",
    "B: Paris",
    "B - Paris",
    "B (Paris)",
    "Option B",
    "**B. Paris**",
    "Answer: B",
    "Answer: **B) Paris**",
    "The correct option is B.",
    "\\boxed{\\text{(B) Paris}}",
    "Paris",
    "Answer: Paris",
    "Answer: Paris (B)",
    "B. Paris\n\nA city on the Seine.",
    "<answer>B. Paris</answer>",
    "Answer: B. Options A and C are wrong.",
    "A. Rome is in Italy.\nB. Paris is in France.\nAnswer: B",
    "The answer is B because it is on the Seine.",
    "The answer is B as Rome is in Italy.",
    "Answer: B Paris",
]
HEDGES = [
    "A",
    "Rome",
    "B or C",
    "B, C",
    "B/C",
    "BC",
    "(B) or (C)",
    "B. Paris or Rome",
    "B. Rome",
    "Not B",
    "B. Paris\nC. Oslo",
    "Answer: B. Paris or C. Oslo",
    "Answer: B. Or maybe C.",
    "Answer: B. It could also be C",
    "Answer: B, C",
    "Answer:\nB. Paris\nC. Oslo",
    "\\boxed{C} or \\boxed{B}",
    "Answer: B\nor C",
    "Answer: Rome (B)",
    "Answer: B, C, D because all fit",
    "B) is wrong. It is C.",
    "Answer: B. No wait, C because it is north",
    "",
    "<think>It is B",
]


@pytest.mark.parametrize("truth", ["B", "Paris"])
def test_a_choice_is_picked_in_any_usual_way_but_not_by_hedging(truth):
    played = play_all([(row(truth, CAPITALS), reply) for reply in PICKS + HEDGES])
    assert [
        reply for reply, each in zip(PICKS + HEDGES, played, strict=True) if each.rewards == [1]
    ] == PICKS


def test_a_choice_may_name_other_letters():
    assert play(row("D", CAPITALS), "Answer: D. Both A and C").rewards == [1]


def test_a_list_in_a_cell_is_one_answer_and_that_is_said(caplog):
    assert scores([("['a', 'b']", "Answer: a"), ("['a', 'b']", "['a', 'b']"), ("[1, 2]", "1")]) == [
        0,
        1,
        0,
    ]
    (warning,) = caplog.messages
    assert re.match(
        r"train.csv, line 3: the answer \['a', 'b'\] is one text.*2 of 3 rows.*JSON Lines", warning
    )


@pytest.mark.parametrize(
    ("name", "truth", "cause"),
    [
        ("answer", None, "no answer.*columns.answer"),
        ("answer", " ", "no answer"),
        ("answer", {"a": 1}, "should be text"),
        ("answer", float("nan"), "no answer"),
        ("gsm8k", "Paris", "should be a number"),
        ("math", [], "should be text"),
    ],
)
def test_a_row_that_cannot_be_graded_is_refused_by_its_origin(name, truth, cause):
    with pytest.raises(UserError, match=f"train.csv, line 3: .*{cause}"):
        play_all([(row(),), (row(truth),)], env_class=name)
