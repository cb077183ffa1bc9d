"""Which checkpoints on a server a run needs, and which it deletes."""

import shutil

import pytest

import tinsmith
from tests import peft_adapters
from tests.remote import quirks
from tests.trainer import user_code
from tests.trainer.resume.run_checks import check, zero_the_end
from tinsmith import UserError
from tinsmith.store.checkpoints.pointer import server_path
from tinsmith.store.run_folder.layout import find_policy


@pytest.fixture
def config(server, model_folder, tmp_path):
    return {
        "model": str(model_folder),
        "server": server.url,
        "run_dir": str(tmp_path / "run"),
        "steps": 1,
        "batch_size": 1,
        "lora": {"rank": 4},
        "data": {"train": user_code.ROWS},
        "environment": {"reward": "tests.trainer.user_code:letters"},
        "rollout": {"n_samples_per_prompt": 2, "max_tokens": 2},
        "checkpoints": {"interval": 1, "keep": 1},
    }


def is_stored(server, path):
    with server.http() as client:
        return client.post("/weights_info", json={"tinker_path": path}).is_success


def newest(folder):
    return server_path(find_policy(str(folder)))


def test_a_copy_deletes_only_what_it_saved_and_a_moved_run_is_no_copy(config, server, tmp_path):
    original = tinsmith.train(config).run_dir
    first = newest(original)
    copy = shutil.copytree(original, tmp_path / "copy")
    tinsmith.train(copy, steps=2)
    second = newest(copy)
    tinsmith.train(copy, steps=3)
    assert is_stored(server, first)
    assert not is_stored(server, second)
    tinsmith.train(original.rename(tmp_path / "moved"), steps=2)
    assert not is_stored(server, first)


def test_a_reference_outlasts_the_checkpoint_that_it_came_from(config, server, tmp_path):
    source = tinsmith.train(config).run_dir
    path = newest(source)
    second = config | {
        "checkpoint": source,
        "algorithm": {"use_kl_loss": True},
        "run_dir": tmp_path / "second",
    }
    with pytest.raises(UserError, match="it has rank = 4, but rank = 8"):
        check(second, checkpoint=path, lora={"rank": 8})
    tinsmith.train(second)
    tinsmith.train(config, steps=2)
    shutil.rmtree(source)
    with pytest.raises(UserError, match=f"checkpoint {path}"):
        check(config, checkpoint=path)
    assert len(tinsmith.train(second, steps=2).metrics) == 2


def test_a_server_refuses_a_damaged_checkpoint_and_names_an_older_one(config, server):
    config |= {"steps": 2, "checkpoints": {"interval": 1}}
    last = tinsmith.train(config).checkpoint
    older = server_path(str(last.parents[1] / "step-000001/policy"))
    (manifest,) = [
        file
        for file in server.data.glob("checkpoints/*/tinsmith.json")
        if server_path(str(last)) in file.read_text()
    ]
    zero_the_end(manifest.with_name("optimizer.safetensors"))
    with pytest.raises(UserError, match=rf"optimizer\.safetensors is damaged.*{older} is whole"):
        tinsmith.train(config, steps=3)
    shutil.rmtree(last.parent)
    assert [row["step"] for row in tinsmith.train(config, steps=3).metrics] == [1, 2, 3]


@pytest.fixture
def sft_config(config):
    rows = [peft_adapters.ROW]
    changes = {"method": "sft", "environment": None, "rollout": None, "lora": None}
    return config | changes | {"data": {"train": rows}, "optimizer": {"learning_rate": 0.01}}


def stored_paths(server):
    with server.http() as client:
        listing = client.get("/checkpoints", params={"limit": 1000}).json()
    return {checkpoint["tinker_path"] for checkpoint in listing["checkpoints"]}


@pytest.mark.parametrize("from_adapter", [False, True])
def test_lora_options_and_an_uploaded_adapter_train_and_resume_as_in_process(
    sft_config, server, tmp_path, from_adapter
):
    if from_adapter:
        peft_adapters.save(tmp_path / "peft", r=3, lora_alpha=5, use_rslora=True)
        sft_config["checkpoint"] = tmp_path / "peft"
    else:
        targets = r".*1\..*(v|up)_proj"
        sft_config["lora"] = {"rank": 3, "alpha": 5, "use_rslora": True, "target_modules": targets}
    local = tinsmith.train(sft_config, server=None, run_dir=tmp_path / "local", steps=3)
    before = stored_paths(server)
    tinsmith.train(sft_config)
    remote = tinsmith.train(sft_config, steps=3)
    for key in ("loss", "grad_norm"):
        expected = [row[key] for row in local.metrics]
        assert [row[key] for row in remote.metrics] == pytest.approx(expected, rel=1e-5)
    assert stored_paths(server) - before == {newest(remote.run_dir)}


def test_an_uploaded_checkpoint_keeps_its_alpha_beside_rslora(sft_config, tmp_path):
    sft_config["lora"] = {"rank": 4, "use_rslora": True}
    first = tinsmith.train(sft_config, server=None, run_dir=tmp_path / "first")
    sft_config |= {"checkpoint": first.run_dir, "steps": 2}
    local = tinsmith.train(sft_config, server=None, run_dir=tmp_path / "local")
    remote = tinsmith.train(sft_config)
    for key in ("loss", "grad_norm"):
        expected = [row[key] for row in local.metrics]
        assert [row[key] for row in remote.metrics] == pytest.approx(expected, rel=1e-4)


def test_an_uploaded_reference_is_uploaded_again_when_the_run_resumes(config, tmp_path):
    peft_adapters.save(tmp_path / "peft")
    config |= {"checkpoint": tmp_path / "peft", "lora": None, "algorithm": {"use_kl_loss": True}}
    run = tinsmith.train(config)
    shutil.rmtree(tmp_path / "peft")
    assert len(tinsmith.train(run.run_dir, steps=2).metrics) == 2


def test_lora_options_are_refused_on_a_server_that_would_ignore_them(config, server):
    quirks.set_quirks(server.folder, "no_lora_options")
    assert check(config, lora={"alpha": 32}) == 0
    with pytest.raises(UserError, match=r"would ignore lora\.alpha and lora\.target_modules"):
        check(config, lora={"alpha": 8, "target_modules": ["q_proj"]})
