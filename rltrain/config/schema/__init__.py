"""Every setting of a language run, with its type, default and meaning. docs/settings.md is generated from these."""

from typing import Literal

from rltrain.config.schema.algorithm import AlgorithmConfig, CriticConfig, DistillConfig, OptimConfig
from rltrain.config.schema.data import ChatConfig, DataConfig
from rltrain.config.schema.episodes import AgentConfig, EnvConfig
from rltrain.config.schema.evaluation import EvalConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.config.schema.reward import RewardConfig
from rltrain.config.schema.rollout import RolloutConfig
from rltrain.config.schema.run import CheckConfig, LogConfig, RunConfig
from rltrain.config.schema.trainer import ClusterConfig, TrainerConfig
from rltrain.config.section import Section, Seed


class Config(Section):
    """A whole run of `kind: language`."""

    kind: Literal["language"] = "language"
    """Or `control`, for games and robots, which has [settings of its own](control-settings.md)."""
    seed: Seed = 0
    """Decides the data's order, sampling and new weights."""
    model: ModelConfig = ModelConfig()
    chat: ChatConfig = ChatConfig()
    data: DataConfig = DataConfig()
    env: EnvConfig = EnvConfig()
    agent: AgentConfig = AgentConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    distill: DistillConfig = DistillConfig()
    critic: CriticConfig = CriticConfig()
    optim: OptimConfig = OptimConfig()
    trainer: TrainerConfig = TrainerConfig()
    cluster: ClusterConfig = ClusterConfig()
    check: CheckConfig = CheckConfig()
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()
    log: LogConfig = LogConfig()
