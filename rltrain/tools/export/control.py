"""Turns a control run's checkpoint into the exported policy."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from rltrain.config.control import ControlConfig
from rltrain.control.env_state import EnvState
from rltrain.control.stream import Stream
from rltrain.launch.control import (
    build_algorithm,
    load_checkpoint,
    open_env,
    usage_for,
    write_policy,
)


def export_checkpoint(config: ControlConfig, checkpoint: Path, folder: Path) -> None:
    """A checkpoint does not describe its networks, so the environment or the data shapes them, as in its run."""
    cpu, stream, usage = torch.device("cpu"), None, usage_for(config, checkpoint)
    with ExitStack() as stack:
        if config.env.id:
            stream = Stream(stack.enter_context(closing(open_env(config.env, 1, cpu, usage=usage))), cpu, usage)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rltrain-")))
        algorithm = build_algorithm(config, stream, cpu, scratch, usage)
        load_checkpoint(algorithm, checkpoint, with_replay=False)
        write_policy(algorithm, stream, EnvState().load(checkpoint / "env"), folder)
