"""Cuts a pack's attention into tiles, and lists those that a kernel must visit. It looks at no pair of tokens."""

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import Pack


def tile_lists(
    pack: Pack, window: int | None, own: int, visited: int, *, by_key: bool
) -> tuple[Array, Array]:
    """Returns `bounds` and `tiles`, for tiles of `own` queries and of `visited` keys, or `by_key` the other way round.

    Own tile i sees the whole of `tiles[bounds[2i] : bounds[2i + 1]]`. The rest of what it sees is in the tiles from
    there up to `bounds[2i + 2]`, which need a mask.
    """
    some, whole = _visible_tiles(pack, window, *((visited, own) if by_key else (own, visited)))
    if by_key:
        some, whole = some.T, whole.T
    listed = np.stack([whole, some & ~whole], 1).reshape(2 * len(some), -1)
    return np.r_[0, listed.sum(1).cumsum()], listed.nonzero()[1]


def _visible_tiles(
    pack: Pack, window: int | None, query_size: int, key_size: int
) -> tuple[Array, Array]:
    """Returns [query tiles, key tiles] twice: whether any pair may be visible, and whether all pairs are."""
    tokens = len(pack.tokens)
    query_starts, key_starts = np.arange(0, tokens, query_size), np.arange(0, tokens, key_size)
    first_query = query_starts[:, None]
    query_stop = first_query + query_size
    some = (key_starts < query_stop) & (
        first_query < np.maximum.reduceat(pack.subtree_end, key_starts)
    )
    whole = (key_starts + key_size <= first_query) & (
        query_stop <= np.minimum.reduceat(pack.subtree_end, key_starts)
    )
    if window is not None:
        least_query, most_query = (
            each.reduceat(pack.positions, query_starts) for each in (np.minimum, np.maximum)
        )
        least_key, most_key = (
            each.reduceat(pack.positions, key_starts) for each in (np.minimum, np.maximum)
        )
        some &= least_query[:, None] - most_key < window
        whole &= most_query[:, None] - least_key < window
    return some, whole
