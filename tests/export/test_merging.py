"""A merge names its base, and its distance from the trained model is what `transformers` finds."""

import json
import re
import shutil
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import reference, tiny
from tests.backends.torch.quantization.files import edit_config
from tests.backends.torch.quantization.helpers import load_with_bitsandbytes
from tests.export.helpers import command, export, run_card, train_on_chats, train_on_tokens
from tinsmith import train
from tinsmith.backends.torch import merge
from tinsmith.export.merging import sample_tokens
from tinsmith.export.tokenizer import read_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted(model, run):
    return peft.PeftModel.from_pretrained(model, max(run.glob("checkpoints/*/policy")))


def differences(out, *models):
    """Returns how far each model but the first is from it, on the text that an export measures."""
    tokens = sample_tokens(read_tokenizer(out))
    first, *others = (
        np.array(reference.continuation_logprobs(model, tokens[:1], tokens[1:])) for model in models
    )
    return [np.abs(other - first) for other in others]


def assert_reported(out, printed, trained, base):
    """Checks the figures that the command printed and that the card has, to their two digits."""
    to_export, to_base = differences(out, trained, load(out), base)
    (sentence,) = re.findall(r"On \d+ tokens.*", printed)
    assert sentence in (out / "README.md").read_text()
    figures = re.search(r"by (\S+) on average, and (\S+) at most.* by (\S+) on", sentence).groups()
    expected = [to_export.mean(), to_export.max(), to_base.mean()]
    assert list(map(float, figures)) == pytest.approx(expected, rel=0.05, abs=1e-4)
    return to_export


def assert_plain_model(out):
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    _, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_distance_of_a_rounded_merge_is_measured(chat_base, tmp_path, capsys, stored):
    base = shutil.copytree(chat_base, tmp_path / "my-base")
    load(base).to(stored).save_pretrained(base)
    run = train_on_chats(base, tmp_path, steps=2).run_dir
    out = export(run, tmp_path / "out", "--merge", "--dtype", "bfloat16")
    printed = capsys.readouterr().out
    assert "Merged in bfloat16 into the weights that it was trained on: `my-base`." in printed
    assert assert_reported(out, printed, adapted(load(base), run), load(base)).max() > 5e-3


def test_an_adapter_from_nf4_is_merged_into_what_it_was_trained_on_unless_asked(
    chat_base, tmp_path, capsys
):
    run = train_on_chats(chat_base, tmp_path, quantization="nf4").run_dir
    four_bit = load_with_bitsandbytes(chat_base)
    trained = adapted(load_with_bitsandbytes(chat_base), run)

    out = export(run, tmp_path / "default", "--merge")
    printed = capsys.readouterr().out
    assert "dequantised from nf4" in printed
    assert assert_reported(out, printed, trained, four_bit).max() < 1e-4
    assert_plain_model(out)

    out = export(run, tmp_path / "original", "--merge", "--merge-into", "original")
    printed = capsys.readouterr().out
    assert "It was trained on weights in nf4." in printed
    assert assert_reported(out, printed, trained, four_bit).max() > 0.1
    assert differences(out, adapted(load(chat_base), run), load(out))[0].max() < 1e-4

    output, variables = run_card(export(run, tmp_path / "adapter"))
    assert output == "Tin.\n"
    assert variables["generate"].model.is_loaded_in_4bit


def test_a_published_bitsandbytes_base_merges_to_a_plain_model(chat_base, tmp_path, capsys):
    base = shutil.copytree(chat_base, tmp_path / "base-4bit")
    load_with_bitsandbytes(chat_base, bnb_4bit_use_double_quant=True).save_pretrained(base)
    run = train_on_chats(base, tmp_path, steps=2).run_dir
    four_bit = load_with_bitsandbytes(base)
    trained = adapted(load_with_bitsandbytes(base), run)

    out = export(run, tmp_path / "default", "--merge")
    assert assert_reported(out, capsys.readouterr().out, trained, four_bit).max() < 1e-4
    assert_plain_model(out)

    flags = ["--merge", "--merge-into", "original"]
    assert "made from with --base-model" in command("export", run, tmp_path / "original", *flags)
    out = export(run, tmp_path / "original", *flags, "--base-model", chat_base)
    printed = capsys.readouterr().out
    assert re.search(f"into `{chat_base.name}`. It was trained on .* from `base-4bit`", printed)
    assert assert_reported(out, printed, trained, four_bit).max() > 0.1


def test_an_fp8_base_merges_to_a_plain_model(chat_base, tmp_path):
    base = shutil.copytree(chat_base, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    dequantised = load(chat_base)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale.reshape(1, 1)
        dequantised.get_parameter(name).data = tensors[name].float() * scale
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    edit_config(base, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    run = train_on_chats(base, tmp_path, steps=2).run_dir
    out = export(run, tmp_path / "out", "--merge")
    assert_plain_model(out)
    assert "`base`, dequantised from fp8" in (out / "README.md").read_text()
    assert differences(out, adapted(dequantised, run), load(out))[0].max() < 1e-4


@pytest.mark.parametrize(("family", "rank"), [("gpt_oss", 4), ("qwen3_5", 4), ("gpt2", 0)])
def test_other_architectures_are_measured_in_16_bits(tmp_path, capsys, family, rank):
    base = tmp_path / "base"
    tiny.model(family).bfloat16().save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    run = train_on_chats(base, tmp_path, steps=1, lora={"rank": rank}).run_dir
    exact = export(run, tmp_path / "exact", "--merge")
    capsys.readouterr()
    out = export(run, tmp_path / "out", "--merge", "--dtype", "bfloat16")
    assert_reported(out, capsys.readouterr().out, load(exact), load(base))


def test_a_model_that_cannot_be_scored_is_still_exported(hub_run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(merge, "score", None)
    out = export(hub_run, tmp_path / "out", "--merge")
    assert "could not be compared with the trained model" in caplog.text
    assert "log-probabilities" not in (out / "README.md").read_text()
    assert run_card(out)[0] == "Tin.\n"


def test_a_16_bit_merge_of_a_vision_model_never_holds_it_in_fp32(tmp_path):
    base = tmp_path / "base"
    tiny.save_grid_vision_model("qwen3_vl", base)
    tiny.tokenizer().save_pretrained(base)
    transformers.AutoModelForImageTextToText.from_pretrained(base).bfloat16().save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    del config["dtype"]
    config["text_config"]["dtype"] = "bfloat16"
    (base / "config.json").write_text(json.dumps(config))
    run = train_on_tokens(base, tmp_path)
    with mock.patch.object(merge, "load_pretrained", wraps=merge.load_pretrained) as loads:
        out = export(run, tmp_path / "out", "--merge", "--dtype", "bfloat16")
    assert [call.args[1] for call in loads.call_args_list] == [torch.bfloat16]
    assert "log-probabilities differ" in (out / "README.md").read_text()


def test_a_critic_that_its_run_deletes_during_the_merge_is_still_exported(chat_base, tmp_path):
    config = {
        "model": str(chat_base),
        "steps": 1,
        "batch_size": 1,
        "data": {"train": [{"prompt": "One?", "answer": "1"}]},
        "environment": {"env_class": "answer"},
        "rollout": {"max_tokens": 3, "n_samples_per_prompt": 2},
        "algorithm": {"advantage_estimator": "gae"},
    }
    run = train(config, run_dir=str(tmp_path / "run"), progress=False).run_dir
    (critic,) = run.glob("checkpoints/*/critic")
    load_pretrained = merge.load_pretrained

    def delete_and_load(*arguments, **options):
        shutil.rmtree(critic.parent)
        return load_pretrained(*arguments, **options)

    with mock.patch.object(merge, "load_pretrained", delete_and_load):
        assert (export(critic, tmp_path / "out", "--merge") / "value_head.safetensors").exists()
