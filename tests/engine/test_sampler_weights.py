"""When samplers' weights move to disk, and when they expire."""

import asyncio
import weakref

import numpy as np
import pytest

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.store.scratch import ScratchSpace


async def until_freed(references, but):
    """Waits until only `but` are alive. The thread that wrote them lets go a moment late."""
    async with asyncio.timeout(60):
        while sum(ref() is not None for ref in references) > but:
            await asyncio.sleep(0.01)
    assert sum(ref() is not None for ref in references) == but


def test_weights_move_to_disk_and_then_expire_in_order_of_last_use(tmp_path):
    async def run():
        cache = SamplerWeightsCache(
            ScratchSpace(tmp_path / "scratch"), memory_bytes=800, disk_bytes=2000
        )
        references = []
        for key in range(8):
            cache.put(key, Weights(ModelSpec(), {"a": np.full(100, key, np.float32)}))
            references.append(weakref.ref(await cache.get(key)))
            await cache.get(0)
            await cache._eviction_task

        await until_freed(references, but=2)
        assert [key for key in range(8) if key in cache] == [0, 4, 5, 6, 7]
        for key in (0, 4, 5, 6, 7):
            assert ((await cache.get(key)).tensors["a"] == key).all()
        with pytest.raises(NotFoundError, match=r"expired.*save_weights_for_sampler"):
            await cache.get(1)
        await cache._eviction_task
        cache._scratch._threads.shutdown()

    asyncio.run(run())
    assert len(list((tmp_path / "scratch").iterdir())) <= 5


def test_pinned_weights_outlive_newer_ones_and_offloaded_ones_leave_memory_unless_in_use(
    tmp_path,
):
    async def run():
        cache = SamplerWeightsCache(
            ScratchSpace(tmp_path / "scratch"), memory_bytes=10**6, disk_bytes=800
        )
        for key in range(5):
            cache.put(
                key, Weights(ModelSpec(), {"a": np.full(100, key, np.float32)}), pinned=key == 0
            )
        unused = weakref.ref(await cache.get(0))
        in_use = await cache.get(4)
        cache.offload(0)
        cache.offload(4)
        await cache._eviction_task
        await until_freed([unused], but=0)
        assert [key for key in range(5) if key in cache] == [0, 3, 4]
        assert await cache.get(4) is in_use
        assert (await cache.get(0)).tensors["a"][0] == 0

        cache.unpin(0)
        await cache._eviction_task
        assert [key for key in range(5) if key in cache] == [0, 4]

    asyncio.run(run())


def test_a_users_weights_expire_only_for_that_users_own(tmp_path):
    def weights():
        return Weights(ModelSpec(), {"a": np.zeros(100, np.float32)})

    async def run():
        cache = SamplerWeightsCache(
            ScratchSpace(tmp_path / "scratch"), memory_bytes=800, disk_bytes=800
        )
        cache.put("quiet", weights(), user="quiet")
        cache.put("shared", weights(), user="busy")
        cache.share("shared", "quiet")
        for key in range(10):
            cache.put(key, weights(), user="busy")
            await cache._eviction_task
        assert [key for key in ("quiet", "shared", *range(10)) if key in cache] == [
            "quiet",
            "shared",
            8,
            9,
        ]

        for key in ("newer", "newest"):
            cache.put(key, weights(), user="quiet")
        await cache._eviction_task
        assert [key for key in ("quiet", "shared", 8, 9) if key in cache] == [8, 9]

    asyncio.run(run())
