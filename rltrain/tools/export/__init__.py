"""`rltrain export`: writes a checkpoint as a model, an adapter, a merged model or a control policy."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rltrain.config.adapter import base_of, base_quantization
from rltrain.config.keys import flatten, within
from rltrain.config.load import given_settings, load_config, merge_settings
from rltrain.errors import InputError
from rltrain.runs.model_card import history, write_card
from rltrain.tools.destination import Destination
from rltrain.tools.saved import SavedModel, Settings, find, load_without_data, select, without

_LANGUAGE = ("model.path", "model.trust_remote_code", "chat.template")
_CONTROL = ("env.id", "env.args", "data.train")
"""What may be given, since it may have moved."""


class Exported(NamedTuple):
    """What an export wrote."""

    path: Path
    form: str
    step: int | None


def export(source: str | Path, to: str | Path, merge: bool = False, overrides: Sequence[str] = ()) -> Exported:
    """Writes a run, a checkpoint or an adapter to the new folder `to`. `overrides` are key=value, for what moved."""
    saved, typed, destination = find(str(source)), given_settings(None, overrides), Destination(to)
    _check(saved, typed, merge)
    with destination.writing() as folder:
        form = write(saved, typed, folder, merge)
    return Exported(destination.path, form, saved.step)


def _check(saved: SavedModel, typed: Settings, merge: bool) -> None:
    is_copied = saved.form in ("model", "policy")
    if is_copied and saved.step is None:
        raise InputError(f"{saved.name} is not a run, a checkpoint or an adapter, so there is nothing to export.")
    allowed: tuple[str, ...] = () if is_copied else _CONTROL if saved.is_control else _LANGUAGE
    allowed += ("model.quantization",) * (merge and saved.form == "adapter")
    for key in flatten(without(typed, *allowed)):
        takes = f"It takes {', '.join(allowed)}." if allowed else f"It copies {saved.name}."
        raise InputError(f"{key} has no effect on this export. {takes}")
    if merge and not (saved.form == "adapter" or saved.setting("model.lora.rank")):
        raise InputError(f"--merge has no effect: {saved.name} has no adapter.")


def write(saved: SavedModel, typed: Settings, folder: Path, merge: bool = False) -> str:
    """Makes `folder`, and says what it holds. `typed` replaces stored settings."""
    if saved.form in ("model", "policy"):
        _copy(Path(saved.name), folder)
        return saved.form
    if saved.form == "checkpoint":
        saved.verify()
    if saved.is_control:
        config = load_config(merge_settings(without(saved.settings, "run", "log", "eval"), typed))
        assert config.kind == "control"
        from rltrain.launch.control import export_checkpoint  # Loads torch.

        export_checkpoint(config, Path(saved.name), folder)
        write_card(folder, history.of_checkpoint(Path(saved.name)))
        return "policy"
    # An adapter is left out of the settings, whose rules admit only those that can be trained further.
    base = flatten(typed).get("model.path")
    model: Settings = {"path": base or base_of(saved.name)} if saved.form == "adapter" else saved.model_settings(base)
    recorded = base_quantization(saved.name) if saved.form == "adapter" else saved.setting("model.quantization")
    model["quantization"] = flatten(typed).get("model.quantization") or recorded
    # The end of a turn may depend on the template's arguments.
    stored = select(saved.settings, lambda key: within(key, *_LANGUAGE, "chat.template_args"))
    config = load_without_data(merge_settings(merge_settings(stored, typed), {"model": model, "rollout.only": True}))
    assert config.kind == "language"
    if adapter := config.model.lora.init:
        raise InputError(f"model.path should name the base of {saved.name}, and {adapter} is an adapter.")
    from rltrain.tools.export.language import export_language  # Loads torch.

    export_language(saved, config.model, config.chat, folder, merge)
    return "merged model" if merge else "adapter" if saved.form == "adapter" or config.model.lora.rank else "model"


def _copy(source: Path, folder: Path) -> None:
    """shutil.copytree would go on after a failure, and lose its cause."""
    folder.mkdir()
    for path in source.iterdir():
        (_copy if path.is_dir() else shutil.copyfile)(path, folder / path.name)
