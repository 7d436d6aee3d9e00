"""The loop that every kind of run shares: train a step, evaluate, record, save, call back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter

from rltrain.callbacks import Callbacks
from rltrain.errors import AbandonedError
from rltrain.runs.run_log import RunLog
from rltrain.runs.signals import StopRequest
from rltrain.types import Metrics


class Loop(ABC):
    """A subclass says what a step is. Steps count from 1, and step 0 stands for the model before training."""

    run_log: RunLog
    stop: StopRequest
    callbacks: Callbacks

    def run(self) -> None:
        """Returns once the last step is saved, and raises if a signal or the time limit stops it before.

        It runs inside `run_log.opened`, which saves the last step if anything fails.
        """
        run_log, began_after, finished = self.run_log, self.run_log.step, False
        with suppress(AbandonedError):
            self.start(began_after)
            self._make_up_evaluation()
            while not self.is_last(run_log.step) and not self.stop.before_step():
                self._take_step(run_log.step + 1)
            if self.callbacks.stopped:
                self._make_up_evaluation()
            finished = self.is_last(run_log.step)
        run_log.save()
        if not finished:
            raise self.stop.error(run_log.step, began_after)
        self.finish()

    def _take_step(self, step: int) -> None:
        metrics = self.train_step(step)
        try:
            self.after_update(step, metrics)
            if self.evaluates(step):
                metrics |= self._timed_evaluation(step)
        finally:  # The update stands, whatever became of the engine or the evaluation.
            self.run_log.end_step(step, metrics, self.state())
        self.check(step)
        if self.run_log.is_due(step):
            self.run_log.save(may_return_early=True)
        self.callbacks.after_step(step, metrics)

    def _make_up_evaluation(self) -> None:
        step = self.run_log.step
        if self.evaluates(step) and self.run_log.lacks_evaluation():
            self.run_log.add_evaluation(self._timed_evaluation(step))

    def _timed_evaluation(self, step: int) -> Metrics:
        """A stop abandons it, and the resumed run makes up for it."""
        started = perf_counter()
        return self.evaluate(step) | {"time/eval": perf_counter() - started}

    def tick(self) -> None:
        """Call it during a long wait, which it ends if the run is to stop."""
        if self.stop():
            raise AbandonedError

    def is_last(self, step: int) -> bool:
        return self.callbacks.stopped or self.is_complete(step)

    def start(self, step: int) -> None:  # noqa: B027
        """Makes ready to go on after `step`."""

    @abstractmethod
    def train_step(self, step: int) -> Metrics:
        """Gets a batch and updates the model. If it raises, the step has not happened."""

    @abstractmethod
    def after_update(self, step: int, metrics: Metrics) -> None:
        """Shows the step, and may add to its metrics. If it raises, the step still counts."""

    @abstractmethod
    def evaluates(self, step: int) -> bool: ...

    @abstractmethod
    def evaluate(self, step: int) -> Metrics: ...

    @abstractmethod
    def is_complete(self, step: int) -> bool:
        """Whether the settings ask for no step after this one."""

    @abstractmethod
    def state(self) -> Mapping[str, float]:
        """What a checkpoint's manifest remembers for a resumed run."""

    def check(self, step: int) -> None:  # noqa: B027
        """Raises if the step, now recorded, shows that the run must not go on."""

    def finish(self) -> None:  # noqa: B027
        """The same, once the last step is saved."""
