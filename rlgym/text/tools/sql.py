"""Read-only SQL on SQLite, with limits on time, memory and rows."""

import functools
import marshal
import math
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

from rlgym.text.env import ToolError
from rlgym.text.tools import sql_reader

Rows = list[tuple[Any, ...]]

_START_S = 3.0
_MAX_CELL_CHARS = 200
# The time limit is by the clock, so queries wait for a core before it starts.
_CORES = threading.Semaphore(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


class Database:
    """A SQLite file, or a `.sql` script that builds a small database."""

    def __init__(self, path: Path) -> None:
        self._uri = path.as_uri()
        try:
            self._script = path.read_text(encoding="utf-8-sig") if path.suffix.lower() == ".sql" else None
            with closing(sql_reader.connect(self._uri, self._script)) as connection:
                found = connection.execute(
                    "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
                ).fetchall()
        except (sqlite3.Error, OSError, ValueError) as error:
            raise ValueError(f"{path} cannot be read as a SQLite database: {error}") from None
        if not found:
            raise ValueError(f"the database {path} has no tables")
        self.schema = "\n".join(f"{statement};" for (statement,) in found)

    def compile(self, query: str) -> None:
        """Raises sqlite3.Error for a query that could not start, and runs nothing."""
        with closing(sql_reader.connect(self._uri, self._script)) as connection:
            connection.execute(f"EXPLAIN {query}")

    def run(self, query: str, max_rows: int, timeout_s: float) -> tuple[list[str], Rows]:
        """The columns' names and the first rows, from a process of the query's own. Raises ToolError."""
        command = [sys.executable, "-I", "-S", sql_reader.__file__]
        request = marshal.dumps((self._uri, self._script, query, max_rows, timeout_s))
        try:
            with _CORES:
                done = subprocess.run(command, input=request, capture_output=True, timeout=timeout_s + _START_S)
        except subprocess.TimeoutExpired:
            result = None
        else:
            if done.returncode:
                raise ToolError(f"SQLite ended with status {done.returncode}.")
            result = marshal.loads(done.stdout)
        if result is None or isinstance(result, str):
            raise ToolError(result or f"The query took longer than {timeout_s:g} s.")
        columns, rows = result
        return columns, rows


def open_database(name: str | Path) -> Database:
    path = Path(os.path.expanduser(name)).absolute()
    if not path.is_file():
        raise ValueError(f"the database {name} is not a file")
    return _database(path, path.stat().st_mtime_ns)


@functools.cache
def _database(path: Path, modified: int) -> Database:
    return Database(path)


def check_limits(max_rows: int, timeout_s: float) -> None:
    if type(max_rows) is not int or max_rows < 1:
        raise ValueError(f"max_rows should be a whole number above 0, not {max_rows!r}")
    if type(timeout_s) not in (int, float) or not 0 < timeout_s < math.inf:
        raise ValueError(f"timeout_s should be a number above 0, not {timeout_s!r}")


class Sql:
    """The `sql` tool, for one database."""

    def __init__(self, database: str | Path, max_rows: int = 20, timeout_s: float = 5.0) -> None:
        check_limits(max_rows, timeout_s)
        self._database, self._max_rows, self._timeout_s = open_database(database), max_rows, timeout_s

    def sql(self, query: str) -> str:
        """Runs one SELECT on the SQLite database, and shows the first rows."""
        columns, rows = self._database.run(query, self._max_rows + 1, self._timeout_s)
        lines = [" | ".join(map(_cell, row)) for row in [columns, *rows[: self._max_rows]]]
        if len(rows) > self._max_rows:
            lines.append(f"(more than {self._max_rows} rows)")
        return "\n".join(lines if rows else [*lines, "(no rows)"])


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    text = "NULL" if value is None else str(value).replace("\n", "\\n")
    return text if len(text) <= _MAX_CELL_CHARS else f"{text[:_MAX_CELL_CHARS]}..."
