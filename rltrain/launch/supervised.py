"""Builds the parts of an SFT or DPO run, and hands them to the loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rltrain.config.schema import Config
from rltrain.launch.examples import Examples
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.session_run import LoopParts, SessionRun
from rltrain.launch.step_plan import StepPlan
from rltrain.learning.pairs import joined
from rltrain.memory.fitter import covering
from rltrain.memory.terms import Workload
from rltrain.models.image_processor import image_settings
from rltrain.rewards.scoring import Rewards
from rltrain.runs.checkpoints import Checkpoint
from rltrain.supervised.dpo import DpoTrainer
from rltrain.supervised.loop import SupervisedTrainer
from rltrain.supervised.sft import SftTrainer

log = logging.getLogger(__name__)


class SupervisedData:
    """A run's training rows and held-out rows, tokenised and checked. It loads no weights."""

    def __init__(self, config: Config, inputs: Inputs, prompts: Prompts) -> None:
        """`prompts` are those of the sets that a reward scores."""
        assert inputs.examples
        self._config, self._prompts, model, chat = config, prompts, prompts.model, prompts.chat
        self.train = Examples(inputs.examples, chat, model, config.data)
        self.held_out = {name: Examples(rows, chat, model, config.data) for name, rows in inputs.held_out.items()}
        self.images = [image for examples in (self.train, *self.held_out.values()) for image in examples.images]
        self.images += prompts.images()
        config.enforce(config.data.image_rules(bool(self.images)))

    def plan(self) -> StepPlan:
        return StepPlan(self._config, len(self.train), self.train.fingerprint())

    def workload(self) -> Workload:
        """An engine is planned for only where a set is sampled."""
        workload = self.train.workload()
        if self._config.kind == "dpo":
            largest = covering(Workload(1, self.train.longest), (joined([pair])[0] for pair in self.train.checked))
            tokens = largest.tree_tokens * workload.length // largest.length  # Unchecked rows are likely to be longer.
            workload = replace(workload, segments=largest.segments, tree_tokens=tokens)
        return replace(workload, longest_request=self._prompts.workload().longest_request)

    def image_settings(self) -> dict[str, Any]:
        """For the exported processor. Empty if the model is shown no images."""
        vision = self._prompts.model.vision
        return image_settings(vision, self.images, self._config.data.max_image_side) if vision and self.images else {}


class SupervisedRun(SessionRun):
    """A run of `kind: sft` or `kind: dpo`."""

    def __init__(self, config: Config, inputs: Inputs, rewards: Rewards | None, stack: ExitStack) -> None:
        super().__init__(config, inputs, rewards, stack)
        self._data = SupervisedData(config, inputs, self._prompts)
        self._plan = self._data.plan()

    def evaluation_versions(self) -> dict[str, str]:
        versions = super().evaluation_versions()
        return versions | {
            name: own.fingerprint() + versions.get(name, "") for name, own in self._data.held_out.items()
        }

    def _announce(self) -> None:
        log.info(self._data.train.describe())

    def _workload(self) -> Workload:
        return self._data.workload()

    def _image_settings(self) -> dict[str, Any]:
        return self._data.image_settings()

    def _ranked_on(self) -> str | None:
        return next((self.evaluation_versions()[dataset.name] for dataset in self._config.eval.datasets), None)

    def _trainer(self, parts: LoopParts, start: Checkpoint | None) -> SupervisedTrainer:
        make: Callable[..., SupervisedTrainer] = SftTrainer
        if self._config.kind == "dpo":
            sets = [(None, self._data.train), *self._data.held_out.items()]
            make = partial(DpoTrainer, fingerprints={name: examples.fingerprint() for name, examples in sets})
        trainer = make(
            session=parts.session,
            examples=self._data.train,
            order=self._plan.order,
            held_out=self._data.held_out,
            evaluator=parts.runners.evaluator(parts.session.parts),
            rollback=parts.rollback,
            steps=self._plan.steps,
            folder=parts.folder,
            run_log=parts.recorder,
            stop=parts.stop,
            callbacks=parts.callbacks,
        )
        if start:
            trainer.load(start)
        self._check_room(parts, ["policy"])
        return trainer
