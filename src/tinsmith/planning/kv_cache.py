"""Bookkeeping for the KV cache: which slot holds which token, who uses it, and what to forget first."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from tinsmith.core.training import Array
from tinsmith.planning.tree import common_prefix

NO_SLOTS: Array = np.empty(0, np.int64)


@dataclass(eq=False)
class _Node:
    tokens: Array
    slots: Array
    parent: "_Node | None"
    children: "dict[int, _Node]" = field(default_factory=dict)


class KVCache:
    """Reference-counted slots of one token each, with a radix tree of the known prefixes for each version and user.

    Users have trees of their own even on the same weights, because a hit would show what another has sent.

    A sequence holds one reference to each of its slots, and the tree holds one more. Slots that only the tree holds
    are given up, least recently used first, when space runs out.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self._references = np.zeros(capacity, np.int32)
        # A stack, so that memory is touched only as far as it is needed.
        self._free_slots = np.arange(capacity)[::-1].copy()
        self._roots: dict[int, dict[str, _Node]] = {}
        self._by_age: OrderedDict[_Node, None] = OrderedDict()  # a node is always older than its parent

    def make_room(self, count: int) -> bool:
        """Forgets unused prefixes until `count` slots are free, and says whether they are."""
        if self.free < count:
            goal = count + self.capacity // 64  # a little extra saves a scan at every token
            for node in list(self._by_age):
                if not node.children and self._references[node.slots[0]] == 1:
                    self._drop(node)
                    if self.free >= goal:
                        break
        return self.free >= count

    def take(self, count: int) -> Array:
        self.free -= count
        slots = self._free_slots[self.free : self.free + count][::-1].copy()
        self._references[slots] = 1
        return slots

    def share(self, slots: Array) -> Array:
        self._references[slots] += 1
        return slots

    def release(self, slots: Array) -> None:
        self._references[slots] -= 1
        unused = slots[self._references[slots] == 0]
        self._free_slots[self.free : self.free + len(unused)] = unused[::-1]
        self.free += len(unused)

    def match(self, version: int, user: str, tokens: Array) -> Array:
        """The slots of the longest known prefix of `tokens`. The caller now holds them."""
        if user not in self._roots.get(version, ()):
            return NO_SLOTS
        node, slots = self._descend(self._roots[version][user], tokens)
        self._touch(node)
        return self.share(slots)

    def remember(self, version: int, user: str, tokens: Array, slots: Array) -> Array:
        """Records computed slots, and trades the caller's for the tree's wherever it knew those tokens already."""
        root = self._roots.setdefault(version, {}).setdefault(user, _Node(NO_SLOTS, NO_SLOTS, None))
        node, known = self._descend(root, tokens)
        new = slots[len(known) :]
        if len(new):
            leaf = _Node(tokens[len(known) :].copy(), self.share(new.copy()), node)
            node.children[int(leaf.tokens[0])] = leaf
            node = leaf
        self._touch(node)
        self.share(known)
        self.release(slots[: len(known)])
        return np.concatenate([known, new])

    def forget(self, version: int) -> None:
        nodes = [child for root in self._roots.pop(version, {}).values() for child in root.children.values()]
        while nodes:
            node = nodes.pop()
            nodes.extend(node.children.values())
            self._drop(node)

    def _descend(self, node: _Node, tokens: Array) -> tuple[_Node, Array]:
        """Splits the node where the match ends, so that a sequence always holds a node whole or not at all."""
        parts, depth = [NO_SLOTS], 0
        while depth < len(tokens) and (child := node.children.get(int(tokens[depth]))):
            common = common_prefix(child.tokens, tokens[depth:])
            if common < len(child.tokens):
                head = _Node(child.tokens[:common], child.slots[:common], node, {int(child.tokens[common]): child})
                child.tokens, child.slots, child.parent = child.tokens[common:], child.slots[common:], head
                node.children[int(tokens[depth])] = child = head
            parts.append(child.slots)
            node, depth = child, depth + common
        return node, np.concatenate(parts)

    def _touch(self, node: _Node) -> None:
        while node.parent is not None:
            self._by_age[node] = None
            self._by_age.move_to_end(node)
            node = node.parent

    def _drop(self, node: _Node) -> None:
        assert node.parent is not None
        del node.parent.children[int(node.tokens[0])], self._by_age[node]
        self.release(node.slots)
