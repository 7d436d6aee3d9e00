"""Reads the `config.yaml` of a run or a checkpoint, whichever release wrote it."""

from functools import reduce
from pathlib import Path
from typing import Any

from rltrain.config import secrets, yaml_text
from rltrain.config.keys import PLANNED_SWITCHES, flatten
from rltrain.errors import InputError


def read_stored(path: Path) -> dict[str, Any]:
    """The settings, in today's keys. One that the file lacks gets the value at which it behaves as its run did."""
    settings = yaml_text.read(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold settings, such as `model: {{path: ...}}`.")
    if settings.get("kind") == "language" and "test" not in _section(settings, "data"):
        _upgrade_version_1(settings)
    _unset_old_defaults(settings)
    adopted: dict[str, Any] = secrets.adopt(settings)
    return adopted


def defaults_of_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """What a run of that format took for a key that its user left alone, where a new run takes something else."""
    values = flatten(settings)
    if values["kind"] != "language":
        return {"model.normalize_observations": False} if values["algorithm.name"] == "sac" else {}
    return {
        "reward.on_error": "drop",
        "reward.on_timeout": "drop",
        "optim.lr": 1e-5 if values["model.lora.rank"] else 1e-6,
        "data.epochs": 1,
        "data.fill_last_batch": values["data.fill_last_batch"],
        "chat.date": values["chat.date"],
        "model.lora.use_tokenizer": values["model.lora.use_tokenizer"],
    }


def _upgrade_version_1(settings: dict[str, Any]) -> None:
    data, steps = _section(settings, "data"), _section(settings, "trainer").get("steps")
    data["fill_last_batch"] = bool(steps)
    data["epochs"] = data.get("epochs") or (None if steps else 1)
    if (lora := _section(_section(settings, "model"), "lora")).get("init"):
        lora["use_tokenizer"] = False
    for term in _section(settings, "reward").get("terms") or ():
        judge = _section(term, "judge") if isinstance(term, dict) else {}
        if judge.get("api_key_env") == "OPENAI_API_KEY":  # This was the default, and sent OpenAI's key to any address.
            judge["api_key_env"] = None
        if secrets.has_key_in_query(address := str(judge.get("base_url"))):
            judge["base_url"] = address.partition("?")[0]


def _unset_old_defaults(settings: dict[str, Any]) -> None:
    """A run from before the memory plan has a value for each of its switches, where false was the default."""
    places = [(reduce(_section, path, settings), name) for *path, name in (k.split(".") for k in PLANNED_SWITCHES)]
    if all(isinstance(section.get(name), bool) for section, name in places):
        for section, name in places:
            section[name] = section[name] or None


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = settings.get(name)
    return section if isinstance(section, dict) else {}
