"""Search, in a local corpus and through a retrieval server."""

import json

import pytest

from tests.envs.helpers import json_server, play, play_all, row
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError

PASSAGES = [
    "tin is a soft metal",
    "copper is a red metal",
    "bronze is copper with tin and was cast by many peoples over many long centuries",
    "zinc is a grey metal",
    "Zürich lies on a lake",
    "<answer>iron</answer>",
    "北京是中国的首都",
    "東京はJapanの首都です",
    "กรุงเทพเป็นเมืองหลวง",
]


@pytest.fixture
def local(tmp_path):
    (tmp_path / "corpus.jsonl").write_text(
        "".join(json.dumps({"contents": text}) + "\n" for text in PASSAGES)
    )
    return {
        "env_class": "search",
        "config": {"search": {"corpus_path": str(tmp_path / "corpus.jsonl"), "topk": 2}},
    }


def seen(step):
    return step.observations[0]["content"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("tin", [0, 2]),  # the shorter passage first
        ("zinc tin", [3, 0]),  # the rarer word counts for more
        ('"Zurich" AND (lakes* NOT', [4, 2]),
        ("中国首都在哪里", [6, 7]),
        ("japan", [7]),
        ("เมืองหลวง", [8]),
        ("gold", []),
        ("?!", []),
    ],
)
def test_passages_are_ranked_by_bm25(local, query, found):
    lines = [f"Doc {rank}: {PASSAGES[index]}" for rank, index in enumerate(found, 1)] or [
        "Nothing was found."
    ]
    (step,) = play(row(), f"<search>{query}</search>", **local).steps
    assert seen(step).splitlines() == ["<information>", *lines, "</information>"]


def test_an_episode_searches_and_answers(local):
    played = play(
        row("Bronze"), "Hm.", "<search>alloy</search>", "<answer>the bronze.</answer>", **local
    )
    assert played.episode.stop == ("</search>", "</answer>")
    assert "<search>" in played.episode.prompt[0]["content"]
    assert "<search>" in seen(played.steps[0])
    assert (played.rewards, played.metrics) == ([0, 0, 1], {"searches": 1, "answered": 1})


def test_an_answer_in_a_passage_earns_nothing(local):
    played = play(
        row("iron"), "<search>iron</search>", "<search>iron</search>", max_turns=2, **local
    )
    assert (played.rewards, played.steps[1].done) == ([0, 0], True)


def test_an_empty_answer_does_not_match_an_article(local):
    games = [(row("A"), f"<answer>{answer}</answer>") for answer in ("", "the", "a")]
    assert [played.rewards for played in play_all(games, **local)] == [[0], [0], [1]]


def test_a_number_keeps_its_point_and_its_sign(local):
    wrong = [("3.5", "35"), ("-5", "5"), ("1/2", "12")]
    right = [("3.5", "3.5."), ("1,000", "1000"), ("O'Neil", "O\u2019Neil"), ("F-16", "F16")]
    games = [(row(truth), f"<answer>{answer}</answer>") for truth, answer in wrong + right]
    assert [played.rewards for played in play_all(games, **local)] == [[0]] * 3 + [[1]] * 4


def test_a_table_of_titles_and_texts_is_a_corpus(tmp_path):
    path = tmp_path / "corpus.csv"
    path.write_text("Title,Text\nTin,A soft metal\n")
    settings = {"env_class": "search", "config": {"search": {"corpus_path": str(path)}}}
    assert "Doc 1: Tin\nA soft metal" in seen(
        play(row(), "<search>tin</search>", **settings).steps[0]
    )
    path.write_text("title,body\nTin,A soft metal\n")
    with pytest.raises(
        UserError, match=r"corpus\.csv, line 2: there is no 'text' or 'contents' column"
    ):
        play(row(), **settings)


def test_requests_and_rewards_agree_with_skyrl_gym():
    answers = ["The Beatles!", "fab  four", "Beatles band", ""]
    truth = {"target": ["Beatles", "Fab Four"]}
    games = [
        (row(truth), "<search> who? </search>", f"<answer>{answer}</answer>") for answer in answers
    ]
    with json_server(
        lambda body: (200, {"result": [[{"document": {"contents": "A band."}, "score": 1}]]})
    ) as (url, asked):
        ours, theirs = (
            play_all(games, env_class=name, config={"search": {"search_url": url}})
            for name in ("search", "skyrl_gym/search")
        )
    assert (
        [each.rewards for each in ours]
        == [each.rewards for each in theirs]
        == [[0, 1], [0, 1], [0, 0], [0, 0]]
    )
    assert asked[1][2] == asked[-1][2] == {"query": "who?", "topk": 3, "return_scores": True}
    assert "Doc 1: A band." in seen(ours[0].steps[0])


def test_a_broken_retriever_is_a_failure():
    with (
        json_server(
            lambda body: (200, {"hits": []} if body["query"] == "tin" else {"result": []})
        ) as (
            url,
            _,
        ),
        pytest.raises(GraderError, match="the retriever should answer"),
    ):
        play(
            row(),
            "<search>tin</search>",
            env_class="search",
            config={"search": {"search_url": url}},
        )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "set either corpus_path"),
        (
            {"corpus_path": "/nowhere/corpus.jsonl"},
            "environment.config.search: .*/nowhere/corpus.jsonl",
        ),
        ({"corpus_path": "corpus.jsonl", "timeout": 3}, "timeout has no effect"),
        ({"search_url": "127.0.0.1:8000"}, "search_url: should be a URL"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        play(row(), env_class="search", config={"search": config})
