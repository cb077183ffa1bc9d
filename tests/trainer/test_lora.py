"""A run's `[lora]` table, and runs that start from an adapter that was made elsewhere."""

import json
import shutil
import tomllib

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tinsmith
from tests import peft_adapters, tiny
from tests.hub_stand_in import serving_hub
from tests.trainer.resume.run_checks import check
from tinsmith import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.engine.named_checkpoint import read_named_checkpoint
from tinsmith.export.checkpoint import ExportOptions, export_checkpoint
from tinsmith.launch.engines import open_engine
from tinsmith.store.checkpoints.files import read_manifest
from tinsmith.trainer.config.loading import load_config


@pytest.fixture
def sft(model_folder, tmp_path):
    """A run on one row, whose steps are those of `peft_losses`."""
    return {
        "model": str(model_folder),
        "method": "sft",
        "device": "cpu",
        "run_dir": str(tmp_path / "run"),
        "steps": 3,
        "batch_size": 1,
        "data": {"train": [peft_adapters.ROW]},
        "optimizer": {"learning_rate": 0.01, "eps": 1e-4},
    }


@pytest.fixture
def hub(tmp_path):
    with serving_hub(tmp_path / "home") as hub:
        yield hub


def peft_losses(model, steps):
    """Trains a PEFT model, and returns its loss before each step."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 0.01, (0.9, 0.95), 1e-4, weight_decay=0)
    losses = []
    for _ in range(steps):
        loss = peft_adapters.loss(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return pytest.approx(losses, abs=1e-4)


def losses(run):
    return [row["loss"] for row in run.metrics]


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"dropout": 0.05}, "lora: dropout = 0.05 is not offered: sequences share"),
        ({"lora_dropout": 0.1}, "lora_dropout = 0.1 is not offered: sequences share"),
        ({"use_dora": True}, "use_dora = true is not offered: DoRA rescales"),
        ({"r": 8}, "Did you mean lora.rank"),
        ({"lora_alpha": 8}, "Did you mean lora.alpha"),
        ({"alpha": 0}, "lora.alpha: should be greater"),
        ({"target_modules": []}, "lora.target_modules: should be a list of names"),
        ({"rank": 0, "alpha": 8}, "alpha has no effect unless rank is above 0"),
    ],
)
def test_a_mistake_in_the_table_is_named(lora, message):
    with pytest.raises(UserError, match=message):
        load_config({"model": "m", "lora": lora}, {})


def test_dropout_and_dora_may_be_given_as_off():
    lora = {"dropout": 0, "lora_dropout": 0.0, "use_dora": False}
    assert load_config({"model": "m", "lora": lora}, {}) == load_config({"model": "m"}, {})


def test_a_wrong_target_is_refused_without_the_weights(sft, model_folder, tmp_path):
    bare = shutil.copytree(model_folder, tmp_path / "bare", ignore=lambda *_: ["model.safetensors"])
    for target, message in [("qproj", "Did you mean 'q_proj'"), ("embed_tokens", "does not reach")]:
        with pytest.raises(UserError, match=message):
            check(sft, model=bare, lora={"target_modules": [target]})


def test_an_export_has_the_true_scale_and_targets_and_so_has_a_merge(sft, tmp_path):
    lora = {"rank": 4, "alpha": 7, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]}
    run = tinsmith.train(sft, lora=lora, eval={"data": [peft_adapters.ROW]})
    for name in ("adapter", "merged"):
        options = ExportOptions(merge=name == "merged")
        export_checkpoint(str(run.run_dir), "", "", tmp_path / name, options)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["use_rslora"]) == (4, 7, True)
    assert {name.rpartition(".")[2] for name in config["target_modules"]} == {"v_proj", "up_proj"}
    adapted = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    trained_loss = run.evaluations[-1]["eval/all/loss"]
    assert trained_loss < losses(run)[0] - 0.1
    for model in (adapted, merged):
        assert peft_adapters.loss(model).item() == pytest.approx(trained_loss, abs=1e-4)


def test_a_trainers_adapter_trains_on_and_resumes_as_in_peft(sft, model_folder, tmp_path, caplog):
    """It is in bf16, on some layers, among a `Trainer`'s other files, and names the base model."""
    peft_adapters.save(tmp_path / "out/checkpoint-90", model_folder)
    folder = tmp_path / "out/checkpoint-100"
    settings = {"r": 3, "lora_alpha": 5, "use_rslora": True, "layers_to_transform": [1]}
    model = peft_adapters.save(folder, model_folder, lora_dropout=0.05, **settings)
    file = folder / "adapter_model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(file).items()}, file)
    tiny.tokenizer().save_pretrained(folder)
    for name in ("optimizer.pt", "trainer_state.json", "training_args.bin", "rng_state.pth"):
        (folder / name).write_text("never opened")

    config = sft | {"model": None, "checkpoint": str(tmp_path / "out")}
    tinsmith.train(config, steps=2)
    shutil.rmtree(tmp_path / "out")
    run = tinsmith.train(config)
    assert losses(tinsmith.train(run.run_dir, steps=4)) == peft_losses(model, 4)
    assert caplog.text.count("no dropout is applied") == 1


def save_resized(folder, vocab_size, *, tied=True, **new_tokens):
    """Saves an adapter as TRL does after a resize, and returns its base and its logits of `ROW`."""
    model = tiny.model(tie_word_embeddings=tied)
    tokenizer = tiny.tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    tokenizer.add_special_tokens(new_tokens)
    tokenizer.save_pretrained(folder / "peft")
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder / "peft", save_embedding_layers=True)
    start = {"model": folder / "base", "checkpoint": folder / "peft"}
    return start, adapted(torch.tensor([peft_adapters.TOKENS])).logits[0, :-1].detach()


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_with_a_new_pad_token_loads_unless_it_trained_the_embeddings(
    sft, tmp_path, tied
):
    start, logits = save_resized(tmp_path, tiny.VOCABULARY + 8, tied=tied, pad_token="<|fill|>")
    targets = torch.tensor(peft_adapters.TOKENS[1:])
    expected = torch.nn.functional.cross_entropy(logits[:, : tiny.VOCABULARY], targets).item()
    metrics = tinsmith.evaluate(sft, **start, eval={"data": [peft_adapters.ROW]})
    assert metrics["eval/all/loss"] == pytest.approx(expected, abs=1e-5)

    file = tmp_path / "peft/adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in ("lm_head", "model.embed_tokens"):
        key = f"base_model.model.{name}.weight"
        save_file(tensors | {key: tensors[key] * 1.1}, file)
        with pytest.raises(UserError, match=rf"{name}\.weight' differs from this base model's"):
            check(sft, **start)


def test_embeddings_may_be_cut_to_the_tokenizer_but_a_new_token_is_refused(sft, tmp_path):
    start, _ = save_resized(tmp_path / "cut", len(tiny.tokenizer()))
    assert check(sft, **start) == 0
    start, _ = save_resized(tmp_path / "new", tiny.VOCABULARY, sep_token="<|sep|>")
    with pytest.raises(UserError, match=r"its tokenizer has '<\|sep\|>' as token 262"):
        check(sft, **start)


def test_a_renamed_token_is_refused_only_if_the_template_writes_it(sft, tmp_path):
    """Unsloth gives EOS the name of its template's end of turn."""
    peft_adapters.save(tmp_path / "peft")
    file = tmp_path / "peft/tokenizer_config.json"
    renamed = {"added_tokens_decoder": {str(tiny.EOS): {"content": "<|im_end|>"}}}
    file.write_text(json.dumps(renamed))
    assert check(sft, checkpoint=tmp_path / "peft") == 0
    template = tiny.tokenizer().chat_template.replace("<|end|>", "<|im_end|>")
    file.write_text(json.dumps(renamed | {"chat_template": template}))
    with pytest.raises(UserError, match=r"its tokenizer has '<\|im_end\|>' as token 0"):
        check(sft, checkpoint=tmp_path / "peft")
    with (
        open_engine(ModelOptions(sft["model"], "cpu")) as (engine, _),
        pytest.raises(UserError, match="its tokenizer has"),
    ):
        read_named_checkpoint("served", str(tmp_path / "peft"), engine)


def test_another_alpha_than_the_adapters_is_honoured_from_the_same_function(sft, tmp_path):
    model = peft_adapters.save(tmp_path / "peft", lora_alpha=6)
    lora = {"rank": 4, "alpha": 24, "target_modules": ".*[qv]_proj"}
    run = tinsmith.train(sft, checkpoint=tmp_path / "peft", lora=lora)
    assert read_manifest(run.checkpoint).spec.alpha == 24
    assert losses(run)[0] == pytest.approx(peft_adapters.loss(model).item(), abs=1e-5)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] *= 4
            layer.lora_B.default.weight.data /= 4
    assert losses(run) == peft_losses(model, 3)
    with pytest.raises(UserError, match=r"lora\.alpha was 24\.0 and is now 8"):
        check(sft, checkpoint=tmp_path / "peft", lora={"alpha": 8})


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"rank": 32}, "it has rank = 4, but rank = 32 was asked for. Leave rank out"),
        ({"target_modules": ["q_proj"]}, "it adapts .*v_proj, which target_modules does not match"),
        ({"target_modules": "all-linear"}, "it does not adapt .*down_proj"),
        ({"train_attn": False}, "it has train_attn = true"),
    ],
)
def test_what_contradicts_the_adapter_is_refused_by_name(sft, tmp_path, lora, message):
    peft_adapters.save(tmp_path / "peft")
    with pytest.raises(UserError, match=message):
        check(sft, checkpoint=tmp_path / "peft", lora=lora)


def test_an_adapter_on_the_hub_is_pinned_and_a_resume_needs_no_hub(
    sft, model_folder, hub, tmp_path
):
    model = peft_adapters.save(tmp_path / "first", model_folder)
    (tmp_path / "first/optimizer.pt").write_text("large")
    commit = hub.commit("ada/tin", tmp_path / "first")
    config = sft | {"model": None, "checkpoint": "ada/tin"}
    run = tinsmith.train(config, steps=1)
    assert hub.downloaded() == {"adapter_config.json", "adapter_model.safetensors"}
    stored = tomllib.loads((run.run_dir / "config.toml").read_text())
    assert (stored["checkpoint"], stored["model"]) == (f"ada/tin@{commit}", str(model_folder))

    newer = peft_adapters.save(tmp_path / "second", model_folder, r=2)
    hub.commit("ada/tin", tmp_path / "second")
    for name, expected in [("ada/tin", newer), (f"ada/tin@{commit}", model)]:
        metrics = tinsmith.evaluate(config, checkpoint=name, eval={"data": [peft_adapters.ROW]})
        assert metrics["eval/all/loss"] == pytest.approx(peft_adapters.loss(expected).item())

    shutil.rmtree(tmp_path / "home")
    hub.requests.clear()
    assert losses(tinsmith.train(config)) == peft_losses(model, 3)
    assert hub.requests == []


def test_a_teacher_and_a_reference_from_the_hub_outlast_it(config, hub, tmp_path):
    for repo, rank in [("ada/student", 2), ("ada/teacher", 8)]:
        peft_adapters.save(tmp_path / "adapter", r=rank)
        hub.commit(repo, tmp_path / "adapter")
    config |= {
        "checkpoint": "ada/student",
        "lora": None,
        "teacher": {"checkpoint": "ada/teacher@main"},
        "algorithm": {"use_kl_loss": True},
    }
    tinsmith.train(config, steps=1)
    shutil.rmtree(tmp_path / "home")
    hub.requests.clear()
    assert len(tinsmith.train(config, steps=2).metrics) == 2
    assert hub.requests == []


def test_what_the_hub_cannot_give_is_named_before_any_weights_are_fetched(sft, hub, tmp_path):
    peft_adapters.save(tmp_path / "dora", use_dora=True)
    hub.commit("ada/dora", tmp_path / "dora")
    hub.commit("ada/whole", {"config.json": b"{}", "model.safetensors": b""})
    plain = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}).encode()
    hub.commit("ada/pickle", {"adapter_config.json": plain, "adapter_model.bin": b""})
    for name, message in [
        ("ada/absent", "ada/absent is not a folder, nor a repository on the Hub"),
        ("ada/dora@v2", "a revision that the repository does not have"),
        ("ada/dora", "use_dora=True is not offered: DoRA rescales"),
        ("ada/whole", "is not a PEFT adapter"),
        ("ada/pickle", "has no adapter_model.safetensors"),
    ]:
        with pytest.raises(UserError, match=f"checkpoint: .*{message}"):
            check(sft, checkpoint=name)
    assert hub.downloaded() == {"adapter_config.json"}


def test_a_mistyped_path_is_not_looked_for_on_the_hub(sft, hub, tmp_path, monkeypatch):
    (tmp_path / "project/runs/first").mkdir(parents=True)
    file = tmp_path / "project/run.toml"
    file.write_text('checkpoint = "runs/frist"')
    with pytest.raises(UserError, match=r"runs/frist is not a folder\. Did you mean .*runs/first"):
        check(file, **sft)
    monkeypatch.chdir(tmp_path / "project")
    with pytest.raises(UserError, match=r"runs/frist is not a folder\. Did you mean .*runs/first"):
        check(sft, checkpoint="runs/frist")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="runs/first is not a folder"):
        check(sft, checkpoint="runs/first")
    assert hub.requests == []
