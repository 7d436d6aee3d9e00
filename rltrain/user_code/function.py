"""A user's advantage, loss, filter or callback: it gets its arguments by name, and has a deadline."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property, partial
from itertools import filterfalse
from typing import Any

from rlgym import names, pinning
from rltrain.errors import InputError, RunStoppedError, is_out_of_memory, suggest
from rltrain.user_code import deadlines, pickling
from rltrain.user_code.errors import locate, user_code_errors, user_frames
from rltrain.user_code.objects import PythonObject, name_of
from rltrain.user_code.state import changed_variables

log = logging.getLogger(__name__)


class RaisedError(Exception):
    """The function raised. The message says what, and where in the user's code."""


class Parameters:
    """A function's parameters, for calling it with arguments by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.required = [name for name, p in self.named.items() if p.default is p.empty]
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.has_star_args = any(p.kind is p.VAR_POSITIONAL for p in parameters)

    def accepts(self, name: str) -> bool:
        return self.takes_all or name in self.named

    def check_args(self, key: str, args: Collection[str]) -> None:
        """Refuses an entry of the setting `key` that would not reach the function."""
        for name in filterfalse(self.accepts, args):
            raise InputError(f"{key}.{name}: the function has no such argument.{suggest(name, self.named)}")

    def check_supplied(self, key: str, offered: Collection[str]) -> None:
        for name in (name for name in self.required if name not in offered):
            by_name = f"Arguments go by name: {', '.join(offered)}."
            raise InputError(f'{key}: nothing supplies its argument "{name}".{suggest(name, offered)} {by_name}')

    def bind(self, function: Callable[..., Any], offered: Mapping[str, Any]) -> Callable[[], Any]:
        given = {name: value for name, value in offered.items() if self.accepts(name)}
        leading = [given.pop(name, p.default) for name, p in self.named.items() if p.kind is p.POSITIONAL_ONLY]
        return partial(function, *leading, **given)


class UserFunction:
    """A function of the user's, by name or as the object. Making one refuses a function that could not be called.

    Its pickle holds all that another process needs to call it, so a worker serves each caller's own function.
    """

    def __init__(
        self, key: str, target: str | Callable[..., Any], offered: Collection[str], timeout_s: float | None
    ) -> None:
        """`key` is the setting that holds `target`. `**kwargs` receives all that is `offered`."""
        self._key, self._timeout_s = key, timeout_s
        self._name = target if isinstance(target, str) and not isinstance(target, names.NamedObject) else None
        self._pickled: bytes | None = None
        self.parameters = parameters_of(key, target, offered)
        self._function = names.load(target) if isinstance(target, str) else target
        self._files = pinning.read_sources([self._name] if self._name else []) | pinning.sources
        self.parameters.check_supplied(key, offered)
        self.takes = list(filter(self.parameters.accepts, offered))

    @cached_property
    def _function(self) -> Any:
        """In the process that it was sent to."""
        pinning.hold(pinning.sources | self._files)
        with user_code_errors(self._key):
            return pickling.loads(self._pickled) if self._pickled else names.load(str(self._name))

    @cached_property
    def parameters(self) -> Parameters:
        return parameters_of(self._key, self._function, self.takes)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_function", "parameters")}
        if self._name:
            return state
        try:
            named = PythonObject.for_workers(self._function)
        except ValueError as error:
            raise InputError(f"{self._key}: {error}.") from None
        if changed := changed_variables(named, is_shared=True):
            _warn_once(
                f"{self._key} changes {', '.join(changed[:3])}, but the workers get a new copy of it for each call, "
                'so the change is lost. Let it return what it measures, or take the argument "step".'
            )
        return state | {"_pickled": named.pickled}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """`values` has at least those that it `takes`."""
        work = partial(_guarded, self.parameters.bind(self._function, {name: values[name] for name in self.takes}))
        try:
            return work() if self._timeout_s is None else deadlines.call(work, self._timeout_s)
        except deadlines.OverdueError as error:
            raise RunStoppedError(
                f"{self._key}: {error}{user_frames(error)}. If it needs longer, raise algorithm.timeout_s."
            ) from None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def parameters_of(key: str, target: str | Callable[..., Any], offered: Collection[str]) -> Parameters:
    """Refuses what could not be called with names alone."""
    with user_code_errors(key):
        function = names.load(target) if isinstance(target, str) else target
        if not callable(function) or inspect.isclass(function) or _is_deferred(function):
            name = target if type(target) is str else name_of(function)
            raise InputError(f"{key}: {name} should be a plain function.")
        # A torch module takes anything, and hands it to its `forward`.
        parameters = Parameters(getattr(function, "forward", function))
    if parameters.has_star_args and not parameters.takes_all:
        raise InputError(f"{key}: nothing supplies its *args. Arguments go by name: {', '.join(offered)}.")
    return parameters


def _guarded(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        raise RaisedError(locate(error)) from error


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, _called_by(function)))


def _called_by(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Itself and, for a callable instance, its `__call__`."""
    return _called_by(function.func) if isinstance(function, partial) else [function, type(function).__call__]


def _is_deferred(function: Callable[..., Any]) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(test(called) for test in tests for called in _called_by(function))
