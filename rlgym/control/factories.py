"""Batches what a user's class or function gives, whichever interface it follows."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rlgym.arguments import copy_args
from rlgym.control import normalizers
from rlgym.control.adapters import naming_arguments, parameters_of
from rlgym.control.adapters.gymnasium import GymnasiumEnv, require_rendering
from rlgym.control.adapters.gymnasium_vector import GymnasiumVector
from rlgym.control.copies import Copies, SingleEnv, check_distinct
from rlgym.control.env import BatchedEnv
from rlgym.control.layers import layers
from rlgym.control.monitor import build_monitored, monitored
from rlgym.control.usage import DEFAULT, Usage
from rlgym.control.with_mask import WithMask


def make(
    env_id: str,
    factory: Callable[..., Any],
    num_envs: int,
    device: str,
    render: bool,
    args: dict[str, Any],
    usage: Usage,
) -> BatchedEnv:
    """Beside `args`, the factory is given each of `num_envs`, `device`, `render` and `render_mode` that it names."""
    parameters = inspect.signature(factory).parameters
    offered = {"num_envs": num_envs, "device": device, "render": render}
    given: dict[str, Any] = {key: value for key, value in offered.items() if key in parameters}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if render and ("render_mode" in parameters or (takes_any and "render" not in parameters)):
        args = args | {"render_mode": "rgb_array"}
    with naming_arguments(env_id, args, lambda: parameters_of(factory)):
        return batch(env_id, lambda: factory(**given | copy_args(args)), num_envs, render, usage)


def batch(
    env_id: str, build: Callable[[], Any], num_envs: int | None = None, render: bool = False, usage: Usage = DEFAULT
) -> BatchedEnv:
    """Without `num_envs`, one call of `build` decides how many there are."""
    first = build()
    with ExitStack() as opened:
        opened.callback(getattr(first, "close", lambda: None))
        if render and not isinstance(first, BatchedEnv | SingleEnv):
            require_rendering(env_id, first)
        if isinstance(first, BatchedEnv | VectorEnv):
            if num_envs not in (None, first.num_envs):
                raise ValueError(
                    f"{env_id} gives {first.num_envs} copies where {num_envs} are needed. Let it take num_envs."
                )
            env = _batched(first, usage) if isinstance(first, BatchedEnv) else _vector(first, usage)
            opened.pop_all()
            return env
        ready = [_instance(env_id, first, usage)]
        opened.pop_all()

    def another() -> SingleEnv:
        if ready:
            return ready.pop()
        if (env := build()) is first:
            raise ValueError(f"{env_id} gives the same object each time. Let it build a new one for each copy.")
        return _instance(env_id, env, usage)

    return Copies(another, num_envs or 1, usage)


def _batched(env: BatchedEnv, usage: Usage) -> BatchedEnv:
    return WithMask(env) if hasattr(env, "action_masks") and not usage.is_original else env


def _vector(env: VectorEnv[Any, Any, Any], usage: Usage) -> BatchedEnv:
    """Where it is made of single environments, each gets a `Monitor`."""
    *wrappers, base = layers(env)
    inside = replace(usage, for_policy=usage.for_policy and normalizers.keeps_values(wrappers))
    if isinstance(base, SyncVectorEnv):
        check_distinct([layers(one)[-1] for one in base.envs])
        base.envs = [monitored(one, inside, in_vector=True) for one in base.envs]
    elif isinstance(base, AsyncVectorEnv):
        # Nothing reaches into its processes, so they start again.
        names = [name for name in parameters_of(AsyncVectorEnv) if hasattr(base, name)]
        settings = {name: getattr(base, name) for name in names}
        base.close()
        settings["env_fns"] = [partial(build_monitored, build, inside) for build in base.env_fns]
        base.closed = False
        AsyncVectorEnv.__init__(base, **settings)
    return GymnasiumVector(env, usage=usage, monitored=isinstance(base, SyncVectorEnv | AsyncVectorEnv))


def _instance(env_id: str, env: Any, usage: Usage) -> SingleEnv:
    if isinstance(env, SingleEnv):
        return env
    if isinstance(env, gymnasium.Env):
        return GymnasiumEnv(env, usage=usage)
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    if "pettingzoo" in packages:
        from rlgym.control.adapters.pettingzoo import instance

        return instance(env, usage)
    if "gym" in packages:
        from rlgym.control.adapters.gym import FromGym

        return GymnasiumEnv(FromGym(env), usage=usage)
    raise TypeError(
        f"{env_id} gives a {type(env).__name__}, which is not a control environment: a Gymnasium Env or VectorEnv, "
        "a PettingZoo environment or an rlgym.BatchedEnv."
    )
