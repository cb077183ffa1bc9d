"""Runs on a 4-bit base, and what their checkpoints give in each later use."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import tinsmith
from tests import reference, tiny
from tests.backends.torch.quantization.helpers import load_with_bitsandbytes
from tinsmith.core.errors import UserError
from tinsmith.export.checkpoint import ExportOptions, export_checkpoint
from tinsmith.launch import runs

ROWS = [{"prompt": "tin", "completion": "smith"}]


def sft_config(model, **keys):
    return {
        "model": str(model),
        "method": "sft",
        "device": "cpu",
        "steps": 2,
        "batch_size": 1,
        "lora": {"rank": 4},
        "data": {"train": ROWS},
        "eval": {"data": ROWS},
        "optimizer": {"learning_rate": 0.02},
    } | keys


def eval_loss(config, **overrides):
    return tinsmith.evaluate(config, progress=False, **overrides)["eval/all/loss"]


def loss_of(model):
    """Returns the mean loss of the one row's completion, with its end of turn."""
    prompt, completion = map(tiny.tokenizer().encode, ["tin<|end|>", "smith<|end|>"])
    return pytest.approx(
        -reference.continuation_logprobs(model, prompt, completion).mean(), abs=1e-4
    )


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("nf4") / "run"
    config = sft_config(model_folder, quantization="nf4", run_dir=str(run_dir))
    return tinsmith.train(config, progress=False)


def test_a_checkpoint_is_evaluated_as_it_was_trained_unless_told_otherwise(
    run, model_folder, tmp_path, caplog
):
    in_4_bits = loss_of(
        PeftModel.from_pretrained(load_with_bitsandbytes(model_folder), run.checkpoint)
    )
    unquantised = loss_of(
        PeftModel.from_pretrained(reference.pretrained(model_folder), run.checkpoint)
    )
    assert in_4_bits.expected != unquantised
    config = sft_config(model_folder)
    export_checkpoint(str(run.run_dir), "", "", tmp_path / "adapter", ExportOptions())

    assert eval_loss(run.run_dir) == in_4_bits
    assert eval_loss(config, checkpoint=str(run.run_dir)) == in_4_bits
    assert eval_loss(config, checkpoint=str(tmp_path / "adapter")) == in_4_bits
    assert "other results" not in caplog.text
    assert eval_loss(run.run_dir, quantization="none") == unquantised
    assert "records quantization nf4" in caplog.text


def test_a_run_that_starts_from_a_checkpoint_keeps_its_quantization(run, model_folder, tmp_path):
    start = shutil.copytree(run.checkpoint, tmp_path / "start")
    config = sft_config(model_folder, checkpoint=str(start), run_dir=str(tmp_path / "run"), steps=1)
    tinsmith.train(config, progress=False)
    shutil.rmtree(start)
    resumed = tinsmith.train(config, steps=2, progress=False)
    manifest = json.loads((resumed.checkpoint / "tinsmith.json").read_text())
    assert manifest["base_quantization"] == "nf4"


def test_a_run_does_not_resume_in_another_quantization(run, model_folder, tmp_path):
    run_dir = shutil.copytree(run.run_dir, tmp_path / "run")
    config = sft_config(model_folder, run_dir=str(run_dir), steps=3)
    with pytest.raises(UserError, match="quantization was nf4 and is now not set"):
        tinsmith.train(config, progress=False)
    with pytest.raises(UserError, match=r"records quantization nf4.* or to none to accept"):
        tinsmith.train(config, accept_changes=True, progress=False)


def test_a_published_4_bit_model_takes_its_peft_adapter_but_no_full_fine_tuning(
    model_folder, tmp_path, monkeypatch
):
    base = tmp_path / "tiny-bnb-4bit"
    load_with_bitsandbytes(model_folder, bnb_4bit_use_double_quant=True).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(load_with_bitsandbytes(base), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert eval_loss(sft_config(base), checkpoint=str(tmp_path / "adapter")) == loss_of(adapted)

    monkeypatch.delattr(runs, "open_engine")
    with pytest.raises(UserError, match="held in 4 bits, which full fine-tuning cannot use"):
        tinsmith.train(sft_config(base, lora={"rank": 0}, run_dir=str(tmp_path / "run")))


@pytest.mark.parametrize(
    ("teacher_keys", "is_same"), [({}, True), ({"quantization": "none"}, False)]
)
def test_a_teacher_has_the_runs_quantization_unless_it_has_its_own(
    teacher_keys, is_same, config, model_folder, tmp_path
):
    """The teacher is a copy of the student's base, so only quantization can set them apart."""
    teacher = {"model": str(shutil.copytree(model_folder, tmp_path / "teacher"))} | teacher_keys
    keys = {"quantization": "nf4", "steps": 1, "teacher": teacher}
    [metrics] = tinsmith.train(config | keys, progress=False).metrics
    assert (abs(metrics["kl/teacher"]) < 1e-4) == is_same


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora": {"rank": 0}}, "full fine-tuning cannot train 4-bit weights"),
        ({"backend": "jax"}, "nf4 needs the torch backend, and not jax"),
        ({"backend": "fsdp"}, "nf4 needs the torch backend, and not fsdp"),
        ({"inference_config": {"replicas": 1}}, "nf4 needs the built-in sampler"),
        ({"server": "http://127.0.0.1:1"}, "quantization has no effect.*Set it on the server"),
        ({"teacher": {"quantization": "nf4"}}, "teacher.quantization has no effect"),
        ({"quantization": "int4"}, "quantization.*nf4"),
    ],
)
def test_what_cannot_go_with_nf4_is_refused_before_loading(keys, message, config, monkeypatch):
    monkeypatch.delattr(runs, "open_engine")
    with pytest.raises(UserError, match=message):
        tinsmith.train(config | {"quantization": "nf4"} | keys, progress=False)
