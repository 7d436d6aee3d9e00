"""Writes a trained policy as files that PyTorch alone can run, and opens them again."""

import gc
import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from safetensors.torch import save_file
from torch import nn

from rlgym.control.spaces import leaf_spaces
from rlgym.control.usage import VERSION, Usage
from rlgym.trees import Tree, map_leaves
from rltrain.errors import InputError, check_version, describe

PROGRAM, WEIGHTS, DESCRIPTION = "policy.pt2", "policy.safetensors", "policy.json"
_REPLACES = "replaces_wrappers"


class _Program(nn.Module):
    """Gives every algorithm's policy the same signature."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tree) -> Tree:
        return self.policy(observation)


def export(
    policy: nn.Module,
    observation_space: Space[Any],
    action_space: Space[Any],
    folder: Path,
    version: int = VERSION,
    replaces_normalizer: bool = False,
) -> None:
    """Makes `folder`. The program runs on the CPU, wherever `policy` is.

    `version` is that of the `Usage` that it was trained under. `replaces_normalizer`: it does the work of the
    environment's `NormalizeObservation`.
    """
    policy = deepcopy(policy).cpu().eval().requires_grad_(False)
    folder.mkdir()
    save_file({name: tensor.clone().contiguous() for name, tensor in policy.state_dict().items()}, folder / WEIGHTS)
    description = {
        "rltrain_format_version": version,
        "torch_version": torch.__version__,
        "observation_space": describe_space(observation_space),
        "action_space": describe_space(action_space),
    } | ({_REPLACES: ["NormalizeObservation"]} if replaces_normalizer else {})
    (folder / DESCRIPTION).write_text(json.dumps(description, allow_nan=False) + "\n", encoding="utf-8")

    # A batch of 2, since torch.export takes a size of 1 for a constant.
    leaves, batch = leaf_spaces(observation_space), torch.export.Dim("batch")
    example = map_leaves(lambda leaf: torch.from_numpy(np.ones((2, *leaf.shape), leaf.dtype)), leaves)
    shapes = map_leaves(lambda _: {0: batch}, example)
    with _without_collection():
        program = torch.export.export(_Program(policy), (example,), dynamic_shapes=(shapes,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # Paths of this machine, in a file that is meant to be handed on.
        torch.export.save(program, saved := io.BytesIO())  # In torch 2.14, a failed write aborts the process.
    (folder / PROGRAM).write_bytes(saved.getbuffer())


def load(folder: Path) -> tuple[Callable[[Tree], Tree], dict[str, Any]]:
    """The policy, and what `policy.json` says of it."""
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        check_version(folder, description["rltrain_format_version"], VERSION)
        zipfile.ZipFile(folder / PROGRAM).close()  # Where it is cut short, torch 2.14 would log a traceback.
        with (folder / PROGRAM).open("rb") as file:
            program = torch.export.load(file).module()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot open the policy in {folder}: {describe(error)}") from None
    return lambda observation: program(_ordered(observation, description["observation_space"])), description


def usage_of(description: dict[str, Any]) -> Usage:
    """How to build an environment that shows the policy what it saw in training."""
    return Usage(description["rltrain_format_version"], evaluation=True, for_policy=_REPLACES in description)


def _ordered(tree: Tree, space: dict[str, Any]) -> Tree:
    """A program wants a dict's keys in the order that it was traced with."""
    if space["type"] == "Dict":
        return {key: _ordered(tree[key], part) for key, part in space["spaces"].items()}
    return tuple(map(_ordered, tree, space["spaces"])) if space["type"] == "Tuple" else tree


def describe_space(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: describe_space(part) for key, part in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(part) for part in space.spaces]}
    array = {"shape": [int(size) for size in space.shape or ()], "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **array, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **array, "n": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": type(space).__name__, **array}


def _bound(values: Any) -> Any:
    """One number where all are equal, which keeps an image's short. JSON has no infinity, so that is null."""
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Most of an export's time goes to importing PyTorch's tracer, and a quarter of that to the garbage collector."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
