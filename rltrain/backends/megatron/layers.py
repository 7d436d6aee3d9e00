"""The layers that Megatron-Core 0.21 lacks, or has only with TransformerEngine."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import linear, pad, scaled_dot_product_attention

from rltrain.backends.megatron.packing import RowLayout
from rltrain.models.attention import AttentionOptions, varied_shapes


def _replicated(config: Any, *shape: int) -> nn.Parameter:
    """With sequence parallelism each worker applies it to other tokens, so their gradients have to be added."""
    weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return weight


class Norm(nn.Module):
    """RMSNorm that also works under sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self._eps = _replicated(config, hidden_size), eps

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.rms_norm(hidden, self.weight.shape, self.weight, self._eps)


class ReplicatedLinear(nn.Module):
    """A linear layer that every tensor-parallel worker holds whole."""

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _replicated(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return linear(hidden, self.weight), None


class Rotary(nn.Module):
    """The rotary embedding at the row's own positions. Megatron's counts along a sequence, which a tree does not."""

    def __init__(self, frequencies: Tensor, interleaved: bool) -> None:
        super().__init__()
        self._frequencies = frequencies.repeat_interleave(2) if interleaved else frequencies.repeat(2)

    def get_rotary_seq_len(self, *args: Any) -> Any:
        """Megatron passes the layout last, and hands the result straight to `forward`."""
        return args[-1].positions

    def forward(self, positions: Tensor, **unused: Any) -> Tensor:
        return positions[:, None, None, None] * self._frequencies


class PackedAttention(nn.Module):
    """PyTorch's attention. With context parallelism, every worker gathers the keys and values."""

    def __init__(self, softmax_scale: float, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self._scale, self._group = softmax_scale, pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: None, packed_seq_params: RowLayout, **unused: Any
    ) -> Tensor:
        """Each is [tokens, heads, features]."""
        layout, tokens = packed_seq_params, len(q)
        if (order := layout.gathered_order) is not None:
            k, v = (gather_from_sequence_parallel_region(x, group=self._group).index_select(0, order) for x in (k, v))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        with varied_shapes(q):
            if layout.tree:
                queries = q[:, :, : len(layout.tree.positions)]
                output = layout.tree.attend(self, queries, k, v, AttentionOptions(self._scale))
            else:
                output = torch.cat(list(self._by_sequence(q, k, v, layout.lengths)), 2)
        return pad(output[0].transpose(0, 1), (0, 0, 0, 0, 0, tokens - output.shape[2])).contiguous()

    def _by_sequence(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        rank, size = self._group.rank(), self._group.size()
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        attend = partial(scaled_dot_product_attention, scale=self._scale)
        queries = q.split([n // size for n in lengths], 2)
        for query, keys, values in zip(queries, k.split(lengths, 2), v.split(lengths, 2), strict=True):
            if size == 1:
                yield attend(query, keys, values, is_causal=True)
                continue
            for piece, pieces_seen in zip(query.chunk(2, 2), (rank + 1, 2 * size - rank), strict=True):
                seen = pieces_seen * piece.shape[2]
                yield attend(piece, keys[:, :, :seen], values[:, :, :seen], causal_lower_right(piece.shape[2], seen))


class LatentAttention(MLASelfAttention):  # type: ignore[misc]
    """Multi-head latent attention (MLA), with replicated down projections."""

    def __init__(self, config: Any, submodules: Any, **others: Any) -> None:
        super().__init__(config, submodules, **others)
        # If tensor parallelism divides the key's projection, its rotary part's gradient is not added up over workers.
        features = config.kv_lora_rank + config.qk_pos_emb_head_dim
        self.linear_kv_down_proj = ReplicatedLinear(config, config.hidden_size, features)
        if config.q_lora_rank:
            self.linear_q_down_proj = ReplicatedLinear(config, config.hidden_size, config.q_lora_rank)

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Megatron's own cannot norm the keys without norming the queries, and ignores the norms' own epsilon."""

        def norm(hidden_size: int, config: Any, eps: float) -> Any:
            return submodules.kv_layernorm(config, hidden_size, config.attention_latent_norm_epsilon)

        return {**vars(submodules), "q_layernorm": norm, "kv_layernorm": norm}

    def set_for_recompute_input_layernorm(self) -> None:
        """That is for TransformerEngine's projections."""


class SandwichLayer(TransformerLayer):  # type: ignore[misc]
    """A decoder layer that also norms what attention and the MLP return."""

    def __init__(self, config: Any, submodules: Any, **others: Any) -> None:
        super().__init__(config, submodules, **others)
        norm = partial(submodules.input_layernorm, config, config.hidden_size, config.layernorm_epsilon)
        self.attention_output_norm, self.mlp_output_norm = norm(), norm()
        self.self_attention.register_forward_hook(lambda _, __, output: (self.attention_output_norm(output[0]), None))
        self.mlp.register_forward_hook(lambda _, __, output: (self.mlp_output_norm(output[0]), None))


class Router(TopKRouter):  # type: ignore[misc]
    """A router that takes the experts to replay from the micro-batch itself.

    Megatron's own replay keeps a queue per layer, which has to be driven in step with the schedule and recomputation.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.frozen_expert_bias = True  # As in transformers. Moving it would change the policy without a gradient.

    def routing(self, logits: Tensor, packed_seq_params: RowLayout, **others: Any) -> Any:
        recorded = None if self.is_mtp_layer else packed_seq_params.experts.get(self.layer_number)
        choice = _Choice(None if recorded is None else recorded.long())
        self.router_replay: _Choice | None = choice
        try:
            routed = super().routing(logits, packed_seq_params=packed_seq_params, **others)
        finally:
            self.router_replay = None
        if choice.made is not None and not self.is_mtp_layer:
            packed_seq_params.chosen[self.layer_number] = choice.made
        return routed


@dataclass
class _Choice:
    recorded: Tensor | None
    made: Tensor | None = None

    def get_replay_topk(self, scores: Tensor, k: int, groups: int | None, kept: int, _: Any) -> tuple[Tensor, Tensor]:
        ranked = scores.detach()
        if groups and kept < groups:
            # DeepSeek ranks a group by its best two experts, and Megatron by its best k / kept.
            grouped = ranked.unflatten(1, (groups, -1))
            best = grouped.topk(2).values.sum(2).topk(kept).indices
            allowed = torch.zeros_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best, True)
            ranked = grouped.masked_fill(~allowed[:, :, None], -torch.inf).flatten(1)
        chosen = ranked.topk(k).indices
        if self.recorded is not None:
            chosen = torch.where(self.recorded >= 0, self.recorded, chosen)
        self.made = chosen
        return scores.gather(1, chosen), chosen
