"""`tinsmith check`, through the command line, on a model's folder that has no weights."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import tinsmith
from tests import tiny
from tinsmith import UserError
from tinsmith.cli.app import app

TEMPLATE = (
    "{% if messages[0].role != 'system' %}system: Be brief.<|end|>{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SUMS = "question,answer,Guess,note\n2+2?,4,4,easy\n3+4?,7,8,easy\n5+5?,10,,hard\n"
PLAIN = 'environment.config.answer.instruction=""'


class Rewording:
    def __init__(self, env_config, extras):
        self.hint = extras["note"]

    def init(self, prompt):
        return [{"role": "user", "content": f"{prompt[0]['content']} ({self.hint})"}], {}

    def step(self, action):
        return {
            "observations": [{"role": "user", "content": "Again"}],
            "reward": len(action),
            "done": False,
        }


def number(reply, row):
    return int(reply)


def talkative(reply, row):
    print("grading", reply)
    return 1


def unreachable(reply, row):
    raise tinsmith.GraderError("the judge is down")


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    tiny.model().config.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def check(weightless, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.csv").write_text(SUMS)

    def run(*words):
        arguments = ["check", f"model={weightless}", "data.train=sums.csv", *words]
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
        return list(map(json.loads, output.splitlines())) if "--json" in words else output

    return run


def save(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train={path}"


def turns(*texts):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]


def test_json_has_the_rendered_prompt_of_each_training_row_and_nothing_else(check, tmp_path):
    prompts = [
        f"system: Be brief.<|end|>user: {sum_}<|end|>assistant: "
        for sum_ in ("2+2?", "3+4?", "5+5?")
    ]
    assert check("--json", PLAIN, "eval.data=sums.csv") == [
        {"prompt": prompt} for prompt in prompts
    ]
    assert [each.name for each in tmp_path.iterdir()] == ["sums.csv"]


def test_the_prompt_is_the_one_that_a_run_samples_from(check, model_folder, tmp_path):
    seen = []

    def watching(group):
        seen.append(tiny.tokenizer().decode(group[0].turns[0].context))
        return [0.0] * len(group)

    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    config = {
        "model": str(model_folder),
        "run_dir": "run",
        "chat_template": "chat.jinja",
        "batch_size": 3,
    }
    tables = {
        "data": {"train": "sums.csv", "shuffle": False},
        "algorithm": {"advantage_estimator": watching},
    }
    tinsmith.train(
        config | tables, rollout={"max_tokens": 2, "n_samples_per_prompt": 2}, progress=False
    )
    assert sorted(seen) == [line["prompt"] for line in check("--json")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", [TEMPLATE, json.dumps({"chat_template": TEMPLATE}), json.dumps(TEMPLATE)]
)
def test_a_template_is_read_from_jinja_or_from_a_tokenizers_json(check, tmp_path, text, encoding):
    (tmp_path / "template").write_text(text.replace("brief", "brève"), encoding=encoding)
    (line,) = check("--json", "--rows", "1", "chat_template=template", PLAIN)
    assert line["prompt"] == "system: Be brève.<|end|>user: 2+2?<|end|>assistant: "


def test_json_without_a_template_is_refused(check, tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token": "<|end|>"}')
    with pytest.raises(UserError, match='is JSON, and has no text as its "chat_template"'):
        check("chat_template=config.json")


@pytest.mark.parametrize(
    "row", [{"messages": turns("hi", "yo")}, {"prompt": "hi", "completion": "yo"}]
)
def test_rows_for_sft_in_an_rl_run_are_refused_with_the_method_that_takes_them(
    check, tmp_path, row
):
    save(tmp_path / "a.jsonl", row)
    with pytest.raises(UserError, match='give method = "sft"'):
        check("data.train=a.jsonl")


def test_an_answer_may_have_both_the_letter_and_the_text_of_its_choice(check, tmp_path):
    answers = ["B. Tin", "(B) Tin", "A. Neon", "B. Neon"]
    save(
        tmp_path / "a.jsonl",
        *({"question": "Metal?", "options": ["Neon", "Tin"], "answer": each} for each in answers),
    )
    assert [
        line["reward"] for line in check("--json", "data.train=a.jsonl", "--reply", "Answer: B")
    ] == [1, 1, 0, 0]


def test_the_schemas_of_an_agents_tools_are_shown(check, long_context_model):
    words = (
        f"model={long_context_model}",
        "agent.name=tools",
        'agent.tools=["finish"]',
        "rollout.max_tokens=8",
    )
    template = tinsmith.__path__[0] + "/../../examples/chatml_tools.jinja"
    first, *_ = check("--json", *words, f"chat_template={template}")
    assert '"name": "finish"' in first["prompt"]


def test_an_environment_may_rewrite_the_prompt_and_grades_one_turn(check):
    first, *_ = check("--json", f"environment.env_class={__name__}:Rewording", "--reply", "abc")
    assert first == {
        "prompt": "system: Be brief.<|end|>user: 2+2? (easy)<|end|>assistant: ",
        "reward": 3,
    }


def test_only_the_users_own_environment_may_take_a_column_that_looks_like_part_of_the_question(
    check, tmp_path
):
    data = save(
        tmp_path / "rows.jsonl",
        {"question": "Who?", "answer": "Ann", "note": "n", "passage": "Ann ran."},
    )
    assert len(check("--json", data, f"environment.env_class={__name__}:Rewording")) == 1
    for grader in ("environment.env_class=answer", f"environment.reward={__name__}:number"):
        with pytest.raises(UserError, match="would not see the column 'passage'"):
            check(data, grader)


def test_sft_shows_the_trained_spans(check, tmp_path):
    messages = turns("Hi", "Rude", "Oh", "Café", "More", "Tea")
    messages[1]["weight"] = 0
    data = save(
        tmp_path / "chat.jsonl", {"messages": messages, "id": 1}, {"messages": messages[:2]}
    )
    (line,) = check("--json", "method=sft", data)
    assert line["trained"] == ["Café<|end|>", "Tea<|end|>"]
    assert line["prompt"].startswith(
        "system: Be brief.<|end|>user: Hi<|end|>assistant: Rude<|end|>user: Oh"
    )
    shown = check("method=sft", data)
    assert f'{line["prompt"]}\n--- trained: "Café<|end|>"\n--- trained: "Tea<|end|>"\n' in shown
    assert (
        "trained tokens: 10 in all\n  dropped 1 of 2 rows that have no token to train on" in shown
    )
    assert "columns that nothing reads: id\n" in shown


def test_the_lengths_the_dropped_rows_and_the_unread_columns_are_summed_up(check, tmp_path):
    rows = [{"question": "x" * size, "answer": "1", "note": "n"} for size in range(1, 101)]
    shown = check(
        save(tmp_path / "many.jsonl", *rows), PLAIN, "data.max_length=114", "batch_size=4"
    )
    assert shown.count("=== ") == 3
    # The template adds 34 tokens: 34 characters, less one for each "er" and "an", and 2 markers.
    assert (
        "data.train: many: 80 rows\n  prompt tokens: min 35, median 74, 90% 106, 99% 114, max 114\n"
        in shown
    )
    assert (
        "dropped 20 of 100 rows that have a prompt of over 114 tokens, "
        "which is data.max_length (first: " in shown
    )
    assert "columns that nothing reads: note\n" in shown
    assert "20 steps of 4 rows" in shown
    assert "unless your own code does: guess, note\n" in check(
        f"environment.reward={__name__}:number"
    )


@pytest.mark.parametrize(
    ("words", "rewards"),
    [
        (["--reply", "Answer: 7"], [0, 1, 0]),
        (["--reply", ""], [0, 0, 0]),
        (["--reply-column", "guess"], [1, 0, 0]),
        (["--reply-column", "answer"], [1, 1, 1]),
        (
            ["--reply-column", "Guess", f"environment.reward={__name__}:number"],
            [4, 8, 0],
        ),  # int("") raises
        (["--reply", "4", f"environment.reward={__name__}:unreachable"], [None, None, None]),
        (
            ["--reply", "4", f"environment.reward={__name__}:talkative"],
            [1, 1, 1],
        ),  # and the output stays JSON
        (
            ["--reply-column", "guess", 'data.train={source="sums.csv", columns.ignore="guess"}'],
            [1, 0, 0],
        ),
    ],
)
def test_replies_are_graded_as_in_a_run(check, words, rewards):
    assert [line["reward"] for line in check("--json", *words)] == rewards


def test_each_row_of_a_json_array_on_one_line_is_graded_with_its_own_reply(check, tmp_path):
    guesses = [
        "4",
        "5",
        [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}],
        json.dumps(turns("4", "5")),
    ]
    (tmp_path / "a.json").write_text(
        json.dumps([{"question": "2+2?", "answer": 4, "guess": each} for each in guesses])
    )
    assert [
        line["reward"] for line in check("--json", "data.train=a.json", "--reply-column", "guess")
    ] == [1, 0, 1, 0]
    assert "a.json, line 1, row 2 (" in check("data.train=a.json")


def test_a_column_is_graded_for_the_rows_that_are_not_shown_too(check):
    shown = check("--reply-column", "Guess", "--rows", "1")
    assert '--- reward 1 for the reply "4"' in shown
    assert "rewards of 3 of 3 rows: mean 0.3333\n  0 for 2 rows (first: " in shown
    assert "columns that nothing reads: note\n" in shown


@pytest.mark.parametrize("reply", ["4", "<think>7</think>4", "7</think>4"])
def test_a_reply_need_not_close_the_reasoning_that_the_prompt_opens(check, tmp_path, reply):
    (tmp_path / "thinking.jinja").write_text(
        TEMPLATE.replace("assistant: {%", "assistant: <think>\n{%")
    )
    lines = check("--json", "chat_template=thinking.jinja", "--reply", reply)
    assert [line["reward"] for line in lines] == [1, 0, 0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--reply", "4", "--reply-column", "Guess"], "not both"),
        (["--reply", "4", "--rows", "0"], "shows none"),
        (["--reply-column", "reply"], "no 'reply' column. The columns are: 'question'"),
        (["--reply", "4", "method=sft"], "has no reward"),
        (["run_dir=sums.csv/run"], "sums.csv is not a folder that you can write to"),
        (["data.train="], "lacks data.train"),
        (["--steps", "3"], "there is no flag --steps"),
        (["backend_config.kv_cache_tokens=40"], "no row is left"),
        (["rollout.max_context=9999"], "the context has 512 tokens"),
    ],
)
def test_what_cannot_be_checked_is_refused(check, words, message):
    with pytest.raises(UserError, match=message):
        check(*words)


def test_all_the_problems_are_reported_at_once(check, tmp_path):
    rows = [
        {"question": "a"},
        {"question": ""},
        {"prompt": [{"role": "judge", "content": "b"}]},
        {"question": " "},
    ]
    (tmp_path / "picky.jinja").write_text(
        TEMPLATE.replace("in messages", "in messages if message.role != 'judge'")
    )
    words = [
        "stepz=3",
        "lora.rank=-1",
        "environment.reward=nowhere:f",
        "checkpoint=gone",
        "eval.data=lost.csv",
    ]
    with pytest.raises(UserError) as raised:
        check(
            save(tmp_path / "rows.jsonl", *rows),
            *words,
            "chat_template=picky.jinja",
            "algorithm.policy_loss_type=a:b",
        )
    causes = [
        "'stepz'",
        "lora.rank",
        "line 2",
        "line 4",
        "lost.csv",
        "gone",
        "'a:b'",
        "nowhere:f",
        "the role 'judge'",
    ]
    assert [cause for cause in causes if cause not in str(raised.value)] == []


def test_it_refuses_what_train_refuses_of_a_run_that_exists_and_changes_nothing(
    check, model_folder, tmp_path
):
    config = {
        "model": str(model_folder),
        "method": "sft",
        "run_dir": "run",
        "steps": 2,
        "data": {"train": "sums.csv"},
    }
    tinsmith.train(config, progress=False)
    shutil.copytree("run", "before")
    words = f"model={model_folder}", "method=sft", "run_dir=run"
    assert "It has saved step 2" in check(*words, "steps=3")
    for changes in (
        {"steps": 1},
        {"steps": 3, "seed": 5},
        {"run_dir": "new", "checkpoint": "run", "lora.rank": 4},
    ):
        with pytest.raises(UserError) as by_check:
            check(*words, *(f"{key}={value}" for key, value in changes.items()))
        with pytest.raises(UserError) as by_train:
            tinsmith.train(config, progress=False, **changes)
        assert str(by_check.value) == str(by_train.value)
    for file in filter(lambda each: each.is_file(), (tmp_path / "before").rglob("*")):
        assert (
            file.read_bytes()
            == (tmp_path / "run" / file.relative_to(tmp_path / "before")).read_bytes()
        )
