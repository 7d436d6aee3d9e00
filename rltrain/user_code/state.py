"""State in a user's object. A worker gets a copy as the run starts, so neither side sees the other's changes."""

import ast
import functools
import inspect
import logging
from collections.abc import Iterator, Mapping
from time import monotonic
from types import FunctionType
from typing import Any

from rltrain.user_code import sources
from rltrain.user_code.fingerprint import Fingerprint, captured_by
from rltrain.user_code.objects import PythonObject

log = logging.getLogger(__name__)

_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "put"}
    | {"remove", "setdefault", "update"}
)
_CHEAP_S = 0.05


def changed_variables(named: PythonObject, is_shared: bool) -> list[str]:
    """Those that outlast a call, and that the object's source assigns to or adds to.

    With `is_shared`, an instance serves every call, so its attributes are among them.
    """
    functions: dict[Any, bool] = dict.fromkeys(named.fingerprint.functions, False)
    called = named.value
    while isinstance(called, functools.partial):
        called = called.func
    if inspect.ismethod(called):
        functions[called.__func__] = True
    elif inspect.isfunction(called):
        functions[called] = False
    elif is_shared and callable(called):
        functions[type(called).__call__] = True
    changed = (name for function, is_method in functions.items() for name in _changed_by(function, is_method))
    return list(dict.fromkeys(changed))


def _changed_by(function: Any, is_method: bool) -> Iterator[str]:
    if not isinstance(function, FunctionType) or not sources.is_users(function.__code__.co_filename):
        return
    code = function.__code__
    lasting = {name for name, value in captured_by(function).items() if not inspect.ismodule(value)}
    lasting.update(code.co_varnames[:1] if is_method else ())
    for node in (node for definition in sources.definitions_of(code) for node in ast.walk(definition)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from (name for name in node.names if name in lasting)
        elif (target := _target_of(node)) and _root_of(target) in lasting:
            yield ast.unparse(target)


def _target_of(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _CHANGING_METHODS:
            return target
        case ast.Subscript(value=target, ctx=ast.Store()):
            return target
        case ast.Attribute(ctx=ast.Store()):
            return node
    return None


def _root_of(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


class ChangeWatch:
    """A watch on objects that workers have a copy of. It warns when a callback or a thread changes one."""

    def __init__(self, objects: Mapping[str, PythonObject]) -> None:
        """By the setting that holds each."""
        began = monotonic()
        self._watched = {key: (named, Fingerprint(named.value).digest) for key, named in objects.items()}
        self._is_cheap, self._calls = monotonic() - began < _CHEAP_S, 0

    def check(self) -> None:
        """After each step. Large objects are only looked at after 1, 2, 4, 8, ... steps."""
        self._calls += 1
        if not self._is_cheap and self._calls.bit_count() > 1:
            return
        for key, (named, digest) in list(self._watched.items()):
            if Fingerprint(named.value).digest != digest:
                del self._watched[key]
                log.warning(
                    f"Something that {key} uses has changed since the run started, and its workers do not see that: "
                    'they keep their copy. Let a reward take the argument "step", or write the loop on rltrain.Session.'
                )
