"""Every setting of a control run, with its rules. docs/control-settings.md is made from these."""

from typing import Any, Literal

from rltrain.config.control.defaults import algorithm_defaults
from rltrain.config.control.sections import (
    BufferConfig,
    ControlAlgorithmConfig,
    ControlDataConfig,
    ControlEnvConfig,
    ControlEvalConfig,
    ControlModelConfig,
    ControlOptimConfig,
    ControlRolloutConfig,
    ControlTrainerConfig,
)
from rltrain.config.rules import RootConfig, Rules
from rltrain.config.schema.run import LogConfig, RunConfig
from rltrain.config.section import Seed


class ControlConfig(RootConfig):
    """A whole run of `kind: control`."""

    kind: Literal["control"] = "control"
    """Needed, unless `env.id` starts with a library's name."""
    seed: Seed = 0
    """Decides the weights, the environments and sampling."""
    env: ControlEnvConfig = ControlEnvConfig()
    data: ControlDataConfig = ControlDataConfig()
    model: ControlModelConfig = ControlModelConfig()
    rollout: ControlRolloutConfig = ControlRolloutConfig()
    algorithm: ControlAlgorithmConfig = ControlAlgorithmConfig()
    buffer: BufferConfig = BufferConfig()
    optim: ControlOptimConfig = ControlOptimConfig()
    trainer: ControlTrainerConfig = ControlTrainerConfig()
    eval: ControlEvalConfig = ControlEvalConfig()
    run: RunConfig = RunConfig()
    log: LogConfig = LogConfig()

    def rules(self) -> Rules:
        """The rules that need only the settings, once the algorithm's defaults are filled in."""
        is_offline = self.algorithm.name == "bc"
        yield from self.data.rules(is_required=is_offline)
        yield from self.env.rules(is_required=not is_offline)
        yield from self.log.rules()
        yield from self.algorithm.rules(self.trainer.total_env_steps, self.run.save_in_background)
        yield from self.model.rules()
        yield from self.buffer.rules()
        yield from self.optim.rules()
        yield from self.eval.rules(has_env=bool(self.env.id))

    def observation_rules(self, is_normalizable: bool) -> Rules:
        if not is_normalizable and "model.normalize_observations" in self.changed_settings():
            yield "model.normalize_observations has no effect: it leaves images, flags and choices alone."

    def _defaults(self) -> dict[str, Any]:
        return super()._defaults() | algorithm_defaults()[self.algorithm.name]
