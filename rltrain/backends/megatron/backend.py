"""A model that trains: the policy or the critic."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from rltrain.backends.expert_load import ExpertLoad
from rltrain.backends.megatron.configs import buffer_config
from rltrain.backends.megatron.export import export_adapter, export_whole
from rltrain.backends.megatron.optimizer import MOMENTS, DistributedAdamW
from rltrain.backends.megatron.parallel_dims import ParallelDims
from rltrain.backends.megatron.scorer import MegatronScorer
from rltrain.backends.megatron.stage import TokenScores
from rltrain.backends.megatron.weights import whole_tensors
from rltrain.backends.model_part import ShareRecorder, check_finite, gather
from rltrain.backends.protocol import Compute, NamedTensors, T
from rltrain.backends.shares import MicroBatch, Share, ShareResult
from rltrain.backends.tensor_files import Piece, frozen_checksum, open_shards, write_shard
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.models.adapters import InitialAdapter


class MegatronBackend(MegatronScorer):
    """One worker's part of a Megatron model and of its optimizer."""

    def __init__(
        self,
        role: Literal["policy", "critic"],
        path: str,
        config: ModelConfig,
        optim: OptimConfig,
        compute: Compute,
        seed: int,
        dims: ParallelDims,
    ) -> None:
        super().__init__(role, path, config, compute, seed, dims)
        for weight in self._weights:
            new = ".lora_" in weight.names[0] or weight.names[0].startswith("value_head.")
            if not new and (config.lora.rank or (config.freeze_embeddings and weight.rows)):
                for tensor in weight.tensors:
                    tensor.requires_grad_(False)
        own, self._max_norm = dims.trainer.megatron, optim.max_grad_norm
        self._optimizer = DistributedAdamW(self.stages, optim, bool(own.cpu_adam), buffer_config(own))
        self._start()
        self._initial = InitialAdapter(config.lora.init if dims.rank == 0 else None)
        self._trained = [weight for weight in self._weights if weight.trained]
        self._distinct = [weight for weight in self._trained if not weight.is_copy]
        self._trained_shapes = self._shapes(self._trained)
        frozen = [name for name in self._base if name not in self._trained_shapes][dims.rank :: dims.size]
        sampled = (self._files.rows(name, 0, 1 if len(self._files.shapes[name]) == 3 else None) for name in frozen)
        self._frozen = sum(gather(frozen_checksum(sampled)))
        self._loss = 0.0
        """This worker's share of the losses whose gradient has accumulated."""
        self._token_counts: list[int] = []
        """How many sampled tokens each of those passes had."""
        experts = self.stages[0].config.num_moe_experts
        self._expert_load = ExpertLoad(experts) if experts and role == "policy" else None

    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        super()._assign(tensor, value)
        if tensor.requires_grad:
            self._optimizer.set("master", tensor, value)

    def train_share(self, share: Share) -> ShareResult:
        """This worker's part in `Backend.forward_backward`.

        Multi-token prediction has layers of its own, and its loss is always the mean over all passes' tokens.
        """
        recorder = ShareRecorder(self._dims.reports)

        def loss_of(batch: MicroBatch, found: TokenScores) -> Tensor:
            loss = share.weight * recorder.record(batch, found.scores, found.entropy)
            if found.drafts is None:
                return loss
            mtp_loss = -found.drafts.sum() * bool(batch.rows)
            recorder.record_metrics(batch, {"loss/mtp": mtp_loss / share.pass_tokens})
            return loss + mtp_loss / self._token_counts[0]

        if share.micro_batches:
            self._restore()
            self._token_counts.append(share.pass_tokens)
            with self._optimizer.accumulating():
                self._run(self._optimizer.wrapped, share.micro_batches, loss_of, self._expert_load)
        self._loss += share.weight * recorder.loss
        return recorder.result

    def optim_step(self, lr: float, grad_scale: float = 1.0) -> dict[str, float]:
        """The policy's layers and those of multi-token prediction are clipped apart, so neither shrinks the other."""
        counts = self._token_counts or [1]
        try:
            self._restore()
            self._optimizer.fill_buffers()
            own = self._loss, self._squares(of_mtp=False), self._squares(of_mtp=True)
            loss, squares, mtp_squares = map(sum, zip(*gather(own), strict=True))
            scale, norm = self._clip(grad_scale, squares)
            mtp_scale, mtp_norm = self._clip(counts[0] / sum(counts), mtp_squares)
            check_finite(self._role, grad_scale * loss, norm + mtp_norm)
            metrics = {"grad_norm": norm} | (self._expert_load.metrics(over_workers=True) if self._expert_load else {})
            self._optimizer.step(lr, {t: mtp_scale if w.is_mtp else scale for w in self._trained for t in w.tensors})
        finally:
            self.zero_grad()
        return metrics | ({"mtp/grad_norm": mtp_norm} if "mtp_num_layers" in self._plan.settings else {})

    def _clip(self, scale: float, squares: float) -> tuple[float, float]:
        """The factor that scales a gradient and then clips it, and its norm between the two."""
        norm = abs(scale) * math.sqrt(squares)
        return scale * (self._max_norm / norm if self._max_norm and norm > self._max_norm else 1.0), norm

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()
        self._loss, self._token_counts = 0.0, []
        if self._expert_load:
            self._expert_load.clear()

    def offload(self) -> None:
        self._optimizer.free_buffers()
        super().offload()

    def _squares(self, of_mtp: bool) -> float:
        """This worker's share of the gradient's squared norm."""
        first = self._dims.groups.tp.rank() == 0
        counted = [weight for weight in self._distinct if weight.is_mtp == of_mtp and (weight.group or first)]
        return self._optimizer.squares(tensor for weight in counted for tensor in weight.tensors)

    def trained_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self._trained_shapes.values())

    def halt(self) -> int:
        return self._optimizer.updates.halt()

    def send_weights(self, send: Callable[[NamedTensors], T]) -> T:
        # An engine on the same device needs the rest of its memory.
        self._restore([tensor for weight in self._trained for tensor in weight.tensors])
        weights = [weight for weight in self._distinct if not weight.is_mtp]  # Engines do not use those.
        return send(whole_tensors(weights, self._dims.groups.pp, self._compute.device))

    def save(self, folder: Path) -> None:
        self.snapshot()(folder)

    def snapshot(self) -> Callable[[Path], None]:
        """In the FSDP backend's format, which knows nothing of a layout."""
        weights, state = self._collect("master"), {}
        if steps := self._optimizer.steps:
            state = {f"{name}/{kind}": piece for kind in MOMENTS for name, piece in self._collect(kind).items()}
            state |= {f"{name}/step": Piece(torch.tensor(float(steps))) for name in weights}
        return partial(self._write, {"weights": weights, "optimizer": state})

    def _write(self, files: dict[str, dict[str, Piece]], folder: Path) -> None:
        write_shard(self._dims.rank, self._frozen, files, folder)
        self._initial.copy_into(folder)

    def _collect(self, kind: str) -> dict[str, Piece]:
        """The tensors that this worker writes, on the host. Of those that have a tensor, the least loaded takes it."""
        self._restore()
        groups, pieces = self._dims.groups, dict[str, Piece]()
        for routed, across, copies in [(False, groups.tp, groups.dp_cp), (True, groups.expt_tp, groups.expt_dp)]:
            loads = [0] * (across.size() * copies.size())
            for weight in (weight for weight in self._distinct if bool(weight.expert_group) == routed):
                whole, writer = weight.pieces(partial(self._optimizer.gathered, kind)), loads.index(min(loads))
                loads[writer] += sum(piece.tensor.numel() for piece in whole.values())
                if writer == copies.rank() * across.size() + across.rank():
                    pieces |= {name: piece.on_host() for name, piece in whole.items()}
        return pieces

    def load(self, folder: Path) -> None:
        self._restore()
        weights, state = open_shards(folder, self._trained_shapes, self._frozen)
        self.zero_grad()
        self._read(self._trained, weights)
        steps = Piece(torch.zeros(()))
        if state.shapes:  # A checkpoint from before the first update has none.
            state.read(f"{min(self._trained_shapes)}/step", steps)
        self._optimizer.reset(int(steps.tensor))
        for weight in self._trained if state.shapes else ():
            for kind in MOMENTS:
                for tensor, value in weight.read(state, f"/{kind}"):
                    self._optimizer.set(kind, tensor, value)

    def export(self, folder: Path) -> None:
        if self._adapters and self._role == "policy":
            export_adapter(self._collect("master"), self._skeleton, self._plan.path, self._dims, folder)
        else:
            export_whole(self._collect("master"), self._plan, self._files, self._skeleton, self._dims, folder)

    def _tensors(self) -> list[Tensor]:
        on_host = self._dims.trainer.megatron.cpu_adam
        return [*super()._tensors(), *(() if on_host else self._optimizer.tensors())]
