"""Pickles a value with what it needs of the calling script or notebook, which another process cannot import."""

import ast
import dataclasses
import functools
import inspect
import io
import pickle
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from tokenize import TokenError
from typing import Any

import cloudpickle

_MAIN = "__main__"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle sends the globals that code reads. This also notes those that are only named in text."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.named: set[str] = set()

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, str) and value.startswith(f"{_MAIN}:"):
            self.named.add(value.partition(":")[2])

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # A copy would pass for a field's default.
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == _MAIN:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == _MAIN:
            for annotation in _annotations(value):
                with suppress(SyntaxError):
                    self.named.update(compile(annotation, "<annotation>", "eval").co_names)
        return super().reducer_override(value)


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
    pickler, script = _Pickler(file := io.BytesIO()), vars(sys.modules[_MAIN])
    pickler.dump(value)
    sent: set[str] = set()
    while names := (pickler.named - sent) & script.keys():
        sent |= names
        pickler.dump({name: script[name] for name in names})
    pickler.dump({})
    return file.getvalue()


def loads(data: bytes) -> Any:
    """Also puts the script's globals into this process's `__main__`."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    while script := unpickler.load():
        vars(sys.modules[_MAIN]).update(script)
    return value
