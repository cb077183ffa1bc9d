"""Loading a config from a file and overrides, and the messages for its mistakes."""

import pytest

from tinsmith import UserError
from tinsmith.trainer.config.loading import as_toml, load_config, parse_overrides

TEXT = (
    'model = "m"\r\nsteps = 3\r\n[data]\r\ntrain = ["rows.csv", {source = "other.csv"}, '
    '"org/name:test"]\r\n'
)


def test_overrides_are_toml_or_text():
    given = [
        "steps=3",
        "a.b=1e-4",
        "c=org/name",
        'd=["x", "y"]',
        "e=True",
        "f=",
        "g=http://127.0.0.1:8/?a=b",
    ]
    assert list(parse_overrides(given).values()) == [
        3,
        1e-4,
        "org/name",
        ["x", "y"],
        True,
        None,
        "http://127.0.0.1:8/?a=b",
    ]
    assert parse_overrides(["run_dir=2024", "rate=.001"]) == {"run_dir": "2024", "rate": 0.001}
    with pytest.raises(UserError, match="key=value"):
        parse_overrides(["steps"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_path_is_looked_for_beside_the_file_and_then_here(tmp_path, monkeypatch, encoding):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "first.toml").write_bytes(TEXT.encode(encoding))
    for name in ("configs/rows.csv", "rows.csv", "other.csv"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    config = load_config(
        "configs/first.toml", {"eval.data": ["rows.csv", "configs:test"], "epochs": 2}
    )
    assert [each.source for each in (*config.data.train, *config.eval.data)] == [
        *(
            f"{tmp_path}/configs/rows.csv",
            f"{tmp_path}/other.csv",
            "org/name:test",
            f"{tmp_path}/rows.csv",
        ),
        f"{tmp_path}/configs:test",
    ]
    assert (config.run_dir, config.steps, config.epochs) == (f"{tmp_path}/runs/first", None, 2)
    (tmp_path / "resolved.toml").write_text(as_toml(config))
    assert load_config("resolved.toml", {}) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": None}, "lacks model"),
        ({"step": 3}, "Did you mean 'steps'"),
        ({"optimizer.lr": 1}, r"Did you mean optimizer.learning_rate\?"),
        ({"optimizer.eps_": 1}, "optimizer: unknown key 'eps_'"),
        ({"trainer.algorithm.use_kl_loss": True}, r"Did you mean algorithm.use_kl_loss\?"),
        ({"data.train": "a.csv", "rollout.temperature": 0}, "must not be greedy"),
        ({"algorithm.dynamic_sampling.type": "filter"}, "give steps"),
        ({"environment.reward": "none"}, "nothing to learn from"),
        ({"steps": "3"}, "steps: should be a valid integer"),
        ({"steps": 3, "epochs": 1}, "not both"),
        ({"lora": 4}, "lora: should be a table"),
        ({"lora": {"rank": 0, "train_mlp": False}}, "train_mlp has no effect"),
        ({"critic.learning_rate": 0.5}, "critic has no effect"),
        ({"method": "sft", "max_staleness": 1}, "max_staleness has no effect"),
        ({"method": "sft", "rollout.max_tokens": 5}, "max_tokens has no effect"),
        ({"data.train_on": "last"}, "train_on has no effect"),
        ({"eval.interval": 5}, "unless eval.data is set"),
        ({"server": "http://127.0.0.1:1", "device": "cpu"}, "device has no effect"),
        ({"data.train": "a.csv", "rollout.n_samples_per_prompt": 1}, "at least 2"),
        ({"algorithm.advantage_estimator": "none"}, "teacher"),
        ({"algorithm.policy_loss_type": "dapo"}, "The nearest is .*eps_clip_high = 0.28"),
        ({"algorithm.policy_loss_type": "DR_GRPO"}, "grpo_norm_by_std = false"),
        ({"algorithm.advantage_estimator": "gspo"}, 'policy_loss_type = "gspo"'),
        (
            {"method": "sft", "max_staleness": 1, "rollout.top_k": 5},
            "(?s)max_staleness has.*rollout.top_k has",
        ),
        ({"enviroment.reward": "a:b"}, "Did you mean 'environment'"),
        ({"columns.answer": "label"}, r"'columns.answer'.*data.train = \{ source"),
        ({"data.columns.prompt": "note"}, r"'data.columns.prompt'.*data.train = \{ source"),
        ({"eval.columns.prompt": "note"}, r"'eval.columns.prompt'.*eval.data = \{ source"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config({"model": "m"}, overrides)


def test_every_mistake_is_reported_at_once():
    overrides = {
        "stepz": 3,
        "optimizer.lr": 1e-4,
        "rollout": {"temprature": 0.5, "top_p": 2.0},
        "data.train": {"source": "a.csv", "limt": 5},
        "algorithm": {"kl_loss_coef": 0.1, "entropy_loss_coef": 0.1},
    }
    with pytest.raises(UserError) as raised:
        load_config({"modle": "m"}, overrides)
    heading, *lines = str(raised.value).split("\n  - ")
    assert heading == "there are 8 problems:"
    assert sorted(line.partition(" Known")[0].partition(" unless")[0] for line in lines) == [
        "algorithm: entropy_loss_coef has no effect",
        "algorithm: kl_loss_coef has no effect",
        "data.train.0: unknown key 'limt'. Did you mean 'limit'?",
        "rollout.top_p: should be less than or equal to 1, not 2.0",
        "rollout: unknown key 'temprature'. Did you mean 'temperature'?",
        "unknown key 'modle'. Did you mean 'model'?",
        "unknown key 'optimizer.lr'. Did you mean optimizer.learning_rate?",
        "unknown key 'stepz'. Did you mean 'steps'?",
    ]


def test_a_folder_that_is_no_run_is_pointed_to_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"nor a run's folder.*checkpoint="):
        load_config(tmp_path, {}, evaluating=True)


def test_a_broken_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "run.toml").write_text('model = "m"\nsteps = three\n')
    with pytest.raises(UserError, match=r"run.toml is not valid TOML.*line 2"):
        load_config(tmp_path / "run.toml", {})


def test_an_endpoints_model_is_a_name_even_if_a_folder_has_it(tmp_path, monkeypatch):
    (tmp_path / "m").mkdir()
    monkeypatch.chdir(tmp_path)
    config = load_config({"model": "m", "agent": {"solver": {"model": "m"}, "repos_path": "m"}}, {})
    assert (config.model, config.agent) == (
        f"{tmp_path}/m",
        {"solver": {"model": "m"}, "repos_path": f"{tmp_path}/m"},
    )
