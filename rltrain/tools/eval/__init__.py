"""`rltrain eval`: scores a model, an adapter, a run or a checkpoint, as a run's own evaluation does."""

import json
import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rltrain.config.adapter import adopt_adapter
from rltrain.config.control import ControlConfig
from rltrain.config.load import Source, require_secrets
from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig
from rltrain.launch.inputs import read_inputs
from rltrain.launch.user_code import pinned_code
from rltrain.rewards.scoring import Rewards
from rltrain.tools import export
from rltrain.tools.destination import Destination, explaining_files
from rltrain.tools.eval.settings import eval_config
from rltrain.tools.saved import SavedModel, find
from rltrain.types import Metrics

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Scores:
    """The result of an evaluation."""

    model: str
    step: int | None
    metrics: Metrics
    """Under the names that a run logs."""
    rows: Rows
    """One for each response or, for a control policy, for each agent's episode."""
    sets: dict[str, Metrics]
    """Each evaluation set's own metrics, without their prefix. Empty for a control policy."""

    def write(self, destination: Destination) -> None:
        content: dict[str, Any] = {"rltrain_format_version": FORMAT_VERSION, "model": self.model, "step": self.step}
        content |= {"metrics": self.metrics, "answers" if self.sets else "episodes": self.rows}
        with destination.writing() as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def evaluate(model: str | Path, settings: Source = None, overrides: Sequence[str] = ()) -> Scores:
    """Scores a model, an adapter, a run or a checkpoint. `settings` and `overrides` go over those stored with it."""
    saved = find(str(model))
    config = eval_config(saved, settings, overrides)
    log.info(f"Scoring {saved.name}")
    with ExitStack() as stack:
        require_secrets(config)
        stack.enter_context(pinned_code(config))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rltrain-eval-")))
        if config.kind == "control":
            return Scores(saved.name, saved.step, *_score_control(saved, config, scratch), sets={})
        metrics, rows = _score_language(saved, config.model_copy(deep=True), scratch, stack)
    sets = {dataset.name: _under(f"eval/{dataset.name}/", metrics) for dataset in config.eval.datasets}
    return Scores(saved.name, saved.step, metrics, rows, sets)


def _under(prefix: str, metrics: Metrics) -> Metrics:
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def _exported(saved: SavedModel, settings: dict[str, Any], scratch: Path) -> Path:
    """A checkpoint is scored as it would be exported, so no engine has to read one."""
    if saved.form != "checkpoint":
        return Path(saved.name)
    with explaining_files(scratch, "A checkpoint is unpacked there, in fp32. TMPDIR chooses another place."):
        export.write(saved, settings, scratch / "model")
    return scratch / "model"


def _score_control(saved: SavedModel, config: ControlConfig, scratch: Path) -> tuple[Metrics, Rows]:
    from rltrain.tools.eval.control import score_policy  # Loads torch.

    moved = {"env": {"id": config.env.id}} if saved.trained_on(config.env.id) else {}
    return score_policy(config, _exported(saved, moved, scratch))


def _score_language(saved: SavedModel, config: Config, scratch: Path, stack: ExitStack) -> tuple[Metrics, Rows]:
    inputs, model = read_inputs(config, None), config.model
    rewards = None
    if inputs.reward:
        rewards = stack.enter_context(closing(Rewards(inputs.reward, config.reward, config.rollout.max_new_tokens)))
    if saved.form == "checkpoint":
        own = {"path": model.path, "trust_remote_code": model.trust_remote_code}
        folder = _exported(saved, {"model": own, "chat": {"template": config.chat.template}}, scratch)
        model.path, model.lora = str(folder), LoraConfig()
        adopt_adapter(model)

    from rltrain.launch.language import evaluate_once  # Loads torch.
    from rltrain.tools.eval.held_out import score_losses

    losses = score_losses(config, inputs) if config.kind == "sft" and inputs.held_out else {}
    metrics, responses = evaluate_once(config, inputs, rewards, scratch, stack) if rewards else ({}, [])
    return metrics | losses, [response._asdict() for response in responses]
