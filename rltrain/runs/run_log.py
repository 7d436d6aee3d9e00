"""What a run of any kind writes as it goes: metrics, their trackers, and checkpoints."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Protocol

from rltrain.config.load import AnyConfig, dump_config
from rltrain.errors import RunInterruptedError, RunStoppedError, closing_message
from rltrain.runs import disk, retention, warning_file
from rltrain.runs.checkpoints import Checkpoint, Manifest
from rltrain.runs.display import Display
from rltrain.runs.endings import add_sentence, explaining, naming_the_cause
from rltrain.runs.folder import RunFolder
from rltrain.runs.signals import ForcedInterrupt
from rltrain.runs.trackers import Trackers
from rltrain.types import Metrics

Savers = Mapping[str, Callable[[Path], None]]
"""For each of a checkpoint's folders, what writes it."""


class Saveable(Protocol):
    """A part of a checkpoint. `snapshot` copies it now, and returns what writes that copy later."""

    def save(self, folder: Path) -> None: ...

    def snapshot(self) -> Callable[[Path], None]: ...


class RunLog:
    """Records a run's steps in its folder, and saves its checkpoints.

    `best` is the metric whose best checkpoint `run.keep` spares, and `eval_metric` one that each evaluation has.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: AnyConfig,
        steps: int,
        start: Checkpoint | None,
        models: Mapping[str, Saveable],
        data: str | None,
        best: str,
        eval_metric: str,
    ) -> None:
        self._eval_metric = eval_metric
        self._folder, self._config, self._models, self._data, self._best = folder, config, models, data, best
        self._saved, self._steps = start, steps
        self._last_written = start.manifest.step if start else 0
        """The last step that is saved, or is being saved in the background."""
        self._writing: Future[None] | None = None
        self._savers: Savers | None = None
        self._tried: int | None = None
        """The last step whose save the disk refused."""
        self._is_in_doubt = False
        """Whether the last checkpoint is a failure's, so that its weights may have diverged."""
        self.longest_save_s = 0.0
        self._manifest = start.manifest if start else Manifest(step=0)
        self.display = Display(steps, self._manifest.step)

    @contextmanager
    def opened(self, advises: bool = True, eval_prompts: str | None = None) -> Iterator[None]:
        """Whatever is raised inside, the last step that has ended is saved, and the cause recorded.

        With `advises`, the error then says how to go on. `eval_prompts` is the first evaluation set's fingerprint.
        """
        folder, config, step = self._folder, self._config, self._manifest.step
        first, settings = step + 1 if step else 0, config.model_dump(mode="json")
        self._scoring = retention.scoring_checksum(settings, self._best, eval_prompts)
        with explaining(lambda: self.how_to_continue if advises else ""), ExitStack() as stack:
            folder.begin(config, after=step or None)
            self._is_in_doubt = not self.is_due(step)  # Then a stop or a failure saved it.
            self._prune()
            self._is_in_doubt = False
            stack.enter_context(warning_file.recording(folder.path, lambda: self.step))
            self._trackers = stack.enter_context(Trackers(config.log, folder.path, folder.id, first, settings))
            stack.enter_context(self.display.showing_bar())
            self._writer = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="checkpoint"))
            with self._saving_on_failure():
                yield
                self._prune()

    def check_room(self, checkpoint_bytes: int, other_bytes: int, growth: int = 0) -> None:
        """See `disk.check_room`."""
        left = range(self.step + 1, self._steps + 1)
        disk.check_room(self._folder.checkpoints, self._config.run, left, checkpoint_bytes, other_bytes, growth)

    def is_due(self, step: int) -> bool:
        """Whether `run.save_every` saves that step."""
        return self._config.run.save_every > 0 and step % self._config.run.save_every == 0

    def ranks(self, step: int) -> bool:
        """Whether `run.keep` needs a score for that step, to tell if its checkpoint is the best."""
        return bool(self._config.run.keep) and self.is_due(step)

    @property
    def unsaved(self) -> bool:
        """Whether a failure would lose the last step."""
        return self.step not in (0, self._last_written)

    def begin_update(self, savers: Savers) -> None:
        """From here until `end_step` the models change, so a save writes the last step with `savers` instead."""
        self._savers = savers

    @property
    def step(self) -> int:
        """The last that has ended."""
        return self._manifest.step

    def lacks_evaluation(self) -> bool:
        """Of the last step. A fork starts without a row, and leaves that step's evaluation to its parent."""
        rows = (row for row in self._folder.metrics.read() if row["step"] == self.step)
        return self.step == 0 or any(self._eval_metric not in row for row in rows)

    def add_evaluation(self, metrics: Metrics) -> None:
        self._folder.confirm_claim()
        self._folder.metrics.amend(self.step, metrics)
        self._trackers.log(self.step, _known(metrics))

    def end_step(self, step: int, metrics: Metrics, health: Mapping[str, float]) -> None:
        """From here on, `save` saves this step."""
        self._folder.confirm_claim()
        self._folder.metrics.append({"step": step, **metrics})
        scores = {name: value for name, value in _known(metrics).items() if retention.can_rank(name)}
        self._manifest = Manifest(step, self._data, scores, {**health, retention.SCORING: self._scoring})
        self._savers = None
        # Last: their failure leads to a save, which must not label this step's weights as the step before.
        self._trackers.log(step, _known(metrics))
        if self._writing and self._writing.done():
            self._finish_writing()

    def save(self, may_return_early: bool = False) -> None:
        """At most one checkpoint is being written at any time."""
        self._finish_writing()
        if not self.unsaved:
            return
        if self._savers is not None:
            self._write(self._manifest, self._savers)
        elif may_return_early and self._config.run.save_in_background:
            snapshots = {name: model.snapshot() for name, model in self._models.items()}
            self._writing = self._writer.submit(self._write, self._manifest, snapshots)
        else:
            self._write(self._manifest, {name: model.save for name, model in self._models.items()})
        self._last_written = self.step

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        finally:
            self._last_written = self._saved.manifest.step if self._saved else 0

    def _write(self, manifest: Manifest, savers: Savers) -> None:
        started, checkpoints = monotonic(), self._folder.checkpoints

        def write(folder: Path) -> None:
            (folder / "config.yaml").write_text(dump_config(self._config), encoding="utf-8")
            for name in self._models:
                if name not in savers:
                    raise RunStoppedError("The next step had already begun to change the weights.")
                savers[name](folder / name)

        self._folder.confirm_claim()
        try:
            checkpoints.save(manifest, write)
        except OSError:
            self._tried = manifest.step
            raise
        self._saved = Checkpoint(checkpoints.path_for(manifest.step), manifest)
        self._prune()
        self.longest_save_s = max(self.longest_save_s, monotonic() - started)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            with naming_the_cause():
                yield
        except ForcedInterrupt:
            raise
        except BaseException as error:
            self._is_in_doubt = not isinstance(error, RunInterruptedError)
            with suppress(Exception):  # It was of an earlier step, or is tried again here.
                self._finish_writing()
            try:
                with naming_the_cause():
                    if self._tried != self.step:
                        self.save()
            except Exception as obstacle:
                if str(obstacle) not in str(error):
                    add_sentence(error, f"Step {self.step} could not be saved. {closing_message(obstacle)}")
            raise

    def _prune(self) -> None:
        """A checkpoint that is in doubt pushes no earlier one out."""
        if keep := self._config.run.keep:
            rows = self._folder.metrics.read()
            retention.prune(self._folder.checkpoints, keep + self._is_in_doubt, self._best, rows, self._scoring)

    @property
    def how_to_continue(self) -> str:
        if self._saved is None:
            return "There is no checkpoint yet."
        return f"The last checkpoint is {self._saved.path}; the same command continues from it."


def _known(metrics: Metrics) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None}
