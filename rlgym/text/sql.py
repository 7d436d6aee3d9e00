"""Text to SQL, scored by what the query returns."""

import functools
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rlgym.scoring.reasoning import after_reasoning
from rlgym.text.env import Message, Task, TextEnv, ToolError, with_instruction
from rlgym.text.tools.sql import Database, Rows, Sql, check_limits, open_database

_MAX_GOLD_ROWS = 1_000_000
_FINAL = re.compile(r"```(?:sqlite|sql)?([^`].*?)```|<answer>((?:(?!```|<answer>).)*?)</answer>", re.I | re.S)
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/""", re.S)


class TextToSql(TextEnv):
    """Scores 1 when the last query returns the same rows as the answer's, and in the same order if that one sorts.

    `database` is every row's file, or a folder in which the column `database_key` names each row's.
    """

    def __init__(
        self, database: str | None = None, database_key: str | None = None, max_rows: int = 20, timeout_s: float = 5.0
    ) -> None:
        check_limits(max_rows, timeout_s)
        self.root = Path(os.path.expanduser(database or "."))
        if not self.root.exists():
            raise ValueError(f"the database {database} does not exist")
        if database_key and self.root.is_file():
            raise ValueError(f"database_key has no effect, since {database} is one file. Give a folder, or remove it")
        self.keys = [database_key] if database_key else ["db_id", "database"]
        self.max_rows, self.timeout_s = max_rows, timeout_s

    def prompt(self, task: Task) -> list[Message]:
        instruction = "You may try queries with the sql tool. End with your final query in a ```sql block."
        messages = with_instruction(task.messages, instruction, unless=["```sql", "<answer>"])
        if any("CREATE TABLE" in message["content"] for message in messages):
            return messages
        first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
        schema = open_database(self._path(task)).schema
        return [{**m, "content": f"{schema}\n\n{m['content']}"} if i == first else m for i, m in enumerate(messages)]

    def tools(self, task: Task) -> list[Sql]:
        return [Sql(self._path(task), self.max_rows, self.timeout_s)]

    def check(self, task: Task) -> None:
        if not isinstance(task.answer, str):
            raise ValueError(f"the answer should be a SQL query, not {task.answer!r:.40}. Set data.answer_key")
        try:
            open_database(self._path(task)).compile(task.answer)
        except sqlite3.Error as error:
            raise ValueError(f"the answer {task.answer!r:.60} is no query for {self._path(task)}: {error}") from None

    def score(self, response: str, task: Task) -> float:
        query = final_query(response)
        if query is None:
            return 0.0
        database = open_database(self._path(task))
        width, expected = _gold_rows(database, task.answer, self.timeout_s)
        try:
            columns, rows = database.run(query, len(expected) + 1, self.timeout_s)
        except ToolError:
            return 0.0
        rows = _rounded(rows)
        if (len(columns), len(rows)) != (width, len(expected)):
            return 0.0
        if rows == expected:
            return 1.0
        if (end := _end_of_order(task.answer)) is None:
            return float(Counter(rows) == Counter(expected))
        tie_breaks = ["".join(f", {column + 1} {way}" for column in range(width)) for way in ("ASC", "DESC")]
        queries = [f"{task.answer[:end]}\n{tie_break} {task.answer[end:]}" for tie_break in tie_breaks]
        rising, falling = (_gold_rows(database, query, self.timeout_s)[1] for query in queries)
        results = (expected, rising, falling)
        return float(all(Counter(rows[tie]) in [Counter(r[tie]) for r in results] for tie in _ties(rising, falling)))

    def _path(self, task: Task) -> Path:
        if self.root.is_file():
            return self.root
        name = next((str(task.row[key]) for key in self.keys if task.row.get(key) not in (None, "")), None)
        if name is None:
            raise ValueError(f'no database is named in "{self.keys[0]}". Set database or database_key in env.args')
        # The last is the layout of Spider and BIRD.
        for candidate in (name, f"{name}.sqlite", f"{name}.db", f"{name}.sql", f"{name}/{name}.sqlite"):
            if (self.root / candidate).is_file():
                return self.root / candidate
        raise ValueError(f'{self.root.absolute()} has no database "{name}". Set database in env.args to its folder')


def final_query(response: str) -> str | None:
    """What the last code block or `<answer>` holds, or else the response if it is a bare query. Thoughts are not."""
    response = after_reasoning(response)
    if found := _FINAL.findall(response):
        return "".join(found[-1]).strip()
    return response.strip() if re.match(r"\s*(select|with)\b", response, re.I) else None


@functools.lru_cache(maxsize=16)
def _gold_rows(database: Database, query: str, timeout_s: float) -> tuple[int, Rows]:
    """The number of columns, and the rows."""
    try:
        columns, rows = database.run(query, _MAX_GOLD_ROWS + 1, timeout_s)
    except ToolError as error:
        raise ValueError(f"the answer's own query failed: {error}") from None
    if len(rows) > _MAX_GOLD_ROWS:
        raise ValueError(f"the answer's own query returns more than {_MAX_GOLD_ROWS} rows")
    return len(columns), _rounded(rows)


def _rounded(rows: Rows) -> Rows:
    """A sum's last digits depend on the order of its terms."""
    return [
        tuple(float(f"{cell:.10g}") if isinstance(cell, float) and not cell.is_integer() else cell for cell in row)
        for row in rows
    ]


def _end_of_order(query: str) -> int | None:
    """Where the ORDER BY outside all brackets ends, if the query has one."""
    text, changes = _QUOTED_OR_COMMENT.sub(lambda found: " " * len(found[0]), query), 1
    while changes:
        text, changes = re.subn(r"\([^()]*\)", lambda found: " " * len(found[0]), text)
    clause = re.search(r"\border\s+by\b.*?(?=\blimit\b|;|\Z)", text, re.I | re.S)
    return clause.end() if clause else None


def _ties(rising: Rows, falling: Rows) -> Iterator[slice]:
    """The runs of rows that sort alike. Only at a run's end have both ways of breaking ties given the same rows."""
    start, surplus = 0, Counter[tuple[object, ...]]()
    for end, (a, b) in enumerate(zip(rising, falling, strict=True), 1):
        for row, change in ((a, 1), (b, -1)):
            surplus[row] += change
            if not surplus[row]:
                del surplus[row]
        if not surplus or end == len(rising):
            yield slice(start, end)
            start = end
