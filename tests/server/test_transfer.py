"""Checkpoints on their way out of the server, into it, and from one path to another."""

import urllib.error
import urllib.request

import httpx
import peft
import pyrage
import pytest
import tinker
import torch

from tests import reference, serving, tiny
from tests.server.sdk import (
    EXAMPLE_TOKENS,
    assert_same,
    commands,
    folder_of,
    sampler_logprobs,
    train,
    trainer_logprobs,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(tie_word_embeddings|embedding layers|is experimental)"
)

SSH_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIHsKLqeplhpW+uObz5dvMgjz1OxfM/XXUB+VHtZ6isGN"


def fetch(url):
    """With no key."""
    with urllib.request.urlopen(url) as response:
        return response.read()


def peft_logprobs(folder):
    return reference.continuation_logprobs(
        peft.PeftModel.from_pretrained(tiny.model(), folder), EXAMPLE_TOKENS[:1], EXAMPLE_TOKENS[1:]
    )


@pytest.fixture
def outside(tmp_path):
    """An adapter as PEFT itself saves one, with another alpha and only some of the layers."""
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    torch.manual_seed(1)
    peft.get_peft_model(tiny.model(), config).save_pretrained(tmp_path / "outside")
    return tmp_path / "outside"


def upload(rest, model, folder, **config):
    started = rest.external_weights_upload_start(
        model, tinker.LoraConfig(**{"rank": 4} | config), "imports"
    ).result()
    for name, url in started.urls.items():
        url.upload(folder / name)
    return started


def test_the_sdks_command_downloads_an_adapter_without_its_optimizer(server, trainer, tmp_path):
    train(trainer, 3)
    path = trainer.save_state("wanted").result().path
    commands(server, f"checkpoint download {path} --output {tmp_path}")
    (folder,) = tmp_path.iterdir()
    assert {file.name for file in folder.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "tinsmith.json",
    }
    assert_same(peft_logprobs(folder), trainer_logprobs(trainer))


def test_a_whole_model_with_a_value_head_is_listed_downloaded_and_resumed_as_one(
    service, rest, new_trainer
):
    critic = new_trainer(rank=0, user_metadata={"role": "critic"})
    train(critic, learning_rate=1e-3)
    path = critic.save_state("whole").result().path
    loaded = service.create_training_client_from_state(path).result()
    urls = (
        rest.get_external_weights_urls(loaded.save_weights_external("out").result().path)
        .result()
        .urls
    )
    assert set(urls) == {"model.safetensors", "value_head.safetensors", "tinsmith.json"}
    assert_same(trainer_logprobs(loaded), trainer_logprobs(critic))
    described = (
        rest.get_training_run(loaded.model_id).result(),
        rest.get_weights_info_by_tinker_path(path).result(),
    )
    assert {(each.is_lora, each.lora_rank) for each in (*described, loaded.get_info())} == {
        (False, None)
    }


def test_a_critic_starts_from_a_policys_weights_but_not_from_its_optimizer(
    server, service, trainer
):
    train(trainer)
    path = trainer.save_state("policy").result().path
    role = {"role": "critic"}
    critic = service.create_training_client_from_state(path, user_metadata=role).result()
    assert_same(trainer_logprobs(critic), trainer_logprobs(trainer))
    assert (
        folder_of(server, critic.save_state("critic").result().path) / "value_head.safetensors"
    ).exists()
    with pytest.raises(tinker.RequestFailedError, match="has no value head"):
        service.create_training_client_from_state_with_optimizer(path, user_metadata=role).result()


def test_a_model_that_is_loaded_only_to_be_downloaded_shares_its_file_with_the_checkpoint(
    server, service, trainer
):
    source = trainer.save_state("source").result().path
    exported = (
        service.create_training_client_from_state(source)
        .result()
        .save_weights_external("out")
        .result()
        .path
    )
    files = [folder_of(server, path) / "adapter_model.safetensors" for path in (source, exported)]
    assert files[0].samefile(files[1])


def test_an_encrypted_export_opens_with_any_recipients_key_and_never_on_the_server(
    service, rest, trainer, tmp_path
):
    train(trainer, 3)
    identities = [pyrage.x25519.Identity.generate() for _ in range(2)]
    keys = [SSH_KEY, *(str(identity.to_public()) for identity in identities)]
    path = trainer.save_weights_external("sealed", age_encryption_recipients=keys).result().path
    for name, url in rest.get_external_weights_urls(path).result().urls.items():
        sealed = fetch(url)
        first, second = (pyrage.decrypt(sealed, [identity]) for identity in identities)
        assert name.endswith(".age")
        assert b"-> ssh-ed25519" in sealed
        assert first == second
        (tmp_path / name.removesuffix(".age")).write_bytes(first)

    assert_same(peft_logprobs(tmp_path), trainer_logprobs(trainer))
    for encrypted in (path, rest.copy_weights(path, "copies").result()):
        with pytest.raises(tinker.RequestFailedError, match="it is encrypted"):
            service.create_training_client_from_state(encrypted).result()


def test_a_bad_recipient_saves_nothing_and_is_not_repeated_back(rest, trainer):
    secret = str(pyrage.x25519.Identity.generate())
    for keys, message in [
        ([], "1 to 10 keys"),
        ([SSH_KEY, secret], r"\[1\] is neither"),
        (["age1x"], "neither"),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=message) as caught:
            trainer.save_weights_external("sealed", age_encryption_recipients=keys).result()
        assert secret not in str(caught.value)
    assert rest.list_checkpoints(trainer.model_id).result().checkpoints == []


def test_a_link_serves_ranges_of_its_own_files_until_its_checkpoint_is_deleted(rest, trainer):
    path = trainer.save_weights_external("brief").result().path
    url = rest.get_external_weights_urls(path).result().urls["adapter_model.safetensors"]
    assert httpx.get(url, headers={"Range": "bytes=10-19"}).content == fetch(url)[10:20]
    prefix, token, name = url.rsplit("/", 2)
    for wrong in (f"{prefix}/{token[::-1]}/{name}", f"{prefix}/{token}/optimizer.safetensors"):
        assert httpx.get(wrong).status_code == 404

    rest.delete_checkpoint_from_tinker_path(path).result()
    trainer.save_weights_external("brief").result()
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(url)


def test_a_copy_is_whole_has_its_own_run_and_lifetime_and_outlives_its_source(
    server, service, rest, trainer
):
    train(trainer, 2)
    source = trainer.save_state("best", ttl_seconds=3600, user_metadata={"step": "2"}).result().path
    copy = rest.copy_weights(source, "archive").result()
    rest.delete_checkpoint_from_tinker_path(source).result()

    (run,) = rest.list_training_runs(project_id="archive").result().training_runs
    listed = run.last_checkpoint
    assert listed.tinker_path == copy
    assert listed.expires_at is None
    assert listed.user_metadata == {"step": "2"}
    resumed = service.create_training_client_from_state_with_optimizer(copy).result()
    for each in (trainer, resumed):
        train(each)
    assert_same(trainer_logprobs(resumed), trainer_logprobs(trainer))
    with pytest.raises(tinker.NotFoundError, match="does not exist"):
        rest.copy_weights(source, "archive").result()


def test_a_repeated_copy_makes_one(http, trainer):
    body = {"source_path": trainer.save_state("once").result().path}
    paths = [
        http.post("copy_weights", json=body, headers={"X-Idempotency-Key": key}).json()
        for key in "aab"
    ]
    assert paths[0] == paths[1] != paths[2]


def test_an_outside_adapter_is_uploaded_sampled_and_trained_on(server, service, rest, outside):
    started = upload(rest, server.model, outside)
    path, again = (
        rest.external_weights_upload_finish(started.upload_id).result().tinker_path
        for _ in range(2)
    )
    expected = peft_logprobs(outside)
    assert_same(
        sampler_logprobs(service.create_sampling_client(model_path=path).result()), expected
    )
    trainer = service.create_training_client_from_state(path).result()
    assert_same(trainer_logprobs(trainer), expected)
    train(trainer, 3)
    assert path == again
    assert trainer_logprobs(trainer).sum() > expected.sum()


def test_an_upload_may_state_its_configs_rank_where_peft_doubled_that_of_the_experts(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(
        r=4, target_modules=["gate_proj", "up_proj", "down_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(tiny.model("qwen3_moe"), config)
    adapted.save_pretrained(tmp_path / "outside")
    expected = reference.continuation_logprobs(adapted, EXAMPLE_TOKENS[:1], EXAMPLE_TOKENS[1:])
    with serving.serve(tmp_path / "base", tmp_path / "data") as server, server.connect() as service:
        rest = tinker.RestClient(base_url=server.url)

        def finished(rank):
            started = upload(rest, server.model, tmp_path / "outside", rank=rank)
            return rest.external_weights_upload_finish(started.upload_id).result().tinker_path

        for rank in (4, 8):
            assert_same(
                trainer_logprobs(
                    service.create_training_client_from_state(finished(rank)).result()
                ),
                expected,
            )
        with pytest.raises(
            tinker.BadRequestError, match="rank 6, but the adapter has rank 4, and 8 at its largest"
        ):
            finished(6)


def test_a_bad_upload_says_why_leaves_nothing_and_can_be_put_right(server, rest, outside, tmp_path):
    def refused(started, message):
        with pytest.raises(tinker.BadRequestError, match=message):
            rest.external_weights_upload_finish(started.upload_id).result()

    before = rest.list_training_runs(limit=0).result().cursor.total_count
    refused(upload(rest, server.model, outside, rank=8), "rank 8, but the adapter has rank 4")
    refused(upload(rest, server.model, outside, train_mlp=False), "train_mlp=False")
    refused(
        rest.external_weights_upload_start(server.model, tinker.LoraConfig(rank=4)).result(),
        "not been uploaded",
    )
    for shape, message in [
        ({"hidden_size": 32}, "has shape"),
        ({"num_hidden_layers": 3}, r"layers\.2\."),
    ]:
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(tiny.model(**shape), config).save_pretrained(tmp_path / "other")
        started = upload(rest, server.model, tmp_path / "other")
        refused(started, message)
    started.urls["adapter_model.safetensors"].upload(__file__)
    refused(started, "adapter_model.safetensors cannot be read")
    assert rest.list_training_runs(limit=0).result().cursor.total_count == before

    for name, url in started.urls.items():
        url.upload(outside / name)
    assert (
        "/external_weights/"
        in rest.external_weights_upload_finish(started.upload_id).result().tinker_path
    )
    with pytest.raises(tinker.BadRequestError, match="not served"):
        upload(rest, "other/model", outside)
