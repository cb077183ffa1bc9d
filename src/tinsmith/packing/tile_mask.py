"""Lists the tiles of a pack's attention that a kernel must visit, without a token-level mask."""

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import Pack


def tile_lists(
    pack: Pack, window: int | None, outer_size: int, inner_size: int, *, by_key: bool
) -> tuple[Array, Array]:
    """Returns `bounds` and `tiles`, which list the inner tiles that each outer tile must visit.

    The outer tiles are of queries and the inner of keys, or with `by_key` the other way round.
    Outer tile i needs no mask against `tiles[bounds[2i] : bounds[2i + 1]]`, and needs one against
    `tiles[bounds[2i + 1] : bounds[2i + 2]]`.
    """
    if by_key:
        any_visible, all_visible = _visible_tiles(pack, window, inner_size, outer_size)
        any_visible = any_visible.T
        all_visible = all_visible.T
    else:
        any_visible, all_visible = _visible_tiles(pack, window, outer_size, inner_size)
    needs_mask = any_visible & ~all_visible
    is_listed = np.stack([all_visible, needs_mask], 1).reshape(2 * len(any_visible), -1)
    bounds = np.r_[0, is_listed.sum(1).cumsum()]
    return bounds, is_listed.nonzero()[1]


def _visible_tiles(
    pack: Pack, window: int | None, query_size: int, key_size: int
) -> tuple[Array, Array]:
    """Returns two [query tiles, key tiles] masks: any pair may be visible, and all pairs are."""
    query_starts = np.arange(0, len(pack.tokens), query_size)
    key_starts = np.arange(0, len(pack.tokens), key_size)
    first_query = query_starts[:, None]
    query_stop = first_query + query_size
    max_subtree_end = np.maximum.reduceat(pack.subtree_end, key_starts)
    min_subtree_end = np.minimum.reduceat(pack.subtree_end, key_starts)
    any_visible = (key_starts < query_stop) & (first_query < max_subtree_end)
    all_visible = (key_starts + key_size <= first_query) & (query_stop <= min_subtree_end)
    if window is not None:
        min_query_position = np.minimum.reduceat(pack.positions, query_starts)[:, None]
        max_query_position = np.maximum.reduceat(pack.positions, query_starts)[:, None]
        min_key_position = np.minimum.reduceat(pack.positions, key_starts)
        max_key_position = np.maximum.reduceat(pack.positions, key_starts)
        any_visible &= min_query_position - max_key_position < window
        all_visible &= max_query_position - min_key_position < window
    return any_visible, all_visible
