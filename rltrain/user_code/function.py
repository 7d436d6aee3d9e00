"""A user's advantage, loss or filter: it gets its arguments by name, and has a deadline."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from rlgym import names
from rltrain.errors import InputError, RunStoppedError, is_out_of_memory, suggest
from rltrain.user_code import deadlines
from rltrain.user_code.errors import locate, user_code_errors


class RaisedError(Exception):
    """The function raised. The message says what, and where in the user's file."""


class UserFunction:
    """Making one refuses a function that could not be called. `**kwargs` receives all that is offered."""

    def __init__(self, key: str, name: str, offered: Collection[str], timeout_s: float) -> None:
        """`key` is the setting that holds `name`."""
        self._key, self._timeout_s = key, timeout_s
        with user_code_errors(key):
            self._function = function = names.load(name)
            if not callable(function) or inspect.isclass(function) or _is_deferred(function):
                raise InputError(f"{key}: {name} should be a plain function.")
            # A torch module takes anything, and hands it to its `forward`.
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        by_name = f"Arguments go by name: {', '.join(offered)}."
        for unknown in (p.name for p in named if p.name not in offered and p.default is p.empty):
            raise InputError(f'{key}: nothing supplies its argument "{unknown}".{suggest(unknown, offered)} {by_name}')
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not takes_all and len(named) < len(parameters):
            raise InputError(f"{key}: nothing supplies its *args. {by_name}")
        self.takes = [name for name in offered if takes_all or any(p.name == name for p in named)]
        self._leading = {p.name: p.default for p in named if p.kind is p.POSITIONAL_ONLY}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """`values` has at least those that it `takes`."""
        given = {name: values[name] for name in self.takes}
        leading = [given.pop(name, default) for name, default in self._leading.items()]
        try:
            return deadlines.call(partial(_guarded, partial(self._function, *leading, **given)), self._timeout_s)
        except deadlines.OverdueError as error:
            cause = locate(error).partition(": ")[2]
            raise RunStoppedError(f"{self._key}: {cause}. If it needs longer, raise algorithm.timeout_s.") from None


def _guarded(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        raise RaisedError(locate(error)) from error


def _is_deferred(function: Callable[..., Any]) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(test(function) for test in tests)
