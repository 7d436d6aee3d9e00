"""A run that is killed at a chosen change to its folder."""

import itertools
import os
import signal
import sys

import rltrain


def train_until_killed(settings, moment):
    """SIGKILLs itself just before the run's nth change to its folder."""
    events = itertools.count()

    def watch(event, details):
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (
            event == "open" and details[1] in ("w", "a", None)
        )
        inside = str(details[0] if details else "").startswith(settings["run.dir"]) or event == "os.remove"
        if changes and inside and next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    rltrain.train(settings)
