"""Builds the parts of an RL run on a language model, and hands them to the loop or to one evaluation."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from rltrain.algorithms.registry import compares_groups
from rltrain.config.schema import Config
from rltrain.distributed.deployment import Deployment, Parts
from rltrain.errors import InputError
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.runners import EpisodeRunners
from rltrain.launch.session_run import LoopParts, SessionRun
from rltrain.launch.step_plan import StepPlan
from rltrain.learning.estimator import Estimator
from rltrain.models.downloads import quiet_transformers
from rltrain.models.routing import inspect_routing
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.rollout.filters import Filter, FilterProcess, varied
from rltrain.rollout.single_turn import sampling_of
from rltrain.rollout.sources import AheadSource, LiveSource, RolloutSource, SavedSource
from rltrain.runs import rollout_files
from rltrain.runs.answers import EvalResponse
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.display import excerpt, with_repeats_counted
from rltrain.runs.endings import explaining_memory
from rltrain.runs.health import Health
from rltrain.session import Session
from rltrain.session_setup import SessionSetup
from rltrain.trainer import Trainer
from rltrain.types import Metrics, Routing

log = logging.getLogger(__name__)


class LanguageRun(SessionRun):
    """A run of `kind: language`."""

    def __init__(self, config: Config, inputs: Inputs, rewards: Rewards | None, stack: ExitStack) -> None:
        super().__init__(config, inputs, rewards, stack)
        self._plan = StepPlan(config, len(self._prompts.train), self._prompts.fingerprint(), inputs.saved_steps)
        self._steps = self._plan.steps
        self._routing = _check_routing(config, inputs) if config.rollout.routing_replay else None

    def _announce(self) -> None:
        config, prompts, chat = self._config, self._prompts.train, self._prompts.chat
        if not config.rollout.only and (config.critic.only or config.critic.warmup_steps >= self._steps):
            log.warning("Only the critic trains in this run. model/ will be the policy as it started.")
        if prompts:
            first = prompts[0].token_ids.tolist()
            text = with_repeats_counted(chat.decode(first))
            lines = "\n".join(f"  | {excerpt(line, 2000)}" for line in text.split("\n"))
            log.info(f"{len(prompts)} prompts. The first, as the model sees it ({len(first)} tokens):\n{lines}")

    def _max_length(self, frozen_group: str | None) -> int:
        longest = self._prompts.max_length(frozen_group)
        if frozen_group is None or frozen_group != self._config.distill.engine_group:
            return longest
        if load := self._config.rollout.load:
            files = (rollout_files.path_for(Path(load), step) for step in self._inputs.saved_steps or ())
            trajectories = (t for path in files for t in rollout_files.read(path, with_masks=False))
            saved = (len(segment.token_ids) for trajectory in trajectories for segment in trajectory.segments)
            longest = max(longest, *saved)
        return longest + 1  # An engine scores a context by sampling a token after it.

    def _trainer(self, parts: LoopParts, start: Checkpoint | None) -> Trainer:
        config, steps, session, models = self._config, self._steps, parts.session, parts.session.parts
        algorithm, rollout = config.algorithm, config.rollout
        ties_teach = not compares_groups(algorithm.advantage) or config.distill.on
        health = Health(config.reward, steps, not ties_teach, None if rollout.load else rollout.max_staleness)
        if start:
            session.load_run(start)
            health.state.update(start.manifest.health)
        estimator = None
        if not rollout.only:
            scorers = session.policy, models.trained.get("critic"), models.reference, models.teacher
            estimator = Estimator(algorithm, *scorers, config.distill)
        source, evaluator = self._source(models, parts.runners), parts.runners.evaluator(models)
        trainer = Trainer(
            session,
            source,
            estimator,
            evaluator,
            health,
            parts.rollback,
            steps,
            parts.recorder,
            parts.stop,
            parts.callbacks,
        )
        if not rollout.only:
            self._check_room(parts, trainer.planned_updates(rollout.prompts_per_step, steps))
        return trainer

    def _source(self, parts: Parts, runners: EpisodeRunners) -> RolloutSource:
        rollout, chat = self._config.rollout, self._prompts.chat
        if rollout.load:
            return SavedSource(Path(rollout.load), self._prompts.model.vocabulary, self._routing)
        assert parts.engine
        runner = runners.runner(parts.engine, self._prompts.training)
        sampling = sampling_of(rollout, chat)
        source = LiveSource(
            runner=runner,
            prompts=self._prompts.train,
            order=self._plan.order,
            group_size=rollout.group_size,
            sampling=sampling,
            reward_noise=self._config.reward.noise,
            filter=self._filter(),
            max_oversampling=rollout.max_oversampling,
        )
        if not self._deployment.samples_ahead:
            return source
        return self._stack.enter_context(closing(AheadSource(source, rollout.max_staleness, self._steps)))

    def _filter(self) -> Filter | None:
        name = self._config.rollout.filter
        if name is None or self._inputs.filter is varied or not self._deployment.samples_ahead:
            return self._inputs.filter
        return self._stack.enter_context(closing(FilterProcess(name, self._config.algorithm.timeout_s)))


def evaluate_once(
    config: Config, inputs: Inputs, rewards: Rewards, scratch: Path, stack: ExitStack
) -> tuple[Metrics, list[EvalResponse]]:
    """Starts the engines of a run that only samples, and evaluates. `stack` ends the threads and processes."""
    deployment, prompts = Deployment(config, stack), Prompts(config, inputs)
    # Before the engines, so that it outlasts the episodes that are still running when they end.
    agent = stack.enter_context(closing(Agent(inputs.episodes, config.agent)))
    lengths = prompts.max_length, prompts.workload()
    setup = SessionSetup(config, deployment, prompts.model, prompts.chat, *lengths, dict, scratch)
    session = Session(setup)
    evaluator = EpisodeRunners(config, prompts, agent, rewards).evaluator(session.parts)
    assert evaluator
    with explaining_memory(setup.memory_advice):
        return evaluator.evaluate(0, session.weight_sync.mend)


def _check_routing(config: Config, inputs: Inputs) -> Routing:
    model, rollout = config.model, config.rollout
    assert model.path
    own_code = model.trust_remote_code and config.trainer.backend != "megatron"  # That backend never runs it.
    with quiet_transformers():
        routing = inspect_routing(model.path, own_code)
        for other in (group.model for group in rollout.engine_groups if not group.frozen):
            if other and inspect_routing(other, own_code) != routing:
                raise InputError(f"rollout.routing_replay: {other} has other layers of experts than the policy.")
    if rollout.load:
        for step in inputs.saved_steps or ():
            rollout_files.check_experts(rollout_files.path_for(Path(rollout.load), step), routing)
    return routing
