"""What a language run writes or shows, beyond the log of any run."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rltrain.config.schema import Config
from rltrain.runs import answers, atomic, display, rollout_files, samples
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.folder import RunFolder
from rltrain.runs.run_log import RunLog, Saveable
from rltrain.types import Metrics, Trajectory

log = logging.getLogger(__name__)

_SILENCE_S = 60.0


class Recorder(RunLog):
    """The log of a language run: also its samples, saved rollouts and evaluations."""

    _config: Config
    _has_shown_a_step = False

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
        self._describe, self._sets = describe, [dataset.name for dataset in config.eval.datasets]
        best = "reward/mean"  # SFT and DPO have none, and a batch's loss says more of its rows than of the model.
        if datasets := config.eval.datasets:
            best = f"eval/{datasets[0].name}/{'reward' if datasets[0] in config.sampled_sets else 'loss'}"
        super().__init__(folder, config, steps, start, models, data, best, eval_metric=best)

    def keep_tokenizer(self, tokenizer: Any) -> None:
        """For the samples' text, and on disk so that saved rollouts can be read without the model."""
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        # Not among the rollouts, where it would stop pyarrow reading their folder.
        if self._config.rollout.save and (backend := getattr(tokenizer, "backend_tokenizer", None)):
            atomic.write_text(self._folder.tokenizer, backend.to_str())

    def rollouts(
        self,
        step: int,
        trajectories: Sequence[Trajectory],
        advantages: Sequence[float] | None,
        metrics: Metrics,
        rejected: Sequence[Sequence[Trajectory]] = (),
    ) -> None:
        """`rejected` are the groups that were sampled but, by a filter, not trained on."""
        self._folder.confirm_claim()
        self._first_response = self._describe(trajectories[0])
        trained = [] if rejected and metrics.get("filter/groups") == 0 else trajectories
        samples.write(samples.path_for(self._folder.path, step), trained, advantages, rejected, self._decode)
        if self._config.rollout.save:
            path = rollout_files.path_for(self._folder.rollouts, step)
            filtered = metrics if "filter/kept" in metrics else None
            rollout_files.write(path, trajectories, advantages, self._config.rollout.temperature, filtered)

    @contextmanager
    def explaining_delay(self) -> Iterator[None]:
        """Around a step. Until the first has shown its line, a slow run looks like one that hangs."""
        timer = threading.Timer(_SILENCE_S, self._explain_delay)
        if not (self._has_shown_a_step or self._config.rollout.load):
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _explain_delay(self) -> None:
        if not self._has_shown_a_step:
            config, rollout = self._config, self._config.rollout
            of_rl = (
                f"rollout.prompts_per_step={rollout.prompts_per_step}, rollout.group_size={rollout.group_size} or "
                f"rollout.max_new_tokens={rollout.max_new_tokens}"
            )
            sizes = f"trainer.batch_size={config.batch_size}" if config.is_supervised else of_rl
            log.info(f"Step {self.step + 1} is still under way. For shorter steps, lower {sizes}.")

    def progress(self, step: int, metrics: Metrics) -> None:
        self._has_shown_a_step = True
        if self._config.is_supervised:
            self.display.supervised_step(step, metrics, f"loss/{self._config.kind}")
        else:
            self.display.language_step(step, metrics, self._first_response)

    def evaluates(self, step: int, is_last: bool) -> bool:
        """Whether the evaluation sets are scored after that step."""
        every = self._config.eval.every
        return bool(self._sets) and (step == 0 or is_last or (every > 0 and step % every == 0) or self.ranks(step))

    def evaluation(self, step: int, metrics: Metrics, responses: Sequence[answers.EvalResponse] | None) -> None:
        """`responses` is None where no set is sampled."""
        if responses is not None:
            answers.write(self._folder.answers, step, responses)
        display.show_evaluation(step, self._sets, metrics)

    def is_due(self, step: int) -> bool:
        return self._config.rollout.only or super().is_due(step)

    def _prune(self) -> None:
        if self._config.rollout.only:  # Its checkpoints only mark how far it has got.
            for step in self._folder.checkpoints.steps()[:-1]:
                atomic.remove(self._folder.checkpoints.path_for(step))
        else:
            super()._prune()

    def show_result(self) -> None:
        folder, step = self._folder, self._manifest.step
        display.show_before_and_after(answers.read(folder.answers, 0), answers.read(folder.answers, step))
        display.show_outcome(folder, self._config)
