"""Keeps the books of the KV cache: which slot holds which token, who uses it, and what to evict first."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.sequence import NO_SLOTS
from tinsmith.packing.prefix_tree import common_prefix


@dataclass(eq=False)
class _Node:
    tokens: Array
    slots: Array
    parent: "_Node | None"
    user: str
    children: "dict[int, _Node]" = field(default_factory=dict)
    last_used: float = 0.0


class RadixCache:
    """Slots of one token each, with a radix tree of the known prefixes for each version of the weights and each user.

    Users have trees of their own even on the same weights, because a hit would show what another has sent.

    A slot is held by the sequences that use it, or idle if only a tree has it, or free. `capacity` slots exist. When
    they run out, `grow` is asked for more, up to `limit`, and after that the least recently used idle ones are evicted.
    """

    def __init__(
        self,
        capacity: int,
        grow: Callable[[int], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`grow` is told how many slots are wanted in all. It calls `resize` with as many as it can provide."""
        self.capacity = self.limit = self.num_free = capacity
        self.num_referenced = 0
        self.clock = clock
        self._grow = grow
        self._holders = np.zeros(capacity, np.int32)
        self._in_tree = np.zeros(capacity, bool)
        self._free_slots = np.arange(capacity)[
            ::-1
        ].copy()  # a stack, so that memory is touched only as it is needed
        self._roots: dict[int, dict[str, _Node]] = {}
        self._by_age: OrderedDict[_Node, None] = (
            OrderedDict()
        )  # a node is always older than its parent

    def ensure_free(self, count: int) -> bool:
        """Grows or evicts until `count` slots are free, and returns whether they are."""
        if self.num_free < count and self._grow and self.capacity < self.limit:
            self._grow(self.capacity + count - self.num_free)
        if self.num_free < count <= self.capacity - self.num_referenced:
            self.evict(count + self.capacity // 64)  # a little extra saves a scan at every token
        return self.num_free >= count

    def evict(self, count: int) -> None:
        """Drops idle prefixes, the least recently used first, until `count` slots are free or none is left.

        What was last used together goes together, so an episode loses its whole history or none of it.
        """
        last_evicted = None
        for node in list(self._by_age):
            if self.num_free >= count and node is not last_evicted:
                return
            if not node.children and self._is_idle(node):
                self._drop(node)
                last_evicted = node.parent

    def allocate(self, count: int) -> Array:
        """Returns free slots, which the caller now holds."""
        self.num_free -= count
        self.num_referenced += count
        slots = self._free_slots[self.num_free : self.num_free + count][::-1].copy()
        self._holders[slots] = 1
        return slots

    def share(self, slots: Array) -> Array:
        self.num_referenced += int(np.count_nonzero(self._holders[slots] == 0))
        self._holders[slots] += 1
        return slots

    def release(self, slots: Array) -> None:
        self._holders[slots] -= 1
        unheld = slots[self._holders[slots] == 0]
        self.num_referenced -= len(unheld)
        self._free(unheld[~self._in_tree[unheld]])

    def match_prefix(self, version: int, user: str, tokens: Array) -> Array:
        """Returns the slots of the longest known prefix of `tokens`, which the caller now holds."""
        if user not in self._roots.get(version, ()):
            return NO_SLOTS
        path = self._descend(self._roots[version][user], tokens)
        self._touch(path[-1])
        return self.share(np.concatenate([node.slots for node in path]))

    def find_history(self, version: int, user: str, tokens: Array) -> tuple[int, float] | None:
        """Returns the length of an ended sequence's prefix that `tokens` carry on, and the seconds since its last use.

        A prefix that is in use, or that several sequences carry on in different ways, is no one's history.
        """
        if user not in self._roots.get(version, ()):
            return None
        path = self._descend(self._roots[version][user], tokens)
        last = path[-1]
        seconds = self.clock() - last.last_used
        self._touch(last)
        if last.parent is None or len(last.children) > 1 or not self._is_idle(last):
            return None
        return sum(len(node.slots) for node in path), seconds

    def insert_prefix(self, version: int, user: str, tokens: Array, slots: Array) -> Array:
        """Records computed slots, and trades the caller's for the tree's wherever it knew those tokens already."""
        root = self._roots.setdefault(version, {}).setdefault(
            user, _Node(NO_SLOTS, NO_SLOTS, None, user)
        )
        path = self._descend(root, tokens)
        known = np.concatenate([node.slots for node in path])
        new = slots[len(known) :].copy()
        if len(new):
            leaf = _Node(tokens[len(known) :].copy(), new, path[-1], user)
            path[-1].children[int(leaf.tokens[0])] = leaf
            path.append(leaf)
            self._in_tree[new] = True
        self._touch(path[-1])
        self.share(known)
        self.release(slots[: len(known)])
        return np.concatenate([known, new])

    def recently_idle(self, user: str, seconds: float) -> int:
        """Counts the user's idle slots that were in use within the last `seconds`."""
        cutoff, count = self.clock() - seconds, 0
        for node in reversed(self._by_age):
            if node.last_used <= cutoff:
                break
            if node.user == user and self._is_idle(node):
                count += len(node.slots)
        return count

    def drop_version(self, version: int) -> None:
        nodes = [
            child
            for root in self._roots.pop(version, {}).values()
            for child in root.children.values()
        ]
        while nodes:
            node = nodes.pop()
            nodes.extend(node.children.values())
            self._drop(node)

    def resize(self, capacity: int) -> Array:
        """Changes the number of slots to one that is at least `num_referenced`, and returns each old slot's new number.

        Slots in use past the new end move to free ones before it. The caller moves their contents and their holders.
        """
        self.evict(self.capacity - capacity)
        in_use = (self._holders > 0) | self._in_tree
        leaving = capacity + np.flatnonzero(in_use[capacity:])
        arriving = np.flatnonzero(~in_use[:capacity])[: len(leaving)]
        renumbered = np.arange(self.capacity)
        renumbered[leaving] = arriving
        if len(leaving):
            for node in self._by_age:
                node.slots = renumbered[node.slots]

        def moved(values: Array) -> Array:
            values[arriving] = values[leaving]
            return np.pad(values[:capacity], (0, max(capacity - len(values), 0)))

        self._holders, self._in_tree = moved(self._holders), moved(self._in_tree)
        self.capacity = capacity
        self.num_free = 0
        self._free_slots = np.empty(capacity, np.int64)
        self._free(np.flatnonzero(~moved(in_use)))
        return renumbered

    def _descend(self, root: _Node, tokens: Array) -> list[_Node]:
        """Returns the path that matches. It splits the last node, so a sequence holds a node whole or not at all."""
        path, depth = [root], 0
        while depth < len(tokens) and int(tokens[depth]) in path[-1].children:
            node = path[-1].children[int(tokens[depth])]
            common = common_prefix(node.tokens, tokens[depth:])
            if common < len(node.tokens):
                node = self._split(node, common)
            path.append(node)
            depth += common
        return path

    def _split(self, tail: _Node, length: int) -> _Node:
        assert tail.parent is not None
        children = {int(tail.tokens[length]): tail}
        head = _Node(
            tail.tokens[:length],
            tail.slots[:length],
            tail.parent,
            tail.user,
            children,
            tail.last_used,
        )
        tail.parent.children[int(head.tokens[0])] = head
        tail.tokens = tail.tokens[length:]
        tail.slots = tail.slots[length:]
        tail.parent = head
        return head

    def _is_idle(self, node: _Node) -> bool:
        return not self._holders[node.slots[0]]

    def _touch(self, node: _Node) -> None:
        now = self.clock()
        while node.parent is not None:
            node.last_used = now
            self._by_age[node] = None
            self._by_age.move_to_end(node)
            node = node.parent

    def _drop(self, node: _Node) -> None:
        assert node.parent is not None
        del node.parent.children[int(node.tokens[0])], self._by_age[node]
        self._in_tree[node.slots] = False
        self._free(node.slots[self._holders[node.slots] == 0])

    def _free(self, slots: Array) -> None:
        self._free_slots[self.num_free : self.num_free + len(slots)] = slots[::-1]
        self.num_free += len(slots)
