"""What only the in-process `Service` does. `tests/remote` has what every `Service` does."""

import asyncio
import contextlib
import gc
import json
import shutil
import time
import weakref

import numpy as np
import peft
import pytest
import torch

from tests import tiny
from tests.local import local_service
from tests.remote.service_calls import (
    SPEC,
    TOKENS,
    assert_close,
    current_scores,
    differ,
    scores,
    train,
)
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.weights import ModelSpec
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.store.checkpoints.files import write_checkpoint
from tinsmith.store.checkpoints.user_folder import check_folder_base


@pytest.fixture(scope="module")
def service(model_folder):
    with local_service(model_folder) as service:
        yield service


@pytest.fixture
def saved(service, tmp_path):
    """The folder of an adapter that does something, and its scores."""

    async def run():
        training_client = await service.create_training_client(SPEC)
        await train(training_client)
        await training_client.save(tmp_path / "saved")
        return tmp_path / "saved", await current_scores(training_client)

    return asyncio.run(run())


def frozen_scores(service, folder):
    async def run():
        return await scores(await service.create_sampling_client(str(folder)))

    return asyncio.run(run())


def peft_scores(model):
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)[None]).logits[0, :-1]
    return logits.log_softmax(-1)[np.arange(len(TOKENS) - 1), TOKENS[1:]].numpy()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_peft_loads_a_checkpoint(saved):
    folder, expected = saved
    assert_close(peft_scores(peft.PeftModel.from_pretrained(tiny.model(), folder)), expected)


def test_an_adapter_made_by_peft_is_sampled_and_trained(service, tmp_path):
    config = peft.LoraConfig(
        r=2, lora_alpha=5, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(tiny.model(), config)
    model.save_pretrained(tmp_path / "peft")
    spec = ModelSpec(rank=2, train_mlp=False, train_unembed=False)

    async def run():
        training_client = await service.create_training_client(spec, str(tmp_path / "peft"))
        assert_close(await current_scores(training_client), peft_scores(model))
        await train(training_client)
        await training_client.save(tmp_path / "later")
        resumed = await service.create_training_client(
            spec, str(tmp_path / "later"), optimizer=True
        )
        assert_close(await current_scores(resumed), await current_scores(training_client))
        assert differ(await current_scores(resumed), peft_scores(model))
        with pytest.raises(UserError, match="holds no optimizer state"):
            await service.create_training_client(spec, str(tmp_path / "peft"), optimizer=True)

    assert_close(frozen_scores(service, tmp_path / "peft"), peft_scores(model))
    asyncio.run(run())


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("released", [{}, {"base_fingerprint": None, "checksums": {}}])
def test_a_model_that_has_moved_keeps_its_checkpoints(
    service, saved, model_folder, tmp_path, caplog, copied, released
):
    folder, expected = saved
    if copied:
        shutil.copytree(model_folder, tmp_path / "old")
    edit(folder / "tinsmith.json", base_model=str(tmp_path / "old"), **released)
    assert_close(frozen_scores(service, folder), expected)
    assert ("taken to be the same model" in caplog.text) == (bool(released) and not copied)


def test_a_checkpoint_without_a_fingerprint_is_judged_by_the_model_that_it_names(
    service, saved, tmp_path
):
    folder, _ = saved
    tiny.model(initializer_range=0.2).save_pretrained(tmp_path / "twin")
    edit(folder / "tinsmith.json", base_model=str(tmp_path / "twin"), base_fingerprint=None)
    with pytest.raises(UserError, match=f"it was trained on {tmp_path}/twin, not on"):
        frozen_scores(service, folder)
    edit(folder / "tinsmith.json", base_model="org/base")
    with pytest.raises(UserError, match="it was trained on org/base, not on org/instruct"):
        check_folder_base(folder, "org/instruct", None)


def test_a_checkpoint_of_a_model_that_is_gone_is_refused_by_its_twin(saved, tmp_path):
    folder, _ = saved
    tiny.model(initializer_range=0.2).save_pretrained(tmp_path / "twin")
    tiny.tokenizer().save_pretrained(tmp_path / "twin")
    edit(folder / "tinsmith.json", base_model=str(tmp_path / "gone"))
    with (
        local_service(tmp_path / "twin") as twin,
        pytest.raises(UserError, match=r"gone, not on .*other weights"),
    ):
        frozen_scores(twin, folder)


@pytest.mark.parametrize(
    ("stated", "model", "is_taken"),
    [
        ("org/Tiny-1B", "/models/tiny_1b", True),
        ("org/Tiny-1B", "/cache/models--org--Tiny-1B/snapshots/0a1b", True),
        ("/their/disk/Tiny-1B/", "org/Tiny-1B", True),
        ("org/Tiny-1B", "/models/Tiny-1B-Instruct", False),
        ("/models/before-it-was-renamed", "/models/tiny", True),
        ("/their/disk/Tiny-1B-Instruct", "org/Tiny-1B", False),
        ("org/Tiny-1B", "someone/Tiny-1B", False),
        ("unsloth/tiny-1b-unsloth-bnb-4bit", "org/Tiny-1B", True),
        ("unsloth/Meta-Tiny-1B-bnb-4bit", "/models/Tiny-1B", True),
        ("org/Tiny-1B", "unsloth/Tiny-1B-bnb-4bit", True),
        ("unsloth/Tiny-1B", "org/Tiny-1B", True),
        ("unsloth/Tiny-1B-bnb-4bit", "org/Tiny-1B-Instruct", False),
    ],
)
def test_an_outside_adapter_whose_model_is_not_here_is_judged_by_its_name(
    tmp_path, stated, model, is_taken
):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": stated}))
    with (
        contextlib.nullcontext()
        if is_taken
        else pytest.raises(UserError, match="change the name in")
    ):
        check_folder_base(tmp_path, model, "-0-0")


def test_tensors_of_another_shape_are_refused(service, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    peft.get_peft_model(tiny.model(hidden_size=32), config).save_pretrained(tmp_path)
    for start in (
        lambda: service.create_sampling_client(str(tmp_path)),
        lambda: service.create_training_client(SPEC, str(tmp_path)),
    ):
        with pytest.raises(UserError, match=f"checkpoint {tmp_path}: .* has shape"):
            asyncio.run(start())


@pytest.mark.parametrize(
    "name", ["tinsmith.json", "adapter_model.safetensors", "optimizer.safetensors"]
)
def test_a_damaged_file_is_named(service, saved, name):
    folder, _ = saved
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"checkpoint {folder}: {name} (is damaged|cannot be read)"):
        asyncio.run(service.create_training_client(SPEC, str(folder), optimizer=True))


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "optimizer.safetensors"])
def test_a_file_whose_end_is_zeroed_is_refused(service, saved, name):
    folder, _ = saved
    (folder / name).write_bytes((folder / name).read_bytes()[:-400] + bytes(400))
    with pytest.raises(UserError, match=f"checkpoint {folder}: {name} is damaged"):
        asyncio.run(service.create_training_client(SPEC, str(folder), optimizer=True))


def test_a_model_is_no_checkpoint(service, model_folder):
    with pytest.raises(UserError, match=r"neither tinsmith\.json nor adapter_config\.json"):
        frozen_scores(service, model_folder)


def test_a_group_is_scored_with_one_pass_over_its_prompt(service, monkeypatch):
    rng = np.random.default_rng(5)
    computed = []
    gate = []
    prompt = tiny.tokens(rng, 100)
    commit = PagedScheduler.commit
    step = TorchSampler.step
    group = [np.concatenate([prompt, tiny.tokens(rng, 5)]) for _ in range(8)]

    def counting(scheduler, chunks):
        computed.extend(len(chunk.tokens) for chunk in chunks)
        commit(scheduler, chunks)

    def together(sampler):
        gate.append(len(sampler.scheduler) == len(group))
        return step(sampler) if any(gate) else {}

    async def run():
        sampling_client = await service.create_sampling_client()
        found = await asyncio.gather(*(sampling_client.score(tokens, 5) for tokens in group))
        assert sum(computed) <= 100 + 8 * 6
        for tokens, each in zip(group, found, strict=True):
            assert_close(each, (await sampling_client.score(tokens, 104))[-5:])

    monkeypatch.setattr(PagedScheduler, "commit", counting)
    monkeypatch.setattr(TorchSampler, "step", together)
    asyncio.run(run())


@pytest.mark.parametrize("in_flight", [False, True])
def test_old_weights_are_freed(service, in_flight):
    async def run():
        training_client = await service.create_training_client(SPEC)
        versions = []
        for _ in range(4):
            sampling_client = await training_client.publish(in_flight=in_flight)
            versions.append(
                weakref.ref(sampling_client.policy.latest if in_flight else sampling_client.policy)
            )
            await sampling_client.sample(TOKENS, SamplingParams(3))
            await train(training_client)
        gc.collect()
        assert [each() is not None for each in versions] == [False, False, False, True]

    asyncio.run(run())


def test_the_context_is_what_the_cache_can_hold(model_folder):
    with local_service(model_folder, kv_cache_tokens=100) as small:
        assert small.info.context_length == 100


def test_a_save_copies_no_state_and_a_later_step_waits_for_it(service, tmp_path, monkeypatch):
    written = []

    def slow_write(folder, base_model, state):
        written.append(state.weights.tensors)
        time.sleep(0.2)  # A step that did not wait would now change the weights.
        write_checkpoint(folder, base_model, state)

    async def run():
        training_client = await service.create_training_client(SPEC)
        await train(training_client)
        before = await current_scores(training_client)
        await asyncio.gather(training_client.save(tmp_path / "first"), train(training_client))
        assert differ(await current_scores(training_client), before)
        await training_client.save(tmp_path / "second")
        return before

    monkeypatch.setattr("tinsmith.engine.local_service.write_checkpoint", slow_write)
    before = asyncio.run(run())
    assert_close(frozen_scores(service, tmp_path / "first"), before)
    first, second = written
    assert all(np.shares_memory(first[name], second[name]) for name in first)
