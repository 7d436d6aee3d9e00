"""Copies of a Gymnasium environment in a process each, which outlive a signal so that their run can save."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from time import monotonic
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

Build = Callable[[], gymnasium.Env[Any, Any]]

_CLOSING_S = 5.0


class Processes(AsyncVectorEnv):
    """An `AsyncVectorEnv` whose processes ignore signals, and are killed if they do not close in time."""

    def __init__(self, build: Build, num_envs: int) -> None:
        self.parent_pipes, self.processes = [], []
        builds = [partial(_build_deaf, build, os.getpid())] * num_envs
        try:
            # In Gymnasium 1.4's same-step mode, a reset overwrites the last observation if the array is reused.
            super().__init__(builds, autoreset_mode=AutoresetMode.DISABLED)
        finally:  # Also runs at exit, before multiprocessing would send SIGTERM and wait for ever.
            self._end = Finalize(self, _end, (self.parent_pipes, self.processes), exitpriority=0)

    def close_extras(self, *args: Any, **kwargs: Any) -> None:
        self._end()


def _build_deaf(build: Build, parent: int) -> gymnasium.Env[Any, Any]:
    """A terminal or a scheduler signals every process of a job. Gymnasium also builds one copy in the parent."""
    for name in ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if os.getpid() != parent and hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    return build()


def _end(pipes: Sequence[Any], processes: Sequence[Any]) -> None:
    open_pipes, deadline = [pipe for pipe in pipes if pipe is not None], monotonic() + _CLOSING_S
    for pipe in open_pipes:
        with suppress(OSError):
            pipe.send(("close", None))
    for process in processes:
        process.join(max(deadline - monotonic(), 0))
        process.kill()
        process.join()
    for pipe in open_pipes:
        pipe.close()
