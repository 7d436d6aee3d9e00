"""`MemoryPlan`: the values of the settings that trade speed for memory."""

import json
from dataclasses import dataclass, field, replace

from rltrain.config.schema import Config
from rltrain.config.schema.model import Recomputation

RECOMPUTATION: tuple[Recomputation, ...] = (False, "selective", True)
"""From the fastest to the smallest."""
GPU_SHARE = "gpu_memory_utilization"


@dataclass(frozen=True)
class MemoryPlan:
    """The settings that trade speed for memory, and change no gradient. Those that the user set are among them."""

    micro_batch_tokens: int
    recomputation: Recomputation
    fsdp_offload: bool = False
    megatron_offload: bool = False
    cpu_adam: bool = False
    cache_tokens: int | None = None
    """None leaves it to the engine."""
    gpu_shares: dict[str, float] = field(default_factory=dict)
    """vLLM's, by engine group."""
    reduced: bool = False
    """Whether the memory has run out under an earlier plan."""

    @property
    def offloads(self) -> list[str]:
        """The settings that it turns on."""
        keys = {"fsdp.cpu_offload": self.fsdp_offload, "megatron.offload": self.megatron_offload}
        return [f"trainer.{key}" for key, is_on in {**keys, "megatron.cpu_adam": self.cpu_adam}.items() if is_on]

    def applied_to(self, config: Config) -> Config:
        """A copy for the workers and engines. The run's own stays as the user gave it."""
        trainer, rollout = config.trainer, config.rollout
        on_trainer = {
            "micro_batch_tokens": self.micro_batch_tokens,
            "fsdp": trainer.fsdp.model_copy(update={"cpu_offload": self.fsdp_offload}),
            "megatron": trainer.megatron.model_copy(
                update={"offload": self.megatron_offload, "cpu_adam": self.cpu_adam}
            ),
        }
        shares = {name: {GPU_SHARE: share} for name, share in self.gpu_shares.items()}
        groups = [g.model_copy(update={"vllm": g.vllm | shares.get(g.name, {})}) for g in rollout.engine_groups]
        on_rollout = {"engine_groups": groups} if groups else {"vllm": rollout.vllm | shares.get("main", {})}
        return config.model_copy(
            update={
                "model": config.model.model_copy(update={"gradient_checkpointing": self.recomputation}),
                "trainer": trainer.model_copy(update=on_trainer),
                "rollout": rollout.model_copy(update={**on_rollout, "cache_tokens": self.cache_tokens}),
            }
        )

    def within(self, other: "MemoryPlan") -> "MemoryPlan":
        """With micro-batches no larger than the other's, and no less recomputation."""
        tokens = min(self.micro_batch_tokens, other.micro_batch_tokens)
        recomputation = max(self.recomputation, other.recomputation, key=RECOMPUTATION.index)
        return replace(self, micro_batch_tokens=tokens, recomputation=recomputation)

    def describe_pieces(self) -> str:
        recomputation = json.dumps(self.recomputation).strip('"')
        return f"trainer.micro_batch_tokens={self.micro_batch_tokens}, model.gradient_checkpointing={recomputation}"

    def describe(self, trains: bool) -> str:
        """As the settings that would repeat it."""
        parts = [self.describe_pieces(), *([f"{key}=true" for key in self.offloads] or ["no offload"])] * trains
        parts += [f"rollout.cache_tokens={self.cache_tokens}"] if self.cache_tokens else []
        for name, share in self.gpu_shares.items():
            parts.append(f"{GPU_SHARE}={share:g}{f' for {name}' * (len(self.gpu_shares) > 1)}")
        return ", ".join(parts)
