"""The user's functions that `rltrain.train` calls after each step."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from rltrain.errors import InputError, RunStoppedError
from rltrain.types import Metrics
from rltrain.user_code.function import RaisedError, UserFunction
from rltrain.user_code.state import ChangeWatch

log = logging.getLogger(__name__)

Callback = Callable[..., Any]
"""It may ask for `step` and `metrics`. It returns True to end the run after that step."""


class Callbacks:
    """A run's callbacks. Making one refuses a function that could not be called."""

    def __init__(self, callbacks: Iterable[Callback] | Callback | None, watch: ChangeWatch) -> None:
        """`watch` is of the objects that workers have copies of, which a callback cannot change."""
        self._watch = watch
        given = [callbacks] if callable(callbacks) else callbacks or ()
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"callbacks should be a list of functions, not {given!r:.60}.")
        self._functions = [
            UserFunction(f"callbacks[{index}]", callback, ("step", "metrics"), timeout_s=None)
            for index, callback in enumerate(given)
        ]
        self.stopped = False
        """Whether one has asked to end the run."""

    def after_step(self, step: int, metrics: Metrics) -> None:
        for index, function in enumerate(self._functions):
            try:
                result = function({"step": step, "metrics": dict(metrics)})
            except RaisedError as error:
                raise RunStoppedError(f"callbacks[{index}]: {error}") from error.__cause__
            if _is_true(result):
                log.info(f"callbacks[{index}] ends the run after step {step}.")
                self.stopped = True
        if self._functions:
            self._watch.check()


def _is_true(result: Any) -> bool:
    """Only a truth value counts, NumPy's and torch's too: a lambda around `file.write` returns a number by chance."""
    return (result.item() if getattr(result, "shape", None) == () else result) is True
