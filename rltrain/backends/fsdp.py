"""The `fsdp` backend with one worker: a transformers model, whole, in this process."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rltrain.backends.batching import micro_batches
from rltrain.backends.optimizer import Optimizer
from rltrain.backends.protocol import Loss, Outputs, StepResult
from rltrain.config.schema import ModelConfig, OptimConfig
from rltrain.errors import InputError, RunStoppedError
from rltrain.models.loading import add_lora, checkpoint_layers, load_network, quiet_transformers
from rltrain.models.network import Network
from rltrain.models.paths import choose_path
from rltrain.models.transfer import Receipt, WeightSender
from rltrain.trajectory import Trajectory

_VALUE_HEAD, _FROZEN = "value_head.safetensors", "frozen.crc32"


@dataclass(frozen=True)
class Compute:
    """How every model of a run is computed."""

    device: torch.device
    dtype: torch.dtype
    temperature: float = 1.0
    micro_batch_tokens: int | None = None


class FsdpScorer:
    """The forward pass, in micro-batches."""

    def __init__(self, network: Network, compute: Compute, value_head: nn.Linear | None = None) -> None:
        self.network, self._compute, self._value_head = network, compute, value_head

    @classmethod
    def frozen(cls, path: str, config: ModelConfig, compute: Compute) -> "FsdpScorer":
        network = load_network(path, config, compute.device, compute.dtype)
        choose_path(network, config.forward, "reference")
        return cls(network, compute)

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        scores = _blank(trajectories)
        for outputs in self._forward(trajectories, with_entropy=False):
            _place(scores, outputs)
        return scores

    def _forward(self, trajectories: Sequence[Trajectory], with_entropy: bool) -> Iterator[Outputs]:
        network, compute = self.network, self._compute
        budget = compute.micro_batch_tokens or (512 if compute.device.type == "cpu" else 8192)
        for indices in micro_batches(trajectories, budget, network.cost):
            segments = [segment for index in indices for segment in trajectories[index].segments]
            if self._value_head is None:
                scores, entropy = network.logprobs(segments, compute.temperature, with_entropy)
            else:
                scores, entropy = self._value_head(network.hidden(segments).float())[:, 0], None
            counts = [trajectories[index].sampled_count for index in indices]
            mask = torch.arange(max(counts), device=compute.device) < network.tensor(counts)[:, None]
            blank = scores.new_zeros(mask.shape)
            entropy = None if entropy is None else blank.masked_scatter(mask, entropy)
            yield Outputs(indices, mask, blank.masked_scatter(mask, scores), entropy)


class AdapterOff(FsdpScorer):
    """The reference of a LoRA run: the policy's own base weights."""

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        with self.network.adapter.disable_adapter():
            return super().score(trajectories)


class FsdpBackend(FsdpScorer):
    def __init__(
        self,
        role: Literal["policy", "critic"],
        path: str,
        config: ModelConfig,
        optim: OptimConfig,
        compute: Compute,
        seed: int,
    ) -> None:
        # Weights that will be trained load in fp32, so that their masters keep every bit of the file.
        network = load_network(path, config, compute.device, compute.dtype if config.lora.rank else torch.float32)
        super().__init__(network, compute, _load_value_head(path, network) if role == "critic" else None)
        self._role = role
        parameters = _choose_trained(network, config, seed, uses_head=role == "policy")
        reduced = set()
        if compute.dtype != torch.float32 and not config.lora.rank:
            keep = getattr(network.model, "_keep_in_fp32_modules_strict", None) or ()
            for name, parameter in network.model.named_parameters():
                if any(part in name for part in keep):
                    continue
                if name in parameters:
                    reduced.add(name)
                else:
                    parameter.data = parameter.data.to(compute.dtype)
        if self._value_head is not None:
            parameters.update(self._value_head.named_parameters("value_head"))
        self._optimizer = Optimizer(parameters, reduced, optim)
        choose_path(network, config.forward, role)
        if config.gradient_checkpointing:
            checkpoint_layers(network)

    def step(self, trajectories: Sequence[Trajectory], loss: Loss, lr: float) -> StepResult:
        scores, metrics, total = _blank(trajectories), Counter[str](), 0.0
        try:
            for outputs in self._forward(trajectories, loss.needs_entropy):
                share, shares = loss(outputs)
                share.backward()
                total += share.item()
                metrics.update({name: value.item() for name, value in shares.items()})
                _place(scores, outputs)
            grad_norm = self._optimizer.grad_norm()
            if not math.isfinite(total + grad_norm):
                raise RunStoppedError(
                    f"The {self._role}'s loss or gradient is not finite (loss {total:.3g}, gradient norm "
                    f"{grad_norm:.3g}), so the update was not applied. Check the rewards' scale and the learning rate."
                )
            self._optimizer.step(lr, grad_norm)
        finally:
            self._optimizer.zero_grad()
        return StepResult(dict(metrics), grad_norm, scores)

    def publish(self, sender: WeightSender, version: int) -> Receipt:
        return sender(((name, tensor.detach()) for name, tensor in self._optimizer.parameters.items()), version)

    def save(self, folder: Path) -> None:
        self._optimizer.save(folder)
        (folder / _FROZEN).write_text(self._frozen_checksum())

    def load(self, folder: Path) -> None:
        self._optimizer.load(folder)
        if (folder / _FROZEN).read_text() != self._frozen_checksum():
            raise InputError(f"{folder} was trained on top of other frozen weights than the {self._role} now loads.")

    def _frozen_checksum(self) -> str:
        """Of a sample of each tensor that a checkpoint leaves out, rounded so that the dtype does not matter."""
        checksum = 0
        for name, parameter in sorted(self.network.model.named_parameters()):
            if name not in self._optimizer.parameters:
                sample = parameter.detach().flatten()[:: parameter.numel() // 4096 + 1]
                checksum = zlib.crc32(sample.bfloat16().float().cpu().numpy().tobytes(), checksum)
        return f"{checksum:08x}"

    def export(self, folder: Path) -> None:
        """A critic is written whole, with its value head beside it, so that `critic.path` can load it."""
        network = self.network
        with quiet_transformers(), self._in_full_precision():
            if network.adapter is None:
                network.model.save_pretrained(folder)
            elif self._value_head is None:
                # Left to decide, PEFT asks the Hub whether the base model's vocabulary has changed.
                network.adapter.save_pretrained(folder, save_embedding_layers=False)
            else:
                network.adapter.float().merge_and_unload().save_pretrained(folder)
        if self._value_head is not None:
            save_file(self._value_head.state_dict(), folder / _VALUE_HEAD)

    @contextmanager
    def _in_full_precision(self) -> Iterator[None]:
        """Rounded to bf16, most of what RL changed would be lost."""
        parameters = {} if self.network.adapter else dict(self.network.model.named_parameters())
        working = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = self._optimizer.masters.get(name, parameter).data.float()
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = working[name]


def _choose_trained(network: Network, config: ModelConfig, seed: int, uses_head: bool) -> dict[str, nn.Parameter]:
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
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _load_value_head(path: str, network: Network) -> nn.Linear:
    """An earlier run's, or one that starts by predicting 0."""
    width = network.model.get_output_embeddings().in_features
    head = nn.Linear(width, 1, device="meta")
    state = {"weight": torch.zeros(1, width), "bias": torch.zeros(1)}
    if (file := Path(path) / _VALUE_HEAD).is_file():
        state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    try:
        head.load_state_dict(state, assign=True)
    except RuntimeError:
        raise InputError(f"{file} does not fit the model beside it.") from None
    return head.to(network.device)


def _blank(trajectories: Sequence[Trajectory]) -> Tensor:
    return torch.zeros(len(trajectories), max((trajectory.sampled_count for trajectory in trajectories), default=0))


def _place(scores: Tensor, outputs: Outputs) -> None:
    scores[outputs.indices, : outputs.scores.shape[1]] = outputs.scores.detach().cpu()
