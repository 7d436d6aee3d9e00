"""The prefix cache: finds the slots of the longest prefix that has been read before."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rltrain.models.decoding.kv_cache import KVCache, Slots
from rltrain.models.tree import Ints


@dataclass(eq=False)
class _Node:
    """Tokens that follow those of its parent, with no branch among them."""

    keys: Ints
    slots: Slots
    parent: "_Node | None"
    children: dict[int, "_Node"] = field(default_factory=dict)
    """By their first key."""
    state: int | None = None
    """A row with no slots, which holds the recurrent state after the last of these tokens."""


class Match(NamedTuple):
    """The longest prefix of a sequence that can be continued."""

    slots: Slots
    state: int | None
    """The row that has any recurrent state of it."""
    known: int
    """How many of the sequence's tokens have been read before. More than the prefix, if they lack a saved state."""


class PrefixCache:
    """A radix tree over the sequences in a `KVCache`. What was used least recently is evicted first.

    A sequence is known by a key for each token, which must be equal only where the model's input is. For a model with
    recurrent layers, a prefix is of use only if the state at its end was saved too.
    """

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._root = _Node(np.zeros(0, np.int64), np.zeros(0, np.int32), None)
        self._by_use: OrderedDict[_Node, None] = OrderedDict()
        """Oldest first. A node is always older than its parent."""
        self._states: dict[_Node, None] = {}
        """The nodes that have one, oldest first."""

    def match(self, keys: Ints) -> Match:
        path = self._path(keys)
        known = sum(len(node.keys) for node in path)
        while self._cache.states and path[-1].state is None and path[1:]:
            path.pop()
        return Match(np.concatenate([node.slots for node in path]), path[-1].state, known)

    def insert(self, keys: Ints, slots: Slots, state_of: int | None = None) -> None:
        """Also saves any recurrent state of the row `state_of`, which must have read exactly these tokens."""
        path = self._path(keys)
        if (known := sum(len(node.keys) for node in path)) < len(keys):
            leaf = path[-1].children[int(keys[known])] = _Node(keys[known:].copy(), slots[known:].copy(), path[-1])
            self._cache.keep(leaf.slots)
            path.append(leaf)
            self._touch(path)
        if self._cache.states and state_of is not None and path[-1].state is None:
            self.free_a_row()
            self._save_state(path[-1], state_of)

    def plan_checkpoints(self, prefixes: Sequence[Ints]) -> list[int | None]:
        """For each known prefix, a row that the next forward pass must fill with its recurrent state.

        None where it has one, or there is no room.
        """
        nodes = [self._end_of(keys) for keys in prefixes]
        wanted = [node for node in dict.fromkeys(nodes) if node and node.state is None]
        del wanted[max(0, self._cache.free_rows + len(self._states)) :]
        while self._states and self._cache.free_rows < len(wanted):
            self._drop_least_useful(list(self._states))
        rows = {node: self._save_state(node) for node in wanted}
        return [rows.pop(node, None) if node else None for node in nodes]

    def free_a_row(self, sparing: int | None = None) -> None:
        """If none is free, drops a saved state other than `sparing`."""
        if self._cache.free_rows < 1 and (nodes := [node for node in self._states if node.state != sparing]):
            self._drop_least_useful(nodes)

    def make_room(self, slots: int) -> None:
        """Evicts until that many are free, or nothing is left. What a row lists frees nothing, so it goes last."""
        for spares_held in (True, False):
            if self._cache.free >= slots:
                return
            for node in list(self._by_use):
                if not node.children and (not spares_held or self._cache.count_unheld(node.slots[-1:])):
                    self._evict(node)
                    if self._cache.free >= slots:
                        return

    def _path(self, keys: Ints) -> list[_Node]:
        """From the root to the end of the longest known prefix, where it splits a node if need be."""
        path, known = [self._root], 0
        while known < len(keys) and (node := path[-1].children.get(int(keys[known]))):
            given = keys[known : known + len(node.keys)]
            differs = node.keys[: len(given)] != given
            shared = int(differs.argmax()) if differs.any() else len(given)
            path.append(node if shared == len(node.keys) else _split(node, shared))
            known += shared
        self._touch(path)
        return path

    def _end_of(self, keys: Ints) -> _Node | None:
        path = self._path(keys)
        return path[-1] if 0 < len(keys) == sum(len(node.keys) for node in path) else None

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path[1:]):
            self._by_use[node] = None
            self._by_use.move_to_end(node)

    def _evict(self, leaf: _Node) -> None:
        assert leaf.parent
        del leaf.parent.children[int(leaf.keys[0])], self._by_use[leaf]
        self._cache.discard(leaf.slots)
        self._drop_state(leaf)

    def _save_state(self, node: _Node, state_of: int | None = None) -> int:
        node.state, self._states[node] = self._cache.open(state_of=state_of), None
        return node.state

    def _drop_least_useful(self, nodes: list[_Node]) -> None:
        self._drop_state(next((node for node in nodes if _is_superseded(node)), nodes[0]))

    def _drop_state(self, node: _Node) -> None:
        if node.state is not None:
            self._cache.close(node.state)
            node.state = None
            del self._states[node]


def _is_superseded(node: _Node) -> bool:
    """Whether a longer sequence has a saved state."""
    below = list(node.children.values())
    while below and below[-1].state is None:
        below += below.pop().children.values()
    return bool(below)


def _split(node: _Node, length: int) -> _Node:
    """Moves the node's first tokens into a new parent."""
    assert node.parent
    head = _Node(node.keys[:length], node.slots[:length], node.parent, {int(node.keys[length]): node})
    node.parent.children[int(node.keys[0])] = head
    node.keys, node.slots, node.parent = node.keys[length:], node.slots[length:], head
    return head
