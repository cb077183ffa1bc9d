"""A small checkpoint, and blocking functions that save it to a store and load it again."""

import asyncio
import contextlib
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.store.store import Store

RELEASED = Path(__file__).with_name("released")
PATH = CheckpointPath("run", "weights", "best")
SPEC = ModelSpec(rank=2, seed=2**70, train_mlp=False)
NAME = "layer.lora_A.weight"


def state(value, columns=3):
    """Returns a state whose weights are all `value`, and whose moments are 1 and 2 more."""

    def filled(fill):
        return {NAME: np.full((2, columns), fill, np.float32)}

    optimizer = OptimizerState(7, filled(value + 1), filled(value + 2))
    return ModelState(Weights(SPEC, filled(value)), optimizer)


@contextlib.contextmanager
def store_with_run(folder, *arguments, **options):
    """Yields a store that has the session and the run to which `PATH` belongs."""
    with contextlib.closing(Store(folder, *arguments, **options)) as store:
        asyncio.run(store.records.open_session("session", {}))
        asyncio.run(store.records.add_run("run", "session", "base", SPEC, {}))
        yield store


def save(store, value, path=PATH, columns=3, **options):
    asyncio.run(store.save(path, "base", state(value, columns), SaveOptions(**options)))


def load(store):
    checkpoint = asyncio.run(store.find(PATH))
    return asyncio.run(store.read(checkpoint, optimizer=True))


def loaded_value(store):
    return load(store).weights.tensors[NAME][0, 0]


@contextlib.contextmanager
def connect(url):
    """Yields a transaction on the database, as another program would open it."""
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        yield connection
    engine.dispose()


def load_released_database(url, revision):
    """Fills an empty database with the tables and rows that a release with this revision wrote."""
    statements = (RELEASED / f"{revision:04}.sql").read_text().split(";")[:-1]
    with connect(url) as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
