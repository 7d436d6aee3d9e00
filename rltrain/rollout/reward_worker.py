"""A process that scores responses, so that a reward that hangs or crashes can be ended alone.

It reads pickles from standard input (a `RewardSpec`, then `RewardCall`s) and answers each on standard output.
"""

import faulthandler
import os
import pickle
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from rlgym import Task, names, registry
from rltrain.errors import InputError
from rltrain.extensions import blame, locate
from rltrain.rollout.reward_function import RewardFunction, read_score
from rltrain.runs.signals import STOP_SIGNALS
from rltrain.trajectory import Failure


@dataclass(frozen=True)
class RewardSpec:
    """A function's name or, without one, an environment's factory."""

    function: str | None
    env: registry.Factory | str | None
    args: dict[str, Any]
    timeout_s: float
    columns: frozenset[str] = frozenset()
    """Those that every row has."""
    has_answers: bool = True


@dataclass(frozen=True)
class RewardCall:
    response: str
    task: Task
    seed: int


@dataclass(frozen=True)
class Outcome:
    score: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    failure: Failure | None = None
    detail: str = ""


def _build(requests: BinaryIO) -> tuple[Callable[[str, Task], Any], float]:
    with blame("env.id"):
        spec: RewardSpec = pickle.load(requests)
        if spec.function is None:
            assert spec.env is not None
            return registry.build(spec.env, spec.args).score, spec.timeout_s
    with blame("reward.function"):
        function = RewardFunction(names.load(spec.function), spec.args)
    function.check(spec.columns, spec.has_answers)
    return function, spec.timeout_s


def _answer(score: Callable[[str, Task], Any], call: RewardCall) -> Outcome:
    # A reward that draws random numbers then gives the same score whichever worker runs it, and after a resume.
    random.seed(call.seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(call.seed % 2**32)
    try:
        return Outcome(*read_score(score(call.response, call.task)))
    except Exception as error:
        return Outcome(failure=Failure.ERROR, detail=locate(error))


def _end_with_parent(parent: int) -> None:
    """A run that is killed cannot end this process, nor those that the reward has started."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    # The reward keeps print() and input(), but away from the pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    # A scheduler signals every process of a job. The run saves and ends this one; dying first would spoil a step.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    if sys.platform != "win32":
        # multiprocessing ends its children with SIGTERM, so those must not inherit the handler.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def reply(message: object) -> None:
        sys.stdout.flush()
        replies.write(pickle.dumps(message))
        replies.flush()

    try:
        score, timeout_s = _build(requests)
    except InputError as error:
        return reply(str(error))
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        reply(None)
        while True:
            call = pickle.load(requests)
            # For a killed run whose reward holds the GIL, where no thread of ours can act.
            faulthandler.dump_traceback_later(timeout_s + 2, exit=True, file=nowhere)
            outcome = _answer(score, call)
            faulthandler.cancel_dump_traceback_later()
            reply(outcome)
