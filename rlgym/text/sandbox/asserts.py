"""Runs tests in one process of a sandbox and the solution in another, and prints a dot for each test that passes.

The solution's process never holds the tests, and cannot read the memory of theirs or write to its output.
"""

import builtins
import importlib
import json
import os
import subprocess
import sys
import types
from typing import Any

from rlgym.text.sandbox.connection import Connection, Disconnected


class _Builtins(dict[str, Any]):
    """Python looks here last, so the solution supplies only the names that nothing else does."""

    def __init__(self, solution: Any, modules: dict[str, str], hidden: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in hidden})
        self._solution, self._modules = solution, modules

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(self._modules[name])
        try:
            return getattr(self._solution, name)
        except AttributeError:
            return vars(builtins)[name]


def main() -> None:
    sys.set_int_max_str_digits(0)
    if sys.argv[1:] == ["solution"]:
        _serve_solution()
    else:
        _run_tests()


def _serve_solution() -> None:
    connection = Connection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), has_tests=False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Not __main__, so that a demonstration under `if __name__ == "__main__"` is left out.
    module = sys.modules["solution"] = types.ModuleType("solution")
    connection.serve(module, lambda source: exec(compile(source, "solution", "exec"), vars(module)))


def _run_tests() -> None:
    if sys.platform == "linux":
        import ctypes

        set_dumpable = 4
        if ctypes.CDLL(None).prctl(set_dumpable, ctypes.c_ulong(0)):
            sys.exit("prctl(PR_SET_DUMPABLE) failed.")
    del sys.path[0]  # The solution can write to this folder.
    request = json.load(sys.stdin)
    os.truncate(".stdin", 0)
    results = os.dup(1)
    os.dup2(2, 1)
    command = [sys.executable, "-u", "main.py", "solution"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdin and child.stdout
    connection = Connection(child.stdout, child.stdin, has_tests=True)
    solution, run_source = connection.accept()
    try:
        run_source(request["before"])
        run_source(request["solution"])
        namespace = _namespace(request, solution)
        for source, uncalled in request["asserts"]:
            if _passes(source, uncalled, namespace) and not connection.is_broken:
                os.write(results, b".")
    except Disconnected:
        os._exit(1)  # Without a traceback, so that the solution's last words stay the last.
    os._exit(0)


def _namespace(request: dict[str, Any], solution: Any) -> dict[str, Any]:
    """The tests' globals, once their setup has run."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    vars(module).update(__getattr__=lambda name: getattr(solution, name), __all__=[])
    fallback = _Builtins(solution, request["modules"], request["under_test"])
    namespace: dict[str, Any] = {"__name__": "__main__", "__builtins__": fallback}
    exec(request["before"], namespace)
    for name in request["under_test"]:
        namespace.pop(name, None)
    known = set(namespace)
    exec(request["setup"], namespace)
    # The solution may rely on the setup's imports and classes. Its data and functions may hold the answers.
    for name in namespace.keys() - known:
        kind = type(value := namespace[name])
        is_imported = kind in (types.FunctionType, types.BuiltinFunctionType) and value.__module__ != "__main__"
        if is_imported or issubclass(kind, type | types.ModuleType):
            setattr(solution, name, value)
    return namespace


def _passes(source: str, uncalled: list[str], namespace: dict[str, Any]) -> bool:
    try:
        for runner in ("unittest", "pytest"):
            if f"{runner}.main(" in source:  # It would look for the tests in a file, and then exit.
                vars(importlib.import_module(runner))["main"] = lambda *arguments, **keywords: None
        exec(compile(source, "test", "exec"), namespace)
        for name in uncalled:
            _call(namespace[name])
    except MemoryError:
        raise
    except Exception:
        return False
    return True


def _call(test: Any) -> None:
    """Runs a test function or a class of them, as unittest or pytest would."""
    unittest = sys.modules.get("unittest")
    if unittest and isinstance(test, type) and issubclass(test, unittest.TestCase):
        assert unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult()).wasSuccessful()
    elif isinstance(test, type):
        for name in (name for name in dir(test) if name.startswith("test")):
            getattr(instance := test(), "setup_method", lambda: None)()
            _call(getattr(instance, name))
    elif isinstance(result := test(), types.CoroutineType):
        importlib.import_module("asyncio").run(result)
