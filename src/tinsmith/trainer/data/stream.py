"""Puts a run's training rows in the order in which it uses them, and digests their contents."""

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

# The fields of each kind of row that go into its digest. Run folders store the digest, so a field
# that is added later must not change it for existing rows.
_DIGESTED_FIELDS = {
    Row: ("prompt", "extras", "env_class"),
    Conversation: ("messages", "tools"),
    TokenizedExample: ("input_ids", "loss_mask"),
}


@dataclass(frozen=True)
class Splits(Generic[T]):
    """A list of items, such as rows, for each data source of training and of evaluation."""

    train: Sequence[Sequence[T]]
    eval: Sequence[Sequence[T]]


class RowStream(Generic[T]):
    """The training rows of all sources, mixed by weight and shuffled, epoch after epoch.

    The row at an index depends only on the config, so a count of rows says where to resume.
    """

    def __init__(self, sources: Sequence[Sequence[T]], config: Config) -> None:
        self._sources = sources
        sizes = [len(rows) for rows in sources]
        weights = [source.weight for source in config.data.train]
        self._order = RowOrder(sizes, weights, seed=config.seed, shuffle=config.data.shuffle)
        self.rows_per_epoch = sum(sizes)
        self.steps = count_steps(config, self.rows_per_epoch)

    def __getitem__(self, index: int) -> T:
        source_index, row_index = self._order.at(index)
        return self._sources[source_index][row_index]


def count_steps(config: Config, row_count: int) -> int:
    """Returns the length of a run on this many training rows."""
    return config.steps or math.ceil((config.epochs or 1) * row_count / config.batch_size)


def digest_rows(sources: Iterable[Sequence[Row] | Sequence[Example]]) -> str:
    """Returns a digest of the rows' contents, which stays if a file moves or changes format."""
    hasher = hashlib.sha256()
    for rows in sources:
        for row in rows:
            content = [getattr(row, name) for name in _DIGESTED_FIELDS[type(row)]]
            if not isinstance(row, TokenizedExample) and row.as_written is not None:
                content[0] = row.as_written
            hasher.update(json.dumps(content, default=str).encode())
        hasher.update(b"\n")
    return hasher.hexdigest()
