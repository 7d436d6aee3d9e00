"""The forward pass over a transformers model, on the tuned path or the plain one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rltrain.models.attention import Layout, TreeLayout
from rltrain.models.flash import FlashLayout
from rltrain.models.head import chunked_logprobs, entropy_of, log_distribution
from rltrain.models.routing import Routers
from rltrain.models.tree import Ints, build_tree, routed_keys, tree_size
from rltrain.models.ulysses import SplitLayout
from rltrain.trajectory import Segment


@dataclass(frozen=True)
class _Packed:
    """This worker's part of a forward pass on the tuned path."""

    hidden: Tensor
    rows: Tensor
    """The row of `hidden` that predicts each sampled token that is `held`."""
    held: Tensor | slice
    join: Callable[[Tensor], Tensor]
    """From values for the tokens that are held, to values for all."""


@dataclass
class Network:
    """A causal model and the path that it runs on.

    The tuned path packs sequences into a prefix tree and makes logits in chunks. The plain path is the model's own
    forward pass on a padded batch. Results are flat: one entry per sampled token, in the order of the segments.
    """

    model: Any
    """The transformers model. LoRA layers, if any, sit inside it."""
    tuned: bool = False
    adapter: Any = None
    """The PEFT wrapper around `model`, if it has LoRA layers."""
    flash: bool = False
    fp32_head: bool = False
    sequence_group: Any = None
    """The process group that divides each packed row, if any."""
    routers: Routers | None = None
    """Only in a run with routing replay."""
    _replay: Routers | None = None

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """With `routers`, uses the segments' recorded experts. A backward pass must come before the next forward."""
        self._replay = self.routers
        try:
            yield
        finally:
            self._replay = None
            if self.routers:
                self.routers.forced = None

    def cost(self, segments: Sequence[Segment]) -> int:
        """How many tokens the model computes to score these segments together."""
        if self.tuned:
            return tree_size(self._keys(segments) or [segment.context for segment in segments])
        return len(segments) * max(len(segment.context) for segment in segments)

    def packed_hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        output = self.model.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, rltrain_layout=layout
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def padded(self, sequences: Sequence[list[int]]) -> Tensor:
        # Padding on the right needs no mask: a causal model cannot see it.
        return pad_sequence([self.tensor(sequence) for sequence in sequences], batch_first=True)

    def logprobs(
        self, segments: Sequence[Segment], temperature: float, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        targets = self.tensor([s.token_ids[i] for s in segments for i in s.sampled_positions])
        if self.tuned:
            part, head = self._packed(segments), self.model.get_output_embeddings()
            logprobs, entropy = chunked_logprobs(
                head, part.hidden, part.rows, targets[part.held], temperature, with_entropy, self.fp32_head
            )
            return part.join(logprobs), None if entropy is None else part.join(entropy)
        logits = self.model(input_ids=self._batch(segments), use_cache=False).logits
        distribution = log_distribution(self._before_sampled(logits, segments), temperature)
        return distribution.gather(1, targets[:, None])[:, 0], entropy_of(distribution) if with_entropy else None

    def hidden(self, segments: Sequence[Segment]) -> Tensor:
        """The last hidden state from which each sampled token was predicted."""
        if self.tuned:
            part = self._packed(segments)
            return part.hidden.index_select(0, part.rows)
        output = self.model.base_model(input_ids=self._batch(segments), use_cache=False)
        return self._before_sampled(output.last_hidden_state, segments)

    def values(self, segments: Sequence[Segment], head: nn.Linear) -> Tensor:
        if not self.tuned:
            values: Tensor = head(self.hidden(segments).float())[:, 0]
            return values
        part = self._packed(segments)
        return part.join(head(part.hidden.index_select(0, part.rows).float())[:, 0])

    def _keys(self, segments: Sequence[Segment]) -> list[list[bytes]] | None:
        return [routed_keys(s.context, self._replay.of_context(s)) for s in segments] if self._replay else None

    def _force(self, segments: Sequence[Segment], places: Sequence[Ints], size: int, own: Tensor | None = None) -> None:
        """Segment i's tokens are at `places[i]` among `size`, of which this worker computes all, or its `own`."""
        if routers := self._replay:
            forced = np.full((size, routers.routing.layers, routers.routing.top_k), -1, np.int16)
            for segment, place in zip(segments, places, strict=True):
                forced[place] = routers.of_context(segment)
            routers.forced = torch.from_numpy(forced if own is None else forced[own.numpy()]).to(self.device)

    def _batch(self, segments: Sequence[Segment]) -> Tensor:
        contexts = [segment.context for segment in segments]
        batch = self.padded(contexts)
        places = [row * batch.shape[1] + np.arange(len(context)) for row, context in enumerate(contexts)]
        self._force(segments, places, batch.numel())
        return batch

    def _packed(self, segments: Sequence[Segment]) -> _Packed:
        tree = build_tree([segment.context for segment in segments], self._keys(segments))
        layout = FlashLayout(tree, self.device) if self.flash else TreeLayout(tree, self.device)
        nodes = [path[np.array(s.sampled_positions) - 1] for path, s in zip(tree.paths, segments, strict=True)]
        tokens, positions, rows = map(self.tensor, (tree.tokens, tree.positions, np.concatenate(nodes)))
        if self.sequence_group is None:
            self._force(segments, tree.paths, len(tokens))
            return _Packed(self.packed_hidden(tokens, positions, layout), rows, slice(None), lambda values: values)
        split = SplitLayout(layout, len(tokens), self.sequence_group)
        held, rows = split.locate(rows)
        self._force(segments, tree.paths, len(tokens), split.own(torch.arange(len(tokens))))
        hidden = self.packed_hidden(split.own(tokens), split.own(positions), split)
        return _Packed(hidden, rows, held, partial(split.join, held))

    def _before_sampled(self, batch: Tensor, segments: Sequence[Segment]) -> Tensor:
        width = batch.shape[1]
        rows = [index * width + i - 1 for index, segment in enumerate(segments) for i in segment.sampled_positions]
        return batch.flatten(0, 1).index_select(0, self.tensor(rows))
