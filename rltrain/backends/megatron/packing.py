"""Packs a micro-batch's segments into one row, and finds this worker's part of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from rltrain.backends.batching import Packing
from rltrain.backends.shares import MicroBatch
from rltrain.models.attention import TreeLayout
from rltrain.models.tree import Ints, build_tree
from rltrain.models.upload import upload
from rltrain.sampling_masks import SamplingMasks
from rltrain.types import Experts, Segment, sampled_masks


@dataclass
class RowLayout(PackedSeqParams):  # type: ignore[misc]
    """How a packed row is laid out. Megatron hands it to each attention layer and router, also to recompute one."""

    lengths: list[int] = field(default_factory=list)
    """Of the whole sequences, with their padding. To Megatron, a prefix tree is one sequence."""
    positions: Tensor | None = None
    """What to rotate a sequence's ith token by."""
    tree: TreeLayout | None = None
    gathered_order: Tensor | None = None
    """With context parallelism: where each of the row's tokens is, once the workers' parts are put end to end."""
    experts: dict[int, Tensor] = field(default_factory=dict)
    """By layer number, [this worker's tokens, top k]: the experts to replay, or -1."""
    chosen: dict[int, Tensor] = field(default_factory=dict)
    """Likewise, the experts that the routers have used."""


@dataclass(frozen=True)
class PackedRow:
    """A micro-batch as one row of tokens, or this worker's part of that row."""

    tokens: Tensor
    """This worker's."""
    layout: RowLayout
    segments: Sequence[Segment]
    places: list[Ints]
    """For each segment, where its context is among `tokens`. -1 where another worker has it."""

    def predicting(self, ahead: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of the sampled tokens that this worker predicts from `ahead` tokens before: the rows, the ids, and which."""
        ids, rows = np.concatenate([s.token_ids[s.loss_mask] for s in self.segments]), self._rows(ahead)
        ids, held = ids.astype(np.int64), rows >= 0
        found = [torch.from_numpy(values).to(self.tokens.device) for values in (rows[held], ids[held], held)]
        return found[0], found[1], found[2]

    def sampling_masks(self) -> SamplingMasks | None:
        """Of the tokens of `predicting(1)`."""
        masks = sampled_masks(self.segments)
        return None if masks is None else masks[self._rows(1) >= 0]

    def _rows(self, ahead: int) -> Ints:
        pairs = zip(self.places, (segment.sampled_positions for segment in self.segments), strict=True)
        return np.concatenate([np.where(at >= ahead, place[np.maximum(at - ahead, 0)], -1) for place, at in pairs])

    def sampled_experts(self, tp_rank: int) -> dict[int, Tensor]:
        """By layer number, the experts that predicted the sampled tokens in this worker's part of the sequence."""
        if not (chosen := self.layout.chosen):
            return {}
        size = len(next(iter(chosen.values())))
        rows = np.concatenate(
            [place[s.sampled_positions - 1] for place, s in zip(self.places, self.segments, strict=True)]
        )
        own = upload(rows[rows // size == tp_rank] % size, self.tokens.device)
        return {number: experts.index_select(0, own) for number, experts in chosen.items()}


class Packer:
    """Packs rows: as a prefix tree where attention takes a mask and no layer looks ahead, and otherwise end to end.

    With context parallelism of n, each sequence is cut in 2n, and worker i has the ith piece from each end. That evens
    out causal attention. Padding follows a sequence's last token, where nothing attends to it.
    """

    def __init__(self, stages: Sequence[Any], groups: Any, device: torch.device) -> None:
        self._groups, self._device, config, cp = groups, device, stages[0].config, groups.cp.size()
        takes_trees = config.attention_backend == AttnBackend.local and cp == 1 and not config.mtp_num_layers
        self.packing: Packing = "tree" if takes_trees else "concatenated"
        routed = config.moe_layer_freq if config.num_moe_experts else [False] * config.num_layers
        held = [layer.layer_number for stage in stages for layer in stage.decoder.layers]
        self.expert_layers = {number: sum(routed[: number - 1]) for number in held if routed[number - 1]}
        """For this worker's layers that have a router, by layer number: the index in a whole record of experts."""
        self._pieces = 2 * cp if cp > 1 else 1
        # FP8 kernels take a multiple of 32 rows at most, and sequence parallelism divides them once more.
        self._multiple = self._pieces * groups.tp.size() * (32 if config.fp8 else 1)

    def pack(self, batch: MicroBatch) -> PackedRow:
        segments, groups = batch.segments(), self._groups
        contexts, records = [segment.context for segment in segments], _expert_records(segments)
        keys = _prefix_keys(batch.prefixes, [len(context) for context in contexts])
        tree = build_tree(contexts, keys) if self.packing == "tree" else None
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
        layout = RowLayout(
            "thd", bounds, bounds, bounds, bounds, longest, longest, pad_between_seqs=False, lengths=lengths
        )
        layout.positions = self._tensor(np.resize(tree.positions, longest) if tree else np.arange(longest))
        layout.tree = TreeLayout(tree, self._device) if tree else None
        if self._pieces > 1:
            layout.gathered_order = self._tensor(np.argsort(np.argsort(owners, kind="stable")))
        if records:  # A model with experts always has sequence parallelism, so a router sees only its part.
            experts = lay_out(records, np.full_like(records[0][0], -1))
            by_layer = self._tensor(np.split(experts, groups.tp.size())[groups.tp.rank()]).unbind(1)
            layout.experts = dict(zip(self.expert_layers, by_layer, strict=True))
        local = np.full(starts[-1], -1)
        local[own] = np.arange(len(own))
        tokens = self._tensor(lay_out(contexts, np.zeros((), np.int64)))[None]
        return PackedRow(tokens, layout, segments, [local[place] for place in places])

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _expert_records(segments: Sequence[Segment]) -> list[Experts]:
    """The experts of each context, or none at all."""
    if (shape := next((s.experts.shape[1:] for s in segments if s.experts is not None), None)) is None:
        return []
    return [
        np.full((s.context_length, *shape), -1, np.int16) if s.experts is None else s.experts[: s.context_length]
        for s in segments
    ]


def _prefix_keys(prefixes: list[tuple[int, int]], lengths: list[int]) -> list[Ints]:
    """Keys that share exactly what the driver planned: each token's is the first segment to have that prefix.

    All stages must build the same tree, and each has only its own layers' experts to tell equal tokens apart by.
    """
    keys, previous = {}, np.zeros(0, np.int64)
    for place, (number, shared) in enumerate(prefixes):
        keys[number] = previous = np.concatenate([previous[:shared], np.full(lengths[number] - shared, place)])
    return [keys[number] for number in range(len(lengths))]
