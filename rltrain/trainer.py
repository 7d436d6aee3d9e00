"""A step of reinforcement learning on a `Session`: sample, estimate advantages, update, sync the weights.

`loop.py` repeats it, and evaluates and saves in between.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from time import perf_counter

import torch

from rltrain.algorithms.batch import Batch
from rltrain.callbacks import Callbacks
from rltrain.data.order import derive_seed
from rltrain.evaluation.evaluator import Evaluator
from rltrain.learning.comparison import compare, score_some
from rltrain.learning.critic import update_critic
from rltrain.learning.estimator import Estimator
from rltrain.learning.minibatches import count_minibatches, mean_metrics, minibatches
from rltrain.learning.rates import rate_at
from rltrain.learning.rollback import Rollback
from rltrain.loop import Loop
from rltrain.rollout.sources import RolloutSource
from rltrain.rollout.summary import staleness
from rltrain.runs.health import Health
from rltrain.runs.recorder import Recorder
from rltrain.runs.seeding import seeded
from rltrain.runs.signals import StopRequest
from rltrain.session import Session
from rltrain.types import Metrics


@dataclass
class Trainer(Loop):
    """The training loop of a language run, written on a `Session`."""

    session: Session
    source: RolloutSource
    """Gives each step its scored trajectories: the policy's, which it may sample ahead, or an earlier run's."""
    estimator: Estimator | None
    """None in a run that only samples."""
    evaluator: Evaluator | None
    health: Health
    rollback: Rollback
    steps: int
    run_log: Recorder
    stop: StopRequest
    callbacks: Callbacks

    def train_step(self, step: int) -> Metrics:
        session, started = self.session, perf_counter()
        with self.run_log.explaining_delay(), seeded(derive_seed(session.config.seed, "torch", step)):
            rollouts = self.source.collect(step, self.tick)
            metrics = rollouts.metrics | {"time/rollout": (sampled := perf_counter()) - started}
            self.health.check_rewards(metrics)
            if self.estimator is None:
                self.run_log.rollouts(step, rollouts.trajectories, None, rollouts.metrics, rollouts.rejected)
                return metrics | {"time/step": perf_counter() - started}

            metrics |= staleness(rollouts.trajectories, step)
            self.health.check_staleness(step, metrics)
            metrics |= session.weight_sync.check(session.policy)

            batch = self.estimator.estimate(rollouts.kept)
            advantages = batch.mean_advantages if batch else []
            self.run_log.rollouts(step, rollouts.trajectories, advantages, rollouts.metrics, rollouts.rejected)

            updates = self.planned_updates(batch.groups if batch else 0, step)
            self.run_log.begin_update(self.rollback.prepare(updates, self.run_log.unsaved))
            metrics |= self.update(batch, step)
        return metrics | {"time/train": perf_counter() - sampled, "time/step": perf_counter() - started}

    def update(self, batch: Batch | None, step: int) -> Metrics:
        """Of the policy and of any critic. Losses and gradient norms are means over the step's mini-batches."""
        metrics: Metrics = {"loss/policy": None, "grad_norm": None, "lr": 0.0, "logprob_gap": None}
        if batch is None:
            return metrics
        config, critic = self.session.config, self.session.parts.trained.get("critic")
        algorithm = config.algorithm
        split = minibatches(algorithm, batch.trajectories, config.seed, step)
        logprobs = batch.targets.old_logprobs
        logprobs = torch.full_like(batch.targets.advantages, torch.nan) if logprobs is None else logprobs
        if self._trains_policy(step):
            metrics |= self._update_policy(batch, split, logprobs, step)
        else:
            score_some(self.session.policy, batch, logprobs)
        if critic is not None:
            lr, clip = rate_at(config.optim, config.critic.lr, step, self.steps), config.critic.value_clip
            metrics |= update_critic(
                critic, batch, split, lr, clip, algorithm.aggregation, config.rollout.max_new_tokens
            )
        return metrics | compare(batch, logprobs, step - 1, algorithm.kl.estimator)

    def _update_policy(self, batch: Batch, split: list[list[int]], old_logprobs: torch.Tensor, step: int) -> Metrics:
        """`old_logprobs` are the policy's before the first update. It fills in the rows that are NaN and are needed."""
        session, config, results = self.session, self.session.config, []
        delay = config.critic.warmup_steps
        lr = rate_at(config.optim, config.optim.lr or 0.0, step - delay, self.steps - delay)
        # The first mini-batch is on-policy, so its own forward pass gives its old log-probs.
        later = sorted(set(session.contributing_rows(batch)) - set(split[0]))
        if batch.targets.old_logprobs is None and later:
            scores = session.policy.score([batch.trajectories[row] for row in later])
            old_logprobs[later, : scores.shape[1]] = scores
        for number, rows in enumerate(split):
            targets = replace(batch.targets, old_logprobs=old_logprobs if number else None).take(rows)
            session.step = step - 1
            result = session.forward_backward(Batch([batch.trajectories[row] for row in rows], targets))
            if number == 0:
                if batch.targets.old_logprobs is None:
                    old_logprobs[rows, : result.scores.shape[1]] = result.scores
                score_some(session.policy, batch, old_logprobs)  # Momentum moves the policy even on a zero gradient.
            results.append(session.optim_step(lr))
        return mean_metrics(results) | {"lr": lr}

    def after_update(self, step: int, metrics: Metrics) -> None:
        if self.estimator:
            started = perf_counter()
            if (self.evaluates(step) or step < self.steps) and not self.stop():
                self.session.sync_weights(step)
            seconds = perf_counter() - started
            metrics |= {"time/publish": seconds, "time/step": (metrics["time/step"] or 0.0) + seconds}
        self.run_log.progress(step, metrics)
        self.session.sampler_check.observe(step, metrics)
        self.health.observe(step, metrics)

    def check(self, step: int) -> None:
        self.rollback.release()
        self.session.sampler_check.enforce(step)

    def start(self, step: int) -> None:
        self.session.sync_weights(step if self.estimator else 0)

    def finish(self) -> None:
        """Checks the last weights that were synced. Running the command again must not clear a failure there."""
        if self.estimator:
            self.session.weight_sync.check(self.session.policy)
            self.session.sampler_check.enforce(self.run_log.step)

    def tick(self) -> None:
        super().tick()
        self.session.weight_sync.mend()

    def evaluates(self, step: int) -> bool:
        return self.run_log.evaluates(step, self.is_last(step)) and (step == 0 or self.estimator is not None)

    def evaluate(self, step: int) -> Metrics:
        assert self.evaluator
        self.tick()
        metrics, responses = self.evaluator.evaluate(step, self.tick)
        self.run_log.evaluation(step, metrics, responses)
        return metrics

    def is_complete(self, step: int) -> bool:
        return step >= self.steps

    def state(self) -> Mapping[str, float]:
        return self.health.state | self.session.sampler_check.state

    def planned_updates(self, groups: int, step: int) -> list[str]:
        """The role of each optimizer step that `update` takes on a batch of so many groups, in order."""
        roles = ["policy"] * self._trains_policy(step) + ["critic"] * ("critic" in self.session.parts.trained)
        return [role for role in roles for _ in range(count_minibatches(self.session.config.algorithm, groups))]

    def _trains_policy(self, step: int) -> bool:
        critic = self.session.config.critic
        return not critic.only and step > critic.warmup_steps
