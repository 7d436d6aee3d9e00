"""The forward pass over a transformers model, on the tuned path or the plain one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rltrain.models.attention import Layout, TreeLayout
from rltrain.models.head import chunked_logprobs, entropy_of, log_distribution
from rltrain.models.tree import build_tree, tree_size
from rltrain.trajectory import Segment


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

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)

    def cost(self, segments: Sequence[Segment]) -> int:
        """How many tokens the model computes to score these segments together."""
        contexts = [segment.context for segment in segments]
        return tree_size(contexts) if self.tuned else len(contexts) * max(map(len, contexts))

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
            hidden, rows = self._tree_hidden(segments)
            return chunked_logprobs(
                self.model.get_output_embeddings(), hidden, rows, targets, temperature, with_entropy
            )
        logits = self.model(input_ids=self.padded([s.context for s in segments]), use_cache=False).logits
        distribution = log_distribution(self._before_sampled(logits, segments), temperature)
        return distribution.gather(1, targets[:, None])[:, 0], entropy_of(distribution) if with_entropy else None

    def hidden(self, segments: Sequence[Segment]) -> Tensor:
        """The last hidden state from which each sampled token was predicted."""
        if self.tuned:
            hidden, rows = self._tree_hidden(segments)
            return hidden.index_select(0, rows)
        output = self.model.base_model(input_ids=self.padded([s.context for s in segments]), use_cache=False)
        return self._before_sampled(output.last_hidden_state, segments)

    def _tree_hidden(self, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
        tree = build_tree([segment.context for segment in segments])
        layout = TreeLayout(tree, self.device)
        rows = [path[np.array(s.sampled_positions) - 1] for path, s in zip(tree.paths, segments, strict=True)]
        return self.packed_hidden(self.tensor(tree.tokens), layout.positions, layout), self.tensor(np.concatenate(rows))

    def _before_sampled(self, batch: Tensor, segments: Sequence[Segment]) -> Tensor:
        width = batch.shape[1]
        rows = [index * width + i - 1 for index, segment in enumerate(segments) for i in segment.sampled_positions]
        return batch.flatten(0, 1).index_select(0, self.tensor(rows))
