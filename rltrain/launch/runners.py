"""Builds what samples from the policy, the same way for a run and for `rltrain eval`."""

from dataclasses import dataclass

from rltrain.config.schema import Config
from rltrain.distributed.deployment import Parts
from rltrain.engines.protocol import Engine
from rltrain.evaluation.evaluator import EvalSet, Evaluator
from rltrain.launch.prompts import Prompts, PromptSet
from rltrain.rewards.call import RunProgress
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.rollout.episodes import EpisodeRunner
from rltrain.rollout.policy import Limits
from rltrain.types import Sampling


@dataclass(frozen=True)
class EpisodeRunners:
    """Makes the episode runner of the training prompts, and of each evaluation set."""

    config: Config
    prompts: Prompts
    agent: Agent
    rewards: Rewards | None
    progress: RunProgress = RunProgress()

    def runner(
        self, engine: Engine, given: PromptSet, evaluating: bool = False, env_alone: bool = False
    ) -> EpisodeRunner:
        assert self.rewards
        limits = Limits(self.config.agent.max_turns, given.max_length)
        scoring = self.rewards, self.config.reward, evaluating, env_alone
        return EpisodeRunner(engine, given.chat, self.agent, limits, *scoring, self.progress)

    def evaluator(self, parts: Parts) -> Evaluator | None:
        config, rollout, sets = self.config, self.config.rollout, {}
        for dataset in config.sampled_sets:
            given = self.prompts.evaluation[dataset.name]
            engine = parts.frozen[dataset.engine_group] if dataset.engine_group else parts.engine
            assert engine
            temperature = dataset.temperature_or(config.eval.temperature)
            stops, truncation = (given.chat.stop_ids, tuple(rollout.stop)), config.eval.truncation_of(dataset)
            sampling = Sampling(given.max_new_tokens, temperature, *stops, truncation=truncation)
            runner = self.runner(engine, given, evaluating=True, env_alone=dataset.env is not None)
            sets[dataset.name] = EvalSet(
                runner, given.prompts, sampling, dataset.samples, tuple(dataset.pass_at), dataset.pass_score
            )
        return Evaluator(sets, config.seed) if sets else None
