"""The shapes of all the models that a run loads."""

from dataclasses import dataclass

from rltrain.algorithms.registry import needs_critic, needs_reference
from rltrain.backends.model_specs import critic_model
from rltrain.config.adapter import frozen_model, model_at
from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig
from rltrain.memory.model_shape import ModelShape


@dataclass(frozen=True)
class RunModels:
    """The shapes of a run's models. Finding them is most of the cost of an estimate, and reads no weights."""

    by_role: dict[str, ModelShape]
    """What the training workers hold."""
    by_group: dict[str, ModelShape]
    """What the engine groups serve, where that is not the policy."""

    @classmethod
    def of(cls, config: Config) -> "RunModels":
        model, path = config.model, str(config.model.path)
        by_role = {"policy": ModelShape.of(path, model)}
        if not config.rollout.only:
            if needs_critic(config.algorithm):
                critic = critic_model(model, config.critic.path or path)
                by_role["critic"] = ModelShape.of(str(critic.path), critic, critic=True)
            if needs_reference(config.algorithm) and (model.lora.init or not model.lora.rank):
                by_role["reference"] = by_role["policy"]
            if config.distill.teacher:
                teacher = model_at(model, config.distill.teacher)
                by_role["teacher"] = ModelShape.of(str(teacher.path), teacher)
        plain = model.model_copy(update={"lora": LoraConfig()})
        by_group = {}
        for group in config.rollout.engine_groups:
            if group.frozen and (group.model or model.lora.rank):
                served = frozen_model(model, group.model, teaches=group.name == config.distill.engine_group)
                own = plain.model_copy(update={"quantization": served.quantization})
                by_group[group.name] = ModelShape.of(group.model or path, own)
            elif group.model:
                by_group[group.name] = ModelShape.of(group.model, model)
        return cls(by_role, by_group)

    def served_by(self, group: str) -> ModelShape:
        return self.by_group.get(group, self.by_role["policy"])
