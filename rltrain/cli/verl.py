"""Turns verl's command line into a config, and shows the result."""

import os
from collections.abc import Sequence
from typing import Any

from rltrain.compat.verl import Machine, translate
from rltrain.config.load import AnyConfig, load_config


def _machine(for_gpus: bool) -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if for_gpus or os.environ.get("RAY_ADDRESS"):  # A cluster's head often has no GPU of its own.
        return Machine(True, cores)
    import torch

    return Machine(torch.cuda.device_count() > 0, cores)


def load(arguments: Sequence[str], for_gpus: bool) -> AnyConfig | None:
    """None if the command only asks to see it. `for_gpus` translates as if this machine had them."""
    command = translate(arguments, _machine(for_gpus))
    config = load_config(command.settings, command.overrides)
    changed: dict[str, Any] = config.model_dump(mode="json", exclude_defaults=True)
    print(command.describe(changed), flush=True)
    return None if command.only_prints else config
