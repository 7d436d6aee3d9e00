"""`Session`: a model that samples, computes gradients, steps and saves, wherever its processes are."""

import gc
import logging
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from rlgym.text.env import Message
from rltrain.algorithms.batch import Batch
from rltrain.algorithms.function import TensorFunction
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.registry import find_loss
from rltrain.backends.protocol import Backend, PassResult, Scorer
from rltrain.config.load import Source, dump_config
from rltrain.data.order import derive_seed
from rltrain.errors import InputError
from rltrain.learning.accumulation import Accumulation
from rltrain.learning.comparison import logprob_gaps, sampled_by, score_some
from rltrain.learning.correction import CorrectionCheck
from rltrain.learning.examples import Example, examples_of
from rltrain.learning.given import as_given, batch_of, check_trajectories, per_token
from rltrain.learning.objectives import PolicyLoss, skips_zero_advantages
from rltrain.learning.pairs import (
    Pair,
    PairLogprobs,
    PairLoss,
    check_pairs,
    check_reference,
    joined,
    pair_sums,
    score_pairs,
    token_counts,
)
from rltrain.learning.rates import scheduled_rate
from rltrain.models.export import auto_class_of
from rltrain.models.export_tokenizer import save_tokenizer
from rltrain.rollout.single_turn import requests_of, sample_groups, sampling_of
from rltrain.runs import session_files
from rltrain.runs.checkpoints import Checkpoint, Manifest
from rltrain.runs.display import logging_to_console
from rltrain.runs.endings import explaining_memory
from rltrain.runs.model_card import write_card
from rltrain.runs.model_card.history import SessionHistory
from rltrain.runs.model_card.stage import Record, Stage
from rltrain.runs.signals import deferring_first_interrupt
from rltrain.session_setup import SessionSetup
from rltrain.types import Metrics, Trajectory

log = logging.getLogger(__name__)

Folder = str | os.PathLike[str]


class Session:
    """Loads the model that `settings` name, with its optimizer and its engines, until `close` or the end of `with`.

    `settings` are any run's: a dict, a `Config` or the path of a YAML file. They need no data and no reward.
    `overrides` are `key=value` texts on top of them, as on the command line.
    """

    def __init__(self, settings: Source | SessionSetup = None, overrides: Sequence[str] = ()) -> None:
        with logging_to_console(), ExitStack() as stack:
            setup = settings if isinstance(settings, SessionSetup) else SessionSetup.alone(settings, overrides, stack)
            self.config, self._setup = setup.config, setup
            if ":" in self.config.algorithm.loss:  # Now, so that a later edit of its file changes nothing.
                self._loss = find_loss(self.config.algorithm)
            with explaining_memory(setup.memory_advice):
                self.parts, self.fitter = setup.start()
            self.weight_sync, self.sampler_check = setup.weight_sync(self.parts), setup.sampler_check(self.parts)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self.tokenizer = setup.chat.tokenizer
        self.step = 0
        """How many steps have ended. Each `optim_step` ends one, unless the loop sets this itself."""
        self._version = 0
        """Rises whenever the weights change. A sampled token records it."""
        self._synced_version: int | None = None
        self._id, self._lock = uuid.uuid4().hex, threading.RLock()
        self._sample_calls, self._correction_check = 0, CorrectionCheck(self.config.algorithm)
        self._accumulation, self._has_leftover_gradients = Accumulation(), False
        self._history = SessionHistory(self.config)

    def sample(
        self,
        prompts: Sequence[str | list[Message]],
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: Sequence[str] | str | None = None,
        seed: int | None = None,
    ) -> list[list[Trajectory]]:
        """For each prompt, `n` trajectories from the newest weights. A prompt is a user's text, or messages.

        What is left unset comes from the `rollout` settings. Without a `seed`, each call draws anew.
        """
        with self._working(interruptible=True):
            chat, side = self._setup.chat, self.config.data.max_image_side
            filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
            sampling = sampling_of(self.config.rollout, chat, max_new_tokens, temperature, stop, **filters)
            requests = requests_of(prompts, chat, sampling, side)
            self._setup.check_requests(requests)
            if self._synced_version != self._version:
                with self._working():
                    self.sync_weights(self._version)
            if seed is None:
                self._sample_calls += 1
                seed = derive_seed(self.config.seed, "sample", self._sample_calls)
            assert self.parts.engine
            return sample_groups(self.parts.engine, chat, requests, n, int(seed), self._id, self.weight_sync.mend)

    def tokenize(self, rows: Sequence[list[Message] | Mapping[str, Any]]) -> list[Trajectory]:
        """For each conversation, a trajectory whose loss mask holds the assistant's turns and their end tokens.

        A conversation is a list of messages, or a row in any layout that `kind: sft` reads.
        """
        return [one for (one,) in self._tokenize(rows, paired=False)]

    def tokenize_pairs(self, rows: Sequence[Mapping[str, Any]]) -> list[tuple[Trajectory, Trajectory]]:
        """The same for rows that `kind: dpo` reads: the chosen side of each, and the rejected one."""
        return [(chosen, rejected) for chosen, rejected in self._tokenize(rows, paired=True)]

    def _tokenize(self, rows: Any, paired: bool) -> list[Example]:
        with self._working(interruptible=True):
            return examples_of(rows, paired, self._setup.chat, self._setup.model, self.config.data)

    def logprobs(
        self, trajectories: Sequence[Trajectory], model: Literal["policy", "reference", "teacher"] = "policy"
    ) -> list[NDArray[np.float32]]:
        """For each trajectory, the log-prob of each sampled token under that model, at `rollout.temperature`.

        After top-k, top-p or min-p, the policy's and the reference's are over the tokens that could be drawn.
        """
        with self._working():
            scorer, checked = self.scorer(model), check_trajectories(trajectories, self._setup.limits)
            scores = scorer.score(checked) if checked else torch.empty(0)
            return [scores[row, : trajectory.sampled_count].numpy() for row, trajectory in enumerate(checked)]

    def forward_backward(
        self,
        trajectories: Sequence[Trajectory] | Batch,
        advantages: Sequence[ArrayLike] | ArrayLike | None = None,
        loss: str | Callable[..., Any] | None = None,
        *,
        loss_args: Mapping[str, Any] | None = None,
        old_logprobs: Sequence[ArrayLike] | None = None,
    ) -> PassResult:
        """Adds the gradient of the loss on these trajectories to the next `optim_step`.

        `advantages` has, for each trajectory, one number or one per token. `loss` is a name or a function, by
        default `algorithm.loss`. The ratio is against `old_logprobs`, by default those of the weights that sampled.
        `cross_entropy` has no ratio and no sampler check, and takes `advantages` as weights, by default 1.
        """
        with self._working():
            self._accumulation.admit(of_pairs=False)
            is_usual = loss is None and loss_args is None
            function = self._loss if is_usual else find_loss(self.config.algorithm, loss, loss_args)
            if isinstance(trajectories, Batch):  # A run's own, which is complete, and is checked step by step.
                return self._accumulate(trajectories, function)
            if (loss or self.config.algorithm.loss) == "cross_entropy":
                checked = list(map(as_given, check_trajectories(trajectories, self._setup.limits)))
                advantages = [1.0] * len(checked) if advantages is None else advantages
            else:
                checked = check_trajectories(trajectories, self._setup.limits, self.config.rollout.temperature)
            if advantages is None and "advantages" in function.takes:
                raise InputError("forward_backward: the loss needs advantages, one for each trajectory.")
            batch = batch_of(checked, advantages)
            if not checked:
                self._accumulation.calls += 1
                return PassResult({}, batch.targets.advantages)
            current, targets = sampled_by(batch, self._version, self._id), batch.targets
            if old_logprobs is None:
                targets.old_logprobs = targets.sampler_logprobs.masked_fill(current, torch.nan)
            else:
                targets.old_logprobs = per_token("old_logprobs", old_logprobs, checked)
            self._score_with_others(batch, function)
            result = self._accumulate(batch, function, old_is_sampler=old_logprobs is None)
            score_some(self.policy, batch, result.scores)
            self._accumulation.gaps.append(logprob_gaps(batch, result.scores, current))
            return result

    def pair_logprobs(
        self, pairs: Sequence[Pair], model: Literal["policy", "reference", "teacher"] = "policy"
    ) -> PairLogprobs:
        """[pairs, 2]: the log-prob of each pair's chosen response under that model, and of its rejected one."""
        with self._working():
            return score_pairs(self.scorer(model), check_pairs(pairs, self._setup.limits))

    def forward_backward_pairs(self, pairs: Sequence[Pair], reference_logprobs: ArrayLike) -> PassResult:
        """Adds the gradient of DPO's loss, or IPO's, on these (chosen, rejected) pairs to the next `optim_step`.

        `reference_logprobs` are the reference's `pair_logprobs`, and the result's `scores` the policy's.
        """
        with self._working():
            algorithm, checked = self.config.algorithm, check_pairs(pairs, self._setup.limits)
            reference, counts = check_reference(reference_logprobs, len(checked)), token_counts(checked)
            self._accumulation.admit(of_pairs=True)
            if not checked:
                self._accumulation.calls += 1
                return PassResult({}, torch.zeros(0, 2))
            loss = PairLoss.of(algorithm, counts, reference)
            if self._accumulation.trajectories:
                loss.check_adds_up()
            aggregation = Aggregation("sequence_mean", int(counts.sum()), len(checked), length=0)
            with self._adding_gradient():
                result = self.policy.forward_backward(joined(checked), loss, self._accumulation.weight(aggregation))
                self._accumulation.add(aggregation, result.metrics)
            return PassResult(result.metrics, pair_sums(result.scores, torch.from_numpy(counts)))

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Applies the gradients that have added up, at `lr` or else on the schedule of the `optim` settings.

        Returns `grad_norm`, `lr`, `logprob_gap` and the loss's metrics, as if one call had had all the trajectories.
        """
        with self._working():
            policy, step = self.policy, self.step + 1
            if not self._accumulation.calls:
                raise InputError("optim_step: there is no gradient to apply. Call forward_backward first.")
            lr = scheduled_rate(self.config.optim, lr, step, self.config.trainer.steps)
            with self._dropping_gradients_on_failure():
                metrics = self._accumulation.metrics() | self._check_sampler(step) | {"lr": lr}
                if self._accumulation.trajectories:
                    self._version += 1
                    metrics |= policy.optim_step(lr, self._accumulation.grad_scale)
            self.step, self._accumulation = step, Accumulation()
            self._correction_check.observe(step, metrics)
            return metrics

    def save(self, folder: Folder) -> Path:
        """Writes a checkpoint: the weights, the optimizer's state and the step. Gradients not yet applied are not."""
        with self._working():
            state = {**self.sampler_check.state, **self.fitter.state, "sample_calls": self._sample_calls}
            policy, manifest = self.policy, Manifest(self.step, health=state)

            def write_policy(into: Path) -> None:
                policy.save(into)
                Record(stages=self._history.stages(self.step)).write(into)

            return session_files.save(folder, manifest, dump_config(self.config), write_policy)

    def load(self, folder: Folder) -> None:
        """Goes on from a checkpoint of `save` or of a run. Gradients not yet applied are dropped."""
        with self._working():
            policy, checkpoint = self.policy, session_files.open_saved(folder)
            self.weight_sync.check(policy)  # Its probe is of the weights that are about to go.
            self._version = max(self._version + 1, checkpoint.manifest.step)
            self._accumulation, self._has_leftover_gradients = Accumulation(), True  # Even if the policy refuses it.
            policy.load(checkpoint.path / "policy")
            self.step, state = checkpoint.manifest.step, checkpoint.manifest.health
            self._sample_calls = int(state.get("sample_calls", 0))
            self.sampler_check.restore(state)
            self.fitter.restore(state)
            self._history.load(checkpoint.path, self.step)

    def export(self, folder: Folder) -> Path:
        """Writes the model as transformers loads it, or the adapter as PEFT does, with its tokenizer and a card."""
        with self._working():
            return session_files.export(folder, self._setup.model_folders, lambda into: self.write("policy", into))

    def close(self) -> None:
        """Ends its processes and frees the model. What was not saved is lost."""
        if self._close.alive:
            self._close()
            del self.parts, self.weight_sync, self.fitter
            gc.collect()  # A layer whose `forward` was replaced refers to itself.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # What a run's loop needs beside the calls above.

    @property
    def policy(self) -> Backend:
        if "policy" not in self.parts.trained:
            raise InputError("With rollout.only, a session only samples.")
        return self.parts.trained["policy"]

    def scorer(self, role: str) -> Scorer:
        if role == "policy":
            return self.policy
        scorers = {"reference": self.parts.reference, "teacher": self.parts.teacher}
        if role not in scorers:
            raise InputError(f'model should be "policy", "reference" or "teacher", not {role!r:.40}.')
        if (scorer := scorers[role]) is None:
            setting = "algorithm.kl.coef, or an algorithm.loss that takes reference_logprobs"
            raise InputError(
                f"This session has no {role}. Set {setting if role == 'reference' else 'distill.teacher'}."
            )
        return scorer

    def contributing_rows(self, batch: Batch, function: TensorFunction | None = None) -> list[int]:
        """A trajectory with no advantage adds no gradient, unless another term of the loss reaches it."""
        advantages, algorithm = batch.targets.advantages, self.config.algorithm
        if not skips_zero_advantages(algorithm, function or self._loss):
            return list(range(len(advantages)))
        return advantages.any(1).nonzero().flatten().tolist()

    def load_run(self, checkpoint: Checkpoint) -> None:
        """Loads each model that a run's checkpoint holds. The loop keeps the step."""
        for role, backend in self.parts.trained.items():
            if (checkpoint.path / role).is_dir():
                backend.load(checkpoint.path / role)
                log.info(f"The {role}'s trained weights come from the checkpoint.")
            elif role == "policy":
                raise InputError(f"{checkpoint.path} holds no weights: its run only sampled.")
            else:
                log.info(f"The checkpoint has no {role}, so it starts untrained.")
        self.sampler_check.restore(checkpoint.manifest.health)

    def sync_weights(self, version: int) -> None:
        """Has the engines sample from the present weights, under a number above any that they have had."""
        self.weight_sync.sync(version)
        self._version = self._synced_version = version

    def write(self, role: str, folder: Path, stages: Sequence[Stage] = ()) -> None:
        """Exports the policy or the critic into a new folder. A run gives its own `stages`, for the model card."""
        (self.policy if role == "policy" else self.parts.trained[role]).export(folder)
        save_tokenizer(self._setup.model, self._setup.chat, folder, self._setup.image_settings())
        if role == "policy":
            auto_class = auto_class_of(self._setup.model.path, self.config.model.trust_remote_code, folder)
            write_card(folder, stages or self._history.stages(self.step), auto_class)

    @cached_property
    def _loss(self) -> TensorFunction:
        return find_loss(self.config.algorithm)

    def _score_with_others(self, batch: Batch, function: TensorFunction) -> None:
        """Adds the reference's and the teacher's log-probs, if the loss needs them."""
        trajectories, targets, kl = batch.trajectories, batch.targets, self.config.algorithm.kl
        if (kl.coef and kl.where == "loss") or "reference_logprobs" in function.takes:
            targets.reference_logprobs = self.scorer("reference").score(trajectories)
        if "teacher_logprobs" in (function.takes if self.parts.teacher else function.required):
            targets.teacher_logprobs = self.scorer("teacher").score(trajectories)

    def _accumulate(self, batch: Batch, function: TensorFunction, old_is_sampler: bool = False) -> PassResult:
        """The scores are NaN for a trajectory that adds no gradient, since it is not computed."""
        algorithm, mask = self.config.algorithm, batch.targets.mask
        aggregation = Aggregation(
            algorithm.aggregation, int(mask.count_nonzero()), len(mask), self.config.rollout.max_new_tokens
        )
        rows = self.contributing_rows(batch, function)
        computed = sum(batch.trajectories[row].sampled_count for row in rows)
        metrics, scores = {"loss/policy": 0.0, "clip_fraction": 0.0}, torch.full(mask.shape, torch.nan)
        with self._adding_gradient():
            weight = self._accumulation.weight(aggregation)
            if rows:
                targets = batch.targets.ragged().take(rows)
                loss = PolicyLoss(algorithm, targets, aggregation, function, self.step + 1, computed, old_is_sampler)
                result = self.policy.forward_backward([batch.trajectories[row] for row in rows], loss, weight)
                scores[rows, : result.scores.shape[1]] = result.scores
                metrics |= result.metrics
            self._accumulation.add(aggregation, metrics, computed)
        return PassResult(metrics, scores)

    def _check_sampler(self, step: int) -> Metrics:
        metrics = self.weight_sync.check(self.policy) | {"logprob_gap": self._accumulation.logprob_gap}
        if any(gap is not None for gap in metrics.values()):
            self.sampler_check.observe(step, metrics)
            self.sampler_check.enforce(step)
        return metrics

    @contextmanager
    def _adding_gradient(self) -> Iterator[None]:
        with self._dropping_gradients_on_failure(), torch.enable_grad():
            if self._has_leftover_gradients:  # Only now: right after a failure, the workers may not answer.
                self.policy.zero_grad()
                self._has_leftover_gradients = False
            yield

    @contextmanager
    def _dropping_gradients_on_failure(self, kind: type[BaseException] = BaseException) -> Iterator[None]:
        """So that a loop that catches the error does not go on with part of a mini-batch."""
        try:
            yield
        except kind:
            self._accumulation, self._has_leftover_gradients = Accumulation(), True
            raise

    @contextmanager
    def _working(self, interruptible: bool = False) -> Iterator[None]:
        """Threads take turns, and Ctrl-C waits: workers cannot go on from a call that was left halfway."""
        with self._lock, logging_to_console(), explaining_memory(self._setup.memory_advice):
            if not self._close.alive:
                raise InputError("This session is closed.")
            with (
                self._dropping_gradients_on_failure(KeyboardInterrupt),
                nullcontext() if interruptible else deferring_first_interrupt(),
            ):
                yield
