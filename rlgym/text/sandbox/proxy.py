"""A stand-in for an object in another process, and the operations that it may ask for there.

The tests' side never shows the solution what a result is compared with. Against data, a solution's object counts as
the data that it extends, such as a named tuple's tuple. Any other equals no data, whatever its `__eq__` says.
"""

import copy
import numbers
import operator
import types
from collections.abc import Callable, Mapping, Set
from typing import Any

from rlgym.text.sandbox.values import DATA, class_name

_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "sub", "xor")
"""With subtraction, as in `abs(result - expected) < 1e-6`."""
_ARITHMETIC = ("add", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "lshift", "rshift")
_BUILT_IN = (len, iter, next, reversed, bool, str, repr, int, float, complex, abs, round, format, hash)
_OF_OPERATOR = ("getitem", "setitem", "delitem", "contains", "neg", "pos", "invert", "index", "iadd", "imul", "ior")
_FORWARDED: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _BUILT_IN},
    **{name: getattr(operator, name) for name in _OF_OPERATOR},
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "copy": copy.copy,
    "enter": lambda target: target.__enter__(),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
}


def data_base(value: Any) -> type | None:
    """The class of data that an object extends, or acts as."""
    bases = (kind for kind in type(value).__mro__ if class_name(kind) in DATA)
    acting = {Mapping: dict, Set: set, numbers.Integral: int, numbers.Real: float}
    return next(bases, None) or next((kind for role, kind in acting.items() if isinstance(value, role)), None)


def _as_data(value: Any) -> Any:
    kind: Any = data_base(value)
    if kind is type(value):
        return value
    if kind is str:
        return str.__str__(value)  # An enum's own would give its name.
    if class_name(kind) == "numpy.ndarray":
        return value.view(kind)
    return dict(value) if issubclass(kind, dict) else kind(value)


def _run(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **_FORWARDED,
    **{name: getattr(operator, f"__{name}__") for name in (*_COMPARING, *_ARITHMETIC)},
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "exit": lambda target, error: target.__exit__(error and type(error), error, None),
    "deepcopy": copy.deepcopy,
    "data": _as_data,
    "await": _run,
}


class Proxy:
    """An object of the other process. Each operation on it is a request to that process."""

    __slots__ = ("_ask", "_base", "_is_trusted")
    _ask: Callable[..., Any]
    _base: type | None
    _is_trusted: bool

    def __init__(self, ask: Callable[..., Any], base: type | None, is_trusted: bool) -> None:
        for name, value in (("_ask", ask), ("_base", base), ("_is_trusted", is_trusted)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` sees."""
        return self._base or Proxy

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ask("call", self, arguments, keywords)

    def __exit__(self, kind: object, error: object, traceback: object) -> Any:
        return self._ask("exit", self, error)

    def __deepcopy__(self, memo: object) -> Any:
        return self._ask("deepcopy", self)


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._ask(name, self, *arguments)


def _binary(name: str, is_reflected: bool) -> Callable[[Proxy, Any], Any]:
    def apply(self: Proxy, other: Any) -> Any:
        def ordered(mine: Any) -> tuple[Any, Any]:
            return (other, mine) if is_reflected else (mine, other)

        if self._is_trusted:
            return self._ask(name, *ordered(self))
        if type(other) is Proxy:
            if name in ("eq", "ne") and self._ask("eq", self, object()) is True:
                raise AssertionError("this equals anything")
            return self._ask(name, *ordered(self))
        is_data = self._base not in (None, types.GeneratorType)
        if is_data and (name in _COMPARING or self._base in (int, float, set, frozenset)):
            data = self._ask("data", self)
            return NotImplemented if type(data) is Proxy else OPERATIONS[name](*ordered(data))
        if name in _COMPARING:
            return NotImplemented
        result = self._ask(name, *ordered(self))
        return result if type(result) is Proxy or is_data else NotImplemented

    return apply


for _name in _FORWARDED:
    setattr(Proxy, f"__{_name}__", _forwarding(_name))
for _name in (*_COMPARING, *_ARITHMETIC):
    setattr(Proxy, f"__{_name}__", _binary(_name, is_reflected=False))
for _name in ("sub", "xor", *_ARITHMETIC):
    setattr(Proxy, f"__r{_name}__", _binary(_name, is_reflected=True))
