"""Tools that a policy can call, and their ids."""

import copy
import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from rlgym import names
from rlgym.arguments import copy_args

_BUILT_IN = {
    "calculator": "rlgym.text.tools.calculator:calculator",
    "python": "rlgym.text.tools.python:Python",
    "search": "rlgym.text.tools.search:Search",
    "sql": "rlgym.text.tools.sql:Sql",
}


def find(id: str, args: dict[str, Any]) -> Callable[[], Any]:
    """What makes each episode's source of tools: a class is built with `args`, and a function has them bound.

    An instance, given as the object, is copied.
    """
    if ":" not in id and id not in _BUILT_IN:
        hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(id, _BUILT_IN, n=1))
        raise names.UnknownNameError(f'no tool is called "{id}".{hint} Use {", ".join(_BUILT_IN)} or file.py:name.')
    found = names.load(_BUILT_IN.get(id, id))
    inner = found.func if isinstance(found, functools.partial) else found
    is_class = inspect.isclass(inner)
    if not is_class and not inspect.isroutine(inspect.unwrap(inner)):
        if isinstance(id, names.NamedObject) and not args:
            return lambda: copy.deepcopy(found)
        raise TypeError(f"{id} should be a function or a class, not a {type(found).__name__}.")
    signature = inspect.signature(found)
    try:
        (signature.bind if is_class else signature.bind_partial)(**args)
    except TypeError as error:
        raise TypeError(f"the args of {id}: {error}. It takes {', '.join(signature.parameters) or 'none'}.") from None
    if is_class:
        return lambda: found(**copy_args(args))
    return lambda: functools.partial(found, **copy_args(args)) if args else found
