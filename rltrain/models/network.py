"""The forward pass over a transformers model, with packed attention or on a padded batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rltrain.errors import InputError
from rltrain.models.attention import AttentionLayout, TreeLayout
from rltrain.models.cpu_attention import CpuTreeLayout
from rltrain.models.expert_choices import ExpertChoices
from rltrain.models.flash import FlashLayout
from rltrain.models.head import OutputHead, chunked_logprobs, raw_logits
from rltrain.models.linear_attention.layer import Recurrence
from rltrain.models.linear_attention.recurrence import TreeRecurrence, parents_in
from rltrain.models.logit_masks import dropped_logits
from rltrain.models.routing import Routers
from rltrain.models.shared_prefix import SharedPrefix
from rltrain.models.softmax import LogitTransform, entropy_of, log_distribution
from rltrain.models.tree import Ints, Keys, PrefixTree, build_tree, routed_keys
from rltrain.models.ulysses import UlyssesLayout
from rltrain.models.upload import upload
from rltrain.models.vision_encoder import ImagePositions, VisionEncoder
from rltrain.types import Images, Segment, TokenIds, sampled_masks


@dataclass(frozen=True)
class _Packed:
    """This worker's part of a forward pass with packed attention."""

    hidden: Tensor
    rows: Tensor
    """The row of `hidden` that predicts each sampled token that is `held`."""
    held: Ints | slice
    join: Callable[[Tensor], Tensor]
    """From values for the tokens that are held, to values for all."""


@dataclass
class Network:
    """A causal language model, and its forward passes over segments.

    Results are flat: one entry per sampled token, in the order of the segments.
    """

    model: Any
    """The transformers model. LoRA layers, if any, sit inside it."""
    packed: bool = False
    """Whether sequences are packed into a prefix tree. Else it is the model's own forward."""
    chunked_head: bool = False
    """Whether the logits are `logit_transform` of a linear layer, and so are made in chunks. Packing needs that."""
    adapter: Any = None
    """The PEFT wrapper around `model`, if it has LoRA layers."""
    varlen: bool = False
    """Whether packed attention is PyTorch's variable-length flash attention. Else it goes by masks."""
    flash: bool = False
    """Whether the flash-attn package takes its place."""
    fused: bool = False
    """Whether norms, the rotary embedding and gated activations have fused kernels."""
    recomputes: bool = False
    """Whether layers are computed again in the backward pass."""
    fp32_head: bool = False
    logit_transform: LogitTransform = field(default_factory=LogitTransform)
    sequence_group: Any = None
    """The process group that divides each packed row, if any."""
    routers: Routers | None = None
    """Only in a run with routing replay."""
    expert_choices: ExpertChoices | None = None
    """Only for a policy with experts."""
    vision_encoder: VisionEncoder | None = None
    """Only for a vision-language model."""
    recurrent_layers: list[nn.Module] = field(default_factory=list)
    """Those with linear attention, if it is packed."""
    holds_prefixes: bool = False
    """Whether a forward pass can continue a `SharedPrefix`."""
    _replay: Routers | None = None

    @property
    def language(self) -> Any:
        """The model, less any vision tower."""
        return self.vision_encoder.language if self.vision_encoder else self.model

    @property
    def reserved_ids(self) -> frozenset[int]:
        """The placeholders of images, which must never be the model's input as text."""
        return self.vision_encoder.vision.reserved_ids if self.vision_encoder else frozenset()

    @property
    def device(self) -> torch.device:
        """Where it computes. `model.device` is that of the first parameter, which may be a tower's offloaded shard."""
        device: torch.device = self.model.get_input_embeddings().weight.device
        return device

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in. `model.dtype` is that of the first parameter, which may be a tower's fp32 shard."""
        dtype: torch.dtype = self.model.get_input_embeddings().weight.dtype
        return dtype

    def tensor(self, values: Any) -> Tensor:
        return upload(values, self.device, torch.long)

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

    def keys(self, sequences: Sequence[TokenIds], images: Sequence[Images]) -> list[Keys] | None:
        """What decides whether sequences share a prefix, where their tokens alone do not."""
        return self.vision_encoder.keys(sequences, images) if self.vision_encoder and any(images) else None

    def image_positions(
        self, sequences: Sequence[TokenIds], images: Sequence[Images], places: Sequence[Ints], size: int
    ) -> ImagePositions | None:
        """Sequence i's tokens are at `places[i]` among `size`. `images` has an entry for each sequence, or none."""
        if self.vision_encoder:
            return self.vision_encoder.image_positions(sequences, images or [()] * len(sequences), places, size)
        if any(images):
            raise InputError(f"{self.model.name_or_path} was given images. Only Qwen3-VL and SmolVLM models take them.")
        return None

    def read(
        self, tokens: Tensor, positions: Tensor | None, image_positions: ImagePositions | None, **arguments: Any
    ) -> Any:
        """The output of the model without its head. Without `positions`, each row counts from 0."""
        if self.vision_encoder and image_positions:
            if positions is None:
                positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
            return self.vision_encoder.read(tokens, positions, image_positions, **arguments)
        placed = {} if positions is None else {"position_ids": positions}
        # Llama 4 misnames its base model, and transformers then gives the whole.
        base = self.model.model if self.model.base_model is self.model else self.model.base_model
        return base(input_ids=tokens, **placed, **arguments)

    def layout(self, tree: PrefixTree, first_query: int = 0) -> AttentionLayout:
        """The nodes before `first_query` have keys and values, and no queries."""
        if self.varlen or self.flash:
            return FlashLayout(tree, self.device, first_query, package=self.flash)
        if self.device.type == "cpu":
            return CpuTreeLayout(tree, first_query)
        return TreeLayout(tree, self.device, first_query)

    def packed_hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout,
        image_positions: ImagePositions | None = None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        order = {"rltrain_layout": layout, "rltrain_recurrence": recurrence}
        output = self.read(tokens[None], positions[None], image_positions, use_cache=False, **order)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        layer = self.model.get_output_embeddings()
        direct = hidden.is_cuda and self.chunked_head and not torch.is_grad_enabled()
        return self.logit_transform(raw_logits(hidden, layer.weight, layer.bias) if direct else layer(hidden))

    @property
    def head(self) -> OutputHead:
        layer = self.model.get_output_embeddings()
        return OutputHead(layer.weight, layer.bias, transform=self.logit_transform, keeps_logits=not self.recomputes)

    def padded(self, sequences: Sequence[TokenIds]) -> Tensor:
        # Padding on the right needs no mask: a causal model cannot see it.
        return pad_sequence([self.tensor(sequence) for sequence in sequences], batch_first=True)

    def logprobs(
        self,
        segments: Sequence[Segment],
        temperature: float,
        with_entropy: bool = False,
        prefix: SharedPrefix | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Over the tokens of each one's sampling mask, where it has one."""
        ids = np.concatenate([segment.token_ids[segment.loss_mask] for segment in segments])
        masks, options = sampled_masks(segments), (temperature, with_entropy, self.fp32_head)
        if self.packed:
            part = self._packed(segments, prefix)
            targets, masks = self.tensor(ids[part.held]), None if masks is None else masks[part.held]
            logprobs, entropy = chunked_logprobs(self.head, part.hidden, part.rows, targets, *options, masks)
            return part.join(logprobs), None if entropy is None else part.join(entropy)
        targets = self.tensor(ids)
        if self.chunked_head:
            hidden, rows = self.head_input(segments), torch.arange(len(targets), device=self.device)
            return chunked_logprobs(self.head, hidden, rows, targets, *options, masks)
        if self.vision_encoder:
            logits = self.logits(self.hidden(segments))
        else:
            batch, _ = self._batch(segments)
            logits = self._before_sampled(self.model(input_ids=batch, use_cache=False).logits, segments)
        dropped = None if masks is None else dropped_logits(masks, logits.shape[1], logits.device)
        distribution = log_distribution(logits, temperature, dropped)
        return distribution.gather(1, targets[:, None])[:, 0], entropy_of(distribution) if with_entropy else None

    def hidden(self, segments: Sequence[Segment], prefix: SharedPrefix | None = None) -> Tensor:
        """The last hidden state from which each sampled token was predicted."""
        if self.packed:
            part = self._packed(segments, prefix)
            return part.hidden.index_select(0, part.rows)
        batch, image_positions = self._batch(segments)
        output = self.read(batch, None, image_positions, use_cache=False)
        return self._before_sampled(output.last_hidden_state, segments)

    def head_input(self, segments: Sequence[Segment]) -> Tensor:
        """What `head` reads for each sampled token. Some models scale or project `hidden` first."""
        if self.packed or self.vision_encoder:
            return self.hidden(segments)
        inputs: list[Tensor] = []

        def intercept(head: nn.Module, args: tuple[Tensor]) -> Tensor:
            inputs.append(args[0])
            return args[0][:, :1].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self.model(input_ids=self._batch(segments)[0], use_cache=False)
        return self._before_sampled(inputs[0], segments)

    def values(self, segments: Sequence[Segment], head: nn.Linear, prefix: SharedPrefix | None = None) -> Tensor:
        if not self.packed:
            values: Tensor = head(self.hidden(segments).float())[:, 0]
            return values
        part = self._packed(segments, prefix)
        return part.join(head(part.hidden.index_select(0, part.rows).float())[:, 0])

    def backward_through(self, prefix: SharedPrefix, scores: Tensor) -> None:
        """After the last backward pass that continues it. `scores` are those of its own forward pass."""
        if self._replay:
            self._replay.forced = prefix.forced_experts
        prefix.backward(scores)

    def _keys(self, segments: Sequence[Segment]) -> list[Keys] | None:
        if self._replay:
            return [routed_keys(s.context, self._replay.of_context(s)) for s in segments]
        return self.keys([s.context for s in segments], [s.images for s in segments]) if self.vision_encoder else None

    def _force(self, segments: Sequence[Segment], places: Sequence[Ints], size: int, own: Ints | None = None) -> None:
        """Segment i's tokens are at `places[i]` among `size`, of which this worker computes all, or its `own`."""
        if routers := self._replay:
            forced = np.full((size, routers.routing.layers, routers.routing.top_k), -1, np.int16)
            for segment, place in zip(segments, places, strict=True):
                forced[place] = routers.of_context(segment)
            routers.forced = upload(forced if own is None else forced[own], self.device)

    def _batch(self, segments: Sequence[Segment]) -> tuple[Tensor, ImagePositions | None]:
        contexts = [segment.context for segment in segments]
        batch = self.padded(contexts)
        places = [row * batch.shape[1] + np.arange(len(context)) for row, context in enumerate(contexts)]
        self._force(segments, places, batch.numel())
        return batch, self.image_positions(contexts, [segment.images for segment in segments], places, batch.numel())

    def _packed(self, segments: Sequence[Segment], prefix: SharedPrefix | None) -> _Packed:
        first = prefix.computed_length if prefix else 0
        in_tree = [prefix.segment, *segments] if prefix and first else segments
        contexts, images = [segment.context for segment in in_tree], [segment.images for segment in in_tree]
        tree = build_tree(contexts, self._keys(in_tree), after_prefix=first > 0)
        size, (layout, recurrence) = len(tree.tokens), self._mixers(tree, prefix)
        nodes = row = np.arange(first, size)
        split = None
        if self.sequence_group is not None:
            layout = split = UlyssesLayout(layout, size - first, self.sequence_group)
            nodes, row, recurrence = first + split.own, first + split.padded(split.own), split.around(recurrence)

        self._force(in_tree, tree.paths, size, row)
        image_positions = self.image_positions(contexts, images, tree.paths, size)
        tokens, positions = self.tensor(tree.tokens[row]), self.tensor(tree.positions[row])
        own_images = image_positions and image_positions.part(row)
        hidden = self.packed_hidden(tokens, positions, layout, own_images, recurrence)
        computed = len(nodes)
        hidden = hidden[:computed] if split else hidden
        if prefix and first:
            hidden, nodes = prefix.before(hidden, nodes)
        elif prefix:
            prefix.hold(hidden, nodes, self._replay.forced if self._replay else None)

        row_of = np.full(size, -1)
        row_of[nodes] = np.arange(len(nodes))
        paths = zip(tree.paths[-len(segments) :], segments, strict=True)
        rows = row_of[np.concatenate([path[segment.sampled_positions - 1] for path, segment in paths])]
        own_rows = self.tensor(rows[rows >= 0])
        if self.expert_choices:
            self.expert_choices.end_pass(computed, own_rows, prefix, padding=len(row) - computed)
        if split is None:
            return _Packed(hidden, own_rows, slice(None), lambda values: values)
        held = np.flatnonzero(rows >= 0)
        return _Packed(hidden, own_rows, held, partial(split.join, self.tensor(held), len(rows)))

    def _mixers(self, tree: PrefixTree, prefix: SharedPrefix | None) -> tuple[AttentionLayout, Recurrence | None]:
        """What passes between the tree's tokens: attention, and linear attention if the model has it."""
        layout = self.layout(tree, prefix.computed_length if prefix else 0)
        recur = prefix.recurrence if prefix else TreeRecurrence
        recurrence = recur(parents_in(tree), self.device) if self.recurrent_layers else None
        return prefix.attention(layout) if prefix else layout, recurrence

    def _before_sampled(self, batch: Tensor, segments: Sequence[Segment]) -> Tensor:
        width = batch.shape[1]
        rows = [index * width + segment.sampled_positions - 1 for index, segment in enumerate(segments)]
        predicting = self.tensor(np.concatenate(rows))
        if self.expert_choices:
            self.expert_choices.end_pass(len(batch) * width, predicting)
        return batch.flatten(0, 1).index_select(0, predicting)
