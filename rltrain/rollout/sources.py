"""Where a step's trajectories come from: the policy, or an earlier run's files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rltrain.data.order import Order, derive_seed
from rltrain.data.prompts import Prompt
from rltrain.engines.protocol import Sampling
from rltrain.errors import InputError
from rltrain.rollout.episodes import Player
from rltrain.runs import rollout_files
from rltrain.trajectory import Trajectory


class Source(Protocol):
    def collect(self, step: int, abandon: Callable[[], bool]) -> list[Trajectory]: ...


@dataclass(frozen=True)
class LiveSource:
    player: Player
    prompts: Sequence[Prompt]
    order: Order
    group_size: int
    sampling: Sampling

    def collect(self, step: int, abandon: Callable[[], bool]) -> list[Trajectory]:
        prompts = [self.prompts[index] for index in self.order.batch(step)]
        seed = derive_seed(self.order.seed, "step", step)
        episodes = self.player.play(prompts, self.group_size, self.sampling, seed, abandon)
        return [episode.trajectory for episode in episodes]


@dataclass(frozen=True)
class SavedSource:
    folder: Path
    vocabulary: int

    def collect(self, step: int, abandon: Callable[[], bool]) -> list[Trajectory]:
        path = rollout_files.path_for(self.folder, step)
        trajectories = rollout_files.read(path)
        ids = [segment.token_ids for trajectory in trajectories for segment in trajectory.segments]
        if min(map(min, ids)) < 0 or max(map(max, ids)) >= self.vocabulary:
            raise InputError(f"{path} has token ids outside the model's {self.vocabulary}. Another model sampled it.")
        return trajectories
