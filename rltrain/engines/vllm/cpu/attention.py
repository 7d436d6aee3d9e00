"""`paged_attention` as one of vLLM's attention backends."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from rltrain.engines.vllm.cpu.paged_attention import PaddedGroup, attend, plan_groups

Plan = Callable[[int | None], list[PaddedGroup]]
"""A step's groups for a given sliding window. Layers that share a block table need not share a window."""


class TorchAttentionBackend(AttentionBackend):
    """The attention backend of the CPU platform."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type["PlanBuilder"]:
        return PlanBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)


class PlanBuilder(AttentionMetadataBuilder[Plan]):
    """Builds a step's attention metadata: its requests in padded groups."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Plan:
        step = common_attn_metadata
        if step.causal is not True:
            raise NotImplementedError("vLLM on a CPU has only causal attention.")
        block_size = self.kv_cache_spec.block_size
        return cache(partial(plan_groups, step.query_start_loc, step.seq_lens, step.block_table_tensor, block_size))


class TorchAttention(AttentionImpl[Any]):
    """Paged attention for one layer, in plain torch."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **others: Any,
    ) -> None:
        others.update(alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None)
        if asked := [name for name, value in others.items() if value is not None]:
            raise NotImplementedError(f"vLLM on a CPU has no attention with {' or '.join(asked)}.")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.sliding_window, self.kv_cache_dtype = sliding_window, kv_cache_dtype

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        _by_slot(kv_cache).index_copy_(0, slots, torch.cat([key, value], -1))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Plan,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("vLLM on a CPU cannot quantize attention's output.")
        attend(query, _by_slot(kv_cache), attn_metadata(self.sliding_window), self.scale, output)
        return output


def _by_slot(kv_cache: Tensor) -> Tensor:
    """vLLM indexes the cache by block, head, token. In memory, under LBNHC, the token comes before the head."""
    return kv_cache.transpose(1, 2).view(-1, kv_cache.shape[1], kv_cache.shape[3])
