"""Saving, resuming, listing and deleting checkpoints, through the SDK."""

import json
from datetime import timedelta

import numpy as np
import peft
import pytest
import tinker
from safetensors.numpy import load_file, save_file

from tests import reference, tiny
from tests.server.sdk import (
    EXAMPLE_TOKENS,
    assert_same,
    commands,
    datum,
    folder_of,
    sampler_logprobs,
    train,
    trainer_logprobs,
)


def test_both_ways_of_resuming_give_the_weights_and_one_gives_the_optimizer(
    service, rest, new_trainer
):
    original = new_trainer(rank=3, train_attn=False)
    train(original, 3)
    path = original.save_state("step-3").result().path
    saved = trainer_logprobs(original)
    whole = service.create_training_client_from_state_with_optimizer(path).result()
    weights_only = service.create_training_client_from_state(path).result()
    assert_same(trainer_logprobs(whole), saved)
    assert_same(trainer_logprobs(weights_only), saved)

    for each in (original, whole, weights_only):
        train(each, 2, EXAMPLE_TOKENS[::-1])
    assert_same(trainer_logprobs(whole), trainer_logprobs(original))
    assert np.abs(trainer_logprobs(weights_only) - trainer_logprobs(original)).max() > 0.01
    info = rest.get_weights_info_by_tinker_path(path).result()
    assert info.lora_rank == 3
    assert not info.train_attn
    assert info.train_mlp


def test_a_step_at_zero_learning_rate_does_not_undo_a_restore(service, trainer):
    train(trainer, 3)
    restored = service.create_training_client_from_state_with_optimizer(
        trainer.save_state("a").result().path
    ).result()
    train(restored, learning_rate=0)
    assert_same(trainer_logprobs(restored), trainer_logprobs(trainer))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")
@pytest.mark.parametrize(
    ("targets", "trained"),
    [
        ({}, {"self_attn", "mlp", "lm_head"}),
        ({"train_attn": False, "train_unembed": False}, {"mlp"}),
    ],
)
def test_a_checkpoint_is_a_peft_adapter_of_exactly_the_trained_layers(
    server, new_trainer, targets, trained
):
    trainer = new_trainer(**targets)
    train(trainer, 5)
    folder = folder_of(server, trainer.save_weights_for_sampler("adapter").result().path)
    adapted = peft.PeftModel.from_pretrained(tiny.model(), folder)

    assert_same(
        reference.continuation_logprobs(adapted, EXAMPLE_TOKENS[:1], EXAMPLE_TOKENS[1:]),
        trainer_logprobs(trainer),
    )
    names = load_file(folder / "adapter_model.safetensors")
    assert {part for name in names for part in name.split(".")} & {
        "self_attn",
        "mlp",
        "lm_head",
    } == trained
    assert adapted.get_input_embeddings().weight.equal(tiny.model().get_input_embeddings().weight)


def test_a_name_is_taken_until_overwritten_and_its_samplers_stay_frozen(service, trainer):
    first = trainer_logprobs(trainer)
    path = trainer.save_state("latest").result().path
    sampler = service.create_sampling_client(model_path=path).result()
    train(trainer)
    with pytest.raises(tinker.RequestFailedError, match="already exists"):
        trainer.save_state("latest").result()
    trainer.save_state("latest", overwrite=True).result()
    assert_same(
        trainer_logprobs(service.create_training_client_from_state(path).result()),
        trainer_logprobs(trainer),
    )
    assert_same(
        sampler_logprobs(service.create_sampling_client(model_path=path).result()),
        trainer_logprobs(trainer),
    )
    assert_same(sampler_logprobs(sampler), first)


@pytest.mark.parametrize(
    ("has_checksums", "cause"), [(True, "is damaged"), (False, "lacks the tensor")]
)
def test_a_checkpoint_that_lacks_a_tensor_fails_to_load(
    server, service, trainer, has_checksums, cause
):
    path = trainer.save_state(f"damaged-{has_checksums}").result().path
    file = folder_of(server, path) / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    if not has_checksums:
        manifest = folder_of(server, path) / "tinsmith.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"checksums": {}}))
    with pytest.raises(
        tinker.RequestFailedError, match="lacks the tensor"
    ):  # its names are checked before its bytes
        service.create_training_client_from_state(path).result()
    with pytest.raises(tinker.BadRequestError, match=cause):
        service.create_sampling_client(model_path=path).result()


def test_sampler_weights_have_no_optimizer_to_resume(service, trainer):
    path = trainer.save_weights_for_sampler("light").result().path
    with pytest.raises(tinker.RequestFailedError, match="no optimizer state"):
        service.create_training_client_from_state_with_optimizer(path).result()


def test_checkpoints_are_listed_newest_first_for_a_run_and_in_pages(server, rest, trainer):
    before = rest.list_user_checkpoints(limit=0).result().cursor.total_count
    older = trainer.save_state("older one", user_metadata={"step": "1"}).result().path
    newer = trainer.save_weights_for_sampler("newer").result().path

    listed = rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert [(each.tinker_path, each.checkpoint_type, each.user_metadata) for each in listed] == [
        (newer, "sampler", None),
        (older, "training", {"step": "1"}),
    ]
    assert listed[0].size_bytes == sum(
        file.stat().st_size for file in folder_of(server, newer).iterdir()
    )
    page = rest.list_user_checkpoints(limit=1, offset=1).result()
    assert page.checkpoints == listed[1:]
    assert page.cursor.total_count == before + 2
    with pytest.raises(tinker.NotFoundError, match="training run"):
        rest.list_checkpoints("missing").result()


def test_a_ttl_can_be_changed_and_removed(rest, trainer):
    def lifetime():
        (listed,) = rest.list_checkpoints(trainer.model_id).result().checkpoints
        return listed.expires_at and (
            listed.expires_at - listed.time + timedelta(seconds=1)
        ) // timedelta(hours=1)

    path = trainer.save_state("mortal", ttl_seconds=3600).result().path
    assert lifetime() == 1
    for seconds, hours in [(7200, 2), (None, None)]:
        rest.set_checkpoint_ttl_from_tinker_path(path, seconds).result()
        assert lifetime() == hours


def test_the_sdks_command_lists_and_deletes_a_checkpoint_with_its_files(server, rest, trainer):
    kept, doomed = (trainer.save_state(name).result().path for name in ("kept", "doomed"))
    folder = folder_of(server, doomed)
    listing = str(commands(server, f"checkpoint delete --yes {doomed}", "checkpoint list")[-1])
    assert kept in listing
    assert doomed not in listing
    assert not folder.exists()
    with pytest.raises(tinker.NotFoundError):
        rest.delete_checkpoint_from_tinker_path(doomed).result()


def test_a_deleted_checkpoint_is_no_longer_sampled_but_a_model_loaded_from_it_carries_on(
    service, rest, trainer
):
    train(trainer)
    path = trainer.save_weights_for_sampler("doomed").result().path
    sampler = service.create_sampling_client(path).result()
    loaded = service.create_training_client_from_state(path).result()
    rest.delete_checkpoint_from_tinker_path(path).result()
    with pytest.raises(tinker.RequestFailedError, match="does not exist"):
        sampler_logprobs(sampler)
    trainer.save_weights_for_sampler("doomed").result()
    with pytest.raises(tinker.RequestFailedError, match="has been replaced"):
        sampler_logprobs(sampler)
    assert_same(trainer_logprobs(loaded), trainer_logprobs(trainer))


def test_saves_to_one_name_land_in_the_order_they_were_made(service, trainer):
    saves = []
    for _ in range(5):
        trainer.forward_backward([datum()], "cross_entropy")
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-2))
        saves.append(trainer.save_state("latest", overwrite=True))
    (path,) = {save.result().path for save in saves}
    assert_same(
        trainer_logprobs(service.create_training_client_from_state(path).result()),
        trainer_logprobs(trainer),
    )
