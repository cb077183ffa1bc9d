"""SQL is graded by its result, as skyrl_gym grades it, on a database that it cannot change."""

import contextlib
import csv
import sqlite3

import pytest

from tests.envs.helpers import play, play_all, row
from tests.paths import ROOT
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.envs.builtin.text2sql import query

DATA = ROOT / "examples" / "data"
SHOP = DATA / "shop.sql"
GOLD = "SELECT name FROM customers WHERE city = 'Porto'"  # Bruno and Emil
THINK = "<think>So.</think>"
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def settings(path, max_turns=None, **config):
    return {
        "env_class": "text2sql",
        "max_turns": max_turns,
        "config": {"text2sql": {"db_path": str(path), **config}},
    }


def solution(sql):
    return f"<solution>{sql}</solution>"


def build(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"BEGIN; {SHOP.read_text()} COMMIT;")
    return path


def observations(path, *queries, **config):
    played = play(
        row(GOLD), *(f"<sql>{sql}</sql>" for sql in queries), **settings(path, 99, **config)
    )
    return [step.observations[0]["content"].removeprefix("<observation>") for step in played.steps]


def test_rewards_agree_with_skyrl_gym(tmp_path):
    from skyrl_gym.envs.sql.env import SQLEnv, Text2SQLEnvConfig

    for folder in ("SynSQL-2.5M/databases", "spider/database", "bird/train/train_databases"):
        build(tmp_path / folder / "shop" / "shop.sqlite")
    right = solution(GOLD)
    look = f"{THINK}<sql>SELECT * FROM customers</sql>"
    games = [
        (GOLD, [THINK + right], [1]),
        (GOLD, [THINK + solution("VALUES ('Emil'), ('Bruno'), ('Emil');")], [1]),
        ("SELECT 2, NULL, x'00'", [THINK + solution("SELECT 2.0, NULL, x'00'")], [1]),
        ("SELECT 2", [THINK + solution("SELECT '2'")], [0]),
        ("SELECT 1, 2", [THINK + solution("SELECT 2, 1")], [0]),
        (GOLD, [THINK + solution("SELECT name FROM customers")], [0]),
        (GOLD, [THINK + solution("SELEC")], [0]),
        (GOLD, [THINK + solution(f"{GOLD}; {GOLD}")], [0]),
        (GOLD, [right], [-1]),
        (GOLD, [THINK + right + right], [-1]),
        (GOLD, [THINK + solution(f"<sql>{GOLD}</sql>")], [-1]),
        (GOLD, [f"{THINK}<observation>x</observation>{right}"], [-1]),
        (GOLD, [look, f"\n{THINK}{right}"], [0, 1]),
        (GOLD, [look, right], [0, -1]),
        (GOLD, ["Hm.", THINK + right], [0, 1]),
        (GOLD, [f"{THINK}<solution>", THINK + right], [0, -1]),
        (GOLD, [look] * 5, [0, 0, 0, 0, -1]),
    ]
    layouts = ["synsql", "spider", "bird"] * len(games)
    rows = [
        row(game[0], db_id="shop", data=layout)
        for game, layout in zip(games, layouts, strict=False)
    ]
    ours = play_all(
        [(one, *game[1]) for one, game in zip(rows, games, strict=True)], **settings(tmp_path)
    )
    for one, (_, replies, rewards), played in zip(rows, games, ours, strict=True):
        theirs = SQLEnv(Text2SQLEnvConfig(str(tmp_path)), one.extras)
        steps = [theirs.step(reply) for reply in replies]
        assert played.rewards == [step["reward"] for step in steps] == rewards, replies
        assert [step.done for step in played.steps] == [step["done"] for step in steps]


def test_plain_rows_get_the_schema_and_need_no_thinking():
    with (DATA / "shop_questions.csv").open() as file:
        rows = [
            (row(each["answer"], each["question"]), each["answer"]) for each in csv.DictReader(file)
        ]
    replies = [
        (one, solution(sql))
        for one, gold in rows
        for sql in (gold, f"{gold.partition(' LIMIT')[0]} LIMIT 0")
    ]
    played = play_all(replies, **settings(SHOP, 1))
    assert [each.rewards for each in played] == [[1], [0]] * 40  # so no gold result is empty
    prompt = "\n".join(message["content"] for message in played[0].episode.prompt)
    assert all(
        part in prompt for part in ("CREATE TABLE orders (id", "How many products", "<solution>")
    )
    assert "<sql>" not in prompt


def test_a_plain_row_may_mention_the_tags_and_fence_its_query():
    games = [
        [f"<think>It goes in <solution> tags.</think>{solution(GOLD)}"],
        [solution(f"\n```sql\n{GOLD}\n```\n")],
        [f"<think>Use <sql>, then <solution>.</think><sql>{GOLD}</sql>", solution(GOLD)],
        [f"<think>Perhaps {solution(GOLD)}", "I give up."],
    ]
    played = play_all(
        [(row(GOLD, "Who? <think> first."), *game) for game in games], **settings(SHOP, 2)
    )
    assert [each.rewards for each in played] == [[1], [1], [0, 1], [0, -1]]
    assert "Bruno" in played[2].steps[0].observations[0]["content"]


def test_examples_come_as_earlier_turns(tmp_path):
    examples = [{"question": "One?", "answer": "SELECT 1"}]
    first, *rest = play(row(GOLD, "Who?"), **settings(SHOP, 1, examples=examples)).episode.prompt
    assert first["content"].startswith("CREATE TABLE products")
    assert first["content"].endswith(");\n\nOne?")
    assert rest == [
        {"role": "assistant", "content": solution("SELECT 1")},
        {"role": "user", "content": "Who?"},
    ]
    with pytest.raises(UserError, match="examples are about one database"):
        play(row(GOLD), **settings(tmp_path, examples=examples))


def test_queries_show_their_results():
    queries = [
        GOLD,
        f"{NUMBERS} SELECT i FROM n",
        "PRAGMA table_info(orders)",
        "SELECT value FROM json_each('[null]')",
    ]
    porto, endless, columns, null, mistake = observations(
        SHOP, *queries, "SELECT colour FROM products"
    )
    assert porto == "name\nBruno\nEmil\n<reminder>Turns left: 98</reminder></observation>"
    assert "\n50\n(the rest is left out)" in endless
    assert "customer_id" in columns
    assert null.startswith("value\nNULL\n")
    assert mistake.startswith("Error: no such column: colour")


@pytest.mark.parametrize("kind", ["file", "script"])
def test_nothing_can_be_written_or_attached(kind, tmp_path):
    database, other = build(tmp_path / "a ?#" / "shop.db"), build(tmp_path / "other.db")
    before = database.read_bytes()
    attempts = [
        "PRAGMA query_only=OFF",
        "DELETE FROM customers RETURNING *",
        "UPDATE sqlite_master SET sql = '' RETURNING *",
        "CREATE TEMP TABLE customers (name)",
        f"ATTACH '{other}' AS other",
        f"VACUUM INTO '{tmp_path / 'copy.db'}'",
        f"SELECT load_extension('{tmp_path / 'none'}')",
    ]
    *refused, after = observations(database if kind == "file" else SHOP, *attempts, GOLD)
    assert all("authoriz" in each or "may not be modified" in each for each in refused), refused
    assert after.startswith("name\nBruno\nEmil")
    assert database.read_bytes() == before
    assert not (tmp_path / "copy.db").exists()


def test_time_and_size_are_limited():
    queries = [
        f"{NUMBERS} SELECT max(i) FROM n",
        "SELECT zeroblob(100000000)",
        "SELECT hex(zeroblob(100000))",
    ]
    slow, large, long = observations(SHOP, *queries, timeout=0.2)
    assert slow.startswith("Error: the query took more than 0.2 s")
    assert large.startswith("Error: string or blob too big")
    assert len(long) < 9100


def test_a_solution_without_a_query_does_not_match_an_empty_result():
    assert play(row("SELECT 1 WHERE 0"), solution(" "), **settings(SHOP)).rewards == [0]


def test_rows_are_limited_even_if_all_are_alike(monkeypatch):
    monkeypatch.setattr(query, "MAX_ROWS", 3)
    assert query._digest([(1,)] * 3) == query._digest([(1,)])
    with pytest.raises(ValueError, match="more than 3 rows"):
        query._digest([(1,)] * 4)


def test_a_gold_query_that_fails_is_a_failure_of_the_row():
    with pytest.raises(GraderError, match="line 3: the gold query failed: no such column"):
        play(row("SELECT colour FROM products"), "malformed", **settings(SHOP))


def test_databases_that_cannot_be_used_are_refused_at_the_start(tmp_path):
    (tmp_path / "bad.sql").write_text("CREATE TABEL t (x);")
    (tmp_path / "notes.db").write_text("These are only notes. " * 20)
    for path, extras, message in [
        (tmp_path / "missing", {}, "db_path: .*missing does not exist"),
        (tmp_path / "bad.sql", {}, "bad.sql is no usable .*TABEL"),
        (tmp_path / "notes.db", {}, "file is not a database"),
        (tmp_path, {}, "line 3: .*needs a database's name as db_id"),
        (tmp_path, {"db_id": "../shop"}, "needs a database's name"),
        (tmp_path, {"db_id": "shop", "data": "wiki"}, "one of synsql, spider, bird"),
        (tmp_path, {"db_id": "shop"}, "shop/shop.sqlite does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            play(row(GOLD, **extras), **settings(path))
