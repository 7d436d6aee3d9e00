"""The settings that a run's folder holds, beside those of a command that would go on with it."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from rltrain.config import identity, secrets
from rltrain.config.keys import flatten, is_planned_off
from rltrain.config.load import KINDS, AnyConfig
from rltrain.config.objects import DATA_IS_NAMED, object_names
from rltrain.config.stored import read_stored
from rltrain.runs.provenance import Change
from rltrain.user_code.objects import without_fingerprints


@dataclass(frozen=True)
class StoredRun:
    """A run's settings as its folder has them."""

    config: AnyConfig
    chosen: set[str]
    """The keys that its user has set."""
    is_version_1: bool

    @staticmethod
    def read(path: Path, chosen: Collection[str] | None) -> "StoredRun":
        settings = secrets.resolve(read_stored(path))
        config = KINDS[settings["kind"]].model_validate(settings, context=DATA_IS_NAMED)
        if chosen is not None:
            return StoredRun(config, set(chosen), False)
        if config.kind == "language":
            # That format could only resume on a day that gave the same prompts, and wrote this file when it did.
            config.chat.date = datetime.fromtimestamp(path.stat().st_mtime).isoformat(timespec="seconds")
        return StoredRun(config, identity.chosen_in_version_1(config), True)

    def hand_down(self, config: AnyConfig) -> None:
        identity.inherit(config, self.config, self.chosen)

    def differences(self, config: AnyConfig) -> list[Change]:
        """Those that make `config` another run, or the same run with other code."""
        if config.kind != self.config.kind:
            return [Change("kind", self.config.kind, config.kind)]
        self.hand_down(config := config.model_copy(deep=True))
        return self._compare(identity.identity(self.config), identity.identity(config))

    def changes(self, config: AnyConfig) -> list[Change]:
        """Among the settings that may change."""
        changes = self._compare(identity.values_of(self.config), identity.values_of(config))
        # `read_stored` cannot tell an old default from a choice.
        changes = [one for one in changes if not (one.before is None and is_planned_off(one.what, one.after))]
        return [one for one in changes if one.what not in ("run.dir", "run.resume") and not is_edited_object(one)]

    def _compare(self, old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
        def form(value: Any) -> Any:
            # Version 1 stored arguments as JSON, in which a key is text and infinity is null.
            return to_json(value, inf_nan_mode="null" if self.is_version_1 else "strings")

        changes = (Change(key, old.get(key), new.get(key)) for key in old | new)
        return [
            change for change in changes if change.before != change.after and form(change.before) != form(change.after)
        ]


def is_edited_object(change: Change) -> bool:
    """Whether it is to an object of the same name. That counts as an edited file does, and other rows do not."""
    before, after = (without_fingerprints(to_json(value).decode()) for value in (change.before, change.after))
    return before == after and change.what != "data.train" and any(object_names(change.after))


def continue_order(config: AnyConfig, parent: Path) -> None:
    """A fork goes on through the data as its parent did, whichever setting gives its length."""
    if config.kind != "control" and config.data.fill_last_batch is None and parent.is_file():
        config.data.fill("fill_last_batch", flatten(read_stored(parent)).get("data.fill_last_batch"))
