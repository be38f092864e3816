"""The simulated prefix cache: a radix tree of token ids, as SGLang keeps one.

A running sequence locks its path from the root. Only leaves are evicted, each as a whole, and the
least recently used goes first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rolloutd.simulator.model import Ids

_WIDTH = 4  # Bytes of a token in a node.


@dataclass(eq=False)
class Node:
    ids: bytes = b""
    parent: "Node | None" = None
    children: dict[bytes, "Node"] = field(default_factory=dict)  # By their first token.
    locks: int = 0

    @property
    def tokens(self) -> int:
        return len(self.ids) // _WIDTH

    def path(self) -> Iterator["Node"]:
        """From this node up to the root, which is left out."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixCache:
    def __init__(self) -> None:
        self.tokens = self.locked_tokens = 0
        self._roots: dict[Hashable, Node] = {}
        self._unlocked: OrderedDict[Node, None] = OrderedDict()  # Each comes before its parent.

    def match(self, namespace: Hashable, ids: Ids) -> tuple[Node, int]:
        """The node at which the longest cached prefix of `ids` ends, and that prefix's length."""
        return self._descend(self._roots.setdefault(namespace, Node()), _packed(ids))

    def insert(self, after: Node, ids: Ids) -> Node:
        """Adds `ids` below a locked node or a root, and moves its lock to where they end."""
        packed = _packed(ids)
        node, known = self._descend(after, packed)
        if rest := packed[known * _WIDTH :]:
            node.children[rest[:_WIDTH]] = leaf = Node(rest, node)
            self._unlocked[node := leaf] = None
            self.tokens += leaf.tokens
        for passed in node.path():
            if passed is after:
                break
            self._lock(passed)
        return node

    def lock(self, end: Node) -> None:
        for node in end.path():
            self._lock(node)

    def unlock(self, end: Node) -> None:
        for node in end.path():
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None
                self.locked_tokens -= node.tokens

    def shrink_to(self, tokens: int) -> None:
        """Evicts until it holds no more than `tokens`, or only what is locked."""
        while self.tokens > tokens and self._unlocked:
            leaf, _ = self._unlocked.popitem(last=False)
            if leaf.parent:
                del leaf.parent.children[leaf.ids[:_WIDTH]]
            self.tokens -= leaf.tokens

    def _lock(self, node: Node) -> None:
        if not node.locks:
            del self._unlocked[node]
            self.locked_tokens += node.tokens
        node.locks += 1

    def _descend(self, node: Node, packed: bytes) -> tuple[Node, int]:
        done = 0
        while child := node.children.get(packed[done : done + _WIDTH]):
            if not packed.startswith(child.ids, done):
                child = self._split(node, child, _shared_bytes(child.ids, packed[done:]))
            node, done = child, done + len(child.ids)
        return node, done // _WIDTH

    def _split(self, parent: Node, node: Node, at: int) -> Node:
        head = Node(node.ids[:at], parent, {node.ids[at : at + _WIDTH]: node}, node.locks)
        parent.children[head.ids[:_WIDTH]] = node.parent = head
        node.ids = node.ids[at:]
        if not head.locks:
            for used in head.path():
                if not used.locks:
                    self._unlocked[used] = None
                    self._unlocked.move_to_end(used)
        return head


def _packed(ids: Ids) -> bytes:
    return ids.astype(np.int32).tobytes()


def _shared_bytes(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // _WIDTH
    differ = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return _WIDTH * (int(differ.argmax()) if differ.any() else count)
