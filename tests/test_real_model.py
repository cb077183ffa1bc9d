"""What only a trained model can show."""

import os
import re
import sys

import numpy as np
import peft
import pytest
import transformers

from tests import forking, reference, serving
from tests.manual import pages
from tests.paths import ROOT
from tests.server import sdk
from tests.server.test_checkpoints import folder_of

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def plain():
    return reference.pretrained(MODEL)


def chat(question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    messages = [{"role": "user", "content": question}]
    return tokenizer, tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers|fan_in_fan_out)")
@pytest.mark.parametrize("name", [MODEL, "openai-community/gpt2"])
def test_sampler_trainer_and_peft_agree(name, tmp_path):
    plain = reference.pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(
        "Here is how a kettle works, step by step."
    )
    with serving.serve(name, tmp_path) as server, server.connect() as service:
        trainer = service.create_lora_training_client(name, seed=0).result()
        sdk.train(trainer, 2, prompt, learning_rate=1e-4)
        path = trainer.save_weights_for_sampler("moved").result().path
        sampler = service.create_sampling_client(model_path=path).result()
        sequences = (
            sdk.sample(sampler, prompt, 4, max_tokens=48, seed=0, stop=[]).result().sequences
        )
        outputs = trainer.forward(
            [sdk.datum(prompt + each.tokens) for each in sequences], "cross_entropy"
        ).result()
        adapted = peft.PeftModel.from_pretrained(plain, folder_of(server, path))

    for sequence, output in zip(sequences, outputs.loss_fn_outputs, strict=True):
        trained = output["logprobs"].to_numpy()
        expected = reference.continuation_logprobs(
            adapted, prompt[:1], prompt[1:] + sequence.tokens
        )
        np.testing.assert_allclose(trained, expected, rtol=0, atol=5e-4)
        np.testing.assert_allclose(sequence.logprobs, trained[len(prompt) - 1 :], rtol=0, atol=5e-4)


@pytest.mark.usefixtures("plain")
def test_the_example_and_the_readmes_script_run(tmp_path):
    # Half of the example's steps are enough to show that it learns.
    example = (ROOT / "examples" / "rl_loop.py").read_text().replace("range(8)", "range(4)")
    with serving.serve(MODEL, tmp_path) as server:
        readme_output, example_output = (
            forking.check_output([sys.executable, "-c", code], env=os.environ | server.environment)
            for code in (pages.script("README"), example)
        )
    assert "metal is tin" in readme_output
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", example_output)]
    assert rewards[-1] > rewards[0] + 0.3
    assert "tinker://" in example_output


def test_the_demo_learns_and_leaves_an_adapter_that_peft_can_use(plain, tmp_path):
    output = forking.check_output([*serving.TINSMITH, "demo"], cwd=tmp_path)
    before, after = map(int, re.search(r"accuracy: (\d+)% before, (\d+)% after", output).groups())
    assert after - before >= 50

    tokenizer, prompt = chat(
        "On Friday we send a box of drums to Quito. Which day is named? Answer in one word."
    )
    adapted = peft.PeftModel.from_pretrained(plain, tmp_path / "runs" / "demo-1")
    reply = adapted.generate(
        input_ids=adapted.lm_head.weight.new_tensor([prompt]).long(), max_new_tokens=12
    )
    assert tokenizer.decode(reply[0, len(prompt) :], skip_special_tokens=True).strip() == "Friday"
