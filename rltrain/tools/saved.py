"""Finds the weights that a name on the command line stands for, and the settings stored with them. Only reads."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rltrain.config.adapter import ADAPTER_CONFIG
from rltrain.config.keys import flatten, within
from rltrain.config.load import AnyConfig, load_config, merge_settings
from rltrain.config.stored import read_stored
from rltrain.errors import InputError
from rltrain.runs.checkpoints import DamagedError, open_checkpoint, read_manifest
from rltrain.runs.folder import RunFolder

Settings = dict[str, Any]


@dataclass(frozen=True)
class SavedModel:
    """Weights that a tool can read, with the settings of the run that made them."""

    name: str
    """A folder, or a model on the Hub."""
    form: Literal["checkpoint", "model", "adapter", "policy"]
    """A policy is a control run's, as exported."""
    settings: Settings
    """Of the run that it comes from, as far as they are known."""
    step: int | None = None

    @property
    def is_control(self) -> bool:
        return self.form == "policy" or self.settings.get("kind") == "control"

    def setting(self, key: str) -> Any:
        return flatten(self.settings).get(key)

    def trained_on(self, env_id: object) -> bool:
        """Whether that is the run's environment, wherever its file now is."""
        return Path(str(env_id)).name == Path(str(self.setting("env.id"))).name

    def verify(self) -> None:
        """Reads all of a checkpoint's files."""
        with _naming_damage(Path(self.name)):
            open_checkpoint(Path(self.name))

    def model_settings(self, base: str | None) -> Settings:
        """`model.path` and `model.lora` for these weights or, for a checkpoint, for the model that they go into."""
        if self.form == "checkpoint":
            # The adapter that the run began with may be gone. The export takes the checkpoint's copy.
            lora = {key: self.setting(f"model.lora.{key}") or None for key in ("rank", "alpha", "target_modules")}
            return {"path": base or self.setting("model.path"), "lora": lora}
        if not base:
            return {"path": self.name}
        if self.form != "adapter":
            raise InputError(f"model.path names the base of a checkpoint or an adapter, and {self.name} is neither.")
        return {"path": base, "lora": {"init": self.name}}


def find(name: str) -> SavedModel:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not os.path.exists(path):
        if not name or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1:
            raise InputError(f'"{name}" does not exist.')
        return SavedModel(name, "model", {})
    if not path.is_dir():
        raise InputError(f"{name} is a file. Name a model's folder, a run's, or RUN/checkpoints/step_N.")
    if os.path.exists(RunFolder(path).record):
        return _of_run(RunFolder(path))
    if path.parent.name == "checkpoints" or (path / "manifest.json").exists():
        return _checkpoint(path)
    run = RunFolder(path.parent)
    if path.name == "model" and run.record.exists():
        return _exported(path, read_stored(run.config), run.finished_at)
    return _exported(path, {}, None)


def _of_run(run: RunFolder) -> SavedModel:
    """Its latest weights. A finished run's whole model needs no export, and a checkpoint vouches best for its base."""
    model, steps = run.path / "model", run.checkpoints.steps()
    if run.finished_at is not None and model.is_dir() and not (steps and (model / ADAPTER_CONFIG).exists()):
        return _exported(model, read_stored(run.config), run.finished_at)
    if not steps:
        raise InputError(f"{run.path} holds no checkpoint yet.")
    return _checkpoint(run.checkpoints.path_for(steps[-1]), run.config)


def _checkpoint(path: Path, config: Path | None = None) -> SavedModel:
    with _naming_damage(path):
        manifest = read_manifest(path)
    if not any(name.startswith("policy/") for name in manifest.files):
        raise InputError(f"{path} holds no weights: its run only sampled.")
    settings, run = read_stored(config or path / "config.yaml"), RunFolder(path.parent.parent)
    if run.record.exists():
        settings = _with_template(settings, run.chat_template)
    return SavedModel(str(path), "checkpoint", settings, manifest.step)


def _with_template(settings: Settings, kept: Path) -> Settings:
    """The file that `chat.template` names may have been edited or deleted since the run read it."""
    if flatten(settings).get("chat.template") and kept.is_file():
        return merge_settings(settings, {"chat.template": str(kept)})
    return settings


def _exported(path: Path, settings: Settings, step: int | None) -> SavedModel:
    settings = _with_template(settings, path / "chat_template.jinja")
    if (path / "policy.json").exists():
        return SavedModel(str(path), "policy", settings or {"kind": "control"}, step)
    if (path / ADAPTER_CONFIG).exists():
        return SavedModel(str(path), "adapter", settings, step)
    if not (path / "config.json").exists():
        raise InputError(f"{path} is not a model, an adapter, a run or a checkpoint (RUN/checkpoints/step_N).")
    return SavedModel(str(path), "model", settings, step)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise InputError(f"{path} is not a complete checkpoint: {error}. Name another step.") from None


def select(settings: Mapping[str, Any], keep: Callable[[str], bool], prefix: str = "") -> Settings:
    """Those whose dotted key passes."""
    kept = {}
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            if inner := select(value, keep, f"{prefix}{name}."):
                kept[name] = inner
        elif keep(f"{prefix}{name}"):
            kept[name] = value
    return kept


def without(settings: Mapping[str, Any], *sections: str) -> Settings:
    return select(settings, lambda key: not within(key, *sections))


def load_without_data(settings: Settings, kind: str = "language") -> AnyConfig:
    """A language config for a command that trains nothing. The rules of a run would ask for its data."""
    config = load_config(merge_settings(settings, {"kind": kind, "data.train": "none"}))
    config.data.train = []
    return config
