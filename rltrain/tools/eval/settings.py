"""The config of `rltrain eval`: a run's stored settings, then a file's or a preset's, then those that are typed."""

from collections.abc import Sequence

from rltrain.config.keys import flatten, within
from rltrain.config.load import AnyConfig, Source, given_settings, load_config, merge_settings
from rltrain.errors import InputError
from rltrain.tools.saved import SavedModel, Settings, load_without_data, select, without

_TRAINING = {
    "": "algorithm buffer critic distill optim trainer check run log",
    "model.": "lora flash_attn gradient_checkpointing freeze_embeddings",
    "data.": "train subset split shuffle epochs fill_last_batch min_reward",
    "reward.": "length_penalty noise max_failure_rate patience",
    "rollout.": "prompts_per_step group_size temperature filter max_oversampling max_staleness routing_replay save "
    "only load top_k top_p",
    "cluster.": "share_devices",
    "eval.": "every",
}
_TRAINING_KEYS = [section + name for section, names in _TRAINING.items() for name in names.split()]
_CONTROL_KEYS = ("kind", "seed", "env", "eval.episodes", "eval.max_steps", "trainer.device")
_PLACE = ("cluster.address", "rollout.replicas", "rollout.transport")
"""Where a run took place, which says nothing about where its model is scored."""
_EXAMPLE = "data.test=test.jsonl"
_INSTEAD = {
    "data.train": f"Name what to score as {_EXAMPLE}.",
    **{f"rollout.{name}": f"Use eval.{name}." for name in ("temperature", "top_k", "top_p")},
    "rollout.group_size": "Give a set in eval.datasets its samples.",
    "model.lora.init": "Name the adapter in the model's place, and its base as model.path.",
    "run.dir": "Name a run in the model's place, and a file for the scores with --to.",
}


def eval_config(saved: SavedModel, source: Source, overrides: Sequence[str]) -> AnyConfig:
    """What only training reads is dropped, or refused if it was typed."""
    typed = given_settings(None, [override for override in overrides if not override.startswith("preset=")])
    reads = _control_reads if saved.is_control else _language_reads
    for key in flatten(typed):
        if not reads(key):
            raise InputError(f"{key} has no effect on an evaluation. {_INSTEAD.get(key, '')}".rstrip())
    stored, given = without(select(saved.settings, reads), *_PLACE), given_settings(source, overrides)
    kind = "control" if saved.is_control else stored.get("kind", "language")
    if ((given.get("kind") or kind) == "control") != saved.is_control:
        raise InputError(f"kind={given['kind']} does not fit {saved.name}, which is of kind={kind}.")
    if (env_id := flatten(given).get("env.id")) and not saved.trained_on(env_id):
        stored = without(stored, "env.args")
    if saved.is_control:
        return _control(stored, select(given, reads))
    settings = without(merge_settings(_without_copies(stored, saved), select(given, reads)), "model.path")
    settings = merge_settings(settings, {"model": saved.model_settings(flatten(typed).get("model.path"))})
    return _language(settings, "rollout.engine_groups" in flatten(typed))


def _control_reads(key: str) -> bool:
    return within(key, *_CONTROL_KEYS)


def _language_reads(key: str) -> bool:
    return key == "trainer.device" or not within(key, *_TRAINING_KEYS)


def _control(stored: Settings, given: Settings) -> AnyConfig:
    if flatten(stored).get("eval.episodes") == 0:
        stored = without(stored, "eval")
    settings = merge_settings(stored, given)
    if not flatten(settings).get("env.num_envs"):
        settings = merge_settings(settings, {"env.num_envs": 1})
    config = load_config({**settings, "kind": "control"})
    if config.kind == "control" and not config.eval.episodes:
        raise InputError("eval.episodes is 0, so there is nothing to score.")
    return config


def _without_copies(stored: Settings, saved: SavedModel) -> Settings:
    """In the run, a group's own copy of the policy received the trained weights, and a frozen group did not."""
    flat, untrained = flatten(stored), saved.setting("model.lora.init") or saved.setting("model.path")
    groups = [
        {**group, "model": (group["model"] or untrained) if group["frozen"] else None}
        for group in flat.get("rollout.engine_groups", [])
    ]
    return merge_settings(stored, {"rollout.engine_groups": groups})


def _language(settings: Settings, groups_are_typed: bool) -> AnyConfig:
    flat = flatten(settings)
    if not (sets := flat.get("eval.datasets")) and not flat.get("data.test"):
        if not flat.get("env.id"):
            raise InputError(f"There is nothing to score. Set {_EXAMPLE}, or an env.id with test tasks of its own.")
        settings = merge_settings(settings, {"eval.datasets": (sets := [{"name": "test"}])})
    if not groups_are_typed:  # Such as a teacher.
        asked = [one.get("engine_group") for one in _entries(sets)]
        groups = _entries(flat.get("rollout.engine_groups"))
        kept = [group for group in groups if not group.get("frozen") or group.get("name") in asked]
        settings = merge_settings(settings, {"rollout.engine_groups": kept})
    if (kind := str(flat.get("kind") or "language")) == "language":
        return load_without_data(merge_settings(settings, {"rollout.only": True}))
    config = load_without_data(settings, kind)
    assert config.kind != "control"
    config.rollout.only = True  # After the rules, which are those of a run that trains.
    if kind == "dpo" and (unscored := [one.name for one in config.eval.datasets if one not in config.sampled_sets]):
        raise InputError(
            f"Nothing scores {unscored[0]}: DPO's held-out loss is against the model that its run began with, and is "
            "in that run's metrics.jsonl. Set env.id or reward.function."
        )
    return config


def _entries(value: object) -> list[Settings]:
    """Of a list that has not been checked yet."""
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
