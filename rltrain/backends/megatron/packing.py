"""Lays a micro-batch's segments end to end in one row, and finds this worker's part of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from rltrain.trajectory import Segment


@dataclass
class Layout(PackedSeqParams):  # type: ignore[misc]
    """Megatron hands this to every attention layer and router, and again when it recomputes one."""

    lengths: list[int] = field(default_factory=list)
    """Of the whole sequences, with their padding."""
    gathered_order: Tensor | None = None
    """With context parallelism: where each of the row's tokens is, once the workers' parts are put end to end."""
    experts: Tensor | None = None
    """[this worker's tokens, routed layers, top k]: those to replay, or -1."""


class Row:
    """With context parallelism of n, each sequence is cut in 2n. Worker i has the ith piece from each end.

    That evens out causal attention. Padding follows its sequence's last token, where nothing attends to it.
    """

    def __init__(
        self, segments: Sequence[Segment], config: Any, groups: Any, device: torch.device, replay: bool
    ) -> None:
        self._segments, self._device, cp = segments, device, groups.cp.size()
        contexts, unit = [segment.context for segment in segments], 2 * cp if cp > 1 else 1
        lengths = [len(context) + -len(context) % unit for context in contexts]
        # FP8 kernels take a multiple of 32 rows at most, and sequence parallelism divides them once more.
        lengths[-1] += -sum(lengths) % (unit * groups.tp.size() * (32 if config.fp8 else 1))
        self._starts = np.cumsum([0, *lengths])
        tokens = np.zeros(self._starts[-1], np.int64)
        for start, context in zip(self._starts, contexts, strict=False):
            tokens[start : start + len(context)] = context
        positions = np.concatenate([np.arange(length) for length in lengths])
        piece = positions * unit // np.repeat(lengths, lengths)
        owners = np.minimum(piece, unit - 1 - piece)
        own = np.flatnonzero(owners == groups.cp.rank())
        self._local = np.full(len(tokens), -1)
        self._local[own] = np.arange(len(own))
        self.tokens, self.positions = self._tensor(tokens[own])[None], self._tensor(positions[own])[None]
        bounds = self._tensor(self._starts).int()
        self.layout = Layout("thd", bounds, bounds, bounds, bounds, max(lengths), max(lengths), pad_between_seqs=False)
        self.layout.lengths = lengths
        if cp > 1:
            self.layout.gathered_order = self._tensor(np.argsort(np.argsort(owners, kind="stable")))
        if replay and (experts := self._recorded()) is not None:
            # A model with experts always has sequence parallelism, so a router sees only its part.
            self.layout.experts = self._tensor(experts[np.split(own, groups.tp.size())[groups.tp.rank()]])

    def _recorded(self) -> Any:
        experts = None
        for start, segment in zip(self._starts, self._segments, strict=False):
            if segment.experts is not None:
                if experts is None:
                    experts = np.full((self._starts[-1], *segment.experts.shape[1:]), -1, np.int16)
                count = segment.sampled_positions[-1]
                experts[start : start + count] = segment.experts[:count]
        return experts

    def predicting(self, ahead: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of the sampled tokens that this worker predicts from `ahead` tokens before: the rows, the ids, and which."""
        sampled = [np.array(segment.sampled_positions) for segment in self._segments]
        ids = np.concatenate([np.array(s.token_ids)[at] for s, at in zip(self._segments, sampled, strict=True)])
        rows = np.concatenate(
            [
                np.where(at >= ahead, self._local[start + np.maximum(at - ahead, 0)], -1)
                for start, at in zip(self._starts, sampled, strict=False)
            ]
        )
        held = rows >= 0
        return self._tensor(rows[held]), self._tensor(ids[held]), self._tensor(held)

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(values).to(self._device)
