"""An export's card describes it, runs, and gives away nothing of the machine or the data."""

import errno
import json
import os
import shutil
import tomllib

import httpx
import huggingface_hub
import pytest
import tomli_w
import transformers
from markdown_it import MarkdownIt

from tests import tiny
from tests.export.conftest import BASE
from tests.export.helpers import METAL, export, run_card, train_on_chats, train_on_tokens
from tinsmith import train

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")


def card_of(folder):
    return huggingface_hub.ModelCard.load(folder / "README.md")


def edit_config(run, edit):
    config = tomllib.loads((run / "config.toml").read_text())
    edit(config)
    (run / "config.toml").write_text(tomli_w.dumps(config))


@pytest.mark.parametrize(
    ("flags", "library", "relation"),
    [([], "peft", "adapter"), (["--merge"], "transformers", "finetune")],
)
def test_the_card_has_the_hubs_metadata_and_its_code_gives_the_trained_reply(
    hub_run, tmp_path, flags, library, relation
):
    out = export(hub_run, tmp_path / "out", *flags)
    assert card_of(out).data.to_dict() == {
        "base_model": BASE,
        "base_model_relation": relation,
        "library_name": library,
        "pipeline_tag": "text-generation",
        "license": "other",
        "license_name": "tin: #1",
        "tags": ["tinsmith", "lora", "sft"],
    }
    assert (out / "LICENSE").read_text() == "The base's licence."
    text = card_of(out).text
    assert "by supervised fine-tuning" in text
    for key, value in {"steps": 20, "lora.rank": 8, "optimizer.learning_rate": 0.005}.items():
        assert f"| `{key}` | `{value}` |" in text
    assert run_card(out)[0] == "Tin.\n"


def test_an_adapter_says_when_a_plain_pipeline_would_prompt_it_wrongly(
    hub_run, chat_base, tmp_path, capsys
):
    out = export(hub_run, tmp_path / "out")
    generate = transformers.pipeline("text-generation", model=str(out))
    assert generate.tokenizer.chat_template == (chat_base / "chat_template.jinja").read_text()
    assert "a chat format of its own" in capsys.readouterr().out
    assert "a chat format of its own" in card_of(out).text

    export(hub_run, tmp_path / "merged", "--merge")
    export(train_on_tokens(chat_base, tmp_path), tmp_path / "plain")
    assert "a chat format of its own" not in capsys.readouterr().out


@pytest.mark.parametrize("fate", ["gone", "forbidden", "another model"])
def test_an_adapter_needs_no_base_on_this_machine(chat_base, tmp_path, monkeypatch, caplog, fate):
    base = shutil.copytree(chat_base, tmp_path / "base")
    run = train_on_chats(base, tmp_path, steps=1).run_dir
    stat = os.stat

    def stat_as_another_user(path, **options):
        if str(path).startswith(str(base)):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    if fate == "gone":
        shutil.rmtree(base)
    elif fate == "forbidden":
        monkeypatch.setattr(os, "stat", stat_as_another_user)
    else:
        tiny.model("qwen3").save_pretrained(base)
    out = export(run, tmp_path / "out")
    names = {file.name for file in out.iterdir()}
    assert {"adapter_model.safetensors", "chat_template.jinja", "README.md"} <= names
    assert "tokenizer.json" not in names
    assert "Say where the base is with --base-model" in caplog.text


def test_an_adapter_is_exported_when_the_hub_cannot_be_reached(hub_run, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise httpx.ProxyError("403 Forbidden")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert card_of(export(hub_run, tmp_path / "out")).data.base_model == BASE


def test_the_evaluation_is_that_of_the_exported_step(chat_base, tmp_path):
    evaluation = {"data": [{"messages": METAL}], "interval": 2}
    finished = train_on_chats(
        chat_base, tmp_path, steps=3, eval=evaluation, checkpoints={"interval": 1}
    )
    start, second, third = (f"{row['eval/all/loss']:.4g}" for row in finished.evaluations)
    assert len({start, second, third}) == 3
    one, two, three = (
        card_of(export(step, tmp_path / step.name)).text
        for step in sorted(finished.run_dir.glob("checkpoints/*"))
    )
    assert "did not evaluate these weights, of step 1" in one
    assert f"| All | `loss` | {start} | {second} |" in two
    assert "| `steps` | `2/3` |" in two
    assert f"| All | `loss` | {start} | {third} |" in three


def test_nothing_private_is_in_any_file(chat_base, tmp_path):
    home = tmp_path / "secret-home"
    base = shutil.copytree(chat_base, home / "a `base` <b>|[x](y)")
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "vocab_file")]:
        content = json.loads((base / name).read_text())
        (base / name).write_text(json.dumps(content | {key: str(home / "older")}))
    rows = home / "secret-name.jsonl"
    rows.write_text('{"prompt": "secret row", "answer": "1", "data_source": "secret-label"}\n')
    config = {
        "model": str(base),
        "steps": 1,
        "batch_size": 1,
        "data": {"train": str(rows)},
        "eval": {"data": str(rows)},
        "environment": {"env_class": "answer", "config": {"answer": {"instruction": "secret"}}},
        "rollout": {"max_tokens": 3, "n_samples_per_prompt": 2, "stop": ["secret stop"]},
        "algorithm": {"eps_clip_high": 0.28},
    }
    run = train(config, run_dir=str(home / "secret-run"), progress=False).run_dir

    def add_what_a_test_cannot_reach(config):
        config["server"] = "https://user:secret@secret.internal"
        config["agent"] = {"name": "harness", "env": {"TOKEN": "secret"}}
        config["tracking"] = {"wandb": "secret-project"}
        config["algorithm"]["advantage_estimator"] = "secret_module:estimator"
        config["data"]["train"] += [{"source": "maker/sums:train[:5]"}, {"source": "s3://secret/a"}]

    edit_config(run, add_what_a_test_cannot_reach)
    out = export(run, tmp_path / "out", "--merge")
    for file in out.iterdir():
        assert b"secret" not in file.read_bytes(), file.name
    card = card_of(out)
    assert card.data.datasets == ["maker/sums"]
    assert card.data.base_model is None
    assert "| `algorithm.eps_clip_high` | `0.28` |" in card.text
    assert "| `environment.env_class` | `answer` |" in card.text
    assert "| All | `pass@1` |" in card.text
    page = MarkdownIt().render(card.text)
    assert "<code>a__base___b___x__y_</code>" in page
    assert "<b>" not in page

    # Only the key by which PEFT finds a local base has its path.
    adapter = export(run, tmp_path / "adapter")
    assert [file.name for file in adapter.iterdir() if b"secret" in file.read_bytes()] == [
        "adapter_config.json"
    ]


def test_the_users_own_files_in_a_bases_folder_are_left_there(chat_base, tmp_path):
    base = shutil.copytree(chat_base, tmp_path / "base")
    code = {
        "modeling.py": "from .layers import Layer",
        "layers.py": "def load():\n    from . import kernels, modeling",
        "kernels.py": "",
    }
    own = dict.fromkeys(["upload.py", "tokenizer_notes.md", "vocabulary.csv"], "secret")
    for name, text in (code | own).items():
        (base / name).write_text(text)
    config = json.loads((base / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "modeling.Model"}
    config["_name_or_path"] = "outputs/secret"
    config["tower"] = {"weights_path": "s3://secret/tower", "data_dir": "data/secret/images"}
    (base / "config.json").write_text(json.dumps(config))
    out = export(train_on_tokens(base, tmp_path), tmp_path / "out", "--merge")
    assert {file.name for file in out.glob("*.py")} == set(code)
    assert [file.name for file in out.iterdir() if b"secret" in file.read_bytes()] == []


def test_a_base_in_the_hubs_cache_is_named_as_on_the_hub(hub, tmp_path):
    run = train_on_chats(huggingface_hub.snapshot_download(BASE), tmp_path, steps=1).run_dir
    out = export(run, tmp_path / "out")
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == BASE
    assert card_of(out).data.base_model == BASE


def test_a_damaged_record_of_the_run_stops_no_export(hub_run, tmp_path, caplog):
    run = shutil.copytree(hub_run, tmp_path / "run")
    (run / "eval.jsonl").write_text("[]\n")
    assert "| `lora.rank` | `8` |" in card_of(export(run, tmp_path / "out")).text
    assert "The card leaves out the run" in caplog.text


@pytest.mark.parametrize("flags", [[], ["--merge"]])
@pytest.mark.parametrize("kind", ["vision", "no template"])
def test_the_code_runs_for_other_kinds_of_model(tmp_path, kind, flags):
    base = tmp_path / "base"
    if kind == "vision":
        tiny.save_vision_model(base)
        template = "{% for message in messages %}{{ message.content[0].text }}{% endfor %}"
        (base / "chat_template.jinja").write_text(template)
    else:
        tiny.model().save_pretrained(base)
        tiny.tokenizer().save_pretrained(base)
        (base / "chat_template.jinja").unlink()
    (base / "generation_config.json").unlink()
    run = train_on_tokens(base, tmp_path)
    out = export(run, tmp_path / "out", *flags)
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [tiny.EOS]
    _, variables = run_card(out)
    assert isinstance(variables["replies"][0]["generated_text"], str)
    assert variables["generate"].task == card_of(out).data.pipeline_tag
