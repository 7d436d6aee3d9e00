"""A model that trains: the policy or the critic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from rltrain.backends.expert_load import ExpertLoad
from rltrain.backends.fsdp.optimizer import ShardedAdamW, local, whole
from rltrain.backends.fsdp.scorer import FsdpScorer, load_for
from rltrain.backends.fsdp.shard_group import ShardGroup
from rltrain.backends.model_part import ShareRecorder, check_finite, gather
from rltrain.backends.protocol import Compute, Loss, NamedTensors, PassResult, T
from rltrain.backends.shares import Share, ShareResult, run_pass
from rltrain.backends.tensor_files import Piece, frozen_checksum, open_shards, write_shard
from rltrain.models.adapters import InitialAdapter
from rltrain.models.architecture import kept_in_fp32
from rltrain.models.expert_choices import ExpertChoices
from rltrain.models.export import export_model, load_value_head
from rltrain.models.in_place_gradients import add_rows_only
from rltrain.models.lora import add_lora
from rltrain.models.network import Network
from rltrain.models.recomputation import checkpoint_layers
from rltrain.types import Trajectory

if TYPE_CHECKING:
    from rltrain.config.schema.algorithm import OptimConfig
    from rltrain.config.schema.model import ModelConfig, Recomputation


class FsdpBackend(FsdpScorer):
    """One worker's shard of a model and of its optimizer. Where that is the whole model, it is a `Backend`."""

    def __init__(
        self,
        role: Literal["policy", "critic"],
        path: str,
        config: ModelConfig,
        optim: OptimConfig,
        compute: Compute,
        seed: int,
        shard_group: ShardGroup | None = None,
    ) -> None:
        shard_group = shard_group or ShardGroup()
        self._role, self._path, self._config = role, path, config
        network = load_for(shard_group, path, config, compute, trained=not config.lora.rank)
        super().__init__(network, compute, shard_group, load_value_head(path, network) if role == "critic" else None)
        _choose_trained(network, config, seed, uses_head=role == "policy")
        self._initial = InitialAdapter(config.lora.init if shard_group.writes and shard_group.shard == 0 else None)
        self._frozen = frozen_checksum(p for p in network.model.parameters() if not p.requires_grad)
        # FSDP makes its own bf16 copies as it gathers.
        reduces = compute.dtype != torch.float32 and not config.lora.rank and not self._is_sharded
        masters = _reduce(network.model, compute.dtype) if reduces else {}
        network.expert_choices = choices = ExpertChoices.of(network.model) if role == "policy" else None
        self._expert_load = ExpertLoad(choices.routing.experts if choices else 0)
        self._prepare(config, role)
        checkpoint_layers(network, config.gradient_checkpointing or False)
        heads = () if self._value_head is None else self._value_head.named_parameters("value_head")
        parameters = {name: p for name, p in (*network.model.named_parameters(), *heads) if p.requires_grad}
        self._optimizer = ShardedAdamW(parameters, masters, optim)
        add_rows_only(network.model)
        self._trained_shards = [local(parameter) for parameter in parameters.values()]
        self._loss = 0.0
        """This worker's share of the losses whose gradient has accumulated."""

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss, weight: float = 1.0) -> PassResult:
        try:
            specs = [self.input_spec()]
            return run_pass(specs, lambda shares: [self.train_share(shares[0])], trajectories, loss, weight)
        except BaseException:
            self.zero_grad()
            raise

    def train_share(self, share: Share) -> ShareResult:
        """This worker's part in `forward_backward`."""
        recorder = ShareRecorder(self._shard_group.reports)
        choices = self.network.expert_choices
        with self._working(), self._replaying(share), choices.watching() if choices else nullcontext():
            self._optimizer.prepare_gradients()
            for opening, batches in share.stretches():
                ends_share = batches[-1] is share.micro_batches[-1]
                with self._holding(opening) as (prefix, scores):
                    for batch in batches:
                        loss = recorder.record(batch, *self._forward(batch, prefix))
                        if choices and batch.rows:
                            self._expert_load.add(choices.sampled)
                        last = ends_share and batch is batches[-1] and not prefix
                        self._shard_group.before_backward(self._root, last)
                        # FSDP averages the workers' gradients, and shares are meant to be added.
                        (loss * (share.weight * self._shard_group.size)).backward()
                    if prefix and scores is not None:
                        self._shard_group.before_backward(self._root, last=ends_share)
                        self.network.backward_through(prefix, scores)
        self._optimizer.collect_gradients()
        self._loss += share.weight * recorder.loss
        return recorder.result

    def optim_step(self, lr: float, grad_scale: float = 1.0) -> dict[str, float]:
        try:
            with self._working():
                own = self._loss, self._optimizer.grad_norm() ** 2
                loss, squares = map(sum, zip(*gather(own), strict=True)) if self._is_sharded else own
                grad_norm = abs(grad_scale) * math.sqrt(squares / self._shard_group.copies)
                check_finite(self._role, grad_scale * loss, grad_norm)
                load = self._expert_load.metrics(self._is_sharded) if self.network.expert_choices else {}
                self._optimizer.step(lr, grad_scale, grad_norm)
        finally:
            self.zero_grad()
        return {"grad_norm": grad_norm} | load

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()
        self._expert_load.clear()
        self._loss = 0.0

    def refit(self, micro_batch_tokens: int, recomputation: Recomputation) -> None:
        super().refit(micro_batch_tokens, recomputation)
        checkpoint_layers(self.network, recomputation)

    def trained_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._optimizer.parameters.values())

    def halt(self) -> int:
        return self._optimizer.updates.halt()

    def send_weights(self, send: Callable[[NamedTensors], T]) -> T:
        with self._working(self._trained_shards):  # An engine on the same device needs the rest of its memory.
            return send(self._named_tensors())

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        compute, in_fp32 = self._compute, kept_in_fp32(self.network.model)
        for name, parameter in self._optimizer.parameters.items():
            dtype = compute.dtype if self._is_sharded and name not in in_fp32 else parameter.dtype
            yield name, whole(parameter.detach().to(compute.device, dtype))

    def save(self, folder: Path) -> None:
        self._offload.restore()  # It must not reshard: it may run in another thread, beside a pass that is stuck.
        self._write(self._optimizer.pieces(self._shard_group.shard), folder)

    def snapshot(self) -> Callable[[Path], None]:
        with self._working():
            files = self._optimizer.pieces(self._shard_group.shard) if self._shard_group.writes else {}
        copies = {stem: {name: piece.on_host() for name, piece in pieces.items()} for stem, pieces in files.items()}
        return partial(self._write, copies)

    def _write(self, files: dict[str, dict[str, Piece]], folder: Path) -> None:
        if self._shard_group.writes:
            write_shard(self._shard_group.shard, self._frozen, files, folder)
            self._initial.copy_into(folder)

    def load(self, folder: Path) -> None:
        shapes = {name: tuple(parameter.shape) for name, parameter in self._optimizer.parameters.items()}
        with self._working():
            self._optimizer.load(*open_shards(folder, shapes, self._frozen), self._shard_group.shard)
        self.zero_grad()

    def export(self, folder: Path) -> None:
        with self._working():
            trained = self._optimizer.whole_masters(self._compute.device)
            if self._shard_group.writes and self._shard_group.shard == 0:
                names, is_critic = self._optimizer.parameters.keys(), self._value_head is not None
                export_model(self._path, self._config, names, trained, folder, is_critic)
            else:
                for _ in trained:  # The first worker cannot gather without the others.
                    pass

    def _tensors(self) -> list[Tensor]:
        return [*super()._tensors(), *self._optimizer.tensors()]


def _choose_trained(network: Network, config: ModelConfig, seed: int, uses_head: bool) -> None:
    model = network.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if config.lora.rank:
        add_lora(network, config.lora, seed)
    elif not uses_head:
        head.requires_grad_(False)
        embedding.requires_grad_(True)  # It may be the same tensor.
    if config.freeze_embeddings:
        embedding.requires_grad_(False)
        head.requires_grad_(False)


def _reduce(model: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Rounds the model's parameters, and returns the fp32 values of those that are trained."""
    keep, masters = kept_in_fp32(model), {}
    for name, parameter in model.named_parameters():
        if name not in keep:
            if parameter.requires_grad:
                masters[name] = parameter.data
            parameter.data = parameter.data.to(dtype)
    return masters
