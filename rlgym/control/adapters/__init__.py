"""A module for each library, with `make(name, num_envs, device, render, args, usage) -> BatchedEnv`."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rlgym.names import UnknownNameError


def unknown(library: str, name: str, known: Iterable[str], what: str = "environment") -> UnknownNameError:
    """The error for a name that is not among the known ones, with the nearest or else the first few."""
    by_lower = {one.lower(): one for one in sorted(known)}
    near = difflib.get_close_matches(name.lower(), by_lower, n=2, cutoff=0.7)
    near = near or [one for one in by_lower if name.lower() in one][:2]
    if near:
        hint = f"Did you mean {' or '.join(by_lower[one] for one in near)}?"
    else:
        hint = f"It has {', '.join(list(by_lower.values())[:12]) or 'none'}{' and more' * (len(by_lower) > 12)}."
    return UnknownNameError(f'{library} has no {what} "{name}". {hint}')


def check_known(library: str, names: Iterable[str], known: Collection[str], what: str = "environment") -> None:
    if others := sorted(name for name in names if name not in known):
        raise unknown(library, others[0], known, what)


def parameters_of(function: Callable[..., Any]) -> list[str]:
    found = inspect.signature(function).parameters.values()
    return [one.name for one in found if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]


@contextmanager
def naming_arguments(name: str, args: Iterable[str], known: Callable[[], Iterable[str]]) -> Iterator[None]:
    """If what is built inside does not take one of `args`, says which it does take."""
    try:
        yield
    except TypeError as error:
        found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not found or found[1] not in args:
            raise
        if found[1] == "render_mode":
            raise ValueError(f"{name} cannot be drawn: it takes no render_mode.") from None
        raise unknown(name, found[1], known(), "argument") from None
