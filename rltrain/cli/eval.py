"""`rltrain eval`, and its table of scores."""

import logging
import os
import re
from collections.abc import Sequence

from rltrain.cli.arguments import Parser, import_from_here
from rltrain.config.keys import flatten
from rltrain.config.load import given_settings
from rltrain.errors import RunStoppedError
from rltrain.runs.display import logging_to_console
from rltrain.runs.health import limits_hit
from rltrain.runs.signals import unwinding_on_sigterm
from rltrain.tools.destination import Destination
from rltrain.tools.eval import Scores, evaluate
from rltrain.types import Metrics

log = logging.getLogger(__name__)


def eval(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain eval MODEL [CONFIG.yaml] [key=value ...] [--to FILE]")
    parser.add_argument("words", nargs="*", default=[])
    parser.add_argument("--to")
    given = parser.parse_intermixed_args(arguments)
    model, file, overrides = _sort_out(given.words, parser)
    destination = None if given.to is None else Destination(given.to)
    import_from_here()
    with logging_to_console(), unwinding_on_sigterm():
        scores = evaluate(model, file, overrides)
        _show(_language_table(scores) if scores.sets else _control_table(scores))
        for name, values in scores.sets.items():
            if values.get("truncated"):
                log.warning(f"{name}: {values['truncated']} responses were cut off at {limits_hit(values)}.")
        if destination:
            scores.write(destination)
            log.info(f"The scores are in {destination.path}")
    for name, values in scores.sets.items():
        if "reward" in values and values["reward"] is None:
            raise RunStoppedError(f"No response to {name} was scored: its reward failed, timed out or returned None.")


def _sort_out(words: list[str], parser: Parser) -> tuple[str, str | None, list[str]]:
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
            return adapter, file, [*overrides, f"model.path={path}"]
        names = [path]
    return names[0], file, overrides


def _language_table(scores: Scores) -> list[list[str]]:
    table = [["Set", "Metric", "Value", "95% interval", "Prompts", "Responses", "Unscored", "Tokens"]]
    for name, values in scores.sets.items():
        if "loss" in values:
            table.append([name, "loss", f"{values['loss']:.4f}"])
        if "reward" not in values:
            continue
        prompts = [response["row"] for response in scores.rows if response["dataset"] == name]
        counts = [len(set(prompts)), len(prompts), values["unscored"], f"{values['tokens']:.1f}"]
        table.append([name, "reward", *_estimate(values, "reward", ".3f"), *map(str, counts)])
        passes = [key for key in values if re.fullmatch(r"pass@\d+", key) and f"{key}_low" in values]
        table += [[name, key, *_estimate(values, key, ".3f")] for key in passes]
    return table if scores.rows else [row[:3] for row in table]


def _control_table(scores: Scores) -> list[list[str]]:
    values = {key.removeprefix("eval/"): value for key, value in scores.metrics.items()}
    details = [f"{values['return_std']:.3g}", str(scores.rows[-1]["episode"] + 1), f"{values['length']:.1f}"]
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
