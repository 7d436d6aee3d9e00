"""Finds the stages of training that led to some weights, from the folders of their runs and of their bases."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.config.adapter import INITIAL_ADAPTER
from rltrain.config.keys import flatten, within
from rltrain.config.load import AnyConfig
from rltrain.config.stored import read_stored
from rltrain.errors import InputError
from rltrain.runs.checkpoints import DamagedError, read_manifest
from rltrain.runs.folder import RunFolder
from rltrain.runs.model_card.public import file_name
from rltrain.runs.model_card.results import measured
from rltrain.runs.model_card.shown import stage_of, with_versions
from rltrain.runs.model_card.stage import Record, Stage
from rltrain.runs.provenance import cached_revision, package_versions

Settings = Mapping[str, Any]
Seen = frozenset[Path]
"""The folders on the way here. Renamed runs can name each other in a circle."""


def of_run(run: RunFolder, config: AnyConfig, step: int) -> list[Stage]:
    return _of_step(config.model_dump(mode="json"), step, run.checkpoints.path_for(step), run)


def of_checkpoint(path: Path, base: str | None = None, seen: Seen = frozenset()) -> list[Stage]:
    """Of a run's, a copy of one, or a session's. `base` is where its `model.path` has moved to."""
    if record := Record.read(path / "policy"):
        return record.stages
    run = RunFolder(path.parent.parent)
    is_in_run = path.parent == run.checkpoints.folder and run.record.exists()
    step, settings = read_manifest(path).step, read_stored(path / "config.yaml")
    return _of_step(settings, step, path, run if is_in_run else None, base, seen)


def of_export(name: str, seen: Seen = frozenset()) -> list[Stage]:
    """Of a model or an adapter. Empty unless it is a folder that rltrain wrote."""
    if not os.path.isdir(name) or (folder := Path(name).resolve()) in seen:
        return []
    if record := Record.read(folder):
        return record.stages
    run = RunFolder(folder.parent)
    with suppress(InputError, KeyError):  # It may be of a run from before there were cards.
        if folder.name == "model" and (step := run.finished_at) is not None:
            return _of_step(read_stored(run.config), step, None, run, None, seen | {folder})
    return []


def of_adapter(folder: str, base: str, seen: Seen = frozenset()) -> list[Stage]:
    if stages := of_export(folder, seen):
        return stages
    return [*of_export(base, seen), stage_of("unknown", {"model.path": base, "model.lora.init": folder}, {})]


class SessionHistory:
    """What a session's weights have been through."""

    def __init__(self, config: AnyConfig) -> None:
        self._config, self._forked_at = config, 0
        self._earlier: list[Stage] | None = None

    def load(self, checkpoint: Path, step: int) -> None:
        """Now, since a later save may replace it. A save by the same settings is of the same stage."""
        self._earlier, self._forked_at = _of_origin(checkpoint, frozenset()) or None, step
        if self._earlier and self._earlier[-1].kind == "session" and self._earlier[-1].settings == self._own().settings:
            self._forked_at = self._earlier.pop().forked_at

    def stages(self, step: int) -> list[Stage]:
        if self._earlier is None:
            self._earlier = _before(self._config.model_dump(), None, None, frozenset())
        return [*self._earlier, self._own().model_copy(update={"step": step, "forked_at": self._forked_at})]

    def _own(self) -> Stage:
        settings = self._config.model_dump(mode="json")
        base = settings["model"]["path"]
        revisions = {base: revision} if not os.path.exists(base) and (revision := cached_revision(base)) else {}
        return with_versions(stage_of("session", settings, revisions), package_versions())


def _of_step(
    settings: Settings,
    step: int,
    checkpoint: Path | None,
    run: RunFolder | None,
    base: str | None = None,
    seen: Seen = frozenset(),
) -> list[Stage]:
    record, origin = run.read_record() if run else {}, flatten(settings).get("run.resume")
    with suppress(InputError):  # Once a fork has been resumed, only this file still names its origin.
        origin = flatten(read_stored(run.config)).get("run.resume") if run else origin
    own = stage_of(settings["kind"], settings, record.get("provenance", {}))
    own, earlier = with_versions(own, record.get("packages", {})), []
    own.step = step
    if origin not in (None, "auto", "never"):
        earlier, named = _of_origin(Path(origin), seen), re.search(r"step_(\d+)$", origin)
        own.forked_at = earlier[-1].step if earlier else int(named[1]) if named else 0
    if run:
        rows = [{k: v for k, v in row.items() if v is not None} for row in run.metrics.read() if row["step"] <= step]
        sets = [one["name"] for one in own.each("eval.datasets") if not one.get("engine_group")]
        own.results = list(measured(run, rows, sets, replays=bool(own.get("rollout.load"))))
        own.env_steps = next((int(row["env_steps"]) for row in reversed(rows) if "env_steps" in row), None)
    for change in record.get("changes", []):
        is_source = change["what"] in record.get("provenance", {})
        if change["step"] < step and (is_source or _decides_scores(change["what"])):
            own.changed[file_name(change["what"])] = change["step"]
    return [*(earlier or _before(settings, checkpoint, base, seen)), own]


def _decides_scores(key: str) -> bool:
    return (within(key, "eval") and key != "eval.every") or key.startswith("reward.on_")


def _of_origin(checkpoint: Path, seen: Seen) -> list[Stage]:
    """Empty if that checkpoint is gone."""
    with suppress(DamagedError, InputError, KeyError):
        if checkpoint.resolve() not in seen:
            return of_checkpoint(checkpoint, None, seen | {checkpoint.resolve()})
    return []


def _before(settings: Settings, checkpoint: Path | None, base: str | None, seen: Seen) -> list[Stage]:
    """The stages of the model, or the adapter, that the settings start from."""
    named = flatten(settings)
    if not (base := base or named.get("model.path")):
        return []
    if not (adapter := named.get("model.lora.init")):
        return of_export(base, seen)
    # The checkpoint has a copy of that adapter as the run found it.
    copied = Record.read(checkpoint / "policy" / INITIAL_ADAPTER) if checkpoint else None
    return copied.stages if copied else of_adapter(adapter, base, seen)
