"""Scores the policy on the evaluation sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rltrain.data.order import derive_seed
from rltrain.data.prompts import Prompt
from rltrain.engines.protocol import Sampling
from rltrain.rollout.episodes import Player, Tick
from rltrain.rollout.summary import counts, mean
from rltrain.runs.answers import Answer
from rltrain.trajectory import Metrics


@dataclass(frozen=True)
class EvalSet:
    player: Player
    prompts: Sequence[Prompt]
    sampling: Sampling


@dataclass(frozen=True)
class Evaluator:
    sets: Mapping[str, EvalSet]
    seed: int

    def evaluate(self, tick: Tick) -> tuple[Metrics, list[Answer]]:
        metrics: Metrics = {}
        answers = []
        for name, given in self.sets.items():
            player, prompts = given.player, given.prompts
            if player.config.on_truncated == "drop":
                # Leaving out the answers that ran on would flatter the model.
                player = replace(player, config=player.config.model_copy(update={"on_truncated": "score"}))
            episodes = player.play(prompts, 1, given.sampling, derive_seed(self.seed, "eval", name), tick)
            trajectories = [episode.trajectory for episode in episodes]
            values = {
                **counts(trajectories),
                "reward": mean(trajectory.reward for trajectory in trajectories),
                "tokens": mean(trajectory.sampled_count for trajectory in trajectories),
            }
            metrics |= {f"eval/{name}/{key}": value for key, value in values.items()}
            for prompt, episode in zip(prompts, episodes, strict=True):
                question = prompt.task.messages[-1]["content"]
                answers.append(Answer(name, prompt.row, question, episode.response, episode.trajectory.reward))
        return metrics, answers
