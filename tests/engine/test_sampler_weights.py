import asyncio
import weakref

import numpy as np
import pytest

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.store.scratch import ScratchSpace


async def until_freed(references, but):
    """The thread that wrote them lets go a moment after it has answered."""
    async with asyncio.timeout(60):
        while (alive := sum(ref() is not None for ref in references)) > but:
            await asyncio.sleep(0.01)
    assert alive == but


def test_snapshots_move_to_disk_and_then_expire_in_order_of_last_use(tmp_path):
    async def run():
        snapshots, held = (
            SamplerWeightsCache(
                ScratchSpace(tmp_path / "scratch"), memory_bytes=800, disk_bytes=2000
            ),
            [],
        )
        for key in range(8):
            snapshots.put(key, Weights(ModelSpec(), {"a": np.full(100, key, np.float32)}))
            held.append(weakref.ref(await snapshots.get(key)))
            await snapshots.get(0)
            await snapshots._eviction_task

        await until_freed(held, but=2)
        assert [key for key in range(8) if key in snapshots] == [0, 4, 5, 6, 7]
        for key in (0, 4, 5, 6, 7):
            assert ((await snapshots.get(key)).tensors["a"] == key).all()
        with pytest.raises(NotFoundError, match=r"expired.*save_weights_for_sampler"):
            await snapshots.get(1)
        await snapshots._eviction_task
        snapshots._scratch._threads.shutdown()

    asyncio.run(run())
    assert len(list((tmp_path / "scratch").iterdir())) <= 5


def test_a_lasting_snapshot_outlives_newer_ones_and_a_parked_one_leaves_memory_unless_it_is_in_use(
    tmp_path,
):
    async def run():
        snapshots = SamplerWeightsCache(
            ScratchSpace(tmp_path / "scratch"), memory_bytes=10**6, disk_bytes=800
        )
        for key in range(5):
            snapshots.put(
                key, Weights(ModelSpec(), {"a": np.full(100, key, np.float32)}), pinned=key == 0
            )
        unused, in_use = weakref.ref(await snapshots.get(0)), await snapshots.get(4)
        snapshots.offload(0)
        snapshots.offload(4)
        await snapshots._eviction_task
        await until_freed([unused], but=0)
        assert [key for key in range(5) if key in snapshots] == [0, 3, 4]
        assert (await snapshots.get(4) is in_use, (await snapshots.get(0)).tensors["a"][0]) == (
            True,
            0,
        )

        snapshots.unpin(0)
        await snapshots._eviction_task
        assert [key for key in range(5) if key in snapshots] == [0, 4]

    asyncio.run(run())


def test_a_users_snapshots_expire_only_for_that_users_own(tmp_path):
    def weights():
        return Weights(ModelSpec(), {"a": np.zeros(100, np.float32)})

    async def run():
        snapshots = SamplerWeightsCache(
            ScratchSpace(tmp_path / "scratch"), memory_bytes=800, disk_bytes=800
        )
        snapshots.put("quiet", weights(), user="quiet")
        snapshots.put("shared", weights(), user="busy")
        snapshots.share("shared", "quiet")
        for key in range(10):
            snapshots.put(key, weights(), user="busy")
            await snapshots._eviction_task
        assert [key for key in ("quiet", "shared", *range(10)) if key in snapshots] == [
            "quiet",
            "shared",
            8,
            9,
        ]

        for key in ("newer", "newest"):
            snapshots.put(key, weights(), user="quiet")
        await snapshots._eviction_task
        assert [key for key in ("quiet", "shared", 8, 9) if key in snapshots] == [8, 9]

    asyncio.run(run())
