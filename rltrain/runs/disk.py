"""Whether what a run will save fits its disk."""

import errno
import logging
import math
import shutil

from rltrain.config.schema.run import RunConfig
from rltrain.errors import InputError, describe_file_error
from rltrain.runs.checkpoints import Checkpoints

log = logging.getLogger(__name__)

_BESIDES_KEPT = 2
"""The best checkpoint, and the one that is being written."""


def check_room(
    checkpoints: Checkpoints, config: RunConfig, steps: range, checkpoint: int, other: int, growth: int
) -> None:
    """Warns if the `steps` that are left will not fit, and refuses a run that could save nothing.

    In bytes: `checkpoint` is one now, `growth` what it gains by the end, as with a replay buffer, and `other` what is
    on the disk once, such as the final export.
    """
    folder, present = checkpoints.folder, len(checkpoints.steps())
    usage = shutil.disk_usage(folder if folder.exists() else folder.parent)
    if not steps or not usage.total:  # Some network file systems report no size at all.
        return
    surplus = max(0, present - config.keep - 1) if config.keep else 0  # These are deleted as the run begins.
    free, present = usage.free + surplus * checkpoint, present - surplus
    if free < checkpoint:
        full = describe_file_error(OSError(errno.ENOSPC, ""), path=folder)
        raise InputError(f"{full} One checkpoint takes {_size(checkpoint)}, and {_size(free)} is free.")
    every, each = config.save_every, checkpoint + growth
    count = 1 + ((steps[-1] - 1) // every - (steps[0] - 1) // every if every else 0)
    if config.keep:
        count = min(count, max(1, config.keep + _BESIDES_KEPT - present))
    if (needed := count * each + other) <= free:
        return
    fit = max(0, free - other) // each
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
