"""Linear attention over a tree of tokens. The state forks at each branch, so a shared prefix is computed once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, silu

from rltrain.models.linear_attention.delta_rule import ChunkedDeltaRule
from rltrain.models.linear_attention.layer import DeltaRuleInputs, RecurrentState
from rltrain.models.tree import Ints, PrefixTree
from rltrain.models.upload import upload

START = -1
"""The parent of a sequence's first token."""


def resumed(row: int) -> int:
    """The parent of a token that follows this row of the initial states."""
    return -2 - row


def parents_in(tree: PrefixTree) -> Ints:
    parents = np.full(len(tree.tokens), START)
    for path in tree.paths:
        parents[path[1:]] = path[:-1]
    return parents


class _Chain(NamedTuple):
    """Tokens that follow each other in the row. Only the last one's state is needed."""

    first: int
    last: int
    parent: int

    @property
    def length(self) -> int:
        return self.last + 1 - self.first


def _rounds(parents: Ints, keep: Sequence[int]) -> list[list[_Chain]]:
    """Chains that can run together, each in a later round than its parent. All leaves share the last."""
    is_first = (parents != np.arange(len(parents)) - 1) | (parents < 0)
    is_last = np.append(is_first[1:], True)
    is_last[parents[is_first & (parents >= 0)]] = is_last[list(keep)] = True
    lasts = np.flatnonzero(is_last).tolist()
    firsts = [0, *(last + 1 for last in lasts[:-1])]
    chains = [_Chain(first, last, int(parents[first])) for first, last in zip(firsts, lasts, strict=True)]
    heights = dict.fromkeys(lasts, 0)
    for chain in reversed(chains):
        if chain.parent >= 0:
            heights[chain.parent] = max(heights[chain.parent], heights[chain.last] + 1)
    rounds: list[list[_Chain]] = [[] for _ in range(max(heights.values()) + 1)]
    for chain in chains:
        rounds[heights[chain.last]].append(chain)
    return rounds[::-1]


class _ConvIndices(NamedTuple):
    """Rows of the convolution's sources, which are: one of zeros, the initial states' inputs, and the tokens."""

    inputs: Tensor
    """The chains in the order of their rounds, each after the inputs that precede it in its sequence."""
    outputs: Tensor
    """Which results of convolving those belong to a token."""
    kept: Tensor
    """The last inputs up to each kept token."""


class TreeRecurrence:
    """A `Recurrence` where token i follows `parents[i]`: an earlier token, `START`, or `resumed(row)` of `initial`."""

    def __init__(
        self,
        parents: Ints,
        device: torch.device,
        initial: Mapping[nn.Module, tuple[Tensor, ...]] | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        self._parents, self._device, self._initial, self._keep = parents, device, initial or {}, list(keep)
        self._rounds = _rounds(parents, keep)
        self._rules = [ChunkedDeltaRule([chain.length for chain in chains], device) for chains in self._rounds]
        self._chains = [chain for chains in self._rounds for chain in chains]
        self._resumed = sorted({chain.parent for chain in self._chains if chain.parent < START})
        order = np.concatenate([np.arange(chain.first, chain.last + 1) for chain in self._chains])
        self._order, self._row_order = self._tensor(order), self._tensor(np.argsort(order))
        self._initial_rows = self._tensor(resumed(0) - np.array(self._resumed, np.int64))
        self._conv_indices: dict[int, _ConvIndices] = {}
        self.final: dict[nn.Module, RecurrentState] = {}
        """For each layer that has run, the state after each token of `keep`. Gradients flow through it."""

    def mix(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        sources = [torch.zeros_like(inputs.qkv[:1]), inputs.qkv]
        value_shape = inputs.split(inputs.qkv)[2].shape[1:]
        states = {START: inputs.log_decay.new_zeros(1, value_shape[0], inputs.key_dim, value_shape[1])}
        if self._resumed:
            conv, matrix = (x.index_select(0, self._initial_rows) for x in self._initial[layer])
            sources.insert(1, conv.flatten(0, 1).to(inputs.qkv.dtype))
            states |= zip(self._resumed, matrix.split(1), strict=True)
        convolved, kept_inputs = self._convolve(torch.cat(sources), inputs.conv_weight)

        gates = (x.index_select(0, self._order) for x in (inputs.log_decay, inputs.beta))
        sizes, outputs = [sum(rule.lengths) for rule in self._rules], []
        by_round = zip(*(x[None].split(sizes, dim=1) for x in (*inputs.split(convolved), *gates)), strict=True)
        for chains, rule, tokens in zip(self._rounds, self._rules, by_round, strict=True):
            output, last_states = rule(tokens, [states[chain.parent] for chain in chains])
            states |= zip((chain.last for chain in chains), last_states, strict=True)
            outputs.append(output[0])
        if self._keep:
            # Gradient checkpointing runs the layer again, and that state is not the one in the graph.
            self.final.setdefault(layer, RecurrentState(kept_inputs, torch.cat([states[i] for i in self._keep])))
        return torch.cat(outputs).index_select(0, self._row_order)

    def _convolve(self, sources: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' results, in the order of their rounds, and the last inputs up to each kept token."""
        channels, reach = weight.shape[0], weight.shape[1] - 1
        if reach not in self._conv_indices:
            self._conv_indices[reach] = self._index_sources(reach)
        indices = self._conv_indices[reach]
        results = conv1d(sources.index_select(0, indices.inputs).T[None], weight[:, None], groups=channels)
        kept = sources.index_select(0, indices.kept).view(len(self._keep), reach, channels)
        return silu(results[0].T.contiguous().index_select(0, indices.outputs)), kept

    def _index_sources(self, reach: int) -> _ConvIndices:
        first_token = 1 + len(self._resumed) * reach
        newest = {START: 0} | {parent: (number + 1) * reach for number, parent in enumerate(self._resumed)}

        def window(token: int) -> list[int]:
            """The `reach` inputs that end with this token's, or that the state which it stands for holds."""
            found: list[int] = []
            while token >= 0 and len(found) < reach:
                found.append(first_token + token)
                token = int(self._parents[token])
            found += [0 if token == START else newest[token] - age for age in range(reach - len(found))]
            return found[::-1]

        inputs, outputs, start = [], [], 0
        for chain in self._chains:
            inputs += [np.array(window(chain.parent), np.int64), first_token + np.arange(chain.first, chain.last + 1)]
            outputs.append(start + np.arange(chain.length))
            start += reach + chain.length
        kept = np.array([window(token) for token in self._keep], np.int64).ravel()
        return _ConvIndices(*map(self._tensor, (np.concatenate(inputs), np.concatenate(outputs), kept)))

    def _tensor(self, values: Ints) -> Tensor:
        return upload(values, self._device)
