"""What a user of SDK 0.25.0 does.

`test_old_sdk.py` runs this with that SDK's Python, and it has only numpy besides.
"""

import json
import pickle
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path

import numpy as np
import tinker

from tests.server.sdk import (
    EXAMPLE_TOKENS,
    assert_same,
    datum,
    sample,
    sampler_logprobs,
    train,
    trainer_logprobs,
)


def refused(future, message):
    try:
        future.result()
    except tinker.RequestFailedError as error:
        if message in str(error):
            return
        raise
    raise AssertionError(f"not refused: {message}")


def main(model, external, folder):
    assert tinker.__version__ == "0.25.0"
    service = tinker.ServiceClient()
    rest = service.create_rest_client()
    assert service.get_server_capabilities().supported_models[0].model_name == model
    trainer = service.create_lora_training_client(model, rank=3, seed=0, train_attn=False)
    train(trainer, 2)
    saved = trainer_logprobs(trainer)
    path = trainer.save_state("a").result().path
    light = trainer.save_weights_for_sampler("b").result().path
    sampler = trainer.save_weights_and_get_sampling_client()
    for each in (
        sampler,
        pickle.loads(pickle.dumps(sampler)),
        service.create_sampling_client(light),
    ):
        assert_same(sampler_logprobs(each), saved)
    assert [len(each.tokens) for each in sample(sampler, count=2, stop=[]).result().sequences] == [
        8,
        8,
    ]

    train(trainer, tokens=EXAMPLE_TOKENS[::-1])
    stepped = trainer_logprobs(trainer)
    resumed = service.create_training_client_from_state_with_optimizer(path)
    train(resumed, tokens=EXAMPLE_TOKENS[::-1])
    assert_same(trainer_logprobs(resumed), stepped)

    # Nothing is awaited: the load comes after the save and the training, and drops the pending
    # gradient.
    trainer.save_state("c")
    trainer.forward_backward([datum()], "cross_entropy")
    trainer.optim_step(tinker.AdamParams(learning_rate=1))
    trainer.forward_backward([datum()], "cross_entropy")
    trainer.load_state_with_optimizer(path.removesuffix("a") + "c")
    for each in (trainer, resumed):
        train(each)
    assert_same(trainer_logprobs(trainer), trainer_logprobs(resumed))

    trainer.load_state(path)
    fresh = service.create_training_client_from_state(path)
    for each in (trainer, fresh):
        train(each, tokens=EXAMPLE_TOKENS[::-1])
    assert_same(trainer_logprobs(trainer), trainer_logprobs(fresh))
    assert np.abs(trainer_logprobs(trainer) - stepped).max() > 0.01

    refused(trainer.load_state(external), "has rank=8, but this model has rank=3")
    refused(trainer.load_state_with_optimizer(light), "no optimizer state")
    refused(trainer.load_state(path + "-missing"), "does not exist")
    assert_same(trainer_logprobs(trainer), trainer_logprobs(fresh))

    listed = [each.tinker_path for each in rest.list_user_checkpoints().result().checkpoints]
    assert path in listed
    assert external not in listed
    assert rest.list_checkpoints(external.split("/")[2]).result().checkpoints == []
    assert (
        rest.get_training_run(trainer.model_id).result()
        in rest.list_training_runs().result().training_runs
    )
    assert (
        trainer.model_id
        in rest.get_session(rest.list_sessions().result().sessions[0]).result().training_run_ids
    )
    assert (
        rest.whoami().result().user_urn
        == rest.get_training_run(trainer.model_id).result().model_owner
    )

    url = rest.get_checkpoint_archive_url_from_tinker_path(path).result().url
    with (
        urllib.request.urlopen(url) as response,
        tarfile.open(fileobj=response, mode="r|") as archive,
    ):
        names = archive.getnames()
    assert sorted(names) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "checkpoint_complete",
        "tinsmith.json",
    ]
    subprocess.run(
        [sys.executable, "-m", "tinker.cli", "checkpoint", "download", light],
        cwd=folder,
        check=True,
    )
    Path(folder, "logprobs.json").write_text(json.dumps(saved.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
