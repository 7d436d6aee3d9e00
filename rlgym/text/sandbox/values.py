"""Writes Python's data as JSON, and reads it back. Unlike with pickle, what is read can run no code of its writer's."""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

_SCALARS = {type(None), bool, int, float, str}
_SEQUENCES = {"builtins.list", "builtins.bytearray", "collections.deque", "array.array"}
_MAPPINGS = {"builtins.dict", "collections.OrderedDict", "collections.Counter", "collections.defaultdict"}
_ARRAY = "numpy.ndarray"
MUTABLE = _SEQUENCES | _MAPPINGS | {"builtins.set", _ARRAY}
_REDUCED = {"builtins.range", "builtins.slice", "decimal.Decimal", "fractions.Fraction", "pathlib.PosixPath"}
_REDUCED |= {f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta", "timezone")}
_OF_ITEMS = {"builtins.tuple", "builtins.frozenset", "builtins.bytes"}
_IMMUTABLE = _REDUCED | _OF_ITEMS | {"builtins.complex"}
DATA = MUTABLE | _IMMUTABLE | {f"builtins.{name}" for name in ("bool", "int", "float", "str")}
"""The classes whose instances are copied."""
_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_REDUCED, lambda value: value.__reduce__()[1]),
    **dict.fromkeys(_OF_ITEMS, list),
    "builtins.complex": lambda value: (value.real, value.imag),
    "collections.deque": lambda value: ((), value.maxlen),
    "collections.defaultdict": lambda value: (value.default_factory,),
    "array.array": lambda value: (value.typecode,),
    _ARRAY: lambda value: (value.shape, value.dtype.descr if value.dtype.names else value.dtype.str),
}
"""What a class makes a value from, or for a mutable value, an empty one like it."""


def class_name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def data_class(name: str) -> Any:
    if name not in DATA:
        raise ValueError(f"{name} is not data")
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(module), attribute)


class Codec:
    """Encodes one call's arguments and result. A container that occurs twice in those stays one container.

    What is not data goes to `write_other`, and comes back through `read_other`.
    """

    def __init__(self, write_other: Callable[["Codec", Any], list[Any]], read_other: Callable[..., Any]) -> None:
        self._write_other, self._read_other = write_other, read_other
        self._containers: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._as_read: list[tuple[Any, list[Any]]] = []

    def write_all(self, values: Any) -> list[Any]:
        return [value if type(value) in _SCALARS else self._write(value) for value in values]

    def read_all(self, nodes: list[Any]) -> list[Any]:
        return [self._read(*node) if type(node) is list else node for node in nodes]

    def write_changes(self) -> list[Any]:
        """The new content of each container that was read here, and has been changed in place since."""
        changes = []
        for container, before in self._as_read:
            now = _content(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                changes.append([self._numbers[id(container)], self.write_all(now)])
        return changes

    def read_changes(self, changes: list[Any]) -> None:
        for number, content in changes:
            _fill(self._containers[number], self.read_all(content))

    def _write(self, value: Any) -> list[Any]:
        name = class_name(type(value))
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if name in MUTABLE:
            arguments = self.write_all(_ARGUMENTS[name](value)) if name in _ARGUMENTS else []
            self._number(value)
            return ["container", name, arguments, self.write_all(_content(value))]
        if name in _IMMUTABLE:
            return ["value", name, self.write_all(_ARGUMENTS[name](value))]
        if issubclass(type(value), getattr(sys.modules.get("numpy"), "generic", ())):
            return ["number", value.dtype.str, *self.write_all([value.item()])]
        return ["other", *self._write_other(self, value)]

    def _read(self, form: str, *parts: Any) -> Any:
        if form == "again":
            return self._containers[parts[0]]
        if form == "other":
            return self._read_other(self, *parts)
        if form == "number":
            return importlib.import_module("numpy").array(self.read_all([parts[1]])[0], parts[0])[()]
        arguments = self.read_all(parts[1])
        make = importlib.import_module("numpy").zeros if parts[0] == _ARRAY else data_class(parts[0])
        value = make(arguments) if parts[0] in _OF_ITEMS else make(*arguments)
        if form == "container":
            self._number(value)
            _fill(value, self.read_all(parts[2]))
            self._as_read.append((value, _content(value)))
        return value

    def _number(self, container: Any) -> None:
        self._numbers[id(container)] = len(self._containers)
        self._containers.append(container)


def _content(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return container.ravel().tolist() if class_name(type(container)) == _ARRAY else list(container)


def _fill(container: Any, content: list[Any]) -> None:
    name = class_name(type(container))
    if name == _ARRAY:
        for index, item in enumerate(content):
            container.flat[index] = item
    elif name == "array.array":
        container[:] = type(container)(container.typecode, content)
    else:
        container.clear()
        if name in _MAPPINGS:
            container.update(dict(zip(content[::2], content[1::2], strict=True)))
        else:
            (container.extend if name in _SEQUENCES else container.update)(content)
