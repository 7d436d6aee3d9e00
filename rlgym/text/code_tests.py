"""Reads a row's tests for the `code` environment, and works out which of their names the solution is to supply."""

import ast
import builtins
import contextlib
import json
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlgym.text.env import Task

_FORMS = "assert statements, or cases with `input` and `output`"
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest")} | {"np": "numpy"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Assert(NamedTuple):
    """One test, as Python source that asserts something."""

    source: str
    uncalled: list[str]
    """Its test functions and classes, which it leaves to a runner such as pytest."""


@dataclass(frozen=True)
class Tests:
    """A row's tests: either asserts, or cases of input and output."""

    asserts: list[Assert] = field(default_factory=list)
    cases: list[tuple[str, str]] = field(default_factory=list)
    """Each has stdin, and the stdout that is expected."""
    before: str = ""
    """The prompt's own source, which the solution and the tests each run first."""
    setup: str = ""
    under_test: list[str] = field(default_factory=list)
    """Names that are the solution's, even if they are built in or `before` defines them."""
    modules: dict[str, str] = field(default_factory=dict)
    """Those that the tests use without importing them, by the name used."""


def read_tests(task: Task) -> Tests:
    row = task.row
    if row.get("test") and (name := row.get("entry_point")):
        # HumanEval's prompt is source, with imports and other functions that a solution may rely on.
        prompt, before = row.get("prompt"), ""
        if isinstance(prompt, str) and f"def {name}(" in prompt:
            with contextlib.suppress(ValueError):
                _parse(prompt, "prompt")
                before = prompt
        call = f"\ncheck({name})" if "def check(" in row["test"] else ""
        tests, modules = _asserts([row["test"] + call], "test"), _modules(_parse(row["test"], "test"))
        return Tests(tests, before=before, under_test=[name], modules=modules)
    column = next((name for name in ("test_list", "input_output") if row.get(name)), None)
    given, where = (_decoded(row[column]), column) if column else (_decoded(task.answer), "the answer")
    if not given:
        raise ValueError(f"there are no tests. Give test_list, test and entry_point, or an answer with {_FORMS}")
    items = given if isinstance(given, list) else [given]
    if not all(isinstance(item, str) for item in items):
        return Tests(cases=_cases(given, where))
    imports = _decoded(row.get("test_imports")) or []
    setup = "\n".join([*([imports] if isinstance(imports, str) else imports), row.get("test_setup_code") or ""])
    _parse(setup, "test_imports or test_setup_code")
    tests, tree = _asserts(items, where), ast.Module([], [])
    tree.body = [statement for source in (setup, *items) for statement in _parse(source, where).body]
    return Tests(tests, setup=setup, under_test=_built_in_under_test(tree), modules=_modules(tree))


def _decoded(value: Any) -> Any:
    """A CSV file holds lists as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _parse(source: str, where: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, where, "exec")
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"{where} is not valid Python: {error.msg} in {(error.text or source)[:60]!r}") from None


def _asserts(sources: list[str], where: str) -> list[Assert]:
    tests = []
    for source in sources:
        tree = _parse(source, where)
        used = _loaded(tree)
        defined = [node for node in tree.body if isinstance(node, _DEFINITIONS)]
        uncalled = [node for node in defined if _is_test(node) and (node.name not in used or _is_class(node))]
        for node in (inner for outer in uncalled for inner in (outer.body if _is_class(outer) else [outer])):
            if _needs_pytest(node, is_method=node not in uncalled):
                raise ValueError(f"{where} has a test with fixtures or parameters in {source[:60]!r}. Give {_FORMS}")
        reached = [node for node in tree.body if node not in defined or node in uncalled or node.name in used]
        if not any(_is_assertion(node) for statement in reached for node in ast.walk(statement)):
            raise ValueError(f"{where} asserts nothing in {source[:60]!r}, so any code would pass. Give {_FORMS}")
        tests.append(Assert(source, [node.name for node in uncalled]))
    return tests


def _is_assertion(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert) or getattr(node, "attr", "").startswith("assert")


def _is_class(node: ast.AST) -> bool:
    return isinstance(node, ast.ClassDef)


def _is_test(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        is_named_so = node.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in node.bases)
        return is_named_so and any(map(_is_test, node.body))
    return isinstance(node, _DEFINITIONS) and node.name.startswith("test")


def _needs_pytest(node: ast.AST, is_method: bool) -> bool:
    if not (isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _is_test(node)):
        return False
    patches = sum("patch" in ast.unparse(decorator) for decorator in node.decorator_list)
    return len(node.args.args) - len(node.args.defaults) > is_method + patches


def _loaded(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]


def _modules(tree: ast.AST) -> dict[str, str]:
    """A name such as `math` is the module if it is only ever used before a dot, and not so in `queue([1])`."""
    dotted = [getattr(node.value, "id", "") for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    loaded = _loaded(tree)
    return {name: _MODULES[name] for name in _MODULES.keys() & dotted if dotted.count(name) == loaded.count(name)}


def _built_in_under_test(tree: ast.Module) -> list[str]:
    """Tests that use no name but Python's own, as `assert sum(10, 15) == 6` does, are about the one called first."""
    nodes = list(ast.walk(tree))
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    bound |= {getattr(node, key, "") for node in nodes for key in ("name", "asname", "arg")}
    imports_solution = any("solution" in (getattr(node, "module", ""), getattr(node, "name", "")) for node in nodes)
    if imports_solution or set(_loaded(tree)) - bound - set(vars(builtins)) - set(_modules(tree)):
        return []
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in vars(builtins)]
    innermost = (call for call in calls if not any(node in calls for node in ast.walk(call) if node is not call))
    ordered = sorted(innermost, key=lambda call: (call.lineno, call.col_offset))
    return [ast.unparse(call.func) for call in ordered[:1]]


def _cases(given: Any, where: str) -> list[tuple[str, str]]:
    if isinstance(given, dict) and given.get("fn_name"):
        raise ValueError(f"{where} has cases that call fn_name. Write them as assert statements")
    try:
        if isinstance(given, list):
            cases = [(case["input"], case["output"]) for case in given]
        elif isinstance(given["inputs"], list) and isinstance(given["outputs"], list):
            cases = list(zip(given["inputs"], given["outputs"], strict=True))
        else:
            cases = []
    except (KeyError, TypeError, ValueError):
        cases = []
    if not cases or not all(isinstance(text, str) for case in cases for text in case):
        raise ValueError(f"{where} should hold {_FORMS} as text, not {str(given)[:60]!r}")
    return cases
