"""Where in a row its right answer may be written, and which other rows' answers are wrong for it."""

import json
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from rlgym import Task
from rlgym.scoring.answers import marked_answer
from rlgym.scoring.equivalence import equivalent
from rlgym.scoring.numbers import as_text
from rltrain.data.columns import PROMPTS
from rltrain.data.prompts import Prompt

SOLUTIONS = ("solution", "canonical_solution", "code", "completion", "response", "chosen", "reference", "target")
"""The columns that usually hold a right response."""
_MOST_COLUMNS, _SHORT = 6, 40


@dataclass(frozen=True)
class AnswerSource:
    """A way to read a row's right answer."""

    read: Callable[[Task], str | None]
    name: str = "the reference answer"
    is_verbatim: bool = False
    """Whether it is a whole worked solution, which is tried only after less than that has earned nothing."""


def of_reference(task: Task) -> list[AnswerSource]:
    """The ways that differ for this row."""
    readers = [_final, _as_integer, _reworded, _whole, _first]
    by_text = {text: read for read in reversed(readers) if (text := read(task))}
    is_worked = _reworded(task) is not None
    return [
        AnswerSource(read, is_verbatim=is_worked and read is _whole) for read in readers if read in by_text.values()
    ]


def of_columns(task: Task, usual_only: bool) -> list[AnswerSource]:
    """For a reward that reads a column of its own, or whose reference answers are tests."""
    taken = {_whole(task), *(message["content"] for message in task.messages)}
    names = [name for name in task.row if name not in PROMPTS and _column(name, task) not in {None, *taken}]
    names = sorted((name for name in names if name in SOLUTIONS or not usual_only), key=lambda n: n not in SOLUTIONS)
    return [AnswerSource(partial(_column, name), f'the column "{name}"') for name in names[:_MOST_COLUMNS]]


def of_labels(words: Mapping[str, str]) -> AnswerSource:
    """For classes that the data numbers and the response names."""
    return AnswerSource(lambda task: words.get(str(task.answer)), "the reference answer's name")


def is_response(answer: Any) -> bool:
    """Whether a reference answer is something to say, and not tests or a description of what to check."""
    with suppress(ValueError, TypeError, RecursionError):
        answer = json.loads(answer)
    return _text(answer) is not None


def wrong_answers(row: Prompt, source: AnswerSource, pool: Sequence[Prompt]) -> list[str]:
    """Other rows' answers. The first two are not this row's in another spelling, as far as can be told."""
    right = source.read(row.task) or ""
    accepted = [right, *filter(None, map(_text, _items(row.task.answer)))]
    texts = list(dict.fromkeys(filter(None, (source.read(other.task) for other in pool))))
    random.Random(row.place.rpartition("/")[2]).shuffle(texts)
    differing = list(islice((text for text in texts if not any(_is_same(text, own) for own in accepted)), 2))
    if not differing:
        return [str(2 * abs(int(right)) + 7) if re.fullmatch(r"-?\d{1,30}", right) else "something else"]
    return [*differing, *(text for text in texts if text not in (*differing, *accepted) and differing[1:])]


def _is_same(text: str, other: str) -> bool:
    if text.casefold().split() == other.casefold().split():
        return True
    return max(len(text), len(other)) <= _SHORT and equivalent([text], [other])


def _text(value: Any) -> str | None:
    if not isinstance(value, str | int | float):
        return None
    text = as_text(value)
    return text if text.strip() and not re.search(r"(?m)^\s*assert\b", text) else None


def _items(answer: Any) -> Iterator[Any]:
    answer = answer.get("target") if isinstance(answer, dict) else answer
    yield from answer if isinstance(answer, list | tuple) else [answer]


def _first(task: Task) -> str | None:
    return _text(next(_items(task.answer), None))


def _whole(task: Task) -> str | None:
    answer = task.answer
    if isinstance(answer, dict):
        return json.dumps(answer, ensure_ascii=False, default=str)
    parts = list(map(_text, _items(answer)))
    return ", ".join(map(str, parts)) if parts and all(parts) else None


def _final(task: Task) -> str | None:
    """Of a worked solution. A reference answer may also have white space that a reward strips from the response."""
    text = _first(task) if not isinstance(task.answer, list | tuple) else None
    return text and ", ".join(marked_answer(text) or [text]).strip()


def _reworded(task: Task) -> str | None:
    """A worked solution without its first word."""
    text, final = _first(task), _final(task)
    if not (isinstance(task.answer, str) and text and final and marked_answer(text[-2 * _SHORT :])):
        return None
    rest = text.strip().partition(" ")[2]
    return rest if len(rest.split()) > len(final.split()) + 2 and marked_answer(rest) else None


def _as_integer(task: Task) -> str | None:
    """Without a float's point, or the commas between thousands."""
    text = _final(task)
    return text and re.sub(r"(?<=\d),(?=\d{3}\b)|\.0+$", "", text)


def _column(name: str, task: Task) -> str | None:
    value, prompt = task.row.get(name), task.row.get("prompt")
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    if name == "canonical_solution" and isinstance(value, str) and isinstance(prompt, str):
        return prompt + value  # HumanEval's is the function's body.
    return value if name in SOLUTIONS and isinstance(value, str) and value.strip() else _text(value)
