"""A step of a control run: the algorithm acts and learns. `rltrain/loop.py` repeats it."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import torch

from rltrain.algorithms.schedules import lr_factor
from rltrain.callbacks import Callbacks
from rltrain.config.control import ControlConfig
from rltrain.control.algorithm import Algorithm
from rltrain.control.env_state import EnvState
from rltrain.control.evaluation import summarize
from rltrain.control.stream import Stream
from rltrain.data.order import derive_seed
from rltrain.errors import RunStoppedError
from rltrain.loop import Loop
from rltrain.runs.run_log import RunLog
from rltrain.runs.signals import StopRequest
from rltrain.types import Metrics

log = logging.getLogger(__name__)

Evaluate = Callable[[Callable[[], None]], Metrics]
"""It calls its argument before each move."""

POLICY_VERSION = "policy_format_version"
"""The entry of a manifest's `health` that holds `Algorithm.version`. Version 1 has none."""


def planned_steps(config: ControlConfig) -> int:
    """There are more if some of an environment's steps only reset it."""
    if config.data.train:
        return config.data.epochs
    return math.ceil(config.trainer.total_env_steps / (config.env.num_envs * config.rollout.steps_per_env))


def is_finished(config: ControlConfig, step: int, env_steps: float) -> bool:
    return step >= config.data.epochs if config.data.train else env_steps >= config.trainer.total_env_steps


@dataclass
class ControlTrainer(Loop):
    """The training loop of a control run."""

    config: ControlConfig
    algorithm: Algorithm
    stream: Stream | None
    """None for an algorithm that learns from recorded episodes."""
    env_state: EnvState
    evaluator: Evaluate | None
    run_log: RunLog
    stop: StopRequest
    callbacks: Callbacks

    def train_step(self, step: int) -> Metrics:
        config, started = self.config, perf_counter()
        torch.manual_seed(derive_seed(config.seed, "torch", step))
        self.run_log.begin_update(
            {"policy": self.algorithm.before_step(), "env": self.env_state.snapshot()} if self.run_log.unsaved else {}
        )
        metrics: Metrics = {"lr": self._set_lr(step)}
        metrics |= self.algorithm.step()
        self._check(step, metrics)
        metrics |= self._account(perf_counter() - started)
        if self.stream:
            self.env_state.capture(self.stream.env)
        return metrics

    def after_update(self, step: int, metrics: Metrics) -> None:
        self.run_log.display.control_step(step, metrics, self.is_last(step))

    def evaluates(self, step: int) -> bool:
        every = self.config.eval.every
        is_due = every > 0 and (step % every == 0 or self.run_log.ranks(step))
        return self.evaluator is not None and step > 0 and (self.is_last(step) or is_due)

    def evaluate(self, step: int) -> Metrics:
        assert self.evaluator
        metrics = self.evaluator(self.tick)
        log.info(f"Evaluation after step {step}: {_evaluation(metrics, self.config.eval.episodes)}")
        return metrics

    def is_complete(self, step: int) -> bool:
        return is_finished(self.config, step, self.stream.env_steps if self.stream else 0)

    def state(self) -> Mapping[str, float]:
        return {POLICY_VERSION: self.algorithm.version} | ({"env_steps": self.stream.env_steps} if self.stream else {})

    def _set_lr(self, step: int) -> float:
        optim, steps = self.config.optim, planned_steps(self.config)
        lr = optim.lr * lr_factor(min(step, steps), steps, optim.schedule, optim.warmup_steps, optim.min_lr_ratio)
        for optimizer in self.algorithm.optimizers.values():
            optimizer.lr = lr
        return lr

    def _check(self, step: int, metrics: Metrics) -> None:
        # Even if the gradient is finite: normalisation clips an infinity, but its statistics keep it.
        if fault := self.stream and self.stream.fault():
            raise RunStoppedError(f"In step {step}, {fault}")
        if not math.isfinite(metrics["grad_norm"] or 0.0):
            raise RunStoppedError(
                f"In step {step}, the gradient was NaN or infinite. Lower optim.lr, or scale the rewards."
            )

    def _account(self, seconds: float) -> Metrics:
        if not (stream := self.stream):
            return {"time/step": seconds}
        before, (in_env, stream.seconds) = stream.env_steps, (stream.seconds, 0.0)
        metrics = summarize(stream.take_episodes(), stream.env.agents, "episode")
        if stream.env_steps == before and self.config.rollout.steps_per_env > 1:
            raise RunStoppedError("No agent was active in a whole step, so the environment seems stuck.")
        rate = (stream.env_steps - before) / seconds
        return metrics | {
            "env_steps": stream.env_steps,
            "env_steps_per_s": rate,
            "time/env": in_env,
            "time/step": seconds,
        }


def _evaluation(metrics: Metrics, episodes: int) -> str:
    agents = {key.removeprefix("eval/return/"): value for key, value in metrics.items() if "eval/return/" in key}
    each = "".join(f"; {agent} {value:.5g}" for agent, value in agents.items()) if len(agents) <= 4 else ""
    mean, deviation = metrics["eval/return"], metrics["eval/return_std"]
    return f"return {mean:.5g} over {episodes} episodes, deviation {deviation:.3g}{each}"
