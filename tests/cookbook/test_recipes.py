"""tinker-cookbook, unmodified and with its default losses, against a real server."""

import json
import math
import re
import sys
import time

import numpy as np
import peft
import pytest
import transformers

from tests import forking, reference
from tests.server import sdk

CHAT_SL = "tinker_cookbook.recipes.chat_sl.train"
MATH_RL = "tinker_cookbook.recipes.math_rl.train"
GUESS_NUMBER = "tinker_cookbook.recipes.multiplayer_rl.guess_number.train"
ARITHMETIC = {
    "env": "arithmetic",
    "groups_per_batch": 8,
    "group_size": 16,
    "learning_rate": 4e-3,
    "max_steps": 8,
}


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def said(role, content):
    return [{"role": role, "content": content}]


def assert_on_policy(run):
    assert np.abs(run.metric("optim/kl_sample_train_v1")).max() < 1e-4


@pytest.fixture(scope="module")
def chat_settings(tmp_path_factory):
    chats = (
        {"messages": said("user", f"Name metal {n}.") + said("assistant", "Zinc.")}
        for n in range(64)
    )
    file = write_lines(tmp_path_factory.mktemp("chats") / "chats.jsonl", chats)
    return {"dataset": file, "batch_size": 4, "learning_rate": 5e-3, "num_epochs": 3}


@pytest.fixture(scope="module")
def chat_sl(recipe, chat_settings):
    return recipe(CHAT_SL, **chat_settings).run()


def test_chat_sl_learns_its_replies(chat_sl, server):
    losses = chat_sl.metric("train_mean_nll")
    assert len(losses) == 48
    assert losses[-1] < losses[0] / 4
    tokenizer = transformers.AutoTokenizer.from_pretrained(server.model)
    prompt = tokenizer.encode("<|im_start|>user\nName metal 7.<|im_end|>\n<|im_start|>assistant\n")
    with server.connect() as service:
        sampler = service.create_sampling_client(
            model_path=chat_sl.checkpoints["final"]["sampler_path"]
        ).result()
        (reply,) = sdk.sample(sampler, prompt, temperature=0, max_tokens=20).result().sequences
    assert tokenizer.decode(reply.tokens) == "Zinc.<|im_end|>"


@pytest.mark.filterwarnings("ignore:.*embedding layers")
def test_weights_download_gives_an_adapter_with_the_servers_logprobs(chat_sl, server, tmp_path):
    path = chat_sl.checkpoints["final"]["sampler_path"]
    script = (
        f"from tinker_cookbook import weights; weights.download(tinker_path={path!r}, "
        f"output_dir={str(tmp_path)!r})"
    )
    forking.check_output([sys.executable, "-c", script], env=chat_sl.environment)
    adapted = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(server.model), tmp_path
    )
    with server.connect() as service:
        expected = sdk.sampler_logprobs(service.create_sampling_client(model_path=path).result())
    actual = reference.continuation_logprobs(
        adapted, sdk.EXAMPLE_TOKENS[:1], sdk.EXAMPLE_TOKENS[1:]
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_a_killed_run_resumes_from_its_checkpoint(recipe, server):
    run = recipe(MATH_RL, **ARITHMETIC | {"save_every": 4, "max_steps": 100})
    with run.started() as process:
        while not run.checkpoints:
            assert process.poll() is None, run.output
            time.sleep(0.05)
    last = list(run.checkpoints.values())[-1]
    step = last["batch"]
    before = run.metric("time/total")

    run.run(behavior_if_log_dir_exists="resume", max_steps=step + 2)
    assert f"Resumed training from {last['state_path']}" in run.output
    assert run.metric("progress/batch")[-2:] == [step, step + 1]
    assert run.metric("time/total")[: step - 1] == before[: step - 1]
    formats = run.metric("env/all/format")
    assert np.mean(formats[-2:]) > formats[0] + 0.15
    manifest = sdk.folder_of(server, run.checkpoints["final"]["state_path"]) / "tinsmith.json"
    assert json.loads(manifest.read_text())["optimizer_steps"] == step + 2


def test_math_rl_learns_to_end_its_replies(recipe):
    run = recipe(MATH_RL, **ARITHMETIC).run()
    formats = run.metric("env/all/format")
    assert len(formats) == 8
    assert formats[-1] > formats[0] + 0.2
    assert_on_policy(run)


def test_math_rl_learns_to_end_its_replies_while_sampling_ahead(recipe):
    run = recipe("tests.cookbook.in_flight", **ARITHMETIC, sampling_steps_ahead=1).run()
    formats = run.metric("env/all/format")
    assert len(formats) == 8
    assert formats[-1] > formats[0] + 0.2
    assert "final" in run.checkpoints
    first, newest = np.array(
        re.findall(r"first sampler (\S+), newest sampler (\S+)", run.output), float
    ).T
    assert np.ptp(first) > 0.1  # a snapshot would have stayed as it was
    np.testing.assert_allclose(first, newest, rtol=0, atol=1e-4)
    assert set(re.findall(r"sampled from a published sampler: (\w+)", run.output)) == {"True"}


def test_guess_number_learns_to_guess_over_ten_turns(recipe):
    settings = {
        "batch_size": 2,
        "group_size": 8,
        "max_tokens": 1,
        "learning_rate": 6e-3,
        "eval_every": 0,
    }
    run = recipe(GUESS_NUMBER, **settings, max_steps=5).run()
    rewards = run.metric("env/all/reward/total")
    assert min(run.metric("env/all/turns_per_episode")) > 5
    assert rewards[-1] > rewards[0] + 1.5
    assert_on_policy(run)


def test_dpo_comes_to_prefer_the_chosen_replies(recipe, tmp_path):
    replies = {
        "completion_A": said("assistant", "Lead."),
        "completion_B": said("assistant", "Tin."),
    }
    pairs = (
        {
            "comparison": {"prompt_conversation": said("user", f"Name metal {n}."), **replies},
            "label": "B",
        }
        for n in range(24)
    )
    run = recipe("tests.cookbook.dpo", pairs=write_lines(tmp_path / "pairs.jsonl", pairs)).run()
    losses = run.metric("dpo_loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)  # the policy starts as its reference
    assert losses[-1] < losses[0] / 2
    assert run.metric("accuracy")[-1] == 1


def test_a_kl_penalty_holds_the_policy_near_the_base(recipe):
    weak, strong = (
        recipe("tests.cookbook.kl_penalty", kl_penalty_coef=coefficient)
        .run()
        .metric("kl_policy_base")
        for coefficient in (1e-6, 1)
    )
    assert abs(weak[0]) < 1e-4
    assert abs(strong[0]) < 1e-4
    assert weak[-1] > 3 * abs(strong[-1])
