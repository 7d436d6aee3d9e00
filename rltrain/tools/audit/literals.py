"""The short texts in a run's own code and arguments. A reward that needs a format spells it out in one of them."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from rlgym import pinning
from rltrain.config.paths import code_places, named_in
from rltrain.config.schema import Config
from rltrain.redaction import looks_secret
from rltrain.user_code.objects import PythonObject

_LONGEST = 120
_LIKE_A_KEY = re.compile(r"[\w-]{24,}|://")


def code_literals(config: Config) -> list[str]:
    """Without any that could be a secret: they are written into responses, which a reward may send on."""
    arguments = [config.reward.args, config.env.args, *(term.args for term in config.reward.terms)]
    found = [(str(name), value) for args in arguments for name, value in args.items() if type(value) is str]
    for named in named_in(code_places(config)):
        if isinstance(named, PythonObject):
            found += sorted(named.fingerprint.texts)
            found += [("", text) for function in named.fingerprint.functions for text in _of_code(function.__code__)]
    for source in pinning.sources.values():
        with suppress(SyntaxError, ValueError):
            found += _of_source(source)
    secrets = {text for name, text in found if _LIKE_A_KEY.search(text) or looks_secret(name, text)}
    return [text for text in dict.fromkeys(text for _, text in found) if _is_short(text) and text not in secrets]


def _is_short(text: str) -> bool:
    """Leaves out docstrings and messages."""
    return 0 < len(text.strip()) <= _LONGEST and len(text.split()) <= 6


def _of_code(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        for item in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(item, CodeType):
                yield from _of_code(item)
            elif isinstance(item, str):
                yield item


def _of_source(source: bytes) -> Iterator[tuple[str, str]]:
    """Each after the name that it is given, if any."""
    for node in ast.walk(ast.parse(source)):
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "arg", None)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Constant) and isinstance(child.value, str):
                yield name or "", child.value
