"""The settings of a run's checks, folder and trackers."""

from importlib.util import find_spec
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rltrain.config.rules import Rules
from rltrain.config.section import Section, Text


class CheckConfig(Section):
    """The check that the sampler's log-probs agree with the trainer's."""

    max_logprob_gap: PositiveFloat | None = None
    """The limit on `logprob_gap`. Unset: 0.001 in float32 and 0.05 in bfloat16; more for experts and for FP8."""
    patience: PositiveInt = 3
    """After this many steps in a row over the limit, the run stops."""
    on_breach: Literal["stop", "warn"] = "stop"
    """`warn` goes on training."""

    def rules(self, on_policy: bool) -> Rules:
        if on_policy and self.on_breach == "warn":
            yield "rollout.on_policy rules out check.on_breach=warn."


class RunConfig(Section):
    """The run's folder and checkpoints."""

    dir: Text | None = None
    """The run's folder. Unset: one under `runs/`, named for the settings, so the same command finds it again."""
    save_every: NonNegativeInt = 50
    """Steps between checkpoints. The last step is always saved. 0: only that."""
    save_in_background: bool = False
    """Copy a checkpoint to host memory, and write it while training goes on."""
    time_limit_s: PositiveFloat | None = None
    """Save and stop before this much time has passed since the command began, with exit status 138."""
    keep: PositiveInt | None = None
    """Keep only the last so many checkpoints, and the best. Unset: keep all."""
    resume: Text = "auto"
    """`auto` continues the folder's run. `never` refuses to. A checkpoint's path forks it into this folder."""

    def rules(self, samples_only: bool) -> Rules:
        if samples_only and self.resume not in ("auto", "never"):
            yield "rollout.only cannot start from a checkpoint. Set model.path to a run's model folder."


class LogConfig(Section):
    """The trackers that get the metrics."""

    tensorboard: bool = False
    """Also write metrics to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""
    wandb: Text | None = None
    """A Weights & Biases project to send metrics to. Needs the `wandb` extra."""
    mlflow: Text | None = None
    """An [MLflow experiment](runs.md#mlflow) to send settings and metrics to. Needs the `mlflow` extra."""

    def rules(self) -> Rules:
        if self.mlflow and ("://" in self.mlflow or self.mlflow.lower() in ("true", "false")):
            yield "log.mlflow should be the name of an experiment. The store's address goes in MLFLOW_TRACKING_URI."
        for name in ("tensorboard", "wandb", "mlflow"):
            if getattr(self, name) and not find_spec(name):
                yield f"log.{name} needs the {name} extra: `uv sync --extra {name}` or `pip install {name}`."
