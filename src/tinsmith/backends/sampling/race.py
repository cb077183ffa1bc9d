"""The random numbers behind a drawn token. Every backend uses them alike, so a seed gives the same tokens on each.

A draw is an exponential race, first between blocks of the vocabulary and then within the winning block. Rounding
differs with a row's neighbours. It can change a race only when the first two nearly tie, whereas it would shift every
boundary of a cumulative sum. Two levels need a few hundred random numbers, not one for each token.
"""

from collections.abc import Sequence

import numpy as np

from tinsmith.core.training import Array

BLOCK = 256
COLDEST = 1e-20  # below this, dividing by the temperature could overflow


def race_times(streams: Sequence[np.random.Generator], vocabulary: int) -> Array:
    """[streams, BLOCK + blocks]: a time for each place in a block, then one for each block. None is zero."""
    times = np.empty((len(streams), BLOCK + -(-vocabulary // BLOCK)))
    for row, stream in zip(times, streams, strict=True):
        stream.standard_exponential(out=row)
    return times.clip(1e-30)
