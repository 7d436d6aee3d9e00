"""The training loop."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import torch

from rltrain.data.order import derive_seed
from rltrain.engines.protocol import Engine
from rltrain.errors import RunInterruptedError, RunStoppedError
from rltrain.learning.estimator import Estimator
from rltrain.learning.learner import Learner
from rltrain.rollout.episodes import AbandonedError
from rltrain.rollout.evaluation import Evaluator
from rltrain.rollout.sources import Source
from rltrain.rollout.summary import summarize
from rltrain.runs.health import Health
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import StopRequest
from rltrain.trajectory import Metrics


@dataclass
class Trainer:
    source: Source
    estimator: Estimator
    learner: Learner
    engine: Engine
    evaluator: Evaluator | None
    recorder: Recorder
    health: Health
    eval_every: int
    save_every: int

    def run(self, done: int, steps: int, stop: StopRequest) -> None:
        """Trains the steps after `done`. Returns once the last is saved, and raises if it stops before."""
        with suppress(AbandonedError):
            self._publish(done)
            if done == 0 and self.evaluator:
                self.recorder.end_step(0, self._evaluate(0, stop), self.health.state)
            while done < steps and not stop():
                self._step(done + 1, done + 1 == steps, stop)
                done += 1
        self.recorder.save()
        if done < steps:
            raise RunInterruptedError(f"Stopped after step {done}.", stop.signal_number or 0)
        self.health.check_sampler(done)  # Running the command again must not clear a failure at the last step.

    def _step(self, step: int, last: bool, stop: StopRequest) -> None:
        started = perf_counter()
        torch.manual_seed(derive_seed(self.learner.seed, "torch", step))  # For the user's advantage or loss.
        trajectories = self.source.collect(step, abandon=stop)
        sampled = perf_counter()
        with self.recorder.saving_on(RunStoppedError):
            self.health.check_rewards(trajectories)

        batch = self.estimator.estimate(trajectories)
        self.recorder.rollouts(step, trajectories, batch.mean_advantages if batch else [])
        metrics = summarize(trajectories) | self.learner.update(batch, step)
        trained = perf_counter()
        self._publish(step)

        metrics |= {
            "time/rollout": sampled - started,
            "time/train": trained - sampled,
            "time/step": perf_counter() - started,
        }
        self.recorder.progress(step, metrics, trajectories)
        self.health.observe(step, metrics)
        if last or _due(step, self.eval_every):
            metrics |= self._evaluate(step, StopRequest())
        self.recorder.end_step(step, metrics, self.health.state)
        with self.recorder.saving_on(RunStoppedError):
            self.health.check_sampler(step)
        if _due(step, self.save_every):
            self.recorder.save()

    def _publish(self, version: int) -> None:
        self.engine.accept(self.learner.policy.publish(self.engine.sender(), version))

    def _evaluate(self, step: int, stop: StopRequest) -> Metrics:
        if self.evaluator is None:
            return {}
        metrics, answers = self.evaluator.evaluate(abandon=stop)
        self.recorder.evaluation(step, metrics, answers)
        return metrics


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
