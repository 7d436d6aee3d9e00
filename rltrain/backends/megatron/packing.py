"""Packs a micro-batch's segments into one row, and finds this worker's part of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from rltrain.models.attention import TreeLayout
from rltrain.models.tree import Ints, Keys, build_tree, routed_keys, tree_size
from rltrain.types import Segment, TokenIds


@dataclass
class Layout(PackedSeqParams):  # type: ignore[misc]
    """Megatron hands this to every attention layer and router, and again when it recomputes one."""

    lengths: list[int] = field(default_factory=list)
    """Of the whole sequences, with their padding. To Megatron, a prefix tree is one sequence."""
    positions: Tensor | None = None
    """What to rotate a sequence's ith token by."""
    tree: TreeLayout | None = None
    gathered_order: Tensor | None = None
    """With context parallelism: where each of the row's tokens is, once the workers' parts are put end to end."""
    experts: Tensor | None = None
    """[this worker's tokens, routed layers, top k]: those to replay, or -1."""


@dataclass(frozen=True)
class Row:
    tokens: Tensor
    """This worker's."""
    layout: Layout
    segments: Sequence[Segment]
    places: list[Ints]
    """For each segment, where its context is among `tokens`. -1 where another worker has it."""

    def predicting(self, ahead: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of the sampled tokens that this worker predicts from `ahead` tokens before: the rows, the ids, and which."""
        sampled = [np.array(segment.sampled_positions) for segment in self.segments]
        ids = np.concatenate([np.array(s.token_ids)[at] for s, at in zip(self.segments, sampled, strict=True)])
        rows = np.concatenate(
            [
                np.where(at >= ahead, place[np.maximum(at - ahead, 0)], -1)
                for place, at in zip(self.places, sampled, strict=True)
            ]
        )
        held = rows >= 0
        found = [torch.from_numpy(values).to(self.tokens.device) for values in (rows[held], ids[held], held)]
        return found[0], found[1], found[2]


class Packer:
    """Makes a prefix tree where attention takes a mask and no layer looks ahead. Otherwise lays segments end to end.

    With context parallelism of n, each of those is cut in 2n, and worker i has the ith piece from each end. That evens
    out causal attention. Padding follows a sequence's last token, where nothing attends to it.
    """

    def __init__(self, config: Any, groups: Any, device: torch.device, replay: bool) -> None:
        self._groups, self._device, self._replay, cp = groups, device, replay, groups.cp.size()
        self._shares = config.attention_backend == AttnBackend.local and cp == 1 and not config.mtp_num_layers
        self._pieces = 2 * cp if cp > 1 else 1
        # FP8 kernels take a multiple of 32 rows at most, and sequence parallelism divides them once more.
        self._multiple = self._pieces * groups.tp.size() * (32 if config.fp8 else 1)

    def cost(self, segments: Sequence[Segment]) -> int:
        contexts = [segment.context for segment in segments]
        return (
            tree_size(self._keys(self._records(segments), contexts) or contexts)
            if self._shares
            else sum(map(len, contexts))
        )

    def _records(self, segments: Sequence[Segment]) -> list[Any]:
        """The experts of each context, or none at all."""
        shape = next((s.experts.shape[1:] for s in segments if s.experts is not None), None) if self._replay else None
        if shape is None:
            return []
        lengths = [segment.sampled_positions[-1] for segment in segments]
        return [
            np.full((length, *shape), -1, np.int16) if segment.experts is None else segment.experts[:length]
            for segment, length in zip(segments, lengths, strict=True)
        ]

    @staticmethod
    def _keys(records: list[Any], contexts: Sequence[TokenIds]) -> list[Keys] | None:
        return list(map(routed_keys, contexts, records)) or None

    def pack(self, segments: Sequence[Segment]) -> Row:
        contexts, records, groups = [segment.context for segment in segments], self._records(segments), self._groups
        tree = build_tree(contexts, self._keys(records, contexts)) if self._shares else None
        lengths = [len(tree.tokens)] if tree else [len(context) + -len(context) % self._pieces for context in contexts]
        lengths[-1] += -sum(lengths) % self._multiple
        starts = np.cumsum([0, *lengths])
        places = tree.paths if tree else [starts[i] + np.arange(len(context)) for i, context in enumerate(contexts)]
        piece = np.concatenate([np.arange(length) * self._pieces // length for length in lengths])
        owners = np.minimum(piece, self._pieces - 1 - piece)
        own = np.flatnonzero(owners == groups.cp.rank())

        def lay_out(values: Sequence[Any], blank: Any) -> Any:
            row = np.repeat(blank[None], starts[-1], 0)
            for place, value in zip(places, values, strict=True):
                row[place] = value
            return row[own]

        bounds, longest = self._tensor(starts).int(), max(lengths)
        layout = Layout(
            "thd", bounds, bounds, bounds, bounds, longest, longest, pad_between_seqs=False, lengths=lengths
        )
        layout.positions = self._tensor(np.resize(tree.positions, longest) if tree else np.arange(longest))
        layout.tree = TreeLayout(tree, self._device) if tree else None
        if self._pieces > 1:
            layout.gathered_order = self._tensor(np.argsort(np.argsort(owners, kind="stable")))
        if records:  # A model with experts always has sequence parallelism, so a router sees only its part.
            experts = lay_out(records, np.full_like(records[0][0], -1))
            layout.experts = self._tensor(np.split(experts, groups.tp.size())[groups.tp.rank()])
        local = np.full(starts[-1], -1)
        local[own] = np.arange(len(own))
        tokens = self._tensor(lay_out(contexts, np.zeros((), np.int64)))[None]
        return Row(tokens, layout, segments, [local[place] for place in places])

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(values).to(self._device)
