"""Calls a user's reward function with the arguments that it names, and reads what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rlgym import Task
from rltrain.errors import InputError, suggest

_OFFERED: dict[str, Callable[[str, Task], Any]] = {
    "response": lambda response, task: response,
    "answer": lambda response, task: task.answer,
    "prompt": lambda response, task: task.row.get("prompt", task.messages[-1]["content"]),
    "messages": lambda response, task: task.messages,
    "row": lambda response, task: task.row,
    # verl's names.
    "solution_str": lambda response, task: response,
    "ground_truth": lambda response, task: task.answer,
    "data_source": lambda response, task: task.row.get("data_source"),
    "extra_info": lambda response, task: task.row.get("extra_info") or {},
}


class RewardFunction:
    """Arguments go by name: those above, the row's columns, and `reward.args`. `**kwargs` receives them all."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self._function, self._args = function, args
        self._loop = asyncio.Runner()  # One for all calls: an HTTP client or a semaphore binds to the first it meets.
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    def check(self, columns: Collection[str], has_answers: bool) -> None:
        for name in self._args:
            if name not in self._named and not self._takes_all:
                raise InputError(f"reward.args.{name}: the function has no such argument.{suggest(name, self._named)}")
        known = [*_OFFERED, *sorted(set(columns) - set(_OFFERED)), *self._args]
        for name in (name for name, parameter in self._named.items() if parameter.default is parameter.empty):
            if name not in known:
                raise InputError(
                    f'reward.function: nothing supplies its argument "{name}".{suggest(name, known)} '
                    f"Arguments go by name: {', '.join(known)}."
                )
            if name in ("answer", "ground_truth") and not has_answers and "solution_str" not in self._named:
                raise InputError(f'reward.function takes "{name}", but the data has no answers. Set data.answer_key.')

    def __call__(self, response: str, task: Task) -> Any:
        given = {**task.row, **{name: get(response, task) for name, get in _OFFERED.items()}, **self._args}
        leading = [given.pop(name, p.default) for name, p in self._named.items() if p.kind is p.POSITIONAL_ONLY]
        result = self._function(*leading, **{k: v for k, v in given.items() if self._takes_all or k in self._named})
        return self._loop.run(result) if inspect.iscoroutine(result) else result


def read_score(result: Any) -> tuple[float | None, dict[str, float]]:
    """The score, and the other numbers to log. Raises ValueError for anything that is not a score."""
    parts = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            raise ValueError(f'the reward returned a dict without "score": {result!r:.80}')
        numbers = {str(name): _number(value) for name, value in result.items() if name != "score"}
        parts, result = {name: value for name, value in numbers.items() if value is not None}, result["score"]
    if result is not None and _number(result) is None:
        raise ValueError(f"the reward returned {result!r:.80}, not a finite number, a dict with a score, or None")
    return _number(result), parts


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None
