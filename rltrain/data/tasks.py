"""Finds the prompt and the answer in each row."""

import json
import math
from collections.abc import Sequence
from typing import Any

from rlgym import Task
from rlgym.text.env import Message
from rltrain.data.rows import Row
from rltrain.errors import InputError, suggest

_PROMPT_KEYS = ("prompt", "messages", "question", "problem")
_ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth")
_ABSENT = object()

_VERL_SOURCES = {"openai/gsm8k": "gsm8k", "lighteval/MATH": "math", "DigitalLearningGmbH/MATH-lighteval": "math"}


def to_tasks(rows: Sequence[Row], prompt_key: str | None, answer_key: str | None) -> list[Task]:
    """The rows share one layout, which the first one shows. They need not have answers, unless `answer_key` is set."""
    prompt_key = _find_column(rows[0], "data.prompt_key", prompt_key, _PROMPT_KEYS)
    if prompt_key is None:
        raise InputError(f"{rows[0].place}: no prompt among the columns {_columns(rows[0])}. Set data.prompt_key.")
    answer_key = _find_column(rows[0], "data.answer_key", answer_key, _ANSWER_KEYS)
    return [
        Task(
            _messages(row, prompt_key),
            _cell(row, answer_key, "data.answer_key") if answer_key else None,
            row.values,
        )
        for row in rows
    ]


def env_named_by(rows: Sequence[Row]) -> str | None:
    """The environment that the `data_source` column of verl's layout stands for."""
    named = {_VERL_SOURCES.get(str(row.values.get("data_source"))) for row in rows}
    return named.pop() if len(named) == 1 else None


def _columns(row: Row) -> str:
    return ", ".join(f'"{name}"' for name in row.values)


def _lookup(values: Any, key: str) -> Any:
    if key in values:
        return values[key]
    for part in key.split("."):
        values = values.get(part, _ABSENT) if isinstance(values, dict) else _ABSENT
    return values


def _find_column(row: Row, setting: str, given: str | None, usual: Sequence[str]) -> str | None:
    if given is None:
        by_lower_case = {str(name).lower(): name for name in row.values}
        candidates = (key if key in row.values else by_lower_case.get(key, key) for key in usual)
        return next((key for key in candidates if _lookup(row.values, key) is not _ABSENT), None)
    if _lookup(row.values, given) is _ABSENT:
        hint = suggest(given, row.values)
        raise InputError(f'{row.place}: {setting} is "{given}", but the columns are {_columns(row)}.{hint}')
    return given


def _cell(row: Row, key: str, setting: str) -> Any:
    value = _lookup(row.values, key)
    blank = (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and math.isnan(value))
    if value is _ABSENT or value is None or blank:
        raise InputError(f'{row.place}: column "{key}" is empty. Fill it in, or set {setting}.')
    return value


def _messages(row: Row, key: str) -> list[Message]:
    value = _cell(row, key, "data.prompt_key")
    if isinstance(value, str):
        value = _encoded_messages(value) or [{"role": "user", "content": value}]
    if not _is_chat(value):
        raise InputError(
            f'{row.place}: column "{key}" should be text, or a list of messages with a "role" and a text "content", '
            f"not {value!r:.80}."
        )
    if value[-1]["role"] == "assistant":
        raise InputError(
            f'{row.place}: column "{key}" ends with an assistant message. Remove it: the policy writes it.'
        )
    # Parquet gives every message the keys of all the others, as nulls, which a template would take for content.
    return [{name: item for name, item in message.items() if item is not None} for message in value]


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(
            isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in value
        )
    )


def _encoded_messages(text: str) -> Any:
    """A CSV cell can hold messages only as JSON."""
    try:
        value = json.loads(text) if text.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        return None
    return value if _is_chat(value) else None
