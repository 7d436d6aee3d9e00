"""Chooses the settings and versions that say how a stage trained, and not where or how fast."""

from collections.abc import Mapping
from typing import Any

from rltrain.config.identity import MAY_CHANGE
from rltrain.config.keys import flatten, within
from rltrain.config.load import KINDS
from rltrain.runs.model_card.public import PublicSettings
from rltrain.runs.model_card.stage import Stage

_ALL_KINDS = ("seed", "optim.lr", "optim.schedule")
_SAMPLING = ("rollout.prompts_per_step", "rollout.group_size", "rollout.max_new_tokens")
_MAIN = {
    "language": (
        *(f"algorithm.{name}" for name in ("advantage", "loss", "aggregation", "kl.coef")),
        *(*_SAMPLING, "rollout.temperature"),
    ),
    "sft": ("trainer.batch_size",),
    "dpo": ("trainer.batch_size", "algorithm.loss", "algorithm.beta"),
    "control": ("algorithm.name",),
}
"""These are shown even at their defaults."""
_SHOWN_THOUGH_MAY_CHANGE = ("eval", "data.epochs", "trainer.steps", "reward.on_truncated")
_NOT_SHOWN = ("kind", "data.test", "data.fill_last_batch")
_OF_A_SESSION = ("seed", "model", "chat", "optim")
"""Its loop chooses the rest, call by call."""
_TEMPLATE_ARGS = "chat.template_args"


def stage_of(kind: Any, settings: Mapping[str, Any], revisions: Mapping[str, str]) -> Stage:
    """With the main settings, and the others that differ from their defaults."""
    defaults = flatten(KINDS["control" if kind == "control" else "language"]().model_dump(mode="json"))
    given, public = flatten(settings), PublicSettings(revisions)
    main = {*_ALL_KINDS, *_MAIN.get(kind, ())} - set(_SAMPLING if given.get("rollout.load") else ())
    shown: dict[str, Any] = {}
    for key, value in given.items():
        is_idle = within(key, *MAY_CHANGE) and not within(key, *_SHOWN_THOUGH_MAY_CHANGE)
        if is_idle or within(key, *_NOT_SHOWN, _TEMPLATE_ARGS):
            continue
        if (kind != "session" or within(key, *_OF_A_SESSION)) and (key in main or value != defaults.get(key)):
            shown |= public.setting(key, value)
    if arguments := settings.get("chat", {}).get("template_args"):  # Whole, as the template takes them.
        shown |= public.setting(_TEMPLATE_ARGS, arguments)
    return Stage(kind=kind, settings=shown, hub=public.hub)


def with_versions(stage: Stage, versions: Mapping[str, str]) -> Stage:
    is_used = {
        "transformers": stage.kind != "control",
        "peft": stage.get("model.lora.rank"),
        "bitsandbytes": stage.get("model.quantization") == "nf4",
    }
    return stage.model_copy(update={"versions": {name: at for name, at in versions.items() if is_used.get(name, True)}})
