"""The KV cache's bookkeeping: which slot holds which token, who uses it, and what to evict."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.sequence import NO_SLOTS
from tinsmith.packing.prefix_tree import common_prefix


@dataclass(eq=False)
class _RadixNode:
    """A run of tokens with their slots. A root has none, and no parent."""

    tokens: Array
    slots: Array
    parent: "_RadixNode | None"
    user: str
    children: "dict[int, _RadixNode]" = field(default_factory=dict)  # by their first token
    last_used: float = 0.0


class RadixCache:
    """Reference-counted slots of one token each, with radix trees of the prefixes that they hold.

    There is a tree for each version of the weights and each user. Users have their own even on the
    same weights, because a cache hit would reveal what another has sent.

    A slot is *referenced* while a sequence uses it, *idle* if only a tree has it, and otherwise
    *free*. When the `capacity` slots run out, the cache grows up to `limit`, and after that it
    evicts the least recently used idle prefixes.
    """

    def __init__(
        self,
        capacity: int,
        grow: Callable[[int], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`grow` is given the capacity that is wanted, and calls `resize` with what it can get."""
        self.capacity = capacity  # the slots that exist now
        self.limit = capacity  # the most that it may grow to; an owner that passes `grow` sets this
        self.num_free = capacity
        self.num_referenced = 0
        self.clock = clock
        self._grow = grow
        self._ref_counts = np.zeros(capacity, np.int32)
        self._in_tree = np.zeros(capacity, bool)
        # A stack with the lowest slots on top, so that memory is touched only as it is needed.
        self._free_slots = np.arange(capacity)[::-1].copy()
        self._roots: dict[int, dict[str, _RadixNode]] = {}  # by version, and then by user
        # The least recently used node is first, and a node always comes before its parent.
        self._lru: OrderedDict[_RadixNode, None] = OrderedDict()

    def ensure_free(self, count: int) -> bool:
        """Grows or evicts until `count` slots are free, and returns whether they are."""
        if self.num_free < count and self._grow and self.capacity < self.limit:
            self._grow(self.capacity + count - self.num_free)
        if self.num_free < count <= self.capacity - self.num_referenced:
            self.evict(count + self.capacity // 64)  # a little extra saves a scan at every token
        return self.num_free >= count

    def evict(self, count: int) -> None:
        """Drops idle prefixes, the oldest first, until `count` slots are free or none is left.

        Nodes that were last used together go together, so an episode loses its whole history or
        none of it.
        """
        parent_of_last_evicted = None
        for node in list(self._lru):
            if self.num_free >= count and node is not parent_of_last_evicted:
                return
            if not node.children and self._is_idle(node):
                self._remove_node(node)
                parent_of_last_evicted = node.parent

    def allocate(self, count: int) -> Array:
        """Returns free slots, each with one reference for the caller. Call `ensure_free` first."""
        self.num_free -= count
        self.num_referenced += count
        slots = self._free_slots[self.num_free : self.num_free + count][::-1].copy()
        self._ref_counts[slots] = 1
        return slots

    def share(self, slots: Array) -> Array:
        """Adds a reference to each of the slots, and returns them."""
        self.num_referenced += int(np.count_nonzero(self._ref_counts[slots] == 0))
        self._ref_counts[slots] += 1
        return slots

    def release(self, slots: Array) -> None:
        """Removes a reference from each of the slots."""
        self._ref_counts[slots] -= 1
        unreferenced = slots[self._ref_counts[slots] == 0]
        self.num_referenced -= len(unreferenced)
        self._free(unreferenced[~self._in_tree[unreferenced]])

    def match_prefix(self, version: int, user: str, tokens: Array) -> Array:
        """Returns the slots of the longest cached prefix of `tokens`, referenced for the caller."""
        if user not in self._roots.get(version, ()):
            return NO_SLOTS
        path = self._walk(self._roots[version][user], tokens)
        self._touch(path[-1])
        return self.share(np.concatenate([node.slots for node in path]))

    def find_history(self, version: int, user: str, tokens: Array) -> tuple[int, float] | None:
        """Looks for a finished sequence that `tokens` continue, as an episode's next turn would.

        Returns the length of the match and the seconds since its last use. A prefix that is in use,
        or that several sequences continue in different ways, is no episode's history.
        """
        if user not in self._roots.get(version, ()):
            return None
        path = self._walk(self._roots[version][user], tokens)
        last = path[-1]
        idle_seconds = self.clock() - last.last_used
        self._touch(last)
        if last.parent is None or len(last.children) > 1 or not self._is_idle(last):
            return None
        return sum(len(node.slots) for node in path), idle_seconds

    def insert_prefix(self, version: int, user: str, tokens: Array, slots: Array) -> Array:
        """Caches computed slots, and returns the slots that the caller references from now on.

        Where the tree already had the same tokens, the caller's slots are traded for the tree's.
        """
        roots = self._roots.setdefault(version, {})
        root = roots.setdefault(user, _RadixNode(NO_SLOTS, NO_SLOTS, None, user))
        path = self._walk(root, tokens)
        cached_slots = np.concatenate([node.slots for node in path])
        num_cached = len(cached_slots)
        new_slots = slots[num_cached:].copy()
        if len(new_slots):
            leaf = _RadixNode(tokens[num_cached:].copy(), new_slots, path[-1], user)
            path[-1].children[int(leaf.tokens[0])] = leaf
            path.append(leaf)
            self._in_tree[new_slots] = True
        self._touch(path[-1])
        self.share(cached_slots)
        self.release(slots[:num_cached])
        return np.concatenate([cached_slots, new_slots])

    def recently_idle(self, user: str, seconds: float) -> int:
        """Counts the user's idle slots that were in use within the last `seconds`."""
        cutoff = self.clock() - seconds
        count = 0
        for node in reversed(self._lru):
            if node.last_used <= cutoff:
                break
            if node.user == user and self._is_idle(node):
                count += len(node.slots)
        return count

    def drop_version(self, version: int) -> None:
        """Removes every prefix of one version of the weights."""
        roots = self._roots.pop(version, {})
        nodes = [child for root in roots.values() for child in root.children.values()]
        while nodes:
            node = nodes.pop()
            nodes.extend(node.children.values())
            self._remove_node(node)

    def resize(self, capacity: int) -> Array:
        """Changes the capacity, and returns each old slot's new number.

        `capacity` must be at least `num_referenced`. Slots that are in use past the new end move to
        free ones before it. The caller moves their contents, and renumbers its sequences' slots.
        """
        self.evict(self.capacity - capacity)
        in_use = (self._ref_counts > 0) | self._in_tree
        sources = capacity + np.flatnonzero(in_use[capacity:])
        destinations = np.flatnonzero(~in_use[:capacity])[: len(sources)]
        renumbered = np.arange(self.capacity)
        renumbered[sources] = destinations
        if len(sources):
            for node in self._lru:
                node.slots = renumbered[node.slots]

        def resized(by_slot: Array) -> Array:
            by_slot[destinations] = by_slot[sources]
            return np.pad(by_slot[:capacity], (0, max(capacity - len(by_slot), 0)))

        self._ref_counts = resized(self._ref_counts)
        self._in_tree = resized(self._in_tree)
        self.capacity = capacity
        self.num_free = 0
        self._free_slots = np.empty(capacity, np.int64)
        self._free(np.flatnonzero(~resized(in_use)))
        return renumbered

    def _walk(self, root: _RadixNode, tokens: Array) -> list[_RadixNode]:
        """Returns the path of nodes that match `tokens`.

        It splits a node that matches only in part, so a sequence references all of a node or none.
        """
        path = [root]
        depth = 0
        while depth < len(tokens) and int(tokens[depth]) in path[-1].children:
            node = path[-1].children[int(tokens[depth])]
            num_matched = common_prefix(node.tokens, tokens[depth:])
            if num_matched < len(node.tokens):
                node = self._split(node, num_matched)
            path.append(node)
            depth += num_matched
        return path

    def _split(self, node: _RadixNode, length: int) -> _RadixNode:
        """Moves a node's first `length` tokens to a new parent, and returns that."""
        assert node.parent is not None
        head = _RadixNode(node.tokens[:length], node.slots[:length], node.parent, node.user)
        head.last_used = node.last_used
        head.children[int(node.tokens[length])] = node
        node.parent.children[int(head.tokens[0])] = head
        node.tokens = node.tokens[length:]
        node.slots = node.slots[length:]
        node.parent = head
        return head

    def _is_idle(self, node: _RadixNode) -> bool:
        # A sequence references all of a node or none of it, so one slot speaks for the rest.
        return not self._ref_counts[node.slots[0]]

    def _touch(self, node: _RadixNode) -> None:
        """Marks a node and its ancestors as just used."""
        now = self.clock()
        while node.parent is not None:
            node.last_used = now
            self._lru[node] = None
            self._lru.move_to_end(node)
            node = node.parent

    def _remove_node(self, node: _RadixNode) -> None:
        assert node.parent is not None
        del node.parent.children[int(node.tokens[0])]
        del self._lru[node]
        self._in_tree[node.slots] = False
        self._free(node.slots[self._ref_counts[node.slots] == 0])

    def _free(self, slots: Array) -> None:
        self._free_slots[self.num_free : self.num_free + len(slots)] = slots[::-1]
        self.num_free += len(slots)
