"""The forward pass of a transformers model, on one worker's share of the micro-batches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rltrain.backends.batching import pass_overhead, token_budget
from rltrain.backends.fsdp.optimizer import local
from rltrain.backends.fsdp.shard_group import FsdpShardGroup, RootModule, ShardGroup
from rltrain.backends.model_part import AdapterOff, ModelPart, ShareRecorder
from rltrain.backends.protocol import Compute
from rltrain.backends.shares import MASKED_ROLES, InputSpec, MicroBatch, Share, ShareResult
from rltrain.errors import InputError
from rltrain.models.capabilities import choose_forward, try_shared_prefix, watch_routers
from rltrain.models.cpu.matmul import use_onednn
from rltrain.models.cpu_offload import CpuOffload
from rltrain.models.loading import load_network
from rltrain.models.lora import add_lora
from rltrain.models.network import Network
from rltrain.models.nf4.weights import quantize
from rltrain.models.on_policy import use_fp32_head
from rltrain.models.shared_prefix import SharedPrefix

if TYPE_CHECKING:
    from rltrain.config.schema.model import ModelConfig, Recomputation


class FsdpScorer(ModelPart):
    """One worker's shard of a transformers model, or all of it, for forward passes."""

    def __init__(
        self, network: Network, compute: Compute, shard_group: ShardGroup, value_head: nn.Linear | None = None
    ) -> None:
        self.network, self._compute, self._shard_group, self._value_head = network, compute, shard_group, value_head
        self._root, self._offload = RootModule(network.model, value_head), CpuOffload()
        self._is_sharded = isinstance(shard_group, FsdpShardGroup)

    @staticmethod
    def frozen(
        role: str, path: str, config: ModelConfig, compute: Compute, shard_group: ShardGroup | None = None
    ) -> FsdpScorer:
        """The model as a run starts from it."""
        shard_group = shard_group or ShardGroup()
        network = load_for(shard_group, path, config, compute, trained=False)
        if config.lora.init:
            add_lora(network, config.lora, seed=0)
        network.model.requires_grad_(False)
        scorer = FsdpScorer(network, compute, shard_group)
        scorer._prepare(config, role)
        return scorer

    def _prepare(self, config: ModelConfig, role: str) -> None:
        network, shard_group = self.network, self._shard_group
        self._uses_sampling_masks = role in MASKED_ROLES
        if self._compute.device.type == "cpu":
            use_onednn(network.model)
        if isinstance(shard_group, FsdpShardGroup):
            shard_group.divide(self._root)
        with self._working(), torch.no_grad():
            self._root(partial(choose_forward, network, config, role))
            self._root(partial(try_shared_prefix, network))
            if self._compute.routing_replay and role == "policy":
                self._root(partial(watch_routers, network))
            # A trial that fails inside a layer leaves FSDP unable to reshard that layer until a whole pass has run.
            self._forward(MicroBatch())
        if shard_group.sequence_group is not None and not network.packed:
            raise InputError(f"trainer.parallel.cp needs packed attention, which is off for the {role}.")
        network.sequence_group = shard_group.sequence_group
        if network.vision_encoder:
            network.vision_encoder.always_runs = self._is_sharded
        self._shards = [local(parameter) for parameter in self._root.parameters()]
        if self._compute.on_policy and self._compute.dtype != torch.float32 and self._value_head is None:
            use_fp32_head(network)

    def input_spec(self) -> InputSpec:
        shard_group = self._shard_group
        sharers = shard_group.size // shard_group.data_size
        return InputSpec(
            packing="tree" if self.network.packed else "padded",
            token_budget=token_budget(self._compute) * sharers,
            data_rank=shard_group.data_rank,
            data_size=shard_group.data_size,
            replays_experts=self.network.routers is not None,
            prefix_overhead=pass_overhead(self._compute) * sharers if self.network.holds_prefixes else None,
            uses_sampling_masks=self._uses_sampling_masks,
        )

    @torch.no_grad()
    def score_share(self, share: Share) -> ShareResult:
        recorder = ShareRecorder(self._shard_group.reports)
        with self._working(), self._replaying(share):
            for opening, batches in share.stretches():
                with self._holding(opening) as (prefix, _):
                    for batch in batches:
                        recorder.record(batch, *self._forward(batch, prefix))
        return recorder.result

    def without_adapter(self) -> AdapterOff:
        return AdapterOff(self, self.network.adapter.disable_adapter)

    def refit(self, micro_batch_tokens: int, recomputation: Recomputation) -> None:
        self._compute = replace(self._compute, micro_batch_tokens=micro_batch_tokens)

    def offload(self) -> None:
        self._offload.offload(tensor for tensor in self._tensors() if tensor.is_cuda)

    def _tensors(self) -> list[Tensor]:
        return self._shards

    @contextmanager
    def _working(self, needed: list[Tensor] | None = None) -> Iterator[None]:
        self._offload.restore(needed)
        yield
        self._shard_group.release(self._root)

    def _replaying(self, share: Share) -> AbstractContextManager[None]:
        has_experts = any(given.experts is not None for batch in share.micro_batches for given in batch.inputs)
        return self.network.replaying() if has_experts else nullcontext()

    @contextmanager
    def _holding(self, opening: MicroBatch | None) -> Iterator[tuple[SharedPrefix, Tensor] | tuple[None, None]]:
        """Computes the context of `opening` as a prefix. Yields that, and the scores of its forward pass."""
        if opening is None:
            yield None, None
            return
        with closing(SharedPrefix(*opening.segments())) as prefix:
            yield prefix, self._forward(opening, prefix)[0]

    def _forward(self, batch: MicroBatch, prefix: SharedPrefix | None = None) -> tuple[Tensor, Tensor | None]:
        """The score of each sampled token, and its entropy if the loss needs that."""

        def work() -> tuple[Tensor, Tensor | None]:
            segments, temperature = batch.segments(), self._compute.temperature
            if self._value_head is None:
                scores, entropy = self.network.logprobs(segments, temperature, batch.needs_entropy, prefix)
            else:
                scores, entropy = self.network.values(segments, self._value_head, prefix), None
            return scores.clone(), entropy  # FSDP warns if its root returns a view.

        outputs: tuple[Tensor, Tensor | None] = self._root(work)
        return outputs


def load_for(shard_group: ShardGroup, path: str, config: ModelConfig, compute: Compute, trained: bool) -> Network:
    if isinstance(shard_group, FsdpShardGroup) and config.quantization == "nf4":
        if torch.__version__ < "2.12":  # Its FSDP takes no parameters that are integers.
            raise InputError("With model.quantization=nf4, several workers and cpu_offload need torch 2.12 or later.")
        return load_network(path, config, torch.device("cpu"), compute.dtype, partial(quantize, device=compute.device))
    if isinstance(shard_group, FsdpShardGroup):
        dtype = torch.float32 if compute.dtype == torch.float32 else None
        return load_network(path, config, torch.device("cpu"), dtype)
    # Weights that will be trained load in fp32, so that their masters keep every bit of the file.
    return load_network(path, config, compute.device, torch.float32 if trained else compute.dtype)
