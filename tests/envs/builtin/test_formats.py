"""What a grader reads of a reply: the part after its reasoning, in the prompt's own format."""

import dataclasses
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import needs
from tests.envs.helpers import play, play_all, row, scores
from tinsmith.core.rows import Row


def row_with_system(system, truth="18", question="How many?"):
    return Row(
        [{"role": "system", "content": system}, {"role": "user", "content": question}],
        {"answer": truth},
    )


def rendered_reply(template, reasoning, answer):
    """Returns what a model of this family writes, up to the end of its answer."""
    needs.modules("trl")
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (
        Path(find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja"
    ).read_text()
    question = [{"role": "user", "content": "How many?"}]
    reply = {
        "role": "assistant",
        "content": answer,
        "thinking": reasoning,
        "reasoning_content": reasoning,
    }
    variables = {"chat_template": source, "enable_thinking": True, "bos_token": "", "eos_token": ""}
    (prompt,), _ = render_jinja_template([question], add_generation_prompt=True, **variables)
    (whole,), _ = render_jinja_template([[*question, reply]], **variables)
    assert reasoning in whole
    return whole[len(prompt) : whole.rindex(answer) + len(answer)]


@pytest.mark.parametrize(
    "template", ["gptoss", "gemma4_v10", "mistral_medium_3_5", "inkling", "muse_glimmer", "qwen3"]
)
@pytest.mark.parametrize(
    ("name", "form"), [("gsm8k", "#### {}"), ("answer", "{}"), ("answer", "The answer is {}")]
)
def test_only_what_follows_the_reasoning_is_graded(template, name, form):
    reply = rendered_reply(template, "Perhaps \\boxed{17}\n#### 17\nNo.", form.format(18))
    cut_short = reply.partition("No.")[0]
    assert scores([("18", reply), ("17", reply), ("17", cut_short)], env_class=name) == [1, 0, 0]


def test_reasoning_that_quotes_another_familys_marker_has_not_ended():
    assert scores([("18", "<|channel|>analysis<|message|>They write </think> Answer: 18")]) == [0]


@pytest.mark.parametrize("settings", [{}, {"env_class": "gsm8k"}, {"env_class": "answer"}])
@pytest.mark.parametrize(
    ("system", "form"),
    [
        (
            "Reply as <reasoning>...</reasoning><answer>...</answer>",
            "<reasoning>9 * 2</reasoning>\n<answer>\n{}\n</answer>",
        ),
        ("Put your result in \\boxed{}.", "So $\\boxed{{{}}}$."),
        ('End with "Answer: N".', "9 * 2\n**Answer:** {}"),
        ('Finish with "The answer is N".', "The answer is {}."),
        ("Give your solution between <SOLUTION></SOLUTION>", "<SOLUTION>{}</SOLUTION>"),
        ("Use <final_answer> tags.", "<final_answer>{}</final_answer>"),
        ('Reply in JSON: {"steps": ..., "answer": ...}', '{{"steps": "9 * 2", "answer": {}}}'),
        ("Reply in JSON with the keys steps and answer.", '{{"steps": "9 * 2", "answer": {}}}'),
        ("Use <sum>...</sum><number>...</number>", "<sum>9 * 2</sum><number>{}</number>"),
        ("Reply with only the number.", "{}"),
        ("Just the number, please.", "{}"),
        ("Give the result as a number, with no explanation.", "{}"),
        ("Put your final answer in a box.", "\\boxed{{{}}}"),
        ("Put it in answer tags.", "<answer>{}</answer>"),
        ("Use [ANSWER] and [/ANSWER].", "9 * 2 [ANSWER]{}[/ANSWER]"),
        ("Place the number between <num> and </num>.", "9 * 2 <num>{}</num>"),
        (
            "Use <|begin_of_solution|> and <|end_of_solution|>.",
            "<|begin_of_solution|>{}<|end_of_solution|>",
        ),
        ("End with 'Result: N'.", "9 * 2\n**Result:** {}"),
        ("Format:\nSTEPS: <your steps>\nFINAL: <number>", "STEPS: 9 * 2\nFINAL: {}"),
        ("Put it after ####.", "#### {}"),
    ],
)
def test_a_prompts_own_format_is_left_alone_and_read(system, form, settings):
    example = row_with_system(system, "18" if settings else "9 * 2 = 18\n#### 18")
    right, wrong = play_all([(example, form.format(18)), (example, form.format(180))], **settings)
    assert right.episode.prompt == example.prompt
    assert (right.rewards, wrong.rewards) == ([1], [0])


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("<answer>$1,200.00</answer>", 1),
        ("<answer>She earns 1200 dollars.</answer>", 1),
        ("<answer>\\boxed{\\$1{,}200 \\text{ a week}}</answer>", 1),
        ("<answer>600 * 2 = 1200</answer>", 1),
        ("<answer>1200 * 2 = 2400</answer>", 0),
        ("#### 1200", 1),
        ("#### 1200\n<answer>1100</answer>", 0),
        ("<answer>1200 or 1100</answer>", 0),
        ("<answer>1200\n1100</answer>", 0),
        ("<answer>not 1200</answer>", 0),
        ("<answer>1200\\pi</answer>", 0),
        ("<answer>1200", 0),
        ("It is 1200.", 0),
    ],
)
def test_gsm8k_reads_one_number_between_the_tags(reply, reward):
    assert play(
        row_with_system("Use <answer> tags.", "1200"), reply, env_class="gsm8k"
    ).rewards == [reward]


@pytest.mark.parametrize(
    "question",
    [
        "Question: How many?\nAnswer:",
        "If the answer is odd, halve it.",
        "What does <code>f(2)</code> give?",
    ],
)
def test_a_question_that_only_looks_like_a_format_is_told_one(question):
    assert "####" in play(row("18", question), env_class="gsm8k").episode.prompt[0]["content"]


def test_another_try_is_not_told_another_format():
    played = play(
        row_with_system("Use <answer> tags."),
        "<answer>1</answer>",
        "<answer>18</answer>",
        env_class="gsm8k_multi_turn",
    )
    assert "####" not in played.steps[0].observations[0]["content"]
    assert played.rewards == [0.04, 1]


def test_search_reads_a_prompts_own_format(tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"text": "Paris is in France."}\n')
    settings = {
        "env_class": "search",
        "config": {"search": {"corpus_path": str(tmp_path / "corpus.jsonl")}},
    }
    played = play(
        row_with_system("Put it in \\boxed{}.", "Paris"),
        "<search>France</search>",
        "\\boxed{Paris}",
        **settings,
    )
    assert "<answer>" not in str(played.episode.prompt)
    assert played.rewards == [0, 1]


@pytest.mark.parametrize(
    ("system", "reply"),
    [
        ("Put the query in a ```sql block.", "```sql\nSELECT a\nFROM t\n```"),
        ("Use <answer> tags.", "<answer>SELECT a FROM t</answer>"),
        ("Return only the SQL query.", "SELECT a FROM t"),
    ],
)
def test_text2sql_reads_a_prompts_own_format(tmp_path, system, reply):
    (tmp_path / "shop.sql").write_text("CREATE TABLE t (a); INSERT INTO t VALUES (1);")
    settings = {
        "env_class": "text2sql",
        "config": {"text2sql": {"db_path": str(tmp_path / "shop.sql")}},
    }
    played = play(row_with_system(system, "SELECT 1"), reply, **settings)
    assert "<solution>" not in str(played.episode.prompt)
    assert played.rewards == [1]


def verl_row(source, truth):
    return row(
        None,
        "Put it after #### or in \\boxed{}.",
        data_source=source,
        reward_model={"ground_truth": truth},
    )


def test_verls_data_sources_choose_their_graders():
    games = [
        (verl_row("openai/gsm8k", "18"), "#### 18 eggs"),
        (verl_row("openai/gsm8k", "18"), "\\boxed{18}"),
        (verl_row("lighteval/MATH", "0.5"), "\\boxed{\\dfrac{1}{2}}"),
        (verl_row("aime2025", "025"), "\\boxed{25}"),
        (verl_row("math_dapo", "25"), "\\boxed{}"),
        (verl_row("postcodes", "025"), "\\boxed{25}"),
        (
            dataclasses.replace(row("025", data_source="aime"), origin="aime.csv, line 2"),
            "\\boxed{25}",
        ),
    ]
    assert [played.rewards[0] for played in play_all(games)] == [1, 1, 1, 1, -1, 0, 0]


@pytest.mark.parametrize(
    "settings", [{"env_class": "answer"}, {"config": {"answer": {"instruction": ""}}}]
)
def test_the_config_goes_before_a_data_source(settings):
    assert play(verl_row("aime", "025"), "\\boxed{25}", **settings).rewards == [0]
