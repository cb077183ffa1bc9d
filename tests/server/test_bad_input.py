"""Bad input gets a user error that names its cause, and changes nothing for anyone."""

import contextlib
import math

import numpy as np
import pytest
import tinker

from tests import tiny
from tests.server.sdk import assert_same, datum, sample, train, trainer_logprobs

IMAGE = tinker.ModelInput(
    chunks=[tinker.types.ImageChunk(data=b"png", format="png", expected_tokens=1)]
)

BAD_DATA = {
    r"model_input\[1\] = 300 is outside the vocabulary": datum([1, 300, 2], target_tokens=[1, 2]),
    r"model_input\[0\] = -1 is outside": datum([-1, 2]),
    r"target_tokens\[1\] = 300 is outside": datum([1, 2, 300]),
    r"target_tokens\[0\] = -100 is outside": datum([1, -100]),
    "target_tokens must hold integer": datum(
        [1, 2], target_tokens=tinker.TensorData([1.5], "float32")
    ),
    "weights has 6 entries but target_tokens has 7": datum(weights=[1.0] * 6),
    "target_tokens has 2 entries but model_input has 7": datum(target_tokens=[1, 2]),
    "loss_fn_inputs lacks weights": datum(weights=None),
    "loss_fn_inputs lacks target_tokens": datum(target_tokens=None),
    "unknown loss_fn_inputs key 'advantages'": datum(advantages=[1.0] * 7),
    r"weights\[1\] = nan": datum([1, 2, 3], weights=[1.0, math.nan]),
    r"weights\[0\] = inf": datum([1, 2], weights=[math.inf]),
    "model_input is empty": datum([1]),
    "model_input has 513 tokens, which exceeds the context of 512": datum([1] * (tiny.CONTEXT + 2)),
    ".*takes no images": tinker.Datum(
        model_input=IMAGE, loss_fn_inputs=datum([1, 2]).loss_fn_inputs
    ),
}


@contextlib.contextmanager
def refused(message):
    with pytest.raises(tinker.RequestFailedError, match=message) as caught:
        yield
    assert caught.value.category == "user"


def test_bad_data_touches_neither_its_own_model_nor_one_beside_it(new_trainer):
    solo = new_trainer()
    careless = new_trainer()
    neighbour = new_trainer()
    before = trainer_logprobs(careless)
    step = tinker.AdamParams(learning_rate=1e-2)
    for message, bad in BAD_DATA.items():
        neighbour.forward_backward([datum()], "cross_entropy")
        failing = careless.forward_backward([datum(), bad], "cross_entropy")
        neighbour.optim_step(step)
        with refused(f"datum 1: {message}"):
            failing.result()

    assert careless.optim_step(step).result().metrics["failed_passes:sum"] == len(BAD_DATA)
    assert_same(trainer_logprobs(careless), before)
    train(solo, len(BAD_DATA))
    assert_same(trainer_logprobs(neighbour), trainer_logprobs(solo))


def test_bad_optimizer_settings_keep_the_pending_gradient(trainer):
    trainer.forward_backward([datum()], "cross_entropy")
    for name, value in {
        "learning_rate": -1,
        "weight_decay": math.nan,
        "beta1": 1,
        "beta2": -0.1,
        "eps": 0,
        "grad_clip_norm": -1,
    }.items():
        with refused(name):
            trainer.optim_step(tinker.AdamParams(**{name: value})).result()
    assert trainer.optim_step(tinker.AdamParams()).result().metrics["unclipped_grad_l2:mean"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": -1}, "rank must be between"),
        ({"rank": 10**9}, "limit on rank is 1024"),
        ({"rank": 0, "train_mlp": False}, "rank 0 trains every weight"),
        ({"base_model": "other/model"}, "'other/model' is not served"),
        ({"optimizer": tinker.types.DimuonOptimizerConfig()}, "'dimuon' is not offered"),
    ],
)
def test_a_model_that_cannot_be_made(server, service, options, message):
    with refused(message):
        service.create_lora_training_client(**{"base_model": server.model} | options).result()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [1, 300]}, r"prompt\[1\] = 300 is outside"),
        ({"prompt": [1] * 513}, "exceeds the context"),
        ({"temperature": -0.1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**12}, r"max_tokens \(1000000000000\) exceeds the context"),
        ({"count": 0}, "num_samples"),
        ({"count": 10**9}, "num_samples"),
        ({"stop": [""]}, "stop string"),
        ({"stop": [300]}, "stop token"),
        ({"options": {"topk_prompt_logprobs": 301}}, "topk_prompt_logprobs"),
        (
            {
                "options": {
                    "target_prompt_logprobs": tinker.TensorData.from_numpy(np.full((7, 1), 300))
                }
            },
            "outside",
        ),
    ],
)
def test_a_sample_with_bad_settings(base, arguments, message):
    with refused(message):
        sample(base, **arguments).result()


def test_a_checkpoint_name_cannot_be_a_path(server, trainer):
    before = sorted(server.data.glob("checkpoints/*"))
    for name in ("..", "../up", "a..b", "a/b", "a\0b", "", "x" * 201):
        for save in (trainer.save_state, trainer.save_weights_for_sampler):
            with refused("checkpoint name"):
                save(name).result()
    assert sorted(server.data.glob("checkpoints/*")) == before


def test_weights_that_are_not_here(service):
    with pytest.raises(tinker.BadRequestError, match="not served"):
        service.create_sampling_client(base_model="other/model").result()
    with pytest.raises(tinker.NotFoundError, match="does not exist"):
        service.create_sampling_client(model_path="tinker://run/sampler_weights/missing").result()
    with pytest.raises(tinker.NotFoundError, match="does not exist"):
        service.create_training_client_from_state("tinker://run/weights/missing").result()
