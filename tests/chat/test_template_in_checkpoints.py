"""A chat template, its variables and its end of turn follow the weights trained with them."""

import json
import os
import shutil
from pathlib import Path

import httpx
import numpy as np
import peft
import pytest
import tinker
import torch
import transformers

from tests import serving, tiny
from tests.paths import ROOT
from tinsmith import evaluate, train
from tinsmith.chat.template_file import read_template
from tinsmith.core.errors import UserError
from tinsmith.export.checkpoint import ExportOptions, export_checkpoint
from tinsmith.store.checkpoints import files
from tinsmith.store.keys import KeyStore

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")

CHATML = (
    "{% if brief %}Be brief.{% endif %}{% for message in messages %}<|im_start|>{{ "
    "message.role }}\n"
    "{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hi"}]
ROW = {"messages": [*QUESTION, {"role": "assistant", "content": "ok"}]}
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
END = 263  # <|im_end|>


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A base model whose head has almost equal rows for the tokens that pretraining never saw."""
    folder = tmp_path_factory.mktemp("base").resolve()
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") == END
    tokenizer.save_pretrained(folder)
    model = tiny.model()
    with torch.no_grad():
        rows = model.lm_head.weight
        rows[END - 1 :] = rows[END] + 1e-4 * torch.randn_like(rows[END - 1 :])
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "chatml.jinja"
    file.write_text(CHATML)
    return file


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    def run(**keys):
        config = {
            "model": str(base),
            "method": "sft",
            "steps": 1,
            "batch_size": 1,
            "data": {"train": [ROW]},
        }
        config |= {
            "eval": {"data": [ROW], "before_train": False},
            "run_dir": str(tmp_path_factory.mktemp("run")),
        }
        return train(config | keys, progress=False)

    return run


@pytest.fixture(scope="module")
def trained_run(run, template, tmp_path_factory):
    """A run whose template's file has been deleted since."""
    copy = shutil.copy(template, tmp_path_factory.mktemp("gone"))
    settings = {
        "rollout": {"chat_template_kwargs": {"brief": True}},
        "optimizer": {"learning_rate": 2e-3},
    }
    finished = run(chat_template=copy, steps=30, checkpoints={"interval": 30}, **settings)
    os.remove(copy)
    return finished


def export(checkpoint, folder, server=None, **options):
    export_checkpoint(
        str(checkpoint), server.url if server else "", "tml-test", folder, ExportOptions(**options)
    )
    return folder


def prompt_of(folder, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, tokenize=False, **variables
    )


def read(file):
    return json.loads(file.read_text())


def loss_of(finished):
    return finished.evaluations[-1]["eval/all/loss"]


def as_an_earlier_release_saved_it(finished, folder):
    """Copies a run without the chat files in its checkpoint, and returns the copy."""
    shutil.copytree(finished.run_dir, folder)
    policy = folder / finished.checkpoint.relative_to(finished.run_dir)
    for name in ("chat_template.jinja", "chat_format.json"):
        (policy / name).unlink()
    files.write_manifest(policy, files.read_manifest(policy).model_copy(update={"checksums": {}}))
    return folder


def test_an_export_prompts_and_stops_as_it_was_trained(trained_run, base, tmp_path):
    merged = export(trained_run.run_dir, tmp_path / "merged", merge=True)
    adapter = export(trained_run.run_dir, tmp_path / "lora")
    for folder in (merged, adapter):
        assert prompt_of(folder) == "Be brief." + PROMPT
        assert prompt_of(folder, brief=False) == PROMPT
        assert read(folder / "tokenizer_config.json")["eos_token"] == "<|im_end|>"
        assert read(folder / "generation_config.json")["eos_token_id"] == [END, tiny.EOS]
    assert read(merged / "config.json")["eos_token_id"] == END

    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    reply = model.generate(**prompt, max_new_tokens=9, do_sample=False)
    assert tokenizer.decode(reply[0, prompt.input_ids.shape[1] :]) == "ok<|im_end|>"
    # Without the head, it could never have more than an equal share among the 38 unseen tokens.
    assert model(reply[:, :-1]).logits[0, -1].softmax(-1)[END] > 0.5
    adapted = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), adapter
    )
    torch.testing.assert_close(adapted(reply).logits, model(reply).logits, rtol=0, atol=1e-4)


def test_the_head_is_left_alone_if_the_user_says_so_or_the_end_of_turn_is_known(
    run, template, base, tmp_path
):
    known = shutil.copytree(base, tmp_path / "known")
    tiny.model().save_pretrained(known)
    for keys in ({"lora": {"train_unembed": False}}, {"model": str(known)}):
        finished = run(chat_template=str(template), **keys)
        assert not files.read_manifest(finished.checkpoint).spec.train_unembed


def test_the_head_joins_named_targets_and_starts_alike_at_any_scale(run, template):
    lora = {"rank": 4, "alpha": 3, "use_rslora": True, "target_modules": ["q_proj"]}
    keys = {"chat_template": str(template), "optimizer": {"learning_rate": 0}}
    finished = run(lora=lora, **keys)
    modules = files.read_manifest(finished.checkpoint).spec.modules
    assert {name.rpartition(".")[2] for name in modules} == {"q_proj", "lm_head"}
    assert loss_of(finished) == pytest.approx(loss_of(run(**keys)), abs=1e-5)
    assert len(train(finished.run_dir, steps=2, progress=False).metrics) == 2


def test_a_base_models_own_template_counts_only_if_its_end_of_turn_was_trained(run, base, tmp_path):
    own = shutil.copytree(base, tmp_path / "own")
    (own / "chat_template.jinja").write_text(CHATML)
    chats = export(run(model=str(own)).run_dir, tmp_path / "chats", merge=True)
    assert read(chats / "config.json")["eos_token_id"] == END
    document = {"input_ids": [5, 6, tiny.EOS], "loss_mask": [0, 1, 1]}
    documents = export(
        run(model=str(own), data={"train": [document]}).run_dir, tmp_path / "documents", merge=True
    )
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert read(documents / name) == read(own / name)


def test_rows_that_end_with_eos_keep_its_row_of_the_head(run, template):
    document = {"input_ids": [5, 6, tiny.EOS], "loss_mask": [0, 1, 1]}
    finished = run(
        chat_template=str(template), data={"train": [ROW, document]}, optimizer={"learning_rate": 0}
    )
    factor = files.read_checkpoint(finished.checkpoint, optimizer=False).weights.tensors[
        "lm_head.lora_B.weight"
    ]
    assert np.flatnonzero(factor.any(axis=1)).tolist() == [END]


def test_an_evaluation_and_a_later_run_use_the_checkpoints_format(trained_run, run, base, tmp_path):
    loss = pytest.approx(loss_of(trained_run), abs=1e-4)
    assert evaluate(trained_run.run_dir, progress=False)["eval/all/loss"] == loss
    adapter = export(trained_run.run_dir, tmp_path / "adapter")
    config = {
        "model": str(base),
        "method": "sft",
        "eval": {"data": [ROW]},
        "checkpoint": str(adapter),
    }
    assert evaluate(config, progress=False)["eval/all/loss"] == loss

    first = shutil.copytree(trained_run.run_dir, tmp_path / "first")
    keys = {
        "checkpoint": str(first),
        "optimizer": {"learning_rate": 0},
        "run_dir": str(tmp_path / "later"),
    }
    assert loss_of(run(**keys)) == loss
    shutil.rmtree(first)
    resumed = run(**keys, steps=2)
    assert loss_of(resumed) == loss
    assert prompt_of(export(resumed.run_dir, tmp_path / "second")) == "Be brief." + PROMPT


def test_chatml_is_named_in_a_run_and_an_export_even_beside_a_folder_of_that_name(
    run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatml").mkdir()
    named = run(chat_template="chatml")
    assert prompt_of(export(named.run_dir, tmp_path / "trained")) == PROMPT
    assert len(train(named.run_dir, steps=2, progress=False).metrics) == 2
    assert (
        prompt_of(export(run().run_dir, tmp_path / "given", chat_template=Path("chatml"))) == PROMPT
    )


def test_the_example_template_that_stored_runs_name_is_the_built_in():
    example = ROOT / "examples" / "chatml_tools.jinja"
    assert example.read_text() == read_template(Path("chatml"), "chat_template")


def test_a_file_that_is_called_chatml_comes_before_the_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatml").write_text("Mine")
    assert read_template(Path("chatml"), "chat_template") == "Mine"


def test_a_template_prints_the_day_on_which_its_run_began(run, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{% set today = strftime_now('%d %b %Y') %}"
        "{{ raise_exception('It is ' + today) if '2020' in today }}" + CHATML
    )
    run_dir = run(chat_template=str(template)).run_dir
    manifest = read(run_dir / "run.json")
    assert manifest["date"] > "2021"
    (run_dir / "run.json").write_text(json.dumps(manifest | {"date": "2020-02-03"}))
    with pytest.raises(UserError, match="It is 03 Feb 2020"):
        train(run_dir, steps=2, progress=False)


def test_a_changed_template_in_a_checkpoint_is_noticed(trained_run, tmp_path):
    policy = shutil.copytree(trained_run.checkpoint, tmp_path / "policy")
    (policy / "chat_template.jinja").write_text(CHATML[:-20])
    with pytest.raises(UserError, match=r"chat_template\.jinja is damaged"):
        export(policy, tmp_path / "out")


def test_an_earlier_releases_run_has_the_template_that_its_config_names(run, template, tmp_path):
    file = shutil.copy(template, tmp_path)
    finished = run(chat_template=file, rollout={"chat_template_kwargs": {"brief": True}})
    old = as_an_earlier_release_saved_it(finished, tmp_path / "old")
    assert prompt_of(export(old, tmp_path / "one")) == "Be brief." + PROMPT
    assert evaluate(old, progress=False)["eval/all/loss"] == pytest.approx(
        loss_of(finished), abs=1e-4
    )
    with open(file, "a") as edited:
        edited.write("!")
    with pytest.raises(UserError, match=r"which has changed\. Name it with --chat-template"):
        export(old, tmp_path / "two")
    assert prompt_of(export(old, tmp_path / "two", chat_template=template)) == "Be brief." + PROMPT


def test_an_earlier_releases_template_is_found_when_the_project_has_moved(run, template, tmp_path):
    (tmp_path / "project/templates").mkdir(parents=True)
    finished = run(chat_template=shutil.copy(template, tmp_path / "project/templates"))
    as_an_earlier_release_saved_it(finished, tmp_path / "project/runs/old")
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert prompt_of(export(moved / "runs/old", tmp_path / "out")) == PROMPT


def test_a_run_that_recorded_the_old_default_for_the_head_resumes(run, template, tmp_path):
    keys = {"chat_template": str(template), "run_dir": str(tmp_path / "run")}
    run(**keys, lora={"train_unembed": False})
    assert not files.read_manifest(run(**keys, steps=2).checkpoint).spec.train_unembed


def chat(server, model, key="tml-test"):
    body = {"model": model, "messages": QUESTION, "max_tokens": 9, "temperature": 0}
    url = f"{server.url}/v1/chat/completions"
    return httpx.post(url, json=body, headers={"Authorization": f"Bearer {key}"}, timeout=60).json()


def test_a_servers_checkpoints_keep_their_own_templates(trained_run, run, base, template, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    flagged = tmp_path / "flagged.jinja"
    flagged.write_text("Served. " + CHATML)
    with (
        serving.serve(base, tmp_path / "data", "--chat-template", flagged) as server,
        server.connect() as service,
    ):
        first = (
            service.create_lora_training_client(str(base), rank=4)
            .result()
            .save_state("first")
            .result()
            .path
        )
        settings = {
            "rollout": {"chat_template_kwargs": {"brief": True}},
            "optimizer": {"learning_rate": 2e-3},
        }
        finished = run(
            server=server.url,
            chat_template=str(template),
            steps=30,
            checkpoints={"interval": 30},
            **settings,
        )
        assert loss_of(finished) == pytest.approx(loss_of(trained_run), abs=1e-3)
        plain = read(run(server=server.url).checkpoint / "tinker.json")["path"]
        assert prompt_of(export(plain, tmp_path / "plain", server, merge=True)) == prompt_of(base)
    path = read(finished.checkpoint / "tinker.json")["path"]

    with serving.serve(base, tmp_path / "data") as server:
        service = server.connect()
        assert chat(server, first)["usage"]["prompt_tokens"] == len(
            tokenizer.encode("Served. " + PROMPT)
        )
        assert chat(server, str(base))["usage"]["prompt_tokens"] == len(
            tokenizer.encode("Hi<|end|>")
        )
        again = (
            service.create_training_client_from_state(first)
            .result()
            .save_state("again")
            .result()
            .path
        )
        assert prompt_of(export(again, tmp_path / "again", server)) == "Served. " + PROMPT

        assert chat(server, path)["choices"][0]["message"]["content"] == "ok"
        prompt = tinker.ModelInput.from_ints(tokenizer.encode("Be brief." + PROMPT))
        sampler = service.create_sampling_client(path).result()
        sampled = sampler.sample(
            prompt, 1, tinker.SamplingParams(max_tokens=9, temperature=0)
        ).result()
        assert tokenizer.decode(sampled.sequences[0].tokens) == "ok<|im_end|>"
        assert prompt_of(export(finished.run_dir, tmp_path / "run", server)) == "Be brief." + PROMPT
        later = run(server=server.url, checkpoint=path, optimizer={"learning_rate": 0})
        assert loss_of(later) == pytest.approx(loss_of(finished), abs=1e-4)

        tinker.RestClient(
            base_url=server.url, api_key="tml-test"
        ).publish_checkpoint_from_tinker_path(path).result()
        service.close("success").result()
        _, key = KeyStore(tmp_path / "data").create("ada")
        assert "a client's chat template" in chat(server, path, key)["error"]["message"]
