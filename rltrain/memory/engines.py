"""What one device of an engine holds while it samples."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import torch

from rltrain.config.schema import Config
from rltrain.config.schema.rollout import EngineGroupConfig
from rltrain.distributed.hardware import Hardware
from rltrain.distributed.layout import ProcessLayout
from rltrain.engines.capacity import BYTES_PER_LOGIT, Capacity, default_cache_tokens
from rltrain.engines.static_batching import PROMPT_TOKENS
from rltrain.engines.vllm.arguments import gpu_share
from rltrain.memory.model_shape import ModelShape, count, count_nf4
from rltrain.memory.terms import MemoryTerm, Workload, amount, dequantized, gib, total
from rltrain.models.decoding.paged_decoder import PREFILL_TOKENS
from rltrain.models.nf4.weights import BYTES_PER_WEIGHT

_VLLM_LIMITS = ("max_num_batched_tokens", "max_num_seqs")
_VLLM_LARGE_GPU = 70 * 2**30
"""From this size on, vLLM has higher defaults for them."""
_VLLM_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class EngineEstimator:
    """Estimates one device of one of a group's engines."""

    config: Config
    layout: ProcessLayout
    group: EngineGroupConfig
    model: ModelShape
    hardware: Hardware
    workload: Workload

    def weights(self) -> MemoryTerm:
        params, group, width = self.model.params, self.group, self.hardware.width
        # The torch engine dequantises as it loads.
        stored = (getattr(self.model.config, "quantization_config", None) or {}) if self.hardware.with_vllm else {}
        fp8 = self.config.rollout.is_fp8(group) or stored.get("quant_method") == "fp8"
        bits = 8 if fp8 else 4 if stored.get("quant_method") == "mxfp4" else stored.get("bits")
        small = count(params, "attention", "recurrent", "mlp", "experts") if bits else 0
        if count_nf4(params):
            small, bits = count_nf4(params), 8 * BYTES_PER_WEIGHT
        size, how = (count(params) - small) * width, f"{amount(count(params) - small)} x {width} bytes"
        if bits:
            size, how = size + small * bits // 8, f"({amount(small)} x {bits} bits + {how})"
        return MemoryTerm("weights", size / group.tp, how + f" / {group.tp} GPUs" * (group.tp > 1), exact=True)

    def on_vllm(self) -> list[MemoryTerm]:
        """On a GPU."""
        rollout, group, model = self.config.rollout, self.group, self.model
        given = rollout.vllm | group.vllm
        defaults = (16384, 1024) if self.hardware.memory.total >= _VLLM_LARGE_GPU else (8192, 256)
        tokens, rows = (_number(given.get(name)) or size for name, size in zip(_VLLM_LIMITS, defaults, strict=True))
        values = model.latent_width or max(1, model.key_heads // group.tp) * sum(model.head_widths)
        per_token = values * model.attention_layers * self.hardware.width
        least = rollout.cache_tokens or self.workload.length
        how = f"{'cache_tokens' if rollout.cache_tokens else 'at least'}: {least} tokens x {per_token / 1024:.3g} KiB"
        if not group.frozen:
            how += f". Its share of a step at once would take {gib(self.step_tokens * per_token)} GiB"
        terms = [self.weights(), MemoryTerm("cache", least * per_token, how)]
        terms.append(self._forward_pass(tokens, rows, _VLLM_BYTES_PER_LOGIT))
        if rollout.cache_tokens:  # It then measures nothing, and ignores its share.
            return terms
        share = _number(given.get("gpu_memory_utilization")) or gpu_share(self.layout.shares and not group.frozen)
        how = f"those must fit in gpu_memory_utilization={share:g}; the cache fills the rest of that share"
        return [*terms, MemoryTerm("outside its share", total(terms) * max(0, 1 / share - 1), how)]

    def on_torch(self, resident: MemoryTerm) -> list[MemoryTerm]:
        """`resident` is what holds the weights."""
        model, workload, width = self.model, self.workload, self.hardware.width
        state, per_token = model.state_bytes, model.cached_values * width
        most = self.config.rollout.cache_tokens or self.default_tokens
        tokens, capacity = max(min(most, self.step_tokens), workload.length), Capacity.of(*self._stored, most, state)
        how = f"{tokens} tokens x {per_token / 1024:.3g} KiB"
        if tokens < self.step_tokens:
            how += f". Its share of a step at once would take {gib(self.step_tokens * per_token)} GiB"
        terms = [resident, MemoryTerm("cache", tokens * per_token, how)]
        rows = min(self._prompts * self.config.rollout.group_size, capacity.sequences)
        if state:
            states = rows * capacity.rows // capacity.sequences
            terms.append(MemoryTerm("recurrent states", states * state, f"{states} x {state / 2**20:.3g} MiB"))
        at_once = PREFILL_TOKENS[self.hardware.device] if model.packed else PROMPT_TOKENS
        read = min(at_once, tokens, (self._prompts if model.packed else rows) * workload.prompt)
        return [*terms, *dequantized(model.dequantized_values, width), self._forward_pass(read, rows, BYTES_PER_LOGIT)]

    @property
    def default_tokens(self) -> int:
        """The cache that the torch engine takes where nothing else is said."""
        if self.hardware.device == "cpu":
            return default_cache_tokens(*self._stored, torch.device("cpu"))
        return int(self.hardware.memory.total // 4 // (self.model.cached_values * self.hardware.width))

    @property
    def step_tokens(self) -> int:
        """The cache for all that one engine may be sampling at once, if nothing is shared."""
        return self._prompts * self.config.rollout.group_size * self.workload.length

    @property
    def _stored(self) -> tuple[Any, torch.dtype]:
        return self.model.whole_config, torch.float32 if self.hardware.width == 4 else torch.bfloat16

    @property
    def _prompts(self) -> int:
        rollout, engines = self.config.rollout, sum(not group.frozen for group in self.layout.engines.values())
        return ceil(rollout.prompts_per_step * (1 + rollout.max_staleness) / max(1, engines))

    def _forward_pass(self, tokens: float, rows: float, each: int) -> MemoryTerm:
        """It holds one layer's values at a time."""
        per_token, logits = self.hardware.width * self.model.working_values / self.group.tp, self.model.vocabulary
        how = f"{tokens} tokens x {per_token / 1024:.0f} KiB + {rows} rows x {logits} logits x {each} bytes"
        return MemoryTerm("forward pass", tokens * per_token + rows * logits * each, how)


def _number(argument: object) -> float | None:
    """vLLM refuses the other values itself, by name."""
    return argument if isinstance(argument, int | float) and argument > 0 else None
