"""LoRA's alpha, rsLoRA and targets through `user_metadata`, with the real SDK."""

import json

import peft
import pytest
import tinker

from tests import reference, tiny
from tests.server import sdk

OPTIONS = {"lora_alpha": "5", "use_rslora": "true", "target_modules": "q_proj,up_proj"}
DESCRIBED = {
    "lora_rank": 8,
    "lora_alpha": 5,
    "use_rslora": True,
    "target_modules": ["q_proj", "up_proj"],
}


def info(http, trainer):
    return http.post("/get_info", json={"model_id": trainer.model_id}).json()


def load_state(http, trainer, path, *, optimizer=False):
    """Loads into a live model, as only older SDKs can, and returns the error if there is one."""
    body = {"model_id": trainer.model_id, "path": path, "optimizer": optimizer}
    accepted = http.post("/load_weights", json=body).json()
    return http.post("/retrieve_future", json=accepted).json().get("error")


@pytest.fixture
def trained(new_trainer):
    trainer = new_trainer(user_metadata=OPTIONS)
    sdk.train(trainer, 2)
    return trainer


def test_peft_loads_what_was_trained_and_sampled_and_listings_show_it(server, http, trained):
    path = trained.save_state("a").result().path
    adapted = peft.PeftModel.from_pretrained(tiny.model(), sdk.folder_of(server, path))
    config = adapted.peft_config["default"]
    assert len(config.target_modules) == 4
    assert adapted.model.model.layers[0].mlp.up_proj.scaling["default"] == pytest.approx(5 / 8**0.5)
    tokens = sdk.EXAMPLE_TOKENS
    expected = reference.continuation_logprobs(adapted, tokens[:1], tokens[1:])
    sdk.assert_same(sdk.trainer_logprobs(trained), expected)
    sampler = trained.save_weights_and_get_sampling_client().result()
    sdk.assert_same(sdk.sampler_logprobs(sampler), expected)
    for described in (
        info(http, trained),
        http.post("/weights_info", json={"tinker_path": path}).json(),
        http.get(f"/training_runs/{trained.model_id}").json(),
    ):
        assert described.items() >= DESCRIBED.items()


def test_every_way_to_load_a_state_keeps_them(service, http, new_trainer, trained):
    path = trained.save_state("a").result().path
    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    plain = new_trainer(train_unembed=False)  # This is how an old SDK resumes.
    earlier = plain.save_state("earlier").result().path
    assert load_state(http, plain, path, optimizer=True) is None
    for trainer in (trained, resumed, plain):
        sdk.train(trainer)
        sdk.assert_same(sdk.trainer_logprobs(trainer), sdk.trainer_logprobs(trained))
        assert http.get(f"/training_runs/{trainer.model_id}").json().items() >= DESCRIBED.items()
    assert http.post("/weights_info", json={"tinker_path": earlier}).json()["lora_alpha"] == 32


def test_another_alpha_is_honoured_for_weights_and_refused_with_an_optimizer(
    service, http, new_trainer, trained
):
    path = trained.save_state("a").result().path
    other = {"lora_alpha": "20"}
    live = new_trainer(user_metadata=OPTIONS | other)
    assert load_state(http, live, path) is None
    new = service.create_training_client_from_state(path, user_metadata=other).result()
    for trainer in (live, new):
        assert info(http, trainer)["lora_alpha"] == 20
        sdk.assert_same(sdk.trainer_logprobs(trainer), sdk.trainer_logprobs(trained))
    assert "it has alpha = 5.0, but alpha = 20.0" in load_state(http, live, path, optimizer=True)
    elsewhere = new_trainer(user_metadata={"target_modules": "k_proj,up_proj"})
    assert "does not adapt model.layers.0.self_attn.k_proj" in load_state(http, elsewhere, path)


@pytest.mark.parametrize(
    "targets",
    [["v_proj", "lm_head"], json.dumps(["v_proj", "lm_head"]), str(["v_proj", "lm_head"])],
)
def test_a_value_may_be_json_or_text_and_other_keys_stay_labels(http, new_trainer, targets):
    labels = {"alpha": "0.5", "dropout": "high", "lora_dropout": "0.0", "use_dora": "False"}
    described = info(http, new_trainer(user_metadata={"target_modules": targets, **labels}))
    assert (described["lora_alpha"], described["target_modules"]) == (32, ["v_proj", "lm_head"])


@pytest.mark.parametrize(
    ("metadata", "rank", "message"),
    [
        ({"lora_dropout": "0.1"}, 8, "lora_dropout = 0.1 is not offered: sequences share"),
        ({"use_dora": "true"}, 8, "use_dora = true is not offered: DoRA rescales"),
        ({"lora.alpha": "8"}, 8, "PEFT's names: lora_alpha"),
        ({"lora_alpha": "NaN"}, 8, "user_metadata.lora_alpha: should be"),
        ({"use_rslora": "maybe"}, 8, "user_metadata.use_rslora: should be a valid boolean"),
        ({"target_modules": "qproj"}, 8, "Did you mean 'q_proj'"),
        ({"lora_alpha": "8"}, 0, "rank 0 trains every weight, so LoRA's alpha"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(new_trainer, metadata, rank, message):
    with pytest.raises(tinker.RequestFailedError, match=message):
        new_trainer(rank=rank, user_metadata=metadata)


def test_an_expression_that_would_never_end_holds_up_no_other_model(server, service, trainer):
    metadata = {"target_modules": "(.*.*)*!"}
    stuck = service.create_lora_training_client(server.model, user_metadata=metadata)
    sdk.train(trainer)
    with pytest.raises(tinker.RequestFailedError, match="regular expression took over 2 seconds"):
        stuck.result()
