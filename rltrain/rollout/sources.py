"""Where a step's trajectories come from: the policy, or an earlier run's files."""

import math
import random
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

from rltrain.data.large import LazyPrompts
from rltrain.data.order import Order, derive_seed
from rltrain.data.prompts import TokenizedPrompt
from rltrain.errors import AbandonedError, InputError
from rltrain.rollout.episodes import EpisodeRunner
from rltrain.rollout.event_loop import TICK_S, Tick
from rltrain.rollout.filters import Filter, ScoredGroup
from rltrain.rollout.summary import summarize
from rltrain.runs import rollout_files
from rltrain.types import Metrics, Routing, Sampling, Trajectory
from rltrain.user_code import deadlines


@dataclass(frozen=True)
class Rollouts:
    """One step's trajectories, and their metrics."""

    trajectories: list[Trajectory]
    """What is saved. Where a filter kept nothing, the step's own batch without its rewards."""
    metrics: Metrics
    """Of all that was sampled."""
    rejected: Sequence[list[Trajectory]] = ()
    """The groups that were sampled and, by a filter, are not trained on."""

    @property
    def kept(self) -> list[Trajectory]:
        return [] if self.metrics.get("filter/groups") == 0 else self.trajectories


class RolloutSource(Protocol):
    """What the training loop gets each step's rollouts from."""

    def collect(self, step: int, tick: Tick) -> Rollouts: ...


@dataclass(frozen=True)
class LiveSource:
    """Samples each step's batch from the policy. With a filter, it samples more prompts for the groups rejected."""

    runner: EpisodeRunner
    prompts: Sequence[TokenizedPrompt]
    order: Order
    group_size: int
    sampling: Sampling
    reward_noise: float = 0.0
    filter: Filter | None = None
    max_oversampling: float = 1.0

    def collect(self, step: int, tick: Tick) -> Rollouts:
        rows, seed = self.order.batch(step), derive_seed(self.order.seed, "step", step)
        prompts = [self.prompts[index] for index in rows]
        counts: Metrics = {}
        if isinstance(self.prompts, LazyPrompts):
            counts["data/replaced_rows"] = sum(prompt.row != row for prompt, row in zip(prompts, rows, strict=True))
        own, passed = self._round(prompts, step, seed, tick)
        if self.filter is None:
            return Rollouts(own, summarize(own) | counts)
        wanted = sampled = len(rows)
        most = int(round(self.max_oversampling * wanted, 6))  # 1.15 * 100 is just under 115.
        spares, rounds = self.order.spares(step), 1
        replacements: list[Trajectory] = []
        while len(passed) < wanted and sampled < most:
            count = _round_size(wanted - len(passed), len(passed) / sampled, most - sampled)
            prompts = [self.prompts[index] for index in islice(spares, count)]
            extra, more = self._round(prompts, step, derive_seed(seed, "round", rounds), tick)
            replacements += extra
            passed += more
            sampled, rounds = sampled + count, rounds + 1
        groups = passed[:wanted]
        metrics = summarize(own, replacements) | {
            **counts,
            "filter/kept": len(passed) / sampled,
            "filter/prompts": sampled,
            "filter/rounds": rounds,
            "filter/groups": len(groups),
            "filter/missing": wanted - len(groups),
        }
        kept = [replace(trajectory, group=number) for number, group in enumerate(groups) for trajectory in group]
        trained = {id(trajectory) for group in groups for trajectory in group}
        rejected = [group for group in self._groups(own + replacements) if id(group[0]) not in trained]
        return Rollouts(kept or [replace(trajectory, reward=None) for trajectory in own], metrics, rejected)

    def _round(
        self, prompts: list[TokenizedPrompt], step: int, seed: int, tick: Tick
    ) -> tuple[list[Trajectory], list[list[Trajectory]]]:
        """Every trajectory, and the groups that pass the filter."""
        trajectories = self.runner.run(prompts, self.group_size, self.sampling, seed, tick, step)
        if self.reward_noise:
            draw = random.Random(seed)
            trajectories = [_with_noise(trajectory, draw.gauss(0, self.reward_noise)) for trajectory in trajectories]
        groups = zip(prompts, self._groups(trajectories), strict=True)
        return trajectories, [group for prompt, group in groups if self._passes(prompt, group)]

    def _groups(self, trajectories: list[Trajectory]) -> list[list[Trajectory]]:
        return [trajectories[start : start + self.group_size] for start in range(0, len(trajectories), self.group_size)]

    def _passes(self, prompt: TokenizedPrompt, group: list[Trajectory]) -> bool:
        if self.filter is None:
            return True
        scored = [trajectory for trajectory in group if trajectory.reward is not None]
        return bool(scored) and self.filter(ScoredGroup(prompt.task, scored))


def _round_size(missing: int, share: float, most: int) -> int:
    """Enough prompts at the share that has passed so far, and a deviation more: each round waits for its slowest."""
    return min(math.ceil((missing + math.sqrt(missing * (1 - share))) / share), most) if share else most


def _with_noise(trajectory: Trajectory, noise: float) -> Trajectory:
    if trajectory.reward is None:  # A reward that skips what it cannot read would skip all of a hopeless model's.
        skipped = trajectory.failure is None and not trajectory.stop_reason.cut_off
        return replace(trajectory, reward=noise) if skipped else trajectory
    parts = {**trajectory.reward_parts, "without_noise": trajectory.reward}
    return replace(trajectory, reward=trajectory.reward + noise, reward_parts=parts)


class AheadSource:
    """Samples the next `staleness` steps' batches while this one trains.

    Step n is collected once version n - 1 is out, so batch n + staleness may begin then, and no sooner. Step n always
    gets the nth batch, so a checkpoint needs no record of what was in flight: a resumed run samples it again.
    """

    def __init__(self, source: RolloutSource, staleness: int, steps: int) -> None:
        self._source, self._staleness, self._steps = source, staleness, steps
        self._threads = ThreadPoolExecutor(staleness + 1, thread_name_prefix="rollout")
        self._batches: dict[int, Future[Rollouts]] = {}
        self._closed = threading.Event()

    def collect(self, step: int, tick: Tick) -> Rollouts:
        for ahead in range(step, min(step + self._staleness, self._steps) + 1):
            if ahead not in self._batches:
                self._batches[ahead] = self._threads.submit(self._sample, ahead)
        while not self._batches[step].done():
            tick()
            wait([self._batches[step]], TICK_S)
        return self._batches.pop(step).result()

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown()

    def _sample(self, step: int) -> Rollouts:
        with deadlines.abandoning_when(self._closed.is_set):
            return self._source.collect(step, self._unless_closed)

    def _unless_closed(self) -> None:
        if self._closed.is_set():
            raise AbandonedError


@dataclass(frozen=True)
class SavedSource:
    """Reads each step's batch from the rollout files of an earlier run."""

    folder: Path
    vocabulary: int
    routing: Routing | None = None
    """The model's, if experts are replayed."""

    def collect(self, step: int, tick: Tick) -> Rollouts:
        path = rollout_files.path_for(self.folder, step)
        trajectories = rollout_files.read(path, self.routing)
        ids = [segment.token_ids for trajectory in trajectories for segment in trajectory.segments]
        if any(own.min() < 0 or own.max() >= self.vocabulary for own in ids):
            raise InputError(f"{path} has token ids outside the model's {self.vocabulary}. Another model sampled it.")
        return Rollouts(trajectories, summarize(trajectories) | rollout_files.read_metrics(path))
