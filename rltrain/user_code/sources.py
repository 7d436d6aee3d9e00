"""The user's source code: which files are theirs, and the text of each, also of a notebook's cell."""

import ast
import linecache
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from rlgym import pinning

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_received: dict[str, tuple[str, list[str]]] = {}
"""The label and the lines of each file whose code came to this process in a pickle."""


def receive(files: dict[str, tuple[str, list[str]]]) -> None:
    _received.update(files)


def is_known(file: str) -> bool:
    """Whether the run has handed this process that file, or code from it."""
    return file in _received or str(Path(file).resolve()) in pinning.sources


def is_users(file: str) -> bool:
    """Not Python's, a library's or ours, nor text that `exec` ran."""
    if file.startswith("<"):
        return not file.startswith("<frozen") and (file == "<stdin>" or bool(lines_of(file)))
    return not pinning.is_library(Path(file))


def lines_of(file: str) -> list[str]:
    """As they were when the run began, where that is known."""
    if file in _received:
        return _received[file][1]
    if source := pinning.sources.get(str(Path(file).resolve())):
        with suppress(SyntaxError, UnicodeError):
            return [f"{line}\n" for line in decode_source(source).split("\n")]
    return linecache.getlines(file)


def label_of(file: str) -> str:
    """The path or, for the temporary file behind a notebook's cell, such as `Cell In[3]`."""
    if file in _received:
        return _received[file][0]
    with suppress(KeyError, AttributeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file) or [file])
    return file


def definitions_of(code: CodeType) -> list[Definition]:
    """The `def` or the lambdas that begin on the code's first line. None if its text is not at hand."""
    return _definitions("".join(lines_of(code.co_filename))).get(code.co_firstlineno, [])


def texts_of(code: CodeType) -> list[str]:
    """Those definitions, each under a comment that says where it stood."""
    place = f"# {label_of(code.co_filename)} line {code.co_firstlineno}, {code.co_qualname}"
    return [f"{place}\n{ast.unparse(definition)}\n" for definition in definitions_of(code)]


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[Definition]]:
    by_line: dict[int, list[Definition]] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, Definition):
                first = [*getattr(node, "decorator_list", ()), node][0]
                by_line.setdefault(first.lineno, []).append(node)
    return by_line
