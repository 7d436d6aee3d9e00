"""Opens a SQLite database for reading only. As a script, runs one query; it imports little, to start quickly."""

import marshal
import sqlite3
import sys
import time

MAX_HEAP_BYTES = 256 * 2**20
MAX_RESULT_BYTES = 32 * 2**20

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_DESCRIBING = ("table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list")


def connect(uri: str, script: str | None) -> sqlite3.Connection:
    """The file at `uri`, or else the database that `script` builds in memory."""
    connection = sqlite3.connect(f"{uri}?mode=ro" if script is None else ":memory:", uri=True, isolation_level=None)
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    # Large sorts stay in memory, where the limit holds, and cannot fill a disk.
    connection.executescript(f"{script or ''}\n; PRAGMA query_only = ON; PRAGMA temp_store = MEMORY;")
    connection.set_authorizer(_authorize)
    return connection


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_FUNCTION:
        allowed = second not in ("load_extension", "fts3_tokenizer")
    elif action == sqlite3.SQLITE_PRAGMA:
        # Full-text tables ask for the last two.
        allowed = str(first).lower() in _DESCRIBING or (first in ("data_version", "page_size") and second is None)
    else:
        # SQLite 3.40 asks to update its catalogue when json_each and the like are first used. It writes nothing.
        allowed = action in _READING or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _run_query(uri: str, script: str | None, query: str, max_rows: int, timeout_s: float) -> object:
    """The columns and rows; None when the time is up; or what went wrong, as text."""
    # This limit is the whole process's, which is one reason for a process to each query. The other is that only a kill
    # stops SQLite inside one slow function.
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_BYTES}")
    try:
        connection = connect(uri, script)
        deadline = time.monotonic() + timeout_s
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        cursor = connection.execute(query)
        if cursor.description is None:
            return "Give one SELECT statement."
        rows, size = [], 0
        for _, row in zip(range(max_rows), cursor, strict=False):
            rows.append(row)
            size += sum(len(cell) + 8 if isinstance(cell, str | bytes) else 8 for cell in row)
            if size > MAX_RESULT_BYTES:
                return "The result is too large. Select less."
        return [column[0] for column in cursor.description], rows
    except MemoryError:
        return "The query needs too much memory."
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", None)
        if code == sqlite3.SQLITE_INTERRUPT:
            return None
        refused = code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY)
        return "The database is read-only. Give one SELECT statement." if refused else f"SQLite: {error}"


if __name__ == "__main__":
    sys.stdout.buffer.write(marshal.dumps(_run_query(*marshal.loads(sys.stdin.buffer.read()))))  # type: ignore[arg-type]
