"""A run's data: all of its sources, less the rows that do not fit, in the order of training."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Conversation, Example, Row, Tokenised
from tinsmith.data.order import Order
from tinsmith.trainer.config import Config

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R", Row, Example)

# Run folders store the digest, so a field that is added later must not change it for the rows of today.
_DIGESTED = {
    Row: ("prompt", "extras", "env_class"),
    Conversation: ("messages", "tools"),
    Tokenised: ("input_ids", "loss_mask"),
}


@dataclass(frozen=True)
class Data(Generic[T]):
    """The rows of each source, as they were read."""

    train: Sequence[Sequence[T]]
    eval: Sequence[Sequence[T]]


@dataclass(frozen=True)
class Unfit:
    """Why a row is dropped, in words that follow "rows that"."""

    reason: str


def fitted(rows: Sequence[R], prepare: Callable[[R], T | Unfit], key: str) -> list[T]:
    """The rows of one source as `prepare` gives them. Those that it turns down are counted aloud."""
    kept: list[T] = []
    dropped: dict[str, list[str]] = {}
    for row in rows:
        if isinstance(made := prepare(row), Unfit):
            dropped.setdefault(made.reason, []).append(row.origin)
        else:
            kept.append(made)
    counts = [
        f"{len(where)} of {len(rows)} rows that {reason} (first: {where[0]})" for reason, where in dropped.items()
    ]
    if not kept:
        raise UserError(f"{key}: no row is left after dropping {', and '.join(counts)}")
    for count in counts:
        logger.warning("%s: dropped %s", key, count)
    return kept


class Stream(Generic[T]):
    """The training rows, epoch after epoch."""

    def __init__(self, sources: Sequence[Sequence[T]], config: Config) -> None:
        self._sources = sources
        sizes, weights = list(map(len, sources)), [source.weight for source in config.data.train]
        self._order = Order(sizes, weights, seed=config.seed, shuffle=config.data.shuffle)
        self.rows = sum(sizes)
        self.steps = config.steps or math.ceil((config.epochs or 1) * self.rows / config.batch_size)

    def __getitem__(self, number: int) -> T:
        source, index = self._order.at(number)
        return self._sources[source][index]


def digest(sources: Iterable[Sequence[Row] | Sequence[Example]]) -> str:
    """Of the rows' contents, so that a file may move, or be saved another way."""
    hashed = hashlib.sha256()
    for rows in sources:
        for row in rows:
            content = [getattr(row, name) for name in _DIGESTED[type(row)]]
            hashed.update(json.dumps(content, default=str).encode())
        hashed.update(b"\n")
    return hashed.hexdigest()
