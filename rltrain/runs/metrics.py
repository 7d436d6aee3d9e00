"""`metrics.jsonl`: a flat object of numbers for each step."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.runs import atomic


class MetricsFile:
    """A run's `metrics.jsonl`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with suppress(ValueError):  # A kill can tear the last line.
                if _is_row(row := json.loads(line)):
                    rows.append(row)
        return rows

    def append(self, row: dict[str, Any]) -> None:
        """On disk before it returns, so no checkpoint is ever ahead of the metrics."""
        with atomic.naming(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())

    def amend(self, step: int, values: dict[str, Any]) -> None:
        rows = {row["step"]: row for row in self.read()}
        rows[step] = rows.get(step, {"step": step}) | values
        atomic.write_text(self.path, "".join(map(_line, rows.values())))

    def truncate(self, last_step: int) -> None:
        atomic.write_text(self.path, "".join(_line(row) for row in self.read() if row["step"] <= last_step))


def _is_row(row: Any) -> bool:
    numbers = isinstance(row, dict) and all(isinstance(value, int | float | None) for value in row.values())
    return numbers and isinstance(row.get("step"), int)


def _line(row: dict[str, Any]) -> str:
    finite = {key: value if value is None or math.isfinite(value) else None for key, value in row.items()}
    return json.dumps(finite) + "\n"
