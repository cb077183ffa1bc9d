"""A run's data: all of its sources, in the order of training."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tinsmith.core.rows import Conversation, Example, Row, TokenizedExample
from tinsmith.data.order import RowOrder
from tinsmith.trainer.config.schema import Config

T = TypeVar("T")

# Run folders store the digest, so a field that is added later must not change it for the rows of today.
_DIGESTED = {
    Row: ("prompt", "extras", "env_class"),
    Conversation: ("messages", "tools"),
    TokenizedExample: ("input_ids", "loss_mask"),
}


@dataclass(frozen=True)
class Splits(Generic[T]):
    """The rows of each source."""

    train: Sequence[Sequence[T]]
    eval: Sequence[Sequence[T]]


class RowStream(Generic[T]):
    """The training rows, epoch after epoch."""

    def __init__(self, sources: Sequence[Sequence[T]], config: Config) -> None:
        self._sources = sources
        sizes, weights = list(map(len, sources)), [source.weight for source in config.data.train]
        self._order = RowOrder(sizes, weights, seed=config.seed, shuffle=config.data.shuffle)
        self.rows = sum(sizes)
        self.steps = count_steps(config, self.rows)

    def __getitem__(self, number: int) -> T:
        source, index = self._order.at(number)
        return self._sources[source][index]


def count_steps(config: Config, rows: int) -> int:
    """Returns the length of a run on this many rows."""
    return config.steps or math.ceil((config.epochs or 1) * rows / config.batch_size)


def digest_rows(sources: Iterable[Sequence[Row] | Sequence[Example]]) -> str:
    """Of the rows' contents, so that a file may move, or be saved another way."""
    hashed = hashlib.sha256()
    for rows in sources:
        for row in rows:
            content = [getattr(row, name) for name in _DIGESTED[type(row)]]
            if not isinstance(row, TokenizedExample) and row.as_written is not None:
                content[0] = row.as_written
            hashed.update(json.dumps(content, default=str).encode())
        hashed.update(b"\n")
    return hashed.hexdigest()
