"""A run's folder as a report sees it. The run may be going on, or may have been killed."""

import json
import math
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rltrain.config.keys import flatten
from rltrain.config.secrets import adopt, hidden
from rltrain.config.stored import read_stored
from rltrain.errors import InputError, describe
from rltrain.redaction import redact
from rltrain.runs import warning_file
from rltrain.runs.folder import RunFolder

Json = dict[str, Any]
"""A part of the page's data, as its scripts read it."""
Row = dict[str, float]
"""A step's metrics, without the null ones."""


@dataclass(frozen=True)
class ReportedRun:
    """A run's settings, metrics and warnings, as read from its folder."""

    folder: RunFolder
    settings: dict[str, Any]
    """By dotted key, as stored but for secrets: a run opens whether or not its model, data and code are at hand."""
    rows: list[Row]
    nulls: Counter[str]
    """At how many steps each metric had no value."""
    warnings: list[warning_file.Entry]

    @classmethod
    def open(cls, path: Path) -> "ReportedRun":
        folder = RunFolder(path)
        try:
            _check(folder)
            settings = _settings(folder.config)
            stored = folder.metrics.read()
            rows = [_numbers(row) for row in stored]
            nulls = Counter(name for whole, row in zip(stored, rows, strict=True) for name in whole.keys() - row.keys())
            warnings = [entry._replace(message=redact(entry.message)) for entry in warning_file.read(path)]
            return cls(folder, settings, rows, nulls, warnings)
        except OSError as error:
            raise InputError(f"Cannot read the run in {path}. {describe(error)}") from None

    @property
    def is_control(self) -> bool:
        return self.settings.get("kind") == "control"

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    def row(self, step: int) -> Row:
        return next((row for row in self.rows if row["step"] == step), {})

    @cached_property
    def record(self) -> Json:
        """`run.json`. Empty where it is missing or damaged."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.folder.record.read_bytes()))
        return {}

    @cached_property
    def _rows_with_env_steps(self) -> list[Row]:
        return [row for row in self.rows if "env_steps" in row]

    def moment(self, step: int) -> str:
        """The end of a step, as this kind of run counts time. It reads well after "at" or "after"."""
        rows = self._rows_with_env_steps
        if ended := bisect_right(rows, step, key=lambda row: int(row["step"])):
            return f"{rows[ended - 1]['env_steps']:,.0f} environment steps"
        return f"step {step:,}"


def _check(folder: RunFolder) -> None:
    path = folder.path
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a run's folder, which holds config.yaml and metrics.jsonl.")
    if not folder.record.is_file() and not (folder.config.is_file() and folder.metrics.path.is_file()):
        inner = min((found.parent for found in path.glob("*/metrics.jsonl")), default=None)
        hint = f" Name the runs inside it, such as {inner}." if inner else ""
        raise InputError(f"{path} is not a run's folder: it lacks config.yaml or metrics.jsonl.{hint}")
    folder.check_version()
    if not folder.config.exists():
        raise InputError(f"{path} has no config.yaml yet: its run has not begun to train.")


def _settings(path: Path) -> dict[str, Any]:
    """Also teaches `redact` any secret that the file holds."""
    try:
        # All are searched as arguments are, since a judge's address may have a key in its query.
        return flatten(hidden(adopt({"args": read_stored(path)}))["args"])
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. A checkpoint's config.yaml can take its place.") from None


def _numbers(row: dict[str, Any]) -> Row:
    return {key: value for key, value in row.items() if value is not None and math.isfinite(value)}
