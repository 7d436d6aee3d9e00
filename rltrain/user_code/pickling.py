"""Pickles a value with what it needs of the calling script or notebook, which another process cannot import."""

import ast
import dataclasses
import functools
import inspect
import io
import os
import pickle
import random
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rlgym.names import NamedObject
from rltrain import redaction
from rltrain.user_code import sources

_MAIN = "__main__"


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, which sends the globals that code reads. This also notes what else the other process needs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.named: set[str] = set()
        """The script's globals that are only named in text."""
        self.files: set[str] = set()
        """Those of the code that is sent."""
        self.folders: set[str] = set()
        """Those from which the user's modules are imported."""
        self._modules: set[object] = set()

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, str) and value.startswith(f"{_MAIN}:"):
            self.named.add(value.partition(":")[2])

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, NamedObject) and not value.is_data:
            # In this pickle and not in one of its own, so that two tools that share a dict still share it.
            return NamedObject, (str(value),), {"value": value.value}
        if place := _place_of_singleton(value):
            return getattr, place
        if isinstance(value, functools._lru_cache_wrapper) and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            return _code_in_file, (*self.dispatch_table[CodeType](value), value.co_filename)
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
        elif inspect.isfunction(value) or inspect.isclass(value):
            self._note_module(value.__module__)
            for annotation in _annotations(value) if value.__module__ == _MAIN else ():
                with suppress(SyntaxError):
                    self.named.update(compile(annotation, "<annotation>", "eval").co_names)
        return super().reducer_override(value)

    def reduce(self, value: Any) -> Any:
        """What it would pickle in the value's place."""
        if (reduced := self.reducer_override(value)) is not NotImplemented:
            return reduced
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(4)

    def _note_module(self, name: object) -> None:
        top = str(name).partition(".")[0]
        if top == _MAIN or top in self._modules:
            return
        self._modules.add(top)
        module = sys.modules.get(top)
        if module is None or not (file := getattr(module, "__file__", None)) or not sources.is_users(file):
            return
        if any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
            self.folders.add(str(Path(file).absolute().parents[hasattr(module, "__path__")]))
        else:  # It was loaded by its path, so no worker could import it by its name.
            cloudpickle.register_pickle_by_value(module)


def _place_of_singleton(value: object) -> tuple[object, str] | None:
    """A copy of `MISSING` would pass for a field's default, and a copy of a global generator would not be seeded."""
    places = [(dataclasses, "MISSING"), (os, "environ"), (random, "_inst")]
    places += [(numpy, "_rand")] if (numpy := sys.modules.get("numpy.random.mtrand")) else []
    return next((place for place in places if getattr(*place) is value), None)


def _is_importable(function: Any) -> bool:
    module = function.__module__
    return module != _MAIN and module in sys.modules and "<locals>" not in function.__qualname__


def _code_in_file(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str) -> CodeType:
    """cloudpickle 3.1.3 gives all code the file name `<dynamic-code>`, which no traceback could show lines of."""
    return make(*arguments).replace(co_filename=file)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached


def _annotations(value: Any) -> Iterator[str]:
    """Those that are text, as all are under `from __future__ import annotations`, and those of inner functions."""
    yield from (annotation for annotation in inspect.get_annotations(value).values() if isinstance(annotation, str))
    if inspect.isfunction(value):
        with suppress(OSError, SyntaxError, TokenError):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(value.__code__)))):
                if isinstance(node, ast.arg) and node.annotation:
                    yield ast.unparse(node.annotation).strip("'")


def dumps(value: object) -> bytes:
    """The value, then the globals that it names, then those that these name, and so on until there are none."""
    pickler, script = Pickler(file := io.BytesIO()), vars(sys.modules[_MAIN])
    pickler.dump(value)
    sent: set[str] = set()
    while names := (pickler.named - sent) & script.keys():
        sent |= names
        pickler.dump({name: script[name] for name in names})
    pickler.dump({})
    texts = {file: (sources.label_of(file), sources.lines_of(file)) for file in filter(sources.is_users, pickler.files)}
    return pickle.dumps((sorted(pickler.folders), texts, redaction.unnamed_secrets(), file.getvalue()))


def loads(data: bytes) -> Any:
    """For another process than the one that pickled it: it also puts the script's globals into `__main__`."""
    folders, texts, secrets, pickled = pickle.loads(data)
    sys.path += [folder for folder in folders if folder not in sys.path]
    sources.receive(texts)
    for secret in secrets:
        redaction.register(None, secret)
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    value = unpickler.load()
    while script := unpickler.load():
        vars(sys.modules[_MAIN]).update(script)
    return value
