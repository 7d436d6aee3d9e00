"""The training loop. Whether it is synchronous is up to the source, which may sample ahead."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import torch

from rltrain.data.order import derive_seed
from rltrain.errors import AbandonedError, RunStoppedError
from rltrain.learning.estimator import Estimator
from rltrain.learning.learner import Learner
from rltrain.rollout.evaluation import Evaluator
from rltrain.rollout.publisher import Publisher
from rltrain.rollout.sources import Source
from rltrain.rollout.summary import staleness
from rltrain.runs.health import Health
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import StopRequest
from rltrain.trajectory import Metrics


@dataclass
class Trainer:
    source: Source
    estimator: Estimator
    learner: Learner
    publisher: Publisher
    evaluator: Evaluator | None
    recorder: Recorder
    health: Health
    stop: StopRequest
    eval_every: int
    save_every: int

    def run(self, done: int, steps: int) -> None:
        """Trains the steps after `done`. Returns once the last is saved, and raises if it stops before."""
        recorder, finished = self.recorder, False
        with suppress(AbandonedError):
            self.publisher.publish(done)
            if self._evaluates(done, steps) and recorder.lacks_evaluation():
                recorder.add_evaluation(self._evaluate(done))
            while recorder.step < steps and not self.stop.before_step():
                with recorder.explaining_delay():
                    self._step(recorder.step + 1, steps)
            finished = recorder.step == steps
        recorder.save()
        if not finished:
            raise self.stop.error(recorder.step, began_after=done)
        self.publisher.check(self.learner.policy)
        self.health.check_sampler(steps)  # Running the command again must not clear a failure at the last step.

    def _step(self, step: int, steps: int) -> None:
        started = perf_counter()
        torch.manual_seed(derive_seed(self.learner.seed, "torch", step))  # For the user's advantage or loss.
        with self.recorder.saving_on(RunStoppedError):
            collected = self.source.collect(step, self._tick)
            sampled = perf_counter()
            metrics = collected.metrics | staleness(collected.trajectories, step)
            self.health.check_rewards(metrics)
            self.health.check_staleness(step, metrics)
            metrics |= self.publisher.check(self.learner.policy)
            batch = self.estimator.estimate(collected.kept)

        self.recorder.rollouts(step, collected.trajectories, batch.mean_advantages if batch else [], collected.metrics)
        metrics |= self.learner.update(batch, step)
        trained = perf_counter()
        metrics |= {"time/rollout": sampled - started, "time/train": trained - sampled}

        evaluates = self._evaluates(step, steps)
        with self.recorder.saving_on(RunStoppedError):
            try:
                if (evaluates or step < steps) and not self.stop():
                    self.publisher.publish(step)
                metrics |= {"time/publish": perf_counter() - trained, "time/step": perf_counter() - started}
                self.recorder.progress(step, metrics, collected.trajectories)
                self.health.observe(step, metrics)
                if evaluates:
                    metrics |= self._evaluate(step)
            finally:  # The update stands, whatever became of the engine or the evaluation.
                self.recorder.end_step(step, metrics, self.health.state)
            self.health.check_sampler(step)
        if _due(step, self.save_every):
            self.recorder.save(may_return_early=True)

    def _tick(self) -> None:
        if self.stop():
            raise AbandonedError
        self.publisher.mend()

    def _evaluates(self, step: int, steps: int) -> bool:
        return self.evaluator is not None and (step in (0, steps) or _due(step, self.eval_every))

    def _evaluate(self, step: int) -> Metrics:
        """A stop abandons it, and the resumed run makes up for it."""
        assert self.evaluator
        self._tick()
        started = perf_counter()
        metrics, answers = self.evaluator.evaluate(self._tick)
        self.recorder.evaluation(step, metrics, answers)
        return metrics | {"time/eval": perf_counter() - started}


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
