"""Calls between the tests' process and the solution's, in both directions. Data is copied, and the rest is proxied."""

import contextlib
import functools
import importlib
import io
import json
import sys
import threading
import types
from typing import IO, Any

from rlgym.text.sandbox.proxy import OPERATIONS, Proxy, data_base
from rlgym.text.sandbox.values import DATA, MUTABLE, Codec, class_name, data_class

_INTERNALS = (types.FrameType, types.CodeType, types.TracebackType)


class Disconnected(BaseException):
    """The other process has ended, or has sent nonsense. A test's `except Exception` does not catch it."""


class Connection:
    """One end. The tests' end lets the solution use only what a test has passed to it, and its public attributes."""

    def __init__(self, source: IO[bytes], sink: IO[bytes], has_tests: bool) -> None:
        self._source, self._sink, self._has_tests = source, sink, has_tests
        self._lock, self._stdout = threading.RLock(), sys.stdout
        self._own: dict[int, Any] = {}
        self._proxies: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        """The other end's number for each proxy, by the proxy's id."""
        self.is_broken = False

    def serve(self, *offered: Any) -> None:
        """Hands the other end these objects, and answers its requests until it has gone."""
        self._send(Codec(self._write, self._read).write_all(offered))
        for line in self._source:
            self._answer(*json.loads(line)[1:])

    def accept(self) -> list[Any]:
        """What the other end's `serve` offers."""
        return Codec(self._write, self._read).read_all(self._receive())

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Has the other end do one of `OPERATIONS`, and answers its own requests meanwhile."""
        codec = Codec(self._write, self._read)
        with self._lock:
            request = ["ask", operation, codec.write_all(arguments), sys.stdout is not self._stdout]
            try:
                self._send(request)
                while (message := self._receive())[0] == "ask":
                    self._answer(*message[1:])
                outcome, changes, nodes, printed = message
                codec.read_changes(changes)
                [result] = codec.read_all(nodes)
                sys.stdout.write(printed)
                if outcome == "raised" and not issubclass(type(result), Exception):
                    raise TypeError("that is no exception")
            except (MemoryError, RecursionError):
                self.is_broken = True
                raise
            except Exception as error:
                self.is_broken = True
                raise Disconnected from error
        if outcome == "raised":
            raise result
        return result

    def _answer(self, operation: str, nodes: list[Any], captures: bool) -> None:
        codec, printed = Codec(self._write, self._read), io.StringIO()
        arguments = codec.read_all(nodes)
        try:
            if self._has_tests:
                self._check(operation, *arguments)
            with contextlib.redirect_stdout(printed) if captures else contextlib.nullcontext():
                outcome, result = "returned", OPERATIONS[operation](*arguments)
        except Exception as error:
            outcome, result = "raised", error
        changes = codec.write_changes()
        # Not a copy, so that `node.children.append(leaf)` reaches the node.
        is_part = operation in ("getattr", "getitem") and class_name(type(result)) in MUTABLE - {"numpy.ndarray"}
        nodes = [["other", *self._lend(result)]] if is_part else codec.write_all([result])
        self._send([outcome, changes, nodes, printed.getvalue()])

    def _send(self, message: object) -> None:
        self._sink.write(json.dumps(message).encode() + b"\n")
        self._sink.flush()

    def _receive(self) -> Any:
        return json.loads(self._source.readline())

    def _check(self, operation: str, *arguments: Any) -> None:
        targets = arguments[:1] if operation in ("call", "getattr", "setattr", "delattr") else arguments
        if not any(id(target) in self._own for target in targets):
            raise TypeError("the tests did not pass this")
        if operation.endswith("attr"):
            target, name = arguments[:2]
            is_private = type(name) is not str or name.startswith("_")
            if is_private or (operation != "getattr" and isinstance(target, type)):
                raise AttributeError(name)

    def _write(self, codec: Codec, value: Any) -> list[Any]:
        if id(value) in self._numbers:
            return ["yours", self._numbers[id(value)]]
        is_error_class = isinstance(value, type) and issubclass(value, Exception)
        name = _importable(value)
        is_data_class = isinstance(value, type) and class_name(value) in DATA
        if name and (self._has_tests or is_data_class or (is_error_class and name[0] == "builtins")):
            return ["named", *name]
        if is_error_class:
            bases = [base for base in value.__bases__ if issubclass(base, Exception)]
            return ["error class", self._lend(value)[1], value.__name__, codec.write_all(bases), name]
        if isinstance(value, Exception):
            fields = {key: field for key, field in vars(value).items() if not key.startswith("_")}
            return ["error", *codec.write_all([type(value), value.args, fields, str(value)])]
        return self._lend(None if self._has_tests and isinstance(value, _INTERNALS) else value)

    def _lend(self, value: Any) -> list[Any]:
        self._own[id(value)] = value
        base = data_base(value)
        return ["mine", id(value), class_name(base or type(value))]

    def _read(self, codec: Codec, form: str, *parts: Any) -> Any:
        if form == "yours":
            return self._own[parts[0]]
        if form == "named":
            return self._named(*parts)
        if form == "error":
            return _error(*codec.read_all([*parts]))
        number = parts[0]
        if form == "error class":
            bases = tuple(codec.read_all(parts[2]))
            with contextlib.suppress(TypeError, ValueError):  # A library's error is that library's here too.
                return self._named(*parts[3])
        if number not in self._proxies:
            made = _error_class(parts[1], bases) if form == "error class" else self._proxy(parts[1])
            self._proxies[number], self._numbers[id(made)] = made, number
        return _awaited(self, self._proxies[number]) if parts[1] == "builtins.coroutine" else self._proxies[number]

    def _proxy(self, kind: str) -> Proxy:
        base = data_class(kind) if kind in DATA else types.GeneratorType if kind == "builtins.generator" else None
        return Proxy(self.ask, base, is_trusted=not self._has_tests)

    def _named(self, module: str, name: str) -> Any:
        if not self._has_tests:
            return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_error_class = isinstance(found, type) and issubclass(found, Exception) and name != "SkipTest"
        return found if is_error_class else data_class(f"{module.partition('.')[0]}.{name}")


def _importable(value: Any) -> tuple[str, str] | None:
    """The module and the name by which the other process can find a library's module, class or function."""
    if isinstance(value, types.ModuleType):
        module, name = value.__name__, ""
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        module, name = value.__module__, value.__qualname__
    else:
        return None
    if module in ("__main__", "solution") or module not in sys.modules:
        return None
    found: object = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    return (module, name) if not name or found is value else None


def _error_class(name: str, bases: tuple[type, ...]) -> type:
    if not bases or not all(type(base) is type and issubclass(base, Exception) for base in bases):
        raise TypeError("that is no exception")
    return type(name, bases, {"__str__": lambda error: vars(error).get("_text") or Exception.__str__(error)})


def _error(kind: Any, arguments: tuple[Any, ...], fields: dict[str, Any], text: str) -> Exception:
    if not (type(kind) is type and issubclass(kind, Exception)):
        raise TypeError("that is no exception")
    try:
        error = kind(*arguments)
    except Exception:
        error = kind.__new__(kind)
    error.args = arguments
    vars(error).update({key: field for key, field in fields.items() if not hasattr(kind, key)}, _text=text)
    return error


async def _awaited(connection: Connection, coroutine: Proxy) -> Any:
    return connection.ask("await", coroutine)
