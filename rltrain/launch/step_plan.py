"""Which steps a run takes, and whether it can take them from a given checkpoint."""

import logging
from pathlib import Path

from rltrain.config.derived import default_epochs, default_lr, supervised_epochs, supervised_lr
from rltrain.config.schema import Config
from rltrain.data.order import Order
from rltrain.errors import InputError
from rltrain.models.loading import inspect_model
from rltrain.rewards.call import RunProgress
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


class StepPlan:
    """A run's steps and the order of its rows. It fills in the settings that follow: the length and the rate."""

    def __init__(self, config: Config, rows: int, fingerprint: str | None, saved_steps: range | None = None) -> None:
        """`fingerprint` is of the training rows, as the model sees them."""
        data, steps, self._saved_steps = config.data, config.trainer.steps, saved_steps
        self._sources, self.data = data.train, fingerprint
        if data.fill_last_batch is None:
            data.fill("fill_last_batch", bool(steps))
        self.order = Order(rows, config.batch_size, config.seed, data.shuffle, bool(data.fill_last_batch))
        if rows and not (steps or data.epochs):
            epochs = supervised_epochs if config.is_supervised else default_epochs
            data.fill("epochs", 1 if config.rollout.only else epochs(self.order.steps_per_epoch))
        self.steps = saved_steps.stop - 1 if saved_steps is not None else steps or self.order.steps(data.epochs or 1)
        if config.optim.lr is None and not config.rollout.only:
            assert config.model.path
            width, alpha = (
                inspect_model(config.model.path, config.model.trust_remote_code).width,
                config.model.lora.alpha,
            )
            if config.is_supervised:
                rate, basis = supervised_lr(config.kind, width, alpha), f"kind={config.kind}"
            else:
                updates = self.steps * config.algorithm.updates_per_step(config.batch_size)
                rate, basis = default_lr(width, updates, alpha), f"{self.steps} steps"
            config.optim.fill("lr", rate)
            log.info(f"optim.lr is {rate:g}, the default for this model and {basis}.")

    @property
    def progress(self) -> RunProgress:
        """What rewards are told of the run's length."""
        order = self.order
        steps_per_epoch = order.rows / order.batch_size if order.wraps else order.steps_per_epoch
        return RunProgress(self.steps, steps_per_epoch or 1)  # Saved rollouts have no rows.

    def check_start(self, folder: RunFolder, start: Checkpoint | None) -> None:
        forked = start is not None and start.path.parent != folder.checkpoints.folder
        if (folder.path / "model").exists() and (start is None or forked):
            raise InputError(
                f"run.dir: {folder.path} holds a trained model but no checkpoint to continue from. "
                f"To train it further, set model.path={folder.path / 'model'} and a new run.dir."
            )
        if (folder.finished_at or 0) > self.steps:
            raise InputError(
                f"{folder.path} is at step {folder.finished_at}, past this run's end. Raise trainer.steps."
            )
        done, saved = start.manifest.step if start else 0, self._saved_steps
        if saved is not None and saved.start > done + 1:
            raise InputError(f"rollout.load starts at step {saved.start}, but this run needs step {done + 1}.")
        if start is None:
            return
        if done > self.steps or (forked and done == self.steps):
            raise InputError(f"{start.path} is at step {done}, and this run ends at {self.steps}. Raise trainer.steps.")
        if not forked and not self._has_data_of(start):
            raise InputError(
                f"The training rows or their prompts have changed since {start.path} was saved. Restore them or, to go "
                f"on with the new ones, set a new run.dir and run.resume={start.path}."
            )

    def _has_data_of(self, start: Checkpoint) -> bool:
        saved = start.manifest.data
        if saved is None or self.data is None or "-" in saved:
            return saved == self.data
        # Format version 1 has a hash of the prompts' tokens alone, and its release made other tokens of some rows.
        if self.data.startswith(saved):
            return True
        files = [file for source in map(Path, self._sources) for file in (source, *source.glob("*"))]
        written = (start.path / "config.yaml").stat().st_mtime
        if untouched := bool(files) and all(file.exists() and file.stat().st_mtime < written for file in files):
            log.warning("The data is as it was, but some prompts now have other tokens. CHANGELOG.md says which.")
        return untouched
