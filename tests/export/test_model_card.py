"""An export's card describes it, runs, and gives away nothing of the machine or the data."""

import json
import shutil
import tomllib

import huggingface_hub
import pytest
import tomli_w
from markdown_it import MarkdownIt

from tests import tiny
from tests.export.conftest import BASE
from tests.export.helpers import METAL, export, run_card, train_on_chats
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
    row = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}
    config = {"model": str(base), "method": "sft", "steps": 1, "data": {"train": [row] * 8}}
    run = train(config, run_dir=str(tmp_path / "run"), progress=False).run_dir
    out = export(run, tmp_path / "out", *flags)
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [tiny.EOS]
    _, variables = run_card(out)
    assert isinstance(variables["replies"][0]["generated_text"], str)
    assert variables["generate"].task == card_of(out).data.pipeline_tag
