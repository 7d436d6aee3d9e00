"""What a micro-batch takes on a training worker, beside the weights and their gradients."""

from dataclasses import dataclass
from math import ceil

import torch

from rltrain.backends.batching import token_budget
from rltrain.backends.megatron.arguments import with_recomputation
from rltrain.backends.protocol import Compute
from rltrain.config.schema import Config
from rltrain.config.schema.model import Recomputation
from rltrain.distributed.hardware import Hardware
from rltrain.memory.model_shape import Layer, ModelShape, count, count_nf4
from rltrain.memory.terms import MemoryTerm, Workload, amount
from rltrain.models.head import CHUNK_LOGITS, KEPT_LOGITS

_BYTES_PER_LOGIT = {"cpu": 12, "cuda": 6}
"""A chunk's logits and their gradient. Without a fused kernel, a temporary too."""
_BYTES_PER_MASKED_LOGIT = 2
"""Whether a sampling mask drops it, twice while that is unpacked."""
_BYTES_PER_WHOLE_LOGIT = 16
_ATTENTION_BLOCK = {"cpu": 128, "cuda": 2048}
"""The fewest queries in a block of masked attention."""
_DELTA_RULE_CHUNK = 64


def default_tokens(device: str) -> int:
    """The size of a micro-batch beyond which that kind of device gets no faster."""
    return token_budget(Compute(torch.device(device), torch.float32))


@dataclass(frozen=True)
class ActivationEstimator:
    """Estimates a worker's largest micro-batch."""

    config: Config
    hardware: Hardware
    workload: Workload

    def layers(self, model: ModelShape, layers: list[Layer], micro_batches: int = 1) -> list[MemoryTerm]:
        """What those layers keep for the backward pass, with so many micro-batches waiting for theirs."""
        tokens = self._tokens(model)
        saved = [self._saved(model, layer, tokens) / tokens for layer in layers]
        waiting = f" x {micro_batches} micro-batches" * (micro_batches > 1)
        kept = [self._checkpoint(model, layer) for layer in layers] if self._recomputation else saved
        how = f"{len(layers)} layers x {sum(kept) / len(layers) / 1024:.3g} KiB{waiting}"
        if self._recomputation:
            how = f"({how} + {max(saved) / 1024:.0f} KiB to recompute one)"
        size = tokens * (sum(kept) * micro_batches + max(saved) * bool(self._recomputation))
        terms = [MemoryTerm("activations", size, f"{tokens} tokens x {how}")]
        if self._is_masked(model):
            keys = min(tokens, self._block + self.workload.length // 2)
            terms.append(MemoryTerm("masks", tokens * keys * self.hardware.width, f"{tokens} queries x {keys} keys"))
        if prefix := self._held_prefix(model):
            each = (model.cached_values + model.hidden) * (4 + 2 * self.hardware.width)
            how = f"{prefix} tokens x {each / 1024:.0f} KiB of keys and values, and their gradient"
            terms.append(MemoryTerm("held prompt", prefix * each, how))
        # Adapters leave a tower frozen, and it then keeps nothing.
        return [*terms, self._tower(model)] if self.workload.has_images and not self.config.model.lora.rank else terms

    def _tower(self, model: ModelShape) -> MemoryTerm:
        """As if the prompts were all images."""
        (layers, given, saved), prompt = model.tower, self.workload.prompt
        tokens = max(prompt, self._tokens(model) * prompt // self.workload.length)
        each = self.hardware.width * (layers * given + saved if self._recomputation else layers * saved)
        return MemoryTerm("vision tower", tokens * each, f"{tokens} tokens of images x {each / 1024:.0f} KiB")

    def head(self, model: ModelShape) -> list[MemoryTerm]:
        device, width, tokens = self.hardware.device, self.hardware.width, self._tokens(model)
        rows, each = ceil(model.vocabulary / self.config.trainer.parallel.tp), _BYTES_PER_LOGIT[device]
        each += _BYTES_PER_MASKED_LOGIT * bool(self.config.rollout.truncation)
        if not model.chunked_head:
            how = f"{tokens} tokens x {rows} logits x {_BYTES_PER_WHOLE_LOGIT} bytes, all at once"
            return [MemoryTerm("logits", tokens * rows * _BYTES_PER_WHOLE_LOGIT, how)]
        chunk = min(tokens, CHUNK_LOGITS[device] // rows)
        kept = 0 if self._recomputation or self._on_megatron else min(tokens * rows, KEPT_LOGITS[device])
        how = f"{chunk} tokens in a chunk x {rows} logits x {each} bytes"
        how += f" + {amount(kept)} kept for the backward pass x {width} bytes" * bool(kept)
        terms = [MemoryTerm("logits", chunk * rows * each + kept * width, how)]
        # Its gradient is summed over the chunks in fp32, and then rounded. A whole model's is added where it lies.
        if model.head.trained and (self._is_sharded or self._on_megatron):
            size, each = rows * model.head.shape[1], 4 + width * (width < 4)
            how = f"{amount(size)} x {each} bytes, while it is differentiated"
            terms.append(MemoryTerm("output head", size * each, how))
        return terms

    def scoring(self, model: ModelShape, name: str) -> MemoryTerm:
        """Without gradients, a forward pass holds one layer's values at a time."""
        tokens, device = self._tokens(model), self.hardware.device
        per_token = self.hardware.width * model.working_values / self.config.trainer.parallel.tp
        logits, each = tokens * model.vocabulary, _BYTES_PER_LOGIT[device]
        logits = min(logits, CHUNK_LOGITS[device]) if model.chunked_head else logits
        how = f"{tokens} tokens x {per_token / 1024:.0f} KiB + {amount(logits)} logits x {each} bytes"
        return MemoryTerm(name, tokens * per_token + logits * each, how)

    @property
    def _on_megatron(self) -> bool:
        return self.config.trainer.backend == "megatron"

    @property
    def _is_sharded(self) -> bool:
        return self.config.trainer.workers > 1 or bool(self.config.trainer.fsdp.cpu_offload)

    @property
    def _recomputation(self) -> Recomputation:
        setting = self.config.model.gradient_checkpointing
        if self._on_megatron:
            return with_recomputation(self.config.trainer.megatron.args, setting).get("recompute_method") == "uniform"
        return setting or False

    @property
    def _budget(self) -> int:
        """Of the workers that divide a micro-batch, together."""
        trainer = self.config.trainer
        return (trainer.micro_batch_tokens or default_tokens(self.hardware.device)) * trainer.parallel.cp

    @property
    def _block(self) -> int:
        return max(_ATTENTION_BLOCK[self.hardware.device], self.workload.length // 4)

    def _is_masked(self, model: ModelShape) -> bool:
        has_flash = self.hardware.device == "cuda" and self.hardware.width == 2 and not model.caps_attention
        return model.packed and not (has_flash or self._on_megatron)

    def _held_prefix(self, model: ModelShape) -> int:
        """The prompt of a group that takes several micro-batches stays beside each of them."""
        group, (prompt, response) = self.config.rollout.group_size, (self.workload.prompt, self.workload.response)
        is_split = not self.config.is_supervised and group > 1 and prompt + group * response > self._budget
        return prompt if is_split and model.packed and not self._on_megatron else 0

    def _tokens(self, model: ModelShape) -> int:
        """A worker's."""
        trainer, rollout, cp = self.config.trainer, self.config.rollout, self.config.trainer.parallel.cp
        tokens = self._budget + self._held_prefix(model)
        if not rollout.load:
            responses = (self.config.algorithm.minibatch_size or rollout.prompts_per_step) * rollout.group_size
            responses = trainer.batch_size or responses
            own_responses = ceil(responses * cp * trainer.parallel.tp / trainer.workers)
            tokens = min(tokens, own_responses * self._trajectory_tokens(model))
        return ceil(max(tokens, self._trajectory_tokens(model)) / cp)

    def _trajectory_tokens(self, model: ModelShape) -> int:
        """The largest one's. Megatron's kernels for a GPU take no prefix tree."""
        workload = self.workload
        if model.packed and not self._on_megatron:
            return max(workload.length, workload.tree_tokens)
        return workload.segments * workload.length

    def _checkpoint(self, model: ModelShape, layer: Layer) -> float:
        """The bytes that a recomputed layer keeps for a token: its input, and perhaps attention's output."""
        trainer, width = self.config.trainer, self.hardware.width
        size = model.hidden * width / (trainer.parallel.tp if trainer.megatron.sequence_parallel else 1)
        if self._recomputation == "selective" and count(layer, "attention"):
            size += model.heads * (model.head_widths[1] * width + 4)
        return size

    def _saved(self, model: ModelShape, layer: Layer, tokens: int) -> float:
        """The bytes that a layer's forward pass keeps for its backward pass."""
        config, width, hidden = self.config, self.hardware.width, model.hidden
        own, tp, attends = config.trainer.megatron, config.trainer.parallel.tp, bool(count(layer, "attention"))
        attention, value = self._attention(model) * attends, model.heads * model.head_widths[1] * attends
        normed, by_head = model.norm_widths(layer)
        inner, routed = model.mlp_width(layer), hidden * model.experts[0] * bool(count(layer, "experts"))
        if self._on_megatron:
            divided = by_head + attention + value + 5 * inner + 2 * routed * own.expert_tp
            return tokens * width * (2 * normed / (tp if own.sequence_parallel else 1) + divided / tp)
        # transformers' norms keep their input in fp32 and its normed value, and its MLPs the activation.
        is_fused, has_lora = self.hardware.device == "cuda", bool(config.model.lora.rank)
        norms = (normed + by_head) * (width if is_fused else 4 + width * (not has_lora))
        mlp = (2 if is_fused and not routed else 3) * inner + routed
        size = norms + width * (attention + mlp) + self._recurrence(model, layer)
        # Only the gradients of weights need the inputs of the matrices. Flash attention's output is one already.
        inputs = width * (2 * hidden + value * self._is_masked(model) + inner + routed)
        if not has_lora:
            return tokens * (size + inputs)
        # PEFT copies an input for each adapter of another dtype, and makes a whole adapted copy of fused experts.
        adapters = [param for param in layer if ".lora_A." in param.name]
        read = sum(param.shape[1] for param in adapters if ".experts." not in param.name)
        inputs = 4 * read if width < 4 and not self._is_sharded else min(width * read, inputs)
        merged = count(layer, "experts") * any(".experts." in param.name for param in adapters)
        # Experts in NF4 are kept as they were dequantised.
        return tokens * (size + inputs) + width * max(merged, count_nf4(layer, "experts"))

    def _attention(self, model: ModelShape) -> float:
        """How many values attention keeps for a token: its query and output, and its key and value."""
        is_repeated = self._on_megatron or (self.hardware.device == "cuda" and self._is_masked(model))
        copies = 1.0
        if self._is_masked(model):  # Each block also has its ancestors': on average, half a sequence's.
            copies += self.workload.length / 2 / self._block
        return sum(model.head_widths) * (model.heads + copies * (model.heads if is_repeated else model.key_heads))

    def _recurrence(self, model: ModelShape, layer: Layer) -> float:
        """The bytes that linear attention keeps for a token. The delta rule's are in fp32."""
        if not (count(layer, "recurrent") and (linear := model.linear_attention)):
            return 0
        heads, key, value = linear.heads, linear.key_width, linear.value_width
        delta_rule = heads * (9 * key + 7 * value + 4 * _DELTA_RULE_CHUNK + key * value / _DELTA_RULE_CHUNK)
        return self.hardware.width * (4 * linear.channels + 3 * heads * value) + 4 * delta_rule
