"""The official SDK works with a server that uses PostgreSQL and S3."""

import io
import tarfile

import httpx
import pyrage
import pytest
import tinker

from tests import serving
from tests.server.sdk import assert_same, sampler_logprobs, train, trainer_logprobs
from tests.store.services import PASSWORD

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")

BASE = "s3://runs/served"


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory, postgres, s3):
    flags = "--checkpoints-base", BASE, "--database-url", postgres.new_database()
    with pytest.MonkeyPatch.context() as patch:
        s3.point_at(patch)
        with serving.serve(model_folder, tmp_path_factory.mktemp("data"), *flags) as running:
            yield running
            assert not any(text in running.log.read_text() for text in ("Traceback", PASSWORD))
    assert not any((running.data / name).exists() for name in ("tinsmith.db", "checkpoints"))


@pytest.fixture(scope="module")
def service(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def rest(server):
    return tinker.RestClient(base_url=server.url)


@pytest.fixture
def trainer(server, service):
    trainer = service.create_lora_training_client(server.model, rank=4, seed=0).result()
    train(trainer, 2)
    return trainer


def test_a_copy_outlives_its_source_and_resumes_and_samples(service, rest, trainer, s3):
    before = s3.keys(BASE)
    source = trainer.save_state("best").result().path
    copy = rest.copy_weights(source, "archive").result()
    rest.delete_checkpoint_from_tinker_path(source).result()
    assert len(s3.keys(BASE)) == len(before) + 4

    assert_same(
        sampler_logprobs(service.create_sampling_client(model_path=copy).result()),
        trainer_logprobs(trainer),
    )
    resumed = service.create_training_client_from_state_with_optimizer(copy).result()
    for client in (trainer, resumed):
        train(client)
    assert_same(trainer_logprobs(resumed), trainer_logprobs(trainer))


def test_an_encrypted_export_is_downloaded_uploaded_and_loaded(
    server, service, rest, trainer, tmp_path
):
    identity = pyrage.x25519.Identity.generate()
    path = (
        trainer.save_weights_external("out", age_encryption_recipients=[str(identity.to_public())])
        .result()
        .path
    )
    encrypted_urls = rest.get_external_weights_urls(path).result().urls
    started = rest.external_weights_upload_start(server.model, tinker.LoraConfig(rank=4)).result()
    for name, url in started.urls.items():
        (tmp_path / name).write_bytes(
            pyrage.decrypt(httpx.get(encrypted_urls[f"{name}.age"]).content, [identity])
        )
        url.upload(tmp_path / name)
    uploaded = rest.external_weights_upload_finish(started.upload_id).result().tinker_path
    assert_same(
        trainer_logprobs(service.create_training_client_from_state(uploaded).result()),
        trainer_logprobs(trainer),
    )


def test_an_archive_holds_the_files_and_any_range_of_either_can_be_had(rest, trainer):
    path = trainer.save_weights_external("out").result().path
    urls = rest.get_external_weights_urls(path).result().urls
    run = rest.list_checkpoints(trainer.model_id).result().checkpoints[0]
    address = f"training_runs/{trainer.model_id}/checkpoints/{run.checkpoint_id}/archive"
    with httpx.Client(base_url=urls["tinsmith.json"].partition("/downloads/")[0]) as http:
        archive_url = http.get(address, headers={"X-API-Key": "tml-test"}).json()["url"]
        with tarfile.open(fileobj=io.BytesIO(http.get(archive_url).content)) as archive:
            members = {member.name: archive.extractfile(member).read() for member in archive}
        assert members == {name: http.get(url).content for name, url in urls.items()} | {
            "checkpoint_complete": b""
        }

        for url in (archive_url, urls["adapter_model.safetensors"]):
            whole = http.get(url).content
            for byte_range, start, end in [
                ("10-3999", 10, 4000),
                ("600-", 600, None),
                ("-7", -7, None),
                ("1-9999999", 1, None),
            ]:
                reply = http.get(url, headers={"Range": f"bytes={byte_range}"})
                span = range(len(whole))[start:end]
                assert (reply.status_code, reply.content) == (206, whole[start:end])
                assert reply.headers["Content-Range"] == f"bytes {span[0]}-{span[-1]}/{len(whole)}"
            assert http.get(url, headers={"Range": f"bytes={len(whole)}-"}).status_code == 416
            assert (
                http.get(url, headers={"Range": "bytes=1-2", "If-Range": '"other"'}).content
                == whole
            )
