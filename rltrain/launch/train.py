"""`rltrain.train`: checks the input, cheapest first, and then starts the run."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import datetime
from itertools import count
from pathlib import Path
from time import monotonic

from rltrain.callbacks import Callback, Callbacks
from rltrain.config.load import AnyConfig, Source, load_config, require_secrets
from rltrain.config.paths import model_places, named_in, text_places
from rltrain.config.schema import Config
from rltrain.data import hub
from rltrain.errors import WorkersOutOfMemoryError
from rltrain.launch.inputs import read_inputs
from rltrain.launch.user_code import pinned_code, watch_objects
from rltrain.rewards.scoring import Rewards
from rltrain.runs.display import logging_to_console
from rltrain.runs.folder import RunFolder
from rltrain.runs.provenance import Provenance, of_evaluation_set
from rltrain.runs.signals import failing_on_early_warning

log = logging.getLogger(__name__)


def train(config: Source, callbacks: Iterable[Callback] | None = None) -> Path:
    """Trains a model, or continues to, and returns the run's folder.

    `config` is a `Config` or a `ControlConfig`, a dict of the same shape, or the path of a YAML file. After each
    step, each callback may ask for `step` and `metrics`, and ends the run by returning True.

    Raises `InputError` for bad input, `RunStoppedError` when a check stops the run, and `RunInterruptedError` after
    saving on a signal or for lack of time.
    """
    return run(load_config(config), callbacks=callbacks)


def run(config: AnyConfig, kept: bool = True, callbacks: Iterable[Callback] | None = None) -> Path:
    """`kept` is false for a temporary folder."""
    started = monotonic()
    with logging_to_console(), failing_on_early_warning(), ExitStack() as stack:
        config = config.model_copy(deep=True)  # The run fills in what was left unset.
        require_secrets(config)
        folder = RunFolder.choose(config)
        folder.adopt(config)
        stack.enter_context(pinned_code(config, folder.provenance))
        after_step = Callbacks(callbacks, watch_objects(config))
        if config.kind == "control":
            from rltrain.launch.control import run_control  # Loads torch.

            run_control(config, folder, started, after_step)
            return folder.path
        if config.chat.date is None:
            config.chat.fill("date", datetime.now().isoformat(timespec="seconds"))
        inputs = read_inputs(config, folder.path)
        rewards = None
        if inputs.reward:
            rewards = stack.enter_context(closing(Rewards(inputs.reward, config.reward, config.rollout.max_new_tokens)))
        for warning in config.warnings():
            log.warning(warning)

        from rltrain.models.cpu.without_triton import import_dynamo_without_triton  # Loads torch.

        import_dynamo_without_triton()
        from rltrain.launch.language import LanguageRun
        from rltrain.launch.supervised import SupervisedRun

        make_run = SupervisedRun if config.is_supervised else LanguageRun
        for attempt in count():
            try:
                with ExitStack() as processes:
                    language_run = make_run(config, inputs, rewards, processes)
                    if not attempt:
                        _note_sources(folder.provenance, config, language_run.evaluation_versions())
                        stack.enter_context(folder.claim(config))  # Held until those processes have ended.
                    language_run.run(folder, started, kept, after_step)
                break
            except WorkersOutOfMemoryError as error:  # The folder now has a smaller plan.
                log.warning(str(error))  # It says if the last step could not be saved.
                log.warning("The run goes on by itself: new workers do the step again in smaller pieces.")
    return folder.path


def _note_sources(provenance: Provenance, config: Config, evaluation_sets: Mapping[str, str]) -> None:
    texts = filter(os.path.isfile, named_in(text_places(config)))
    provenance.add_code({path: Path(path).read_bytes() for path in texts})
    for name in named_in(model_places(config)):
        provenance.add_model(name)
    provenance.versions |= hub.revisions([*config.data.train, *(p for one in config.eval.datasets for p in one.path)])
    provenance.versions |= {of_evaluation_set(name): version for name, version in evaluation_sets.items()}
