"""What the runs on a `Session` share, whether RL, SFT or DPO: starting it, the run's log, and the exported model."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.backends.protocol import CHECKPOINT_BYTES
from rltrain.callbacks import Callbacks
from rltrain.config.schema import Config
from rltrain.data.fingerprint import of_rows
from rltrain.data.prompts import fingerprint
from rltrain.distributed.deployment import Deployment
from rltrain.errors import WorkersOutOfMemoryError
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.runners import EpisodeRunners
from rltrain.launch.step_plan import StepPlan
from rltrain.learning.rollback import Rollback
from rltrain.loop import Loop
from rltrain.memory.terms import Workload
from rltrain.models.image_processor import IMAGE_SETTINGS
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.runs import atomic
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.endings import explaining_memory
from rltrain.runs.folder import RunFolder
from rltrain.runs.model_card import history, keep_users_card
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import StopRequest, stopping_on_signals
from rltrain.session import Session
from rltrain.session_setup import SessionSetup
from rltrain.types import Trajectory

log = logging.getLogger(__name__)

_EXPORT_BYTES = 4
"""For each trained parameter."""


class LoopParts(NamedTuple):
    """What the loop of any such run is built from."""

    session: Session
    runners: EpisodeRunners
    folder: RunFolder
    recorder: Recorder
    rollback: Rollback
    stop: StopRequest
    callbacks: Callbacks


class SessionRun(ABC):
    """A language model's run. Making one checks the input against the models' configs and the devices.

    Only `run` loads weights. `stack` ends the threads and processes that it starts. A subclass sets `_plan`.
    """

    _plan: StepPlan

    def __init__(self, config: Config, inputs: Inputs, rewards: Rewards | None, stack: ExitStack) -> None:
        self._config, self._inputs, self._rewards, self._stack = config, inputs, rewards, stack
        self._deployment = Deployment(config, stack)
        self._prompts = Prompts(config, inputs)

    def run(self, folder: RunFolder, started: float, kept: bool, callbacks: Callbacks) -> None:
        """`started` is when the command began, by `time.monotonic`. `kept` is false for a temporary folder."""
        config, steps, prompts, chat = self._config, self._plan.steps, self._prompts, self._prompts.chat
        start = folder.starting_point(config.run.resume)
        if folder.finished_at == steps:
            log.info(f"{folder.path} has finished its {steps} steps. Raise trainer.steps to go on.")
            return
        self._plan.check_start(folder, start)
        verb = "Sampling from" if config.rollout.only else "Training"
        log.info(f"{verb} {config.model.path} for {steps} steps, in {folder.path}")
        if start:
            log.info(f"Resuming from step {start.manifest.step}: {start.path}")
        self._announce()

        # Before the engines, so that it outlasts the episodes that are still running when they end.
        agent = self._stack.enter_context(closing(Agent(self._inputs.episodes, config.agent)))
        model, images = prompts.model, self._image_settings
        # A run that starts anew plans anew, unless it has already found that it needs smaller pieces.
        earlier = folder.memory_plan if start or folder.memory_plan.get("reduced") else None
        lengths = self._max_length, self._workload()
        setup = SessionSetup(config, self._deployment, model, chat, *lengths, images, folder.record, steps, earlier)
        runners = EpisodeRunners(config, prompts, agent, self._rewards, self._plan.progress)
        session = Session(setup)
        parts = self._loop_parts(session, runners, folder, start, started, callbacks)
        trainer, recorder = self._trainer(parts, start), parts.recorder

        def export(name: str, into: Path) -> None:
            session.write("policy" if name == "model" else name, into, history.of_run(folder, config, recorder.step))
            keep_users_card(folder.path / name)

        with (
            stopping_on_signals(trainer.stop),
            recorder.opened(kept, self._ranked_on()),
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
            if config.model.quantization == "nf4":
                log.info("Its base is in nf4. Elsewhere, load the base so too, or use `rltrain export --merge`.")

    def evaluation_versions(self) -> dict[str, str]:
        """For each evaluation set, a hash that changes when it does."""
        return {name: of_rows(item.task.row for item in prompts) for name, prompts in self._inputs.evaluation.items()}

    @abstractmethod
    def _announce(self) -> None:
        """Shows the data as the model will see it."""

    @abstractmethod
    def _trainer(self, parts: LoopParts, start: Checkpoint | None) -> Loop: ...

    def _workload(self) -> Workload:
        return self._prompts.workload()

    def _image_settings(self) -> dict[str, Any]:
        return self._prompts.image_settings()

    def _max_length(self, frozen_group: str | None) -> int:
        return self._prompts.max_length(frozen_group)

    def _ranked_on(self) -> str | None:
        """The fingerprint of the evaluation set that ranks the checkpoints."""
        return next((fingerprint(given.prompts) for given in self._prompts.evaluation.values()), None)

    def _loop_parts(
        self,
        session: Session,
        runners: EpisodeRunners,
        folder: RunFolder,
        start: Checkpoint | None,
        started: float,
        callbacks: Callbacks,
    ) -> LoopParts:
        config, trained = self._config, session.parts.trained

        def describe(trajectory: Trajectory) -> str:
            return self._prompts.chat.response_text(trajectory.sampled_ids.tolist(), ())

        recorder = Recorder(folder, config, self._plan.steps, start, trained, self._plan.data, describe)
        stop = StopRequest(started, config.run.time_limit_s, lambda: recorder.longest_save_s)
        gpus = config.trainer.workers if session.parts.compute.device.type == "cuda" else 0
        rollback = Rollback(trained, folder.checkpoints.folder / ".rollback", gpus)
        self._stack.callback(rollback.release)
        return LoopParts(session, runners, folder, recorder, rollback, stop, callbacks)

    def _check_room(self, parts: LoopParts, updates: Sequence[str]) -> None:
        """`updates` are the roles of a step's optimizer steps."""
        count = parts.rollback.trained_parameters
        besides = max(_EXPORT_BYTES * count, parts.rollback.disk_bytes(updates))
        parts.recorder.check_room(CHECKPOINT_BYTES * count, besides)
