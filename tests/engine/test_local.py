"""What only the in-process `Service` does. tests/remote/test_conformance.py has what every one does."""

import asyncio
import dataclasses
import gc
import json
import shutil
import weakref

import numpy as np
import peft
import pytest
import torch

from tests import tiny
from tests.local import local_service
from tests.remote.driving import SPEC, TOKENS, close, differ, scores, scores_now, train
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.weights import ModelSpec
from tinsmith.inference.scheduler import Scheduler


@pytest.fixture(scope="module")
def service(model_folder):
    with local_service(model_folder) as service:
        yield service


@pytest.fixture
def saved(service, tmp_path):
    """The folder of an adapter that does something, and its scores."""

    async def run():
        learner = await service.learner(SPEC)
        await train(learner)
        await learner.save(tmp_path / "saved")
        return tmp_path / "saved", await scores_now(learner)

    return asyncio.run(run())


def frozen_scores(service, folder):
    async def run():
        return await scores(await service.frozen(str(folder)))

    return asyncio.run(run())


def peft_scores(model):
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)[None]).logits[0, :-1]
    return logits.log_softmax(-1)[np.arange(len(TOKENS) - 1), TOKENS[1:]].numpy()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_peft_loads_a_checkpoint(saved):
    folder, expected = saved
    close(peft_scores(peft.PeftModel.from_pretrained(tiny.model(), folder)), expected)


def test_an_adapter_made_by_peft_is_sampled_and_trained(service, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.model(), config)
    model.save_pretrained(tmp_path / "peft")
    spec = ModelSpec(rank=2, train_mlp=False, train_unembed=False)

    async def run():
        learner = await service.learner(spec, str(tmp_path / "peft"))
        close(await scores_now(learner), peft_scores(model))
        await train(learner)
        await learner.save(tmp_path / "later")
        resumed = await service.learner(spec, str(tmp_path / "later"), optimizer=True)
        close(await scores_now(resumed), await scores_now(learner))
        assert differ(await scores_now(resumed), peft_scores(model))
        with pytest.raises(UserError, match="holds no optimizer state"):
            await service.learner(spec, str(tmp_path / "peft"), optimizer=True)

    close(frozen_scores(service, tmp_path / "peft"), peft_scores(model))
    asyncio.run(run())


@pytest.mark.parametrize("copied", [False, True])
def test_a_model_that_has_moved_keeps_its_checkpoints(service, saved, model_folder, tmp_path, caplog, copied):
    folder, expected = saved
    if copied:
        shutil.copytree(model_folder, tmp_path / "old")
    edit(folder / "tinsmith.json", base_model=str(tmp_path / "old"))
    close(frozen_scores(service, folder), expected)
    assert "taken to be the same model" in caplog.text


def test_a_checkpoint_of_another_model_is_refused(service, saved, tmp_path, monkeypatch):
    folder, _ = saved
    tiny.model(initializer_range=0.2).save_pretrained(tmp_path / "twin")
    edit(folder / "tinsmith.json", base_model=str(tmp_path / "twin"))
    with pytest.raises(UserError, match=f"it was trained on {tmp_path}/twin, not on"):
        frozen_scores(service, folder)
    edit(folder / "tinsmith.json", base_model="org/base")
    monkeypatch.setattr(service, "info", dataclasses.replace(service.info, name="org/instruct"))
    with pytest.raises(UserError, match="it was trained on org/base, not on org/instruct"):
        frozen_scores(service, folder)


def test_tensors_of_another_shape_are_refused(service, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    peft.get_peft_model(tiny.model(hidden_size=32), config).save_pretrained(tmp_path)
    for start in (lambda: service.frozen(str(tmp_path)), lambda: service.learner(SPEC, str(tmp_path))):
        with pytest.raises(UserError, match=f"checkpoint {tmp_path}: .* has shape"):
            asyncio.run(start())


@pytest.mark.parametrize("name", ["tinsmith.json", "adapter_model.safetensors", "optimizer.safetensors"])
def test_a_damaged_file_is_named(service, saved, name):
    folder, _ = saved
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"checkpoint {folder}: {name} (is damaged|cannot be read)"):
        asyncio.run(service.learner(SPEC, str(folder), optimizer=True))


def test_a_model_is_no_checkpoint(service, model_folder):
    with pytest.raises(UserError, match=r"neither tinsmith\.json nor adapter_config\.json"):
        frozen_scores(service, model_folder)


def test_a_group_is_scored_with_one_pass_over_its_prompt(service, monkeypatch):
    rng, computed, gate = np.random.default_rng(5), [], []
    prompt, commit, step = tiny.tokens(rng, 100), Scheduler.commit, TorchSampler.step
    group = [np.concatenate([prompt, tiny.tokens(rng, 5)]) for _ in range(8)]

    def counting(scheduler, chunks):
        computed.extend(len(chunk.tokens) for chunk in chunks)
        commit(scheduler, chunks)

    def together(sampler):
        gate.append(len(sampler.scheduler) == len(group))
        return step(sampler) if any(gate) else {}

    async def run():
        source = await service.frozen()
        found = await asyncio.gather(*(source.score(tokens, 5) for tokens in group))
        assert sum(computed) <= 100 + 8 * 6
        for tokens, each in zip(group, found, strict=True):
            close(each, (await source.score(tokens, 104))[-5:])

    monkeypatch.setattr(Scheduler, "commit", counting)
    monkeypatch.setattr(TorchSampler, "step", together)
    asyncio.run(run())


@pytest.mark.parametrize("in_flight", [False, True])
def test_old_weights_are_freed(service, in_flight):
    async def run():
        learner, versions = await service.learner(SPEC), []
        for _ in range(4):
            source = await learner.publish(in_flight=in_flight)
            versions.append(weakref.ref(source.policy.latest if in_flight else source.policy))
            await source.sample(TOKENS, SamplingParams(3))
            await train(learner)
        gc.collect()
        assert [each() is not None for each in versions] == [False, False, False, True]

    asyncio.run(run())


def test_the_context_is_what_the_cache_can_hold(model_folder):
    with local_service(model_folder, kv_cache_tokens=100) as small:
        assert small.info.context_length == 100
