"""A step of supervised training on a `Session`: take a batch of rows, compute the loss's gradient, update.

Nothing is sampled, unless a reward scores an evaluation set.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Protocol

from rltrain.callbacks import Callbacks
from rltrain.data.order import Order
from rltrain.evaluation.evaluator import Evaluator
from rltrain.learning.examples import Example
from rltrain.learning.rates import rate_at
from rltrain.learning.rollback import Rollback
from rltrain.loop import Loop
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.folder import RunFolder
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import StopRequest
from rltrain.session import Session
from rltrain.types import Metrics

_OF_THE_UPDATE = ("grad_norm", "lr", "experts/", "mtp/", "loss/mtp")
"""How the names begin of those of `optim_step`'s metrics that do not come from a sampler or from the loss."""


class TrainingExamples(Protocol):
    """An example for each row of the training data."""

    is_large: bool
    """Whether rows are checked only as their steps come, so that another stands in for a bad one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def replaced(self, indices: Sequence[int], examples: Sequence[Example]) -> int:
        """How many of those are stand-ins."""


@dataclass
class SupervisedTrainer(Loop):
    """The training loop of SFT and of DPO. A subclass has the loss, in `forward_backward` and in `measure`."""

    session: Session
    examples: TrainingExamples
    order: Order
    held_out: Mapping[str, Sequence[Example]]
    """The evaluation sets that hold responses."""
    evaluator: Evaluator | None
    """For the sets that a reward scores."""
    rollback: Rollback
    steps: int
    folder: RunFolder
    run_log: Recorder
    stop: StopRequest
    callbacks: Callbacks
    _synced_step: int | None = field(default=None, init=False)

    @abstractmethod
    def forward_backward(self, rows: list[int], batch: list[Example]) -> Metrics:
        """Adds the gradient of the loss on `batch`, which is those `rows` of `examples`. Returns `loss/<kind>`."""

    @abstractmethod
    def measure(self, name: str, examples: Sequence[Example]) -> Metrics:
        """Of an evaluation set: `loss`, and whatever else the kind reports. It calls `tick` as it goes."""

    def load(self, checkpoint: Checkpoint) -> None:
        """Is called before the run's folder is written to, so a checkpoint that is refused changes nothing."""
        self.session.load_run(checkpoint)

    def train_step(self, step: int) -> Metrics:
        session, started = self.session, perf_counter()
        with self.run_log.explaining_delay():
            rows = self.order.batch(step)
            # A row may come twice in a batch that spans two epochs, so its place is its group.
            batch = [tuple(replace(t, group=place) for t in self.examples[row]) for place, row in enumerate(rows)]
            self.run_log.begin_update(self.rollback.prepare(["policy"], self.run_log.unsaved))
            session.step, optim = step - 1, session.config.optim
            metrics = self.forward_backward(rows, batch)
            update = session.optim_step(rate_at(optim, optim.lr or 0.0, step, self.steps))
        metrics |= {name: value for name, value in update.items() if name.startswith(_OF_THE_UPDATE)}
        if self.examples.is_large:
            metrics["data/replaced_rows"] = self.examples.replaced(rows, batch)
        seconds = perf_counter() - started
        return metrics | _sizes(batch) | {"epoch": self.order.epochs(step), "time/train": seconds, "time/step": seconds}

    def after_update(self, step: int, metrics: Metrics) -> None:
        self.run_log.progress(step, metrics)

    def check(self, step: int) -> None:
        self.session.sampler_check.enforce(step)

    def start(self, step: int) -> None:
        """An engine that cannot start says so now, and not at the end of the training."""
        if self.evaluator:
            self._sync_weights(step)
            if step:  # Else the first evaluation does.
                self.session.weight_sync.check(self.session.policy)

    def finish(self) -> None:
        """Running the command again must not clear a failure of the last evaluation's sampler."""
        self.check(self.run_log.step)

    def evaluates(self, step: int) -> bool:
        return self.run_log.evaluates(step, self.is_last(step))

    def evaluate(self, step: int) -> Metrics:
        self.tick()
        metrics: Metrics = {}
        responses = None
        if self.evaluator:
            self._sync_weights(step)
            metrics, responses = self.evaluator.evaluate(step, self._tick_while_sampling)
            metrics |= self.session.weight_sync.check(self.session.policy)
        for name, examples in self.held_out.items():
            for key, value in self.measure(name, examples).items():
                if f"eval/{name}/{key}" in metrics:  # A reward may log an accuracy too.
                    metrics[f"eval/{name}/own_{key}"] = metrics[f"eval/{name}/{key}"]
                metrics[f"eval/{name}/{key}"] = value
        self.session.sampler_check.observe(step, metrics)
        self.run_log.evaluation(step, metrics, responses)
        return metrics

    def is_complete(self, step: int) -> bool:
        return step >= self.steps

    def state(self) -> Mapping[str, float]:
        return self.session.sampler_check.state

    def _sync_weights(self, step: int) -> None:
        if step != self._synced_step:
            self.session.sync_weights(step)
            self._synced_step = step

    def _tick_while_sampling(self) -> None:
        """Only then is the policy as it was last synced, which replacing a lost engine needs."""
        self.tick()
        self.session.weight_sync.mend()


def _sizes(batch: Sequence[Example]) -> Metrics:
    trajectories = [trajectory for example in batch for trajectory in example]
    return {
        "samples": len(batch),
        "tokens/trained": sum(trajectory.sampled_count for trajectory in trajectories),
        "tokens/total": sum(len(segment.token_ids) for trajectory in trajectories for segment in trajectory.segments),
    }
