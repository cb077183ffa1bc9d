"""A small checkpoint, and blocking ways to put it in a store and take it out."""

import asyncio
import contextlib

import numpy as np
import sqlalchemy as sa

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.store.store import Store

PATH = CheckpointPath("run", "weights", "best")
SPEC = ModelSpec(rank=2, seed=2**70, train_mlp=False)
NAME = "layer.lora_A.weight"


def state(value, columns=3):
    weights, first, second = (
        {NAME: np.full((2, columns), value + offset, np.float32)} for offset in range(3)
    )
    return ModelState(Weights(SPEC, weights), OptimizerState(7, first, second))


@contextlib.contextmanager
def store_with_run(folder, *arguments, **options):
    with contextlib.closing(Store(folder, *arguments, **options)) as store:
        asyncio.run(store.records.open_session("session", {}))
        asyncio.run(store.records.add_run("run", "session", "base", SPEC, {}))
        yield store


def save(store, value, path=PATH, columns=3, **options):
    asyncio.run(store.save(path, "base", state(value, columns), SaveOptions(**options)))


def load(store):
    return asyncio.run(store.read(asyncio.run(store.find(PATH)), optimizer=True))


def loaded_value(store):
    return load(store).weights.tensors[NAME][0, 0]


@contextlib.contextmanager
def connect(url):
    """As another program would."""
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        yield connection
    engine.dispose()
