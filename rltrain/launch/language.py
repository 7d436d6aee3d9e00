"""Builds the parts of a language run and hands them to the loop."""

import json
import logging
import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from rltrain.algorithms.registry import compares_groups, find_loss
from rltrain.backends.protocol import CHECKPOINT_BYTES
from rltrain.config.schema import Config
from rltrain.data.prompts import fingerprint
from rltrain.distributed.deployment import Deployment, Parts
from rltrain.errors import InputError
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.runners import EpisodeRunners
from rltrain.launch.step_plan import StepPlan
from rltrain.learning.estimator import Estimator
from rltrain.learning.learner import Learner
from rltrain.learning.rollback import Rollback
from rltrain.models.downloads import quiet_transformers
from rltrain.models.export_tokenizer import save_tokenizer
from rltrain.models.image_processor import IMAGE_SETTINGS
from rltrain.models.routing import inspect_routing
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.rollout.filter_process import FilterProcess
from rltrain.rollout.filters import Filter, varied
from rltrain.rollout.sources import AheadSource, LiveSource, RolloutSource, SavedSource
from rltrain.runs import atomic, rollout_files
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.display import excerpt
from rltrain.runs.endings import explaining_memory
from rltrain.runs.folder import RunFolder
from rltrain.runs.health import Health, default_gap_limit
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import StopRequest, stopping_on_signals
from rltrain.sampler import Sampler
from rltrain.trainer import Trainer
from rltrain.types import Routing, Sampling

log = logging.getLogger(__name__)

_REPEATED_TAG = re.compile(r"(<[^<>]+>)\1{3,}")
"""Such as the placeholders of a picture."""
_LESS_MEMORY = "Lower trainer.micro_batch_tokens or rollout.cache_tokens, or set model.gradient_checkpointing=true."
_EXPORT_BYTES = 4
"""For each trained parameter."""


class Job:
    """Making one checks the input against the models' configs and the devices. Only `run` loads weights.

    `stack` ends the threads and processes that it starts.
    """

    def __init__(self, config: Config, inputs: Inputs, rewards: Rewards | None, stack: ExitStack) -> None:
        self._config, self._inputs, self._rewards, self._stack = config, inputs, rewards, stack
        self._deployment = Deployment(config, stack)
        self._prompts = Prompts(config, inputs)
        self._course = StepPlan(config, self._prompts.train, inputs.saved_steps)
        self._steps = self._course.steps
        self._routing = _check_routing(config, inputs) if config.rollout.routing_replay else None

    def run(self, folder: RunFolder, started: float, kept: bool) -> None:
        """`started` is when the command began, by `time.monotonic`. `kept` is false for a temporary folder."""
        config, steps, chat = self._config, self._steps, self._prompts.chat
        start = folder.starting_point(config.run.resume)
        if folder.finished_at == steps:
            log.info(f"{folder.path} has finished its {steps} steps. Raise trainer.steps to go on.")
            return
        self._course.check_start(folder, start)
        self._announce(folder, start)

        # Before the engines, so that it outlasts the episodes that are still running when they end.
        agent = self._stack.enter_context(closing(Agent(self._inputs.episodes, config.agent)))
        self._players = EpisodeRunners(config, self._prompts, agent, self._rewards, self._course.progress)
        parts = self._deployment.start(folder.record, self._max_length, chat.decode)
        trained = {role: model for role, model in parts.models.items() if role != "reference"}
        if start:
            _load(trained, start)
        recorder = Recorder(
            folder,
            config,
            steps,
            start,
            trained,
            self._course.data,
            lambda t: chat.response_text(t.sampled_ids.tolist(), ()),
        )
        stop = StopRequest(started, config.run.time_limit_s, lambda: recorder.longest_save_s)
        gpus = config.trainer.workers if parts.compute.device.type == "cuda" else 0
        rollback = Rollback(trained, folder.checkpoints.folder / ".rollback", gpus)
        self._stack.callback(rollback.release)
        loop = self._loop(parts, recorder, stop, rollback)
        if isinstance(loop, Trainer):
            self._check_room(loop)
        loop.health.state.update(start.manifest.health if start else {})

        image_settings = self._prompts.image_settings()

        def export(name: str, into: Path) -> None:
            trained["policy" if name == "model" else name].export(into)
            save_tokenizer(self._prompts.model, chat, into, image_settings)

        ranked_on = next((fingerprint(given.prompts) for given in self._prompts.evaluation.values()), None)
        with stopping_on_signals(stop), recorder.opened(kept, ranked_on), explaining_memory(_LESS_MEMORY):
            recorder.keep_tokenizer(chat.tokenizer)
            if config.chat.template:
                atomic.write_text(folder.chat_template, chat.tokenizer.chat_template)
            if self._prompts.model.vision:
                atomic.write_text(folder.path / IMAGE_SETTINGS, json.dumps(image_settings))
            loop.run(start.manifest.step if start else 0, steps)
            folder.finish(steps, ["model" if role == "policy" else role for role in trained], export)
        if kept and config.rollout.only:
            log.info(f"To train on these samples, set rollout.load={folder.rollouts}")
        elif kept:
            recorder.show_result()
            log.info(f"The trained {'adapter' if config.model.lora.rank else 'model'} is in {folder.path / 'model'}")

    def _check_room(self, trainer: Trainer) -> None:
        count = trainer.rollback.trained_parameters
        updates = trainer.learner.planned_updates(self._config.rollout.prompts_per_step, self._steps)
        trainer.recorder.check_room(
            CHECKPOINT_BYTES * count, max(_EXPORT_BYTES * count, trainer.rollback.disk_bytes(updates))
        )

    def _announce(self, folder: RunFolder, start: Checkpoint | None) -> None:
        config, prompts = self._config, self._prompts.train
        verb = "Sampling from" if config.rollout.only else "Training"
        log.info(f"{verb} {config.model.path} for {self._steps} steps, in {folder.path}")
        if start:
            log.info(f"Resuming from step {start.manifest.step}: {start.path}")
        if not config.rollout.only and (config.critic.only or config.critic.warmup_steps >= self._steps):
            log.warning("Only the critic trains in this run. model/ will be the policy as it started.")
        if prompts:
            first = prompts[0].token_ids.tolist()
            text = _REPEATED_TAG.sub(
                lambda run: f"{run[1]} x {run[0].count(run[1])} ", self._prompts.chat.decode(first)
            )
            lines = "\n".join(f"  | {excerpt(line, 2000)}" for line in text.split("\n"))
            log.info(f"{len(prompts)} prompts. The first, as the model sees it ({len(first)} tokens):\n{lines}")

    def _max_length(self, frozen_group: str | None) -> int:
        longest = self._players.max_length(frozen_group)
        if frozen_group is None or frozen_group != self._config.distill.engine_group:
            return longest
        if load := self._config.rollout.load:
            files = (rollout_files.path_for(Path(load), step) for step in self._inputs.saved_steps or ())
            saved = (len(s.token_ids) for path in files for t in rollout_files.read(path) for s in t.segments)
            longest = max(longest, *saved)
        return longest + 1  # An engine scores a context by sampling a token after it.

    def _loop(self, parts: Parts, recorder: Recorder, stop: StopRequest, rollback: Rollback) -> Trainer | Sampler:
        config = self._config
        algorithm, rollout, weight_sync = config.algorithm, config.rollout, self._players.weight_sync(parts)
        source, evaluator, health = self._source(parts), self._players.evaluator(parts), self._health(parts)
        if rollout.only:
            return Sampler(source, weight_sync, evaluator, recorder, health, stop, config.seed)
        policy, critic, reference = (parts.models.get(role) for role in ("policy", "critic", "reference"))
        assert policy
        return Trainer(
            source=source,
            estimator=Estimator(algorithm, policy, critic, reference, parts.teacher, config.distill),
            learner=Learner(
                policy=policy,
                critic=critic,
                algorithm=algorithm,
                critic_config=config.critic,
                optim=config.optim,
                steps=self._steps,
                seed=config.seed,
                max_new_tokens=rollout.max_new_tokens,
                loss=find_loss(algorithm),
            ),
            rollback=rollback,
            weight_sync=weight_sync,
            evaluator=evaluator,
            recorder=recorder,
            health=health,
            stop=stop,
            eval_every=config.eval.every,
        )

    def _source(self, parts: Parts) -> RolloutSource:
        rollout, chat = self._config.rollout, self._prompts.chat
        if rollout.load:
            return SavedSource(Path(rollout.load), self._prompts.model.vocabulary, self._routing)
        assert parts.engine
        player = self._players.player(parts.engine, self._prompts.training)
        sampling = Sampling(
            rollout.max_new_tokens, rollout.temperature, chat.stop_ids, tuple(rollout.stop), rollout.routing_replay
        )
        source = LiveSource(
            runner=player,
            prompts=self._prompts.train,
            order=self._course.order,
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

    def _health(self, parts: Parts) -> Health:
        config, rollout = self._config, self._config.rollout
        default_limit = default_gap_limit(
            full_precision=parts.compute.dtype == torch.float32,
            has_experts=self._prompts.model.has_experts,
            fp8=self._deployment.samples_in_fp8 or config.trainer.megatron.fp8,
            on_policy=rollout.on_policy,
        )
        gap_limit = config.check.max_logprob_gap or default_limit
        if rollout.on_policy and not rollout.only:
            which = (
                "Of saved rollouts, only tokens that the current weights sampled are checked." if rollout.load else ""
            )
            log.info(f"On-policy mode: the run stops at the first logprob_gap over {gap_limit:g}. {which}".rstrip())
        return Health(
            reward=config.reward,
            check=config.check,
            gap_limit=gap_limit,
            steps=self._steps,
            compares_groups=compares_groups(config.algorithm.advantage) and not config.distill.on,
            replay=bool(rollout.load),
            max_staleness=rollout.max_staleness,
            on_policy=rollout.on_policy,
        )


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


def _load(backends: dict[str, Any], start: Checkpoint) -> None:
    for role, backend in backends.items():
        if (start.path / role).is_dir():
            backend.load(start.path / role)
            log.info(f"The {role}'s trained weights come from the checkpoint.")
        elif role == "policy":
            raise InputError(f"{start.path} holds no weights: its run only sampled.")
        else:
            log.info(f"The checkpoint has no {role}, so it starts untrained.")
