"""A hash of a Python object's code and values that is the same in every process, which its pickle is not."""

import dis
import hashlib
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rltrain.user_code import pickling

Path = tuple[str, ...]
"""The variables and attributes that lead to a part of an object."""

_SCALARS = (type(None), bool, int, float, complex, str)
_FEW_ITEMS = 256
_MAX_SECRET_CHARS = 4096
_BATCH_ROWS = 1024
_BOOKKEEPING = (
    *("__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__signature__"),
    *("__annotations__", "_abc_impl", "__pydantic_core_schema__", "__pydantic_validator__"),
    *("__pydantic_serializer__", "__pydantic_parent_namespace__"),
)
"""Attributes of a class that hold addresses or line numbers, or that appear when something first asks for them."""


class Fingerprint:
    """The hash of all that a pickle of an object would hold, with notes on what was met on the way.

    Where code stands in its file is left out, so moving a function, or running its cell again, changes nothing.
    """

    def __init__(self, value: object) -> None:
        self.functions: list[FunctionType] = []
        """Those that are sent with their code, since no worker could import them."""
        self.modules: set[str] = set()
        """Those that a worker imports for it."""
        self.texts: set[tuple[str, str]] = set()
        """Strings that could be secrets, each after the name that it goes by."""
        self.unpicklable: str | None = None
        """The first part that cannot be pickled, in words."""
        self._pickler = pickling.Pickler(io.BytesIO())
        self._seen: dict[int, tuple[object, str]] = {}
        self.digest = _hash(self._visit(value, ()))[:12]
        self._seen.clear()

    def _visit(self, value: Any, path: Path | None) -> str:
        """`path` is None inside a large container, which holds data and no settings."""
        if type(value) in _SCALARS:
            if path is not None and type(value) is str and len(value) < _MAX_SECRET_CHARS:
                self.texts.add((path[-1] if path else "", value))
            return repr(value)
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"  # Holding the value keeps its id from being used again.
            try:
                parts = self._parts(value, path)
            except Exception:
                self.unpicklable, parts = self.unpicklable or _describe(value, path), []
            self._seen[id(value)] = value, _hash(type(value).__qualname__, *parts)
        return self._seen[id(value)][1]

    def _parts(self, value: Any, path: Path | None) -> list[str]:
        if type(value) in (list, tuple, set, frozenset, dict):
            path = path if len(value) <= _FEW_ITEMS else None
            if type(value) is dict:
                return [self._visit(key, None) + self._visit(item, _into(path, key)) for key, item in value.items()]
            items = [self._visit(item, path) for item in value]
            return items if type(value) in (list, tuple) else sorted(items)
        if (content := _content(value)) is not None:
            return content
        if isinstance(value, ModuleType | FunctionType | type):
            path = _into(path, "")  # The strings in a function called `check_password` are not passwords.
        return [self._visit(part, path) for part in self._taken_apart(value)]

    def _taken_apart(self, value: Any) -> list[Any]:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, CodeType):
            self.modules.update(_names(value, "IMPORT_NAME"))
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_varnames
            return [value.co_name, value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, arguments]
        if isinstance(value, FunctionType | type):
            if value.__module__ == "builtins" or self._pickler.reducer_override(value) is NotImplemented:
                self.modules.add(value.__module__)
                return [value.__module__, value.__qualname__]
            return self._function(value) if isinstance(value, FunctionType) else _class(value)
        reduced = self._pickler.reduce(value)
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _function(self, function: FunctionType) -> list[Any]:
        self.functions.append(function)
        code, defaults = function.__code__, function.__defaults__ or ()
        by_name = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
        types = list(function.__annotations__.items())
        return [code, by_name, function.__kwdefaults__, captured_by(function), types, vars(function)]


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The variables that it uses from its closure and its module."""
    scope = function.__globals__
    used = _names(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    captured = {name: scope[name] for name in used if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            captured[name] = cell.cell_contents
    return captured


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner, *operations)


def _class(cls: type) -> list[Any]:
    attributes = {name: value for name, value in vars(cls).items() if name not in _BOOKKEEPING}
    return [cls.__qualname__, cls.__bases__, list(vars(cls).get("__annotations__", {}).items()), attributes]


def _content(value: Any) -> list[str] | None:
    """For the types whose pickle holds an address, a cache's file name or the layout of their memory."""
    if _is_a(value, "torch", "Tensor"):
        raw = value.detach().cpu().to_dense().contiguous().flatten().view(sys.modules["torch"].uint8).numpy()
        return [str(value.dtype), str(value.shape), hashlib.sha256(raw).hexdigest()]
    if _is_a(value, "datasets", "Dataset"):
        # Its own fingerprint is random after a `map` that it cannot hash.
        batches = value.with_format("arrow").iter(_BATCH_ROWS)
        view = Fingerprint([value.format["format_kwargs"], sorted(value.format["columns"] or ())]).digest
        return [view, *(_hash(repr(batch.to_pydict())) for batch in batches)]
    if _is_a(value, "transformers.generation.configuration_utils", "GenerationConfig"):
        return [value.to_json_string()]  # It also holds a `hash` of that text.
    if _is_a(value, "pandas", "DataFrame"):
        return [Fingerprint(value.to_dict("split")).digest]
    return None


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the library: until something has, there is no such object."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _describe(value: object, path: Path | None) -> str:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    variables = " > ".join(filter(None, path or ()))
    return f"it uses {variables}, which is a {kind}" if variables else f"it is or holds a {kind}"


def _into(path: Path | None, key: object) -> Path | None:
    return (*path, key) if path is not None and isinstance(key, str) else path


def _hash(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()
