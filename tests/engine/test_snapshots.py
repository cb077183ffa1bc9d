import asyncio
import weakref

import numpy as np
import pytest

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.engine.snapshots import Snapshots
from tinsmith.store.scratch import Scratch


def test_snapshots_move_to_disk_and_then_expire_in_order_of_last_use(tmp_path):
    async def run():
        snapshots, held = Snapshots(Scratch(tmp_path / "scratch"), memory_bytes=800, disk_bytes=2000), []
        for key in range(8):
            snapshots.put(key, Weights(ModelSpec(), {"a": np.full(100, key, np.float32)}))
            held.append(weakref.ref(await snapshots.get(key)))
            await snapshots.get(0)
            await snapshots._trimming

        assert sum(ref() is not None for ref in held) == 2
        assert [key for key in range(8) if key in snapshots] == [0, 4, 5, 6, 7]
        for key in (0, 4, 5, 6, 7):
            assert ((await snapshots.get(key)).tensors["a"] == key).all()
        with pytest.raises(NotFoundError, match=r"expired.*save_weights_for_sampler"):
            await snapshots.get(1)
        await snapshots._trimming
        snapshots._scratch._threads.shutdown()

    asyncio.run(run())
    assert len(list((tmp_path / "scratch").iterdir())) <= 5
