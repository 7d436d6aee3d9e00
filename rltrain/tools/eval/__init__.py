"""`rltrain eval`: scores a model, an adapter, a run or a checkpoint, as a run's own evaluation does."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from rltrain.config.adapter import adopt_adapter
from rltrain.config.control import ControlConfig
from rltrain.config.keys import flatten
from rltrain.config.load import given_settings, require_secrets
from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig
from rltrain.errors import RunStoppedError
from rltrain.launch.inputs import read_inputs
from rltrain.launch.train import pinned_code
from rltrain.rewards.scoring import Rewards
from rltrain.runs.display import logging_to_console
from rltrain.runs.health import limits_hit
from rltrain.runs.signals import unwinding_on_sigterm
from rltrain.tools import export
from rltrain.tools.arguments import Output, Parser, explaining_files, import_from_here
from rltrain.tools.eval.settings import eval_config
from rltrain.tools.saved import Saved, find
from rltrain.types import Metrics

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Rows = list[dict[str, Any]]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain eval MODEL [CONFIG.yaml] [key=value ...] [--to FILE]")
    parser.add_argument("words", nargs="*", default=[])
    parser.add_argument("--to")
    given = parser.parse_intermixed_args(arguments)
    saved, file, overrides = _sort_out(given.words, parser)
    output = None if given.to is None else Output(given.to)
    import_from_here()
    config = eval_config(saved, file, overrides)

    with logging_to_console(), unwinding_on_sigterm():
        log.info(f"Scoring {saved.name}")
        with ExitStack() as stack:
            require_secrets(config)
            stack.enter_context(pinned_code(config))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rltrain-eval-")))
            if config.kind == "control":
                metrics, rows = _score_control(saved, config, scratch)
            else:
                metrics, rows = _score_language(saved, config.model_copy(deep=True), scratch, stack)
        sets = [] if config.kind == "control" else [dataset.name for dataset in config.eval.datasets]
        _show(_language_table(sets, metrics, rows) if sets else _control_table(metrics, rows))
        for name in sets:
            if (values := _of_set(name, metrics))["truncated"]:
                log.warning(f"{name}: {values['truncated']} answers were cut off at {limits_hit(values)}.")
        if output:
            result = {"rltrain_format_version": FORMAT_VERSION, "model": saved.name, "step": saved.step}
            with output.writing() as partial:
                content = result | {"metrics": metrics, "answers" if sets else "episodes": rows}
                partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            log.info(f"The scores are in {output.path}")
    if unscored := [name for name in sets if metrics[f"eval/{name}/reward"] is None]:
        raise RunStoppedError(f"No answer to {unscored[0]} was scored: its reward failed, timed out or returned None.")


def _sort_out(words: list[str], parser: Parser) -> tuple[Saved, str | None, list[str]]:
    """Without MODEL, `model.path` names it, as in training."""
    overrides = [word for word in words if "=" in word and not os.path.exists(word)]
    files = [word for word in words if word not in overrides and word.lower().endswith((".yaml", ".yml", ".json"))]
    names = [word for word in words if word not in overrides and word not in files]
    if len(files) > 1 or len(names) > 1:
        parser.error(f'"{(names[1:] or files[1:])[0]}" is one name too many')
    file = files[0] if files else None
    if not names:
        settings = flatten(given_settings(file, overrides))
        if not isinstance(path := settings.get("model.path"), str):
            parser.error("Name a model, an adapter, a run or a checkpoint")
        overrides = [word for word in overrides if not word.startswith("model.path=")]
        if isinstance(adapter := flatten(given_settings(file)).get("model.lora.init"), str):
            return find(adapter), file, [*overrides, f"model.path={path}"]
        names = [path]
    return find(names[0]), file, overrides


def _exported(saved: Saved, settings: dict[str, Any], scratch: Path) -> Path:
    """A checkpoint is scored as it would be exported, so no engine has to read one."""
    if saved.form != "checkpoint":
        return Path(saved.name)
    with explaining_files(scratch, "A checkpoint is unpacked there, in fp32. TMPDIR chooses another place."):
        export.write(saved, settings, scratch / "model")
    return scratch / "model"


def _score_control(saved: Saved, config: ControlConfig, scratch: Path) -> tuple[Metrics, Rows]:
    from rltrain.tools.eval.control import score_policy  # Loads torch.

    moved = {"env": {"id": config.env.id}} if saved.trained_on(config.env.id) else {}
    return score_policy(config, _exported(saved, moved, scratch))


def _score_language(saved: Saved, config: Config, scratch: Path, stack: ExitStack) -> tuple[Metrics, Rows]:
    inputs, model = read_inputs(config, None), config.model
    assert inputs.reward
    rewards = stack.enter_context(closing(Rewards(inputs.reward, config.reward, config.rollout.max_new_tokens)))
    if saved.form == "checkpoint":
        own = {"path": model.path, "trust_remote_code": model.trust_remote_code}
        folder = _exported(saved, {"model": own, "chat": {"template": config.chat.template}}, scratch)
        model.path, model.lora = str(folder), LoraConfig()
        adopt_adapter(model)

    from rltrain.tools.eval.language import score  # Loads torch.

    metrics, answers = score(config, inputs, rewards, scratch, stack)
    return metrics, [answer._asdict() for answer in answers]


def _of_set(name: str, metrics: Metrics) -> Metrics:
    prefix = f"eval/{name}/"
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def _language_table(sets: Sequence[str], metrics: Metrics, answers: Rows) -> list[list[str]]:
    table = [["Set", "Metric", "Value", "95% interval", "Prompts", "Answers", "Unscored", "Tokens"]]
    for name in sets:
        values, rows = _of_set(name, metrics), [answer["row"] for answer in answers if answer["dataset"] == name]
        counts = [len(set(rows)), len(rows), values["unscored"], f"{values['tokens']:.1f}"]
        table.append([name, "reward", *_estimate(values, "reward", ".3f"), *map(str, counts)])
        passes = [key for key in values if re.fullmatch(r"pass@\d+", key) and f"{key}_low" in values]
        table += [[name, key, *_estimate(values, key, ".3f")] for key in passes]
    return table


def _control_table(metrics: Metrics, episodes: Rows) -> list[list[str]]:
    values = {key.removeprefix("eval/"): value for key, value in metrics.items()}
    details = [f"{values['return_std']:.3g}", str(episodes[-1]["episode"] + 1), f"{values['length']:.1f}"]
    return [
        ["Metric", "Value", "95% interval", "Deviation", "Episodes", "Length"],
        ["return", *_estimate(values, "return", ".5g"), *details],
        *([key, f"{value:.5g}"] for key, value in values.items() if key.startswith("return/") and value is not None),
    ]


def _estimate(values: Metrics, key: str, form: str) -> list[str]:
    value, low, high = (values[name] for name in (key, f"{key}_low", f"{key}_high"))
    return ["none" if value is None else f"{value:{form}}", "none" if low is None else f"{low:{form}} to {high:{form}}"]


def _show(table: list[list[str]]) -> None:
    widths = [max(len(row[column]) for row in table if column < len(row)) for column in range(len(table[0]))]
    log.info("\n".join(["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]))
