"""Everything that the training loop writes or shows."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from rltrain.config.load import dump_config
from rltrain.config.schema import Config
from rltrain.runs import answers, display, rollout_files
from rltrain.runs.checkpoints import Checkpoint, Manifest
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import TensorBoard, Tracker, WandB, tolerated
from rltrain.trajectory import Metrics, Trajectory

log = logging.getLogger(__name__)


class Saveable(Protocol):
    def save(self, folder: Path) -> None: ...


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        steps: int,
        start: Checkpoint | None,
        models: Mapping[str, Saveable],
        data: str | None,
        describe: Callable[[Trajectory], str],
    ) -> None:
        self._folder, self._config, self._models, self._data, self._describe = folder, config, models, data, describe
        self._saved = start
        self._manifest = start.manifest if start else Manifest(step=0)
        self._display = display.Display(steps, self._manifest.step)
        self._trackers: list[Tracker] = []
        self._sets = [dataset.name for dataset in config.eval.datasets]

    @contextmanager
    def opened(self) -> Iterator[None]:
        folder, config, step = self._folder, self._config, self._manifest.step
        folder.begin(config, after=step or None)
        self._prune()
        with ExitStack() as stack:
            stack.callback(self._close_trackers)
            if config.log.tensorboard:
                with tolerated("TensorBoard"):
                    self._trackers.append(TensorBoard(folder.path / "tensorboard", step + 1 if step else 0))
            if config.log.wandb:
                with tolerated("WandB"):
                    self._trackers.append(
                        WandB(config.log.wandb, folder.path, folder.id, config.model_dump(mode="json"))
                    )
            if not self._display.bar.disable:
                stack.enter_context(self._display.bar)
            yield

    def _close_trackers(self) -> None:
        for tracker in self._trackers:
            with tolerated(type(tracker).__name__):
                tracker.close()

    def rollouts(self, step: int, trajectories: Sequence[Trajectory], advantages: Sequence[float]) -> None:
        if self._config.rollout.save:
            path = rollout_files.path_for(self._folder.rollouts, step)
            rollout_files.write(path, trajectories, advantages, self._config.rollout.temperature)

    def progress(self, step: int, metrics: Metrics, trajectories: Sequence[Trajectory]) -> None:
        self._display.step(step, metrics, self._describe(trajectories[0]))

    def evaluation(self, step: int, metrics: Metrics, said: Sequence[answers.Answer]) -> None:
        answers.write(self._folder.answers, step, said)
        display.show_evaluation(step, {name: metrics[f"eval/{name}/reward"] for name in self._sets})

    def end_step(self, step: int, metrics: Metrics, health: Mapping[str, float]) -> None:
        """From here until the next update begins, `save` saves this step."""
        self._folder.metrics.append({"step": step, **metrics})
        values = {name: value for name, value in metrics.items() if value is not None}
        for tracker in self._trackers:
            with tolerated(type(tracker).__name__):
                tracker.log(step, values)
        scores = {name: value for name, value in values.items() if name == "reward/mean" or name.endswith("/reward")}
        self._manifest = Manifest(step, self._data, scores, dict(health))

    def save(self) -> None:
        step, checkpoints = self._manifest.step, self._folder.checkpoints
        if step == 0 or (self._saved and self._saved.manifest.step == step):
            return

        def write(folder: Path) -> None:
            (folder / "config.yaml").write_text(dump_config(self._config), encoding="utf-8")
            for name, model in self._models.items():
                model.save(folder / name)

        checkpoints.save(self._manifest, write)
        self._saved = Checkpoint(checkpoints.path_for(step), self._manifest)
        self._prune()

    @contextmanager
    def saving_on(self, kind: type[Exception]) -> Iterator[None]:
        """For a check between two updates, where the models hold a whole step."""
        try:
            yield
        except kind:
            self.save()
            raise

    def _prune(self) -> None:
        if self._config.run.keep:
            metric = f"eval/{self._sets[0]}/reward" if self._sets else "reward/mean"
            self._folder.checkpoints.prune(self._config.run.keep, metric)

    @property
    def how_to_continue(self) -> str:
        if self._saved is None:
            return "There is no checkpoint yet."
        return f"The last checkpoint is {self._saved.path}; the same command continues from it."

    def show_result(self) -> None:
        folder, step = self._folder, self._manifest.step
        display.show_before_and_after(answers.read(folder.answers, 0), answers.read(folder.answers, step))
        rows = {row["step"]: row for row in folder.metrics.read()}
        for name in self._sets:
            before, after = (rows.get(at, {}).get(f"eval/{name}/reward") for at in (0, step))
            if before is not None and after is not None:
                log.info(f"{name}: reward {before:.3f} before training, {after:.3f} after.")
