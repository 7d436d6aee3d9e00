"""Whether what a run will save fits its disk."""

import errno
import logging
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from rltrain.config.schema.run import RunConfig
from rltrain.errors import InputError, describe_file_error

log = logging.getLogger(__name__)

_BESIDES_KEPT = 2
"""The best checkpoint, and the one that is being written."""


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    checkpoint: int
    other: int
    """What is on the disk once, such as the final export."""
    growth: int = 0
    """What a checkpoint gains by the run's end, as with a replay buffer."""


def check_room(folder: Path, config: RunConfig, steps: range, present: int, sizes: Sizes) -> None:
    """`folder` has `present` checkpoints, and `steps` are still to train. Refuses a run that could save nothing."""
    usage = shutil.disk_usage(folder if folder.exists() else folder.parent)
    if not steps or not usage.total:  # Some network file systems report no size at all.
        return
    surplus = max(0, present - config.keep - 1) if config.keep else 0  # These are deleted as the run begins.
    free, present = usage.free + surplus * sizes.checkpoint, present - surplus
    if free < sizes.checkpoint:
        full = describe_file_error(OSError(errno.ENOSPC, ""), path=folder)
        raise InputError(f"{full} One checkpoint takes {_size(sizes.checkpoint)}, and {_size(free)} is free.")
    every, each = config.save_every, sizes.checkpoint + sizes.growth
    count = 1 + ((steps[-1] - 1) // every - (steps[0] - 1) // every if every else 0)
    if config.keep:
        count = min(count, max(1, config.keep + _BESIDES_KEPT - present))
    if (needed := count * each + sizes.other) <= free:
        return
    fit = max(0, free - sizes.other) // each
    remedies = [f"run.keep={fit + present - _BESIDES_KEPT}"] if fit and fit + present > _BESIDES_KEPT else []
    remedies += [f"run.save_every={math.ceil(steps[-1] / fit) if fit > 1 else 0}"] if fit else []
    advice = f"Set {' or '.join(remedies)}, or free some space" if remedies else "Free some space"
    log.warning(
        f"This run will not fit its disk, where {_size(free)} is free. It needs up to {_size(needed)} for "
        f"{count} checkpoint{'s' * (count > 1)} of {_size(each)} and the final model. {advice}."
    )


def _size(count: int) -> str:
    unit, name = next((pair for pair in [(1e12, "TB"), (1e9, "GB"), (1e6, "MB")] if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"
