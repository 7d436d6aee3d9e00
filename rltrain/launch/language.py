"""Builds the parts of a language run, and hands them to the loop or to one evaluation."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from rltrain.algorithms.registry import compares_groups
from rltrain.backends.protocol import CHECKPOINT_BYTES, Backend
from rltrain.callbacks import Callbacks
from rltrain.config.schema import Config
from rltrain.data.prompts import fingerprint
from rltrain.distributed.deployment import Deployment, Parts
from rltrain.errors import InputError, WorkersOutOfMemoryError
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.runners import EpisodeRunners
from rltrain.launch.step_plan import StepPlan
from rltrain.learning.estimator import Estimator
from rltrain.learning.rollback import Rollback
from rltrain.models.downloads import quiet_transformers
from rltrain.models.image_processor import IMAGE_SETTINGS
from rltrain.models.routing import inspect_routing
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.rollout.filters import Filter, FilterProcess, varied
from rltrain.rollout.sources import AheadSource, LiveSource, RolloutSource, SavedSource
from rltrain.runs import atomic, rollout_files
from rltrain.runs.answers import EvalResponse
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.display import excerpt
from rltrain.runs.endings import explaining_memory
from rltrain.runs.folder import RunFolder
from rltrain.runs.health import Health
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import StopRequest, stopping_on_signals
from rltrain.session import Session
from rltrain.session_setup import SessionSetup
from rltrain.trainer import Trainer
from rltrain.types import Metrics, Routing, Sampling, Trajectory

log = logging.getLogger(__name__)

_REPEATED_TAG = re.compile(r"(<[^<>]+>)\1{3,}")
"""Such as the placeholders of an image."""
_EXPORT_BYTES = 4
"""For each trained parameter."""


class LanguageRun:
    """A language model's run. Making one checks the input against the models' configs and the devices.

    Only `run` loads weights. `stack` ends the threads and processes that it starts.
    """

    def __init__(self, config: Config, inputs: Inputs, rewards: Rewards | None, stack: ExitStack) -> None:
        self._config, self._inputs, self._rewards, self._stack = config, inputs, rewards, stack
        self._deployment = Deployment(config, stack)
        self._prompts = Prompts(config, inputs)
        self._plan = StepPlan(config, self._prompts.train, inputs.saved_steps)
        self._steps = self._plan.steps
        self._routing = _check_routing(config, inputs) if config.rollout.routing_replay else None

    def run(self, folder: RunFolder, started: float, kept: bool, callbacks: Callbacks) -> None:
        """`started` is when the command began, by `time.monotonic`. `kept` is false for a temporary folder."""
        config, steps, prompts, chat = self._config, self._steps, self._prompts, self._prompts.chat
        start = folder.starting_point(config.run.resume)
        if folder.finished_at == steps:
            log.info(f"{folder.path} has finished its {steps} steps. Raise trainer.steps to go on.")
            return
        self._plan.check_start(folder, start)
        self._announce(folder, start)

        # Before the engines, so that it outlasts the episodes that are still running when they end.
        agent = self._stack.enter_context(closing(Agent(self._inputs.episodes, config.agent)))
        model, images = prompts.model, prompts.image_settings
        # A run that starts anew plans anew, unless it has already found that it needs smaller pieces.
        earlier = folder.memory_plan if start or folder.memory_plan.get("reduced") else None
        lengths = self._max_length, prompts.workload()
        setup = SessionSetup(config, self._deployment, model, chat, *lengths, images, folder.record, steps, earlier)
        runners = EpisodeRunners(config, prompts, agent, self._rewards, self._plan.progress)
        trainer = self._trainer(Session(setup), runners, folder, start, started, callbacks)
        session, recorder = trainer.session, trainer.run_log

        def export(name: str, into: Path) -> None:
            session.write("policy" if name == "model" else name, into)

        ranked_on = next((fingerprint(given.prompts) for given in prompts.evaluation.values()), None)
        with (
            stopping_on_signals(trainer.stop),
            recorder.opened(kept, ranked_on),
            explaining_memory(setup.memory_advice),
        ):
            folder.remember_plan(session.fitter.record)
            session.fitter.remember = folder.remember_plan
            recorder.keep_tokenizer(chat.tokenizer)
            if config.chat.template:
                atomic.write_text(folder.chat_template, chat.tokenizer.chat_template)
            if model.vision:
                atomic.write_text(folder.path / IMAGE_SETTINGS, json.dumps(images()))
            began_after = recorder.step
            try:
                trainer.run()
            except WorkersOutOfMemoryError as error:
                if trainer.stop():  # New workers would go on as if nobody had asked.
                    raise trainer.stop.error(recorder.step, began_after) from error
                raise
            names = ["model" if role == "policy" else role for role in session.parts.trained]
            folder.finish(recorder.step, names, export)
        if kept and config.rollout.only:
            log.info(f"To train on these samples, set rollout.load={folder.rollouts}")
        elif kept:
            recorder.show_result()
            log.info(f"The trained {'adapter' if config.model.lora.rank else 'model'} is in {folder.path / 'model'}")

    def _check_room(self, trainer: Trainer) -> None:
        count = trainer.rollback.trained_parameters
        updates = trainer.planned_updates(self._config.rollout.prompts_per_step, self._steps)
        besides = max(_EXPORT_BYTES * count, trainer.rollback.disk_bytes(updates))
        trainer.run_log.check_room(CHECKPOINT_BYTES * count, besides)

    def _announce(self, folder: RunFolder, start: Checkpoint | None) -> None:
        config, prompts, chat = self._config, self._prompts.train, self._prompts.chat
        verb = "Sampling from" if config.rollout.only else "Training"
        log.info(f"{verb} {config.model.path} for {self._steps} steps, in {folder.path}")
        if start:
            log.info(f"Resuming from step {start.manifest.step}: {start.path}")
        if not config.rollout.only and (config.critic.only or config.critic.warmup_steps >= self._steps):
            log.warning("Only the critic trains in this run. model/ will be the policy as it started.")
        if prompts:
            first = prompts[0].token_ids.tolist()
            text = _REPEATED_TAG.sub(lambda run: f"{run[1]} x {run[0].count(run[1])} ", chat.decode(first))
            lines = "\n".join(f"  | {excerpt(line, 2000)}" for line in text.split("\n"))
            log.info(f"{len(prompts)} prompts. The first, as the model sees it ({len(first)} tokens):\n{lines}")

    def _max_length(self, frozen_group: str | None) -> int:
        longest = self._prompts.max_length(frozen_group)
        if frozen_group is None or frozen_group != self._config.distill.engine_group:
            return longest
        if load := self._config.rollout.load:
            files = (rollout_files.path_for(Path(load), step) for step in self._inputs.saved_steps or ())
            saved = (len(s.token_ids) for path in files for t in rollout_files.read(path) for s in t.segments)
            longest = max(longest, *saved)
        return longest + 1  # An engine scores a context by sampling a token after it.

    def _trainer(
        self,
        session: Session,
        runners: EpisodeRunners,
        folder: RunFolder,
        start: Checkpoint | None,
        started: float,
        callbacks: Callbacks,
    ) -> Trainer:
        config, steps, parts, chat = self._config, self._steps, session.parts, self._prompts.chat
        algorithm, rollout, trained = config.algorithm, config.rollout, parts.trained
        ties_teach = not compares_groups(algorithm.advantage) or config.distill.on
        health = Health(config.reward, steps, not ties_teach, None if rollout.load else rollout.max_staleness)
        if start:
            _load(trained, start)
            health.state.update(start.manifest.health)
            session.sampler_check.restore(start.manifest.health)

        def describe(trajectory: Trajectory) -> str:
            return chat.response_text(trajectory.sampled_ids.tolist(), ())

        recorder = Recorder(folder, config, steps, start, trained, self._plan.data, describe)
        stop = StopRequest(started, config.run.time_limit_s, lambda: recorder.longest_save_s)
        gpus = config.trainer.workers if parts.compute.device.type == "cuda" else 0
        rollback = Rollback(trained, folder.checkpoints.folder / ".rollback", gpus)
        self._stack.callback(rollback.release)
        estimator = None
        if not rollout.only:
            scorers = session.policy, trained.get("critic"), parts.reference, parts.teacher
            estimator = Estimator(algorithm, *scorers, config.distill)
        source, evaluator = self._source(parts, runners), runners.evaluator(parts)
        trainer = Trainer(session, source, estimator, evaluator, health, rollback, steps, recorder, stop, callbacks)
        if not rollout.only:
            self._check_room(trainer)
        return trainer

    def _source(self, parts: Parts, runners: EpisodeRunners) -> RolloutSource:
        rollout, chat = self._config.rollout, self._prompts.chat
        if rollout.load:
            return SavedSource(Path(rollout.load), self._prompts.model.vocabulary, self._routing)
        assert parts.engine
        runner = runners.runner(parts.engine, self._prompts.training)
        stop, replay = tuple(rollout.stop), rollout.routing_replay
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, chat.stop_ids, stop, replay)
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


def _load(backends: Mapping[str, Backend], start: Checkpoint) -> None:
    for role, backend in backends.items():
        if (start.path / role).is_dir():
            backend.load(start.path / role)
            log.info(f"The {role}'s trained weights come from the checkpoint.")
        elif role == "policy":
            raise InputError(f"{start.path} holds no weights: its run only sampled.")
        else:
            log.info(f"The checkpoint has no {role}, so it starts untrained.")
