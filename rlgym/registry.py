"""Environments by id: built in, registered in code, or offered by a package in the `rlgym.envs` entry point group."""

import copy
import difflib
import re
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from rlgym import names
from rlgym.arguments import copy_args
from rlgym.text.env import Task, TextEnv

Factory = Callable[..., Any]
"""Gives a `TextEnv`, or a control environment of any kind that `rlgym.control.factories` takes."""

_REGISTRY: dict[str, Factory | str] = {
    "code": "rlgym.text.code:Code",
    "compare": "rlgym.text.compare:Compare",
    "geo3k": "rlgym.text.geo3k:Geo3k",
    "gsm8k": "rlgym.text.gsm8k:Gsm8k",
    "gsm8k_calculator": "rlgym.text.gsm8k:Gsm8kWithCalculator",
    "math": "rlgym.text.math:Math",
    "search": "rlgym.text.search:SearchAndAnswer",
    "sql": "rlgym.text.sql:TextToSql",
}


def register(env_id: str, factory: Factory | str) -> None:
    """Gives an id to a class, to a function that returns an environment, or to the `module:name` of either."""
    if ":" in env_id:
        raise ValueError(f'"{env_id}" cannot be an id: a colon marks a file, a module or a library.')
    # Running a notebook cell again defines a new class of the same name, which is no conflict.
    if _name(_REGISTRY.get(env_id, factory)) != _name(factory):
        raise ValueError(f'"{env_id}" is already registered, as {_name(_REGISTRY[env_id])}.')
    _REGISTRY[env_id] = factory


def _name(factory: Factory | str) -> str:
    if isinstance(factory, str):
        return factory
    return f"{factory.__module__}:{getattr(factory, '__qualname__', factory)}"


def reference(env_id: str) -> str:
    """The `module:name` or `file.py:name` that an id was registered for. Any other id stays as it is."""
    return _name(_REGISTRY.get(env_id, env_id))


def find(env_id: str) -> Factory | str:
    """The factory behind an id, or its `module:name` where it need not be imported yet."""
    if ":" in env_id:
        return env_id
    if env_id in _REGISTRY:
        return _REGISTRY[env_id]
    offered = {point.name: f"{point.module}:{point.attr}" for point in entry_points(group="rlgym.envs")}
    if env_id in offered:
        return offered[env_id]
    known = sorted({*_REGISTRY, *offered})
    hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(env_id, known, n=1))
    if re.search(r"-v\d+$", env_id) and not hint:
        hint = f" Did you mean gymnasium:{env_id}?"
    raise names.UnknownNameError(f'no environment is called "{env_id}".{hint} Use {", ".join(known)} or file.py:Class.')


def is_instance(factory: Factory | str) -> bool:
    """Whether it is an environment that was given as the object, and not what builds one."""
    found = factory.value if isinstance(factory, names.NamedObject) else None
    return not isinstance(found, type) and (isinstance(found, TextEnv) or hasattr(found, "reset"))


def load(factory: Factory | str, args: dict[str, Any]) -> Factory:
    """What to call with `args` for a new environment. For an instance, that gives a copy, and leaves it as it is."""
    found: Factory = names.load(factory) if isinstance(factory, str) else factory
    if not is_instance(factory):
        return found
    if args:
        raise TypeError(f"its args have no effect on a {type(found).__name__} that is already built. Give the class.")
    return lambda: copy.deepcopy(found)


def build(factory: Factory | str, args: dict[str, Any]) -> TextEnv:
    env = load(factory, args)(**copy_args(args))
    if not isinstance(env, TextEnv):
        hint = " For a control environment, set kind=control." if hasattr(env, "action_space") else ""
        raise TypeError(f"{_name(factory)} gives a {type(env).__name__}, not an rlgym.TextEnv.{hint}")
    return env


def score(env_id: str, response: str, answer: Any) -> float:
    """What the environment gives `response` when `answer` is right. Runs in the caller, with no deadline."""
    result = build(find(env_id), {}).score(response, Task(messages=[], answer=answer))
    value = result["score"] if isinstance(result, dict) else result
    if value is None:
        raise ValueError(f"{env_id} left this response unscored.")
    return float(value)
