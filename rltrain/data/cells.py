"""Reads a list or an object that a table's cell holds as text."""

import ast
import json
import re
import warnings
from typing import Any

_AS_PYTHON = re.compile(r"\s*\[?\s*\{\s*'")


def read_cell(text: str) -> Any:
    """From JSON or, where pandas wrote the file, from what Python prints. None for any other text."""
    try:
        if _AS_PYTHON.match(text):
            with warnings.catch_warnings(action="ignore"):
                # In an array from parquet, only a line break is between two items.
                return _literal(ast.parse(re.sub(r"\}\n +\{", "}, {", text.strip()), mode="eval").body)
        return json.loads(text) if text.lstrip().startswith(("[", "{")) else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _literal(node: ast.expr | None) -> Any:
    """As `ast.literal_eval`, but also of NumPy's `array([...], dtype=object)`, which an inner list from parquet is."""
    match node:
        case ast.Call(func=ast.Name(id="array"), args=[items]):
            return _literal(items)
        case ast.List(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
    return ast.literal_eval(node or "")
