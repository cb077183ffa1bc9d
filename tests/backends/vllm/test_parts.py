"""The settings, the turns and the storage, which need no server."""

import asyncio
import collections
import random

import pytest

from tests import needs

needs.modules("httpx", "ml_dtypes")

from tinsmith.backends.vllm.group_lock import GroupLock
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.backends.vllm.storage import WeightStorage
from tinsmith.core.errors import UserError

URL = "http://127.0.0.1:1"


def test_urls_may_be_listed_or_joined_and_may_be_openais():
    expected = (URL, "https://localhost/under")
    for given in (f"{URL}/, https://localhost/under/v1", [f"{URL}/v1/", "https://localhost/under"]):
        assert InferenceSettings.from_mapping({"urls": given}).urls == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"url": URL}, "Did you mean 'urls'"),
        ({"urls": 5}, "must be a list"),
        ({"urls": "127.0.0.1:8000"}, "is not an address"),
        ({"urls": "http://127.0.0.1:99999"}, "is not an address"),
        ({"urls": [URL, f"{URL}/v1"]}, "more than once"),
        ({"urls": "http://me:secret@127.0.0.1"}, "^urls: an address may hold no password"),
        ({"urls": "http://gpu.invalid:8000"}, "set lora_base"),
        ({"urls": URL, "lora_base": "s3://bucket"}, "must be a folder"),
        ({"urls": URL, "max_connections": True}, "max_connections: should be a valid integer"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        InferenceSettings.from_mapping(config)


def test_the_key_comes_from_one_place_and_no_message_shows_it(monkeypatch):
    monkeypatch.setenv("THE_KEY", "secret")
    assert (
        InferenceSettings(api_key_env="THE_KEY").api_key(None)
        == InferenceSettings().api_key("secret")
        == "secret"
    )
    for variable, flag in (("THE_KEY", "secret"), ("secret", None), (None, "secret\n")):
        with pytest.raises(UserError) as refusal:
            InferenceSettings(api_key_env=variable).api_key(flag)
        assert "secret" not in str(refusal.value)


def test_a_storage_takes_only_abandoned_folders(tmp_path):
    live = WeightStorage(str(tmp_path), "model")
    (folder,) = (each for each in tmp_path.iterdir() if each.is_dir())
    (left := folder.with_name(folder.name[:-16] + "0" * 16)).mkdir()
    (elsewhere := tmp_path / f"tinsmith-00000000-{'0' * 16}").mkdir()
    new = WeightStorage(str(tmp_path), "model")
    assert (new.abandoned_prefixes, folder.exists()) == ((left.name,), True)
    live.close()
    new.close()
    assert list(tmp_path.iterdir()) == [elsewhere]


@pytest.mark.parametrize("seed", range(5))
def test_kinds_never_overlap_and_all_work_ends_whatever_is_cancelled(seed):
    rng, turns, running = random.Random(seed), GroupLock(3), collections.Counter()

    async def work(kind):
        async with turns.hold(kind, rng.choice("uv")):
            running[kind] += 1
            try:
                assert (+running).keys() == {kind}
                assert running[kind] <= 3
                for _ in range(rng.randrange(8)):
                    await asyncio.sleep(0)
            finally:
                running[kind] -= 1

    async def run():
        tasks = []
        for _ in range(300):
            tasks.append(asyncio.create_task(work(rng.choice("aabc"))))
            await asyncio.sleep(0)
            if rng.random() < 0.3:
                rng.choice(tasks[-20:]).cancel()
        await asyncio.wait(tasks, timeout=60)
        assert all(task.cancelled() or task.result() is None for task in tasks)

    asyncio.run(run())
    assert (turns.load, turns.has_other_group("d")) == (0, False)


def test_no_kind_starves_and_users_share_the_places():
    async def order_of(turns, *arrivals):
        order = []

        async def work(kind, user):
            async with turns.hold(kind, user):
                order.append(kind + user)
                await asyncio.sleep(0)

        await asyncio.gather(*(work(*each) for each in arrivals))
        return order

    assert asyncio.run(order_of(GroupLock(), "au", "bu", "av", "bv", "aw")) == [
        "au",
        "bu",
        "bv",
        "av",
        "aw",
    ]
    assert asyncio.run(order_of(GroupLock(2), *["au"] * 6, "av", "av"))[2:6].count("av") == 2
