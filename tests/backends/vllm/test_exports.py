"""The real vLLM serves an export with the command in its card, as the model was trained."""

import contextlib

import numpy as np
import pytest
import transformers

from tests import reference, tiny
from tests.backends.vllm import real_server
from tests.export.helpers import METAL, card_command, export, train_on_chats

pytestmark = pytest.mark.vllm


def train(folder, family):
    """Returns a base, and a run that adapted its head and taught it a template and a new stop."""
    base = folder / "base"
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(base)
    # vLLM takes no attention head under 32 wide, and for Qwen2 it ignores `head_dim`.
    tiny.model(family, hidden_size=128).save_pretrained(base)
    return base, train_on_chats(base, folder).run_dir


@contextlib.contextmanager
def serving_card(out, base):
    """Runs the card's command. `RealVllm` runs in the model's folder, so `.` is spelled out."""
    _, _, model, *flags = card_command(out, "vllm")
    flags = [flag.replace("=.", f"={out}") for flag in flags]
    with real_server.running(out if model == "." else base, *flags) as server:
        yield server


def assert_replies_as_trained(server, name, merged):
    body = {"model": name, "messages": METAL[:1], "temperature": 0, "max_tokens": 20}
    completion = server.ask("POST", "/v1/chat/completions", **body, logprobs=True).json()
    (choice,) = completion["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Tin.", "stop")
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template(METAL[:1], add_generation_prompt=True)["input_ids"]
    assert completion["usage"]["prompt_tokens"] == len(prompt)
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    expected = reference.continuation_logprobs(model, prompt, tokenizer.encode("Tin.<|im_end|>"))
    actual = [token["logprob"] for token in choice["logprobs"]["content"]]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_an_adapter_with_its_head_is_served_as_a_lora(tmp_path):
    base, run = train(tmp_path, "llama")
    merged = export(run, tmp_path / "merged", "--merge")
    with serving_card(export(run, tmp_path / "adapter"), base) as server:
        assert_replies_as_trained(server, "adapter", merged)


def test_where_vllm_refuses_an_adapters_head_the_merged_model_works(tmp_path):
    base, run = train(tmp_path, "qwen2")
    adapter = export(run, tmp_path / "adapter")
    with pytest.raises(AssertionError, match="lm_head"), serving_card(adapter, base):
        pass
    merged = export(run, tmp_path / "merged", "--merge")
    with serving_card(merged, base) as server:
        assert_replies_as_trained(server, str(merged), merged)
