"""A lock for each key, which exists only while it is wanted."""

import asyncio
import weakref
from collections.abc import Hashable


class Turns:
    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    def __call__(self, key: Hashable) -> asyncio.Lock:
        """It is granted in the order it was asked for."""
        return self._locks.setdefault(key, asyncio.Lock())
