"""A pipeline stage's part of a model. The last one scores the sampled tokens, and never makes all logits."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from torch import Tensor, nn

from rltrain.backends.megatron.layers import Rotary
from rltrain.backends.megatron.packing import PackedRow
from rltrain.backends.megatron.plan import Plan
from rltrain.backends.megatron.specs import stage_specs
from rltrain.backends.protocol import Compute
from rltrain.models.head import OutputHead, chunked_logprobs


@dataclass(frozen=True)
class TokenScores:
    """The last stage's outputs, one per sampled token. Each worker has all, and a gradient for those it computed."""

    scores: Tensor
    entropy: Tensor | None = None
    drafts: Tensor | None = None
    """Their log-probs from multi-token prediction, averaged over its layers. 0 where the context is too short."""


class Stage(GPTModel):  # type: ignore[misc]
    """One pipeline stage: some decoder layers, with the embedding if it is the first and a head if the last."""

    output_layer: Any

    def __init__(self, plan: Plan, config: Any, compute: Compute, groups: Any, index: int, is_critic: bool) -> None:
        """`index` counts this worker's stages."""
        count, tp = config.virtual_pipeline_model_parallel_size, groups.tp.size()
        position, stages = index * groups.pp.size() + groups.pp.rank(), (count or 1) * groups.pp.size()
        layers, drafters = stage_specs(config, plan.family, index if count else None)
        super().__init__(
            config,
            layers,
            vocab_size=plan.hf.vocab_size + -plan.hf.vocab_size % tp,
            max_sequence_length=plan.hf.max_position_embeddings,
            pre_process=position == 0,
            post_process=position == stages - 1,
            share_embeddings_and_output_weights=plan.hf.tie_word_embeddings and not is_critic,
            position_embedding_type="rope",
            mtp_block_spec=drafters,
            pg_collection=groups,
            vp_stage=index if count else None,
        )
        self._compute, self._vocabulary, self.value_head = compute, plan.hf.vocab_size, None
        if is_critic and self.post_process:
            self.output_layer, self.value_head = None, nn.Linear(config.hidden_size, 1)
        if self.mtp_process and self.share_embeddings_and_output_weights:
            self.output_layer.weight = None  # The head is then this stage's embedding, yet Megatron allocates its own.
        self.to(compute.device)
        for module in [module for module in self.modules() if hasattr(module, "rotary_pos_emb")]:
            module.rotary_pos_emb = Rotary(plan.frequencies.to(compute.device), config.rotary_interleaved)
        if self.pre_process:
            # A recomputed layer gives its weights no gradient unless its input needs one.
            self.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
        if self.pre_process and plan.padding_id is not None:
            self.embedding.register_forward_hook(partial(self._detach_padding, plan.padding_id), with_kwargs=True)

    def _detach_padding(self, padding_id: int, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """Megatron's embedding has no `padding_idx`. `output` is [tokens, 1, features]."""
        is_padding = (kwargs["input_ids"] == padding_id).view(-1, 1, 1)
        if self.config.sequence_parallel:
            is_padding = is_padding.chunk(self.tp_group.size())[self.tp_group.rank()]
        return torch.where(is_padding, output.detach(), output)

    def _postprocess(self, hidden_states: Tensor, **unused: Any) -> Tensor:
        return hidden_states

    def run(self, row: PackedRow) -> Tensor:
        """The hidden states, for the next stage or for `score`."""
        hidden: Tensor = self(row.tokens, None, None, packed_seq_params=row.layout)
        return hidden

    def score(self, hidden: Tensor, row: PackedRow, with_entropy: bool) -> TokenScores:
        if self.value_head is not None:
            rows, _, held = row.predicting(1)
            values = self.value_head(self._whole(hidden, partial_gradient=False).index_select(0, rows).float())
            return TokenScores(self._join(values[:, 0], held))
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        scores, entropy = self._logprobs(weight, hidden, row, 1, with_entropy)
        if not (self.mtp_process and torch.is_grad_enabled()):
            return TokenScores(scores, entropy)
        # The block detaches the hidden states and the embeddings that it reads.
        rotary = None if self.config.multi_latent_attention else self.rotary_pos_emb(row.layout.positions)
        states = self.mtp(
            row.tokens,
            torch.zeros_like(row.tokens),  # It wants positions, and only shifts them.
            hidden.detach(),
            None,
            rotary_pos_emb=rotary,
            packed_seq_params=row.layout,
            embedding=self.embedding,
        ).split(len(hidden))[1:]
        drafts = [self._logprobs(weight.detach(), state, row, ahead, False)[0] for ahead, state in enumerate(states, 2)]
        return TokenScores(scores, entropy, torch.stack(drafts).mean(0))

    def _logprobs(
        self, weight: Tensor, hidden: Tensor, row: PackedRow, ahead: int, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        compute, group, (rows, targets, held) = self._compute, self.tp_group, row.predicting(ahead)
        first = group.rank() * len(weight)
        # The rows that pad the vocabulary to a multiple of the workers are no tokens.
        head = OutputHead(weight[: self._vocabulary - first], None, group if group.size() > 1 else None, first)
        hidden = self._whole(hidden, partial_gradient=True)
        masks = row.sampling_masks() if ahead == 1 else None  # A draft is made before any mask is known.
        logprobs, entropy = chunked_logprobs(
            head, hidden, rows, targets, compute.temperature, with_entropy, compute.on_policy, masks
        )
        return self._join(logprobs, held), None if entropy is None else self._join(entropy, held)

    def _whole(self, hidden: Tensor, partial_gradient: bool) -> Tensor:
        """[tokens, features], on every tensor-parallel worker."""
        if self.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, partial_gradient, self.tp_group)
        elif partial_gradient:
            hidden = copy_to_tensor_model_parallel_region(hidden, self.tp_group)
        return hidden[:, 0]

    def _join(self, values: Tensor, held: Tensor) -> Tensor:
        spread = values.new_zeros(len(held)).masked_scatter(held, values)
        joined: Tensor = reduce_from_tensor_model_parallel_region(spread, self.cp_group)
        return joined
