"""The training loop. Whether it is synchronous is up to the source, which may sample ahead."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

from rltrain.data.order import derive_seed
from rltrain.errors import AbandonedError
from rltrain.evaluation.evaluator import Evaluator
from rltrain.learning.estimator import Estimator
from rltrain.learning.learner import Learner
from rltrain.learning.rollback import Rollback
from rltrain.rollout.sources import RolloutSource
from rltrain.rollout.summary import staleness
from rltrain.runs.health import Health
from rltrain.runs.recorder import Recorder
from rltrain.runs.seeding import seeded
from rltrain.runs.signals import StopRequest
from rltrain.types import Metrics
from rltrain.weight_sync.sync import WeightSync


@dataclass
class Trainer:
    source: RolloutSource
    estimator: Estimator
    learner: Learner
    rollback: Rollback
    weight_sync: WeightSync
    evaluator: Evaluator | None
    recorder: Recorder
    health: Health
    stop: StopRequest
    eval_every: int

    def run(self, done: int, steps: int) -> None:
        """Trains the steps after `done`. Returns once the last is saved, and raises if it stops before.

        It runs inside `recorder.opened`, which saves the last step if anything fails.
        """
        recorder, finished = self.recorder, False
        with suppress(AbandonedError):
            self.weight_sync.sync(done)
            if self._evaluates(done, steps) and recorder.lacks_evaluation():
                recorder.add_evaluation(self._evaluate(done))
            while recorder.step < steps and not self.stop.before_step():
                step = recorder.step + 1
                with recorder.explaining_delay(), seeded(derive_seed(self.learner.seed, "torch", step)):
                    self._step(step, steps)
            finished = recorder.step == steps
        recorder.save()
        if not finished:
            raise self.stop.error(recorder.step, began_after=done)
        self.weight_sync.check(self.learner.policy)
        self.health.check_sampler(steps)  # Running the command again must not clear a failure at the last step.

    def _step(self, step: int, steps: int) -> None:
        started, recorder = perf_counter(), self.recorder
        collected = self.source.collect(step, self._tick)
        sampled = perf_counter()
        metrics = collected.metrics | staleness(collected.trajectories, step)
        self.health.check_rewards(metrics)
        self.health.check_staleness(step, metrics)
        metrics |= self.weight_sync.check(self.learner.policy)
        batch = self.estimator.estimate(collected.kept)
        advantages = batch.mean_advantages if batch else []
        recorder.rollouts(step, collected.trajectories, advantages, collected.metrics, collected.rejected)

        updates = self.learner.planned_updates(batch.groups if batch else 0, step)
        recorder.begin_update(self.rollback.prepare(updates, recorder.unsaved))
        metrics |= self.learner.update(batch, step)
        try:
            trained, evaluates = perf_counter(), self._evaluates(step, steps)
            metrics |= {"time/rollout": sampled - started, "time/train": trained - sampled}
            if (evaluates or step < steps) and not self.stop():
                self.weight_sync.sync(step)
            metrics |= {"time/publish": perf_counter() - trained, "time/step": perf_counter() - started}
            recorder.progress(step, metrics, collected.trajectories)
            self.health.observe(step, metrics)
            if evaluates:
                metrics |= self._evaluate(step)
        finally:  # The update stands, whatever became of the engine or the evaluation.
            recorder.end_step(step, metrics, self.health.state)
        self.rollback.release()
        self.health.check_sampler(step)
        if recorder.is_due(step):
            recorder.save(may_return_early=True)

    def _tick(self) -> None:
        if self.stop():
            raise AbandonedError
        self.weight_sync.mend()

    def _evaluates(self, step: int, steps: int) -> bool:
        due = self.eval_every > 0 and step % self.eval_every == 0
        return self.evaluator is not None and (step in (0, steps) or due or self.recorder.ranks(step))

    def _evaluate(self, step: int) -> Metrics:
        """A stop abandons it, and the resumed run makes up for it."""
        assert self.evaluator
        self._tick()
        started = perf_counter()
        metrics, answers = self.evaluator.evaluate(step, self._tick)
        self.recorder.evaluation(step, metrics, answers)
        return metrics | {"time/eval": perf_counter() - started}
