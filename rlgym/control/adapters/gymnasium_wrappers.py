"""Gymnasium's wrappers, as settings name them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from rlgym import names
from rlgym.control.adapters import check_known

Wrap = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]


def from_settings(listed: Any) -> list[Wrap]:
    """Each is a name, or `{name: arguments}`. A name is one in `gymnasium.wrappers`, or `file.py:Class`."""
    wrappers: list[Wrap] = []
    for entry in listed if isinstance(listed, list | tuple) else [listed]:
        name, args = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, {})
        if not (isinstance(name, str) or callable(name)) or not isinstance(args, dict):
            raise ValueError(f"wrappers: {entry!r} should be a name, or {{name: {{argument: value}}}}.")
        if isinstance(name, str) and ":" not in name:
            check_known("gymnasium", [name], gymnasium.wrappers.__all__, "wrapper")
            name = f"gymnasium.wrappers:{name}"
        # YAML has no tuples, and the wrappers that take a shape insist on one.
        args = {key: tuple(value) if key == "shape" and type(value) is list else value for key, value in args.items()}
        wrappers.append(partial(names.load(name) if isinstance(name, str) else name, **args))
    return wrappers


def for_atari(args: dict[str, Any]) -> list[Wrap]:
    """The usual preprocessing and frame stack. Takes its settings out of `args`, which are then the emulator's."""
    preprocess = args.pop("preprocess", "obs_type" not in args)
    if preprocess is False:
        return []
    if not isinstance(preprocess, bool | dict):
        raise ValueError(f"preprocess is {preprocess!r}, but should be true, false or AtariPreprocessing's arguments.")
    # The wrapper does the skipping, since it takes the brighter of the last two frames.
    settings = {"frame_skip": args.get("frameskip", 4)} | (preprocess if isinstance(preprocess, dict) else {})
    args["frameskip"], frames = 1, settings.pop("frame_stack", 4)

    def preprocessed(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        env = gymnasium.wrappers.AtariPreprocessing(env, **settings)
        env.metadata = env.metadata | {"render_fps": 60 / settings["frame_skip"]}
        return gymnasium.wrappers.FrameStackObservation(env, frames)

    return [preprocessed]
