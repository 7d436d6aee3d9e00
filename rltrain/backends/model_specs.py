"""The models of a run, built the same way in the driver and in each worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rltrain.algorithms.registry import needs_critic, needs_reference
from rltrain.backends import megatron
from rltrain.backends.fsdp import FsdpBackend, FsdpScorer
from rltrain.backends.fsdp.shard_group import ShardGroup
from rltrain.backends.protocol import Compute
from rltrain.config.adapter import model_at
from rltrain.config.schema import Config
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.config.schema.trainer import TrainerConfig
from rltrain.models.adapters import saved_embeddings
from rltrain.models.cpu.allocator import keep_freed_memory

Maker = Callable[..., Any]


@dataclass(frozen=True)
class ModelSpecs:
    """All that a process needs to build a run's policy and any critic, reference model and teacher."""

    model: ModelConfig
    optim: OptimConfig
    compute: Compute
    seed: int
    critic_path: str | None = None
    has_reference: bool = False
    teacher_path: str | None = None

    @classmethod
    def of(cls, config: Config, compute: Compute) -> "ModelSpecs":
        critic = (config.critic.path or config.model.path) if needs_critic(config.algorithm) else None
        has_reference = needs_reference(config.algorithm)
        return cls(config.model, config.optim, compute, config.seed, critic, has_reference, config.distill.teacher)

    def build(self, shard_group: ShardGroup) -> dict[str, Any]:
        """By role: a `Backend` as the policy and the critic, and a `Scorer` as the reference and the teacher."""
        frozen = partial(FsdpScorer.frozen, shard_group=shard_group)
        return self._build(partial(FsdpBackend, shard_group=shard_group), frozen)

    def build_on_megatron(self, trainer: TrainerConfig, timeout_s: float) -> dict[str, Any]:
        """The same, on all workers of the default process group."""
        megatron.prepare(self.compute.device, self.compute.dtype)
        from rltrain.backends.megatron.backend import MegatronBackend
        from rltrain.backends.megatron.parallel_dims import ParallelDims
        from rltrain.backends.megatron.scorer import MegatronScorer

        dims = ParallelDims(trainer, timeout_s)
        return self._build(partial(MegatronBackend, dims=dims), partial(MegatronScorer.frozen, dims=dims))

    def _build(self, trained: Maker, frozen: Maker) -> dict[str, Any]:
        model, compute = self.model, self.compute
        built = {"policy": trained("policy", model.path, model, self.optim, compute, self.seed)}
        if self.critic_path:
            critic = critic_model(model, self.critic_path)
            built["critic"] = trained("critic", critic.path, critic, self.optim, compute, self.seed)
        if self.has_reference and model.lora.rank and not model.lora.init:
            built["reference"] = built["policy"].without_adapter()
        elif self.has_reference:
            built["reference"] = frozen("reference", model.path, model, compute)
        if self.teacher_path:
            teacher = model_at(model, self.teacher_path)
            built["teacher"] = frozen("teacher", teacher.path, teacher, compute)
        if compute.device.type == "cpu":
            keep_freed_memory()
        return built


def critic_model(model: ModelConfig, path: str) -> ModelConfig:
    """It trains a new adapter of the policy's shape, unless `path` is an adapter or it needs the policy's tokens.

    Only the policy's base is quantised. An earlier run's critic would lose what it learnt to the rounding.
    """
    if (named := model_at(model, path)).lora.init:
        return named
    has_new_tokens = path == model.path and model.lora.init and saved_embeddings(model.lora.init)
    lora = model.lora if has_new_tokens else model.lora.model_copy(update={"init": None})
    quantization = model.quantization if path == model.path else None
    return model.model_copy(update={"path": path, "lora": lora, "quantization": quantization})
