"""The models of a run, built the same way in the driver and in each worker."""

from dataclasses import dataclass
from typing import Any

from rltrain.backends.fsdp import AdapterOff, FsdpBackend, FsdpScorer
from rltrain.backends.fsdp.team import Team
from rltrain.backends.protocol import Compute
from rltrain.config.schema import Config, ModelConfig, OptimConfig
from rltrain.models.cpu_tuning import keep_freed_memory


@dataclass(frozen=True)
class Roster:
    model: ModelConfig
    optim: OptimConfig
    compute: Compute
    seed: int
    critic_path: str | None = None
    has_reference: bool = False

    @classmethod
    def of(cls, config: Config, compute: Compute) -> "Roster":
        critic = (config.critic.path or config.model.path) if config.algorithm.advantage == "gae" else None
        return cls(config.model, config.optim, compute, config.seed, critic, config.algorithm.kl.coef > 0)

    def build(self, team: Team) -> dict[str, Any]:
        """By role: a `Backend` as the policy and the critic, and a `Scorer` as the reference."""
        model, compute = self.model, self.compute
        assert model.path
        policy = FsdpBackend("policy", model.path, model, self.optim, compute, self.seed, team)
        built: dict[str, Any] = {"policy": policy}
        if self.critic_path:
            built["critic"] = FsdpBackend("critic", self.critic_path, model, self.optim, compute, self.seed, team)
        if self.has_reference and model.lora.rank and not model.lora.init:
            built["reference"] = AdapterOff(policy)
        elif self.has_reference:
            built["reference"] = FsdpScorer.frozen("reference", model.path, model, compute, team)
        if compute.device.type == "cpu":
            keep_freed_memory()
        return built
