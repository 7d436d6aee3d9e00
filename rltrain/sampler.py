"""The loop of a run that only samples, for another run to train on."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

from rltrain.data.order import derive_seed
from rltrain.errors import AbandonedError
from rltrain.evaluation.evaluator import Evaluator
from rltrain.rollout.sources import RolloutSource
from rltrain.runs.health import Health
from rltrain.runs.recorder import Recorder
from rltrain.runs.seeding import seeded
from rltrain.runs.signals import StopRequest
from rltrain.weight_sync.sync import WeightSync


@dataclass
class Sampler:
    source: RolloutSource
    weight_sync: WeightSync
    evaluator: Evaluator | None
    recorder: Recorder
    health: Health
    stop: StopRequest
    seed: int

    def run(self, done: int, steps: int) -> None:
        with suppress(AbandonedError):
            self.weight_sync.sync(0)
            if done == 0 and self.evaluator:
                metrics, answers = self.evaluator.evaluate(0, self._tick)
                self.recorder.evaluation(0, metrics, answers)
                self.recorder.add_evaluation(metrics)
            while self.recorder.step < steps and not self.stop.before_step():
                step = self.recorder.step + 1
                with self.recorder.explaining_delay(), seeded(derive_seed(self.seed, "torch", step)):
                    self._step(step)
        if self.recorder.step < steps:
            raise self.stop.error(self.recorder.step, began_after=done)

    def _step(self, step: int) -> None:
        started = perf_counter()
        collected = self.source.collect(step, self._tick)
        self.health.check_rewards(collected.metrics)
        self.recorder.rollouts(step, collected.trajectories, None, collected.metrics, collected.rejected)
        metrics = collected.metrics | dict.fromkeys(["time/rollout", "time/step"], perf_counter() - started)
        self.recorder.progress(step, metrics, collected.trajectories)
        self.health.observe(step, metrics)
        self.recorder.end_step(step, metrics, self.health.state)
        self.recorder.save()

    def _tick(self) -> None:
        if self.stop():
            raise AbandonedError
        self.weight_sync.mend()
