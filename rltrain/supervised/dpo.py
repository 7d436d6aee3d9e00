"""Direct preference optimisation (DPO): training on pairs of a chosen and a rejected response.

No reference model is loaded. The policy is the reference until its first update, so it scores the run's pairs before
that, and before any checkpoint is loaded into it.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rltrain.config.identity import MAY_CHANGE
from rltrain.config.keys import within
from rltrain.data.fingerprint import of_rows
from rltrain.errors import InputError
from rltrain.learning.examples import Example
from rltrain.learning.pairs import PairLogprobs, PairLoss, token_counts
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.reference_logprobs import ReferenceLogprobs
from rltrain.supervised.loop import SupervisedTrainer, TrainingExamples
from rltrain.types import Metrics

log = logging.getLogger(__name__)

SetName = str | None
"""An evaluation set's name, or None for the training data."""
_SAVE_EVERY_S = 60


class _Unscored(NamedTuple):
    """The rows of a batch that the reference is yet to score."""

    name: SetName
    rows: list[int]


@dataclass
class DpoTrainer(SupervisedTrainer):
    """The training loop of `kind: dpo`. Its losses are means over pairs."""

    fingerprints: Mapping[SetName, str]
    _is_reference: bool = field(default=True, init=False)
    """Whether the policy still has the weights that the run began with."""
    _postponed: Checkpoint | None = field(default=None, init=False)

    def forward_backward(self, rows: list[int], batch: list[Example]) -> Metrics:
        self._is_reference = False
        return dict(self.session.forward_backward_pairs(batch, self._reference(None)[rows]).metrics)

    def measure(self, name: str, examples: Sequence[Example]) -> Metrics:
        reference, logprobs, counts = self._reference(name), [], []
        for rows in self._batches(name):
            self.tick()
            pairs = [examples[row] for row in rows]
            logprobs.append(reference[rows] if self._is_reference else self.session.pair_logprobs(pairs))
            counts.append(token_counts(pairs))
        loss = PairLoss.of(self.session.config.algorithm, np.concatenate(counts), reference)
        found = loss.metrics(np.concatenate(logprobs))
        others = {key.removeprefix("dpo/"): value for key, value in found.items() if key.startswith("dpo/")}
        return {"loss": found["loss/dpo"], **others}

    def load(self, checkpoint: Checkpoint) -> None:
        if not self._unscored(checkpoint.manifest.step):
            self._load_now(checkpoint)
        elif self._stored.is_of_another_model:
            raise InputError(
                f"{' or '.join(self._model_names)} has changed since this run began. It was the run's reference, and "
                "has not scored all the pairs that are now needed. Restore it or, to take the new one as the "
                f"reference, set a new run.dir and run.resume={checkpoint.path}."
            )
        else:
            self._postponed = checkpoint

    def start(self, step: int) -> None:
        if self._is_reference:
            self._score(self._unscored(step))
        if self._postponed:
            self._load_now(self._postponed)
        super().start(step)

    def _load_now(self, checkpoint: Checkpoint) -> None:
        self._is_reference, self._postponed = False, None
        super().load(checkpoint)

    def _score(self, batches: list[_Unscored]) -> None:
        """What it has scored is saved as it goes, and whatever stops it."""
        if not (total := sum(len(batch.rows) for batch in batches)):
            return
        log.info(f"Computing the reference's log-probs of {total:,} pairs.")
        done, saved_at = 0, monotonic()
        try:
            for name, rows in batches:
                self.tick()
                self._reference(name)[rows] = self.session.pair_logprobs([self._examples(name)[row] for row in rows])
                done += len(rows)
                if monotonic() - saved_at > _SAVE_EVERY_S:
                    self._save()
                    saved_at = monotonic()
                    log.info(f"The reference has scored {done:,} of {total:,} pairs.")
        finally:
            self._save()

    def _save(self) -> None:
        self.folder.confirm_claim()
        self._stored.save()

    def _unscored(self, done: int) -> list[_Unscored]:
        """For the steps after `done`. A row is always scored with the same others, so its rounding is the same too."""
        unscored, missing_by_set = [], dict[str, NDArray[np.bool_]]()
        for name, fingerprint in self.fingerprints.items():
            missing = missing_by_set.setdefault(fingerprint, np.isnan(self._reference(name)[:, 0]))
            for batch in self._batches(name, done) if missing.any() else ():
                if rows := [row for row in dict.fromkeys(batch) if missing[row]]:
                    missing[rows] = False
                    unscored.append(_Unscored(name, rows))
        return unscored

    def _batches(self, name: SetName, done: int = 0) -> Iterator[list[int]]:
        """All of a held-out set's. Of the training data, the first epoch's whose rows come after the step `done`."""
        order = self.order
        if name is not None:
            rows = range(len(self._examples(name)))
            return (list(rows[start : start + order.batch_size]) for start in rows[:: order.batch_size])
        repeats = order.epochs(self.steps) > 1
        return map(order.batch, range(1, order.steps_per_epoch + 1) if repeats else range(done + 1, self.steps + 1))

    def _examples(self, name: SetName) -> TrainingExamples | Sequence[Example]:
        return self.examples if name is None else self.held_out[name]

    def _reference(self, name: SetName) -> PairLogprobs:
        return self._stored.of(self.fingerprints[name], len(self._examples(name)))

    @cached_property
    def _stored(self) -> ReferenceLogprobs:
        """Once the run has a checkpoint of its own, its reference stands, whatever becomes of the model's files."""
        changed, versions = self.session.config.changed_settings(), self.folder.provenance.versions
        settings = {
            key: value for key, value in changed.items() if within(key, "model") and not within(key, *MAY_CHANGE)
        }
        model = of_rows([settings, {name: versions.get(name) for name in self._model_names}])
        stored = ReferenceLogprobs(self.folder.reference_logprobs, model)
        if stored.is_of_another_model and not self.folder.checkpoints.steps():
            stored.clear()
        return stored

    @property
    def _model_names(self) -> list[str]:
        model = self.session.config.model
        return [name for name in (model.path, model.lora.init) if name]
