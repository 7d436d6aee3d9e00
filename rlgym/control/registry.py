"""Builds a batched environment from its id."""

import difflib
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rlgym import names, registry
from rlgym.arguments import copy_args
from rlgym.control import factories
from rlgym.control.env import BatchedEnv
from rlgym.control.install_steps import STEPS
from rlgym.control.libraries import LIBRARIES, library_of
from rlgym.control.opengl import before_drawing
from rlgym.control.usage import DEFAULT, Usage
from rlgym.extras import how_to_install


class MissingLibraryError(names.UnknownNameError, ValueError):
    """The message says how to install it."""


def make(
    env_id: str,
    num_envs: int = 1,
    *,
    device: str = "cpu",
    render: bool = False,
    args: Mapping[str, Any] | None = None,
    usage: Usage = DEFAULT,
) -> BatchedEnv:
    """`device` is a wish: only batched simulators follow it. `render` is needed for `BatchedEnv.render` to draw."""
    args = copy_args(dict(args or {}))
    if not isinstance(num_envs, int) or num_envs < 1:
        raise ValueError(f"num_envs is {num_envs!r}, but should be a whole number from 1.")
    if "num_envs" in args:
        raise ValueError("num_envs cannot be among the args. Set env.num_envs.")
    if render or "render_mode" in args:
        before_drawing()
    factory = registry.find(env_id)
    if isinstance(factory, str):
        if library := library_of(factory):
            return _from_library(library, factory.partition(":")[2], num_envs, str(device), render, args, usage)
        _check_prefix(factory)
    return factories.make(env_id, registry.load(factory, args), num_envs, str(device), render, args, usage)


def _from_library(
    library: str, name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage
) -> BatchedEnv:
    adapter = None
    try:
        adapter = import_module(f"rlgym.control.adapters.{library}")
        env: BatchedEnv = adapter.make(name, num_envs, device, render, args, usage)
    except ModuleNotFoundError as error:
        if adapter and library not in STEPS:  # The library is there, so its extra would not help.
            raise
        how = STEPS.get(library, how_to_install(library))
        raise MissingLibraryError(f"{library}:{name} needs {error.name}, which is not installed. {how}") from None
    return env


def _check_prefix(reference: str) -> None:
    prefix, _, name = reference.partition(":")
    package = prefix.partition(".")[0]
    is_module = package in sys.modules or (package.isidentifier() and find_spec(package))
    if ".py:" in reference or names.is_object_name(reference) or (is_module and name.isidentifier()):
        return
    if near := difflib.get_close_matches(prefix.lower(), LIBRARIES, n=1):
        hint = f"Did you mean {near[0]}:{name}?"
    else:
        hint = f"Did you mean gymnasium:{reference}?" if is_module else f"The libraries are {', '.join(LIBRARIES)}."
    raise names.UnknownNameError(f'"{reference}" is not library:name, file.py:Class or module:Class. {hint}')
