"""`rltrain.audit`: reads a run's settings, and takes the audit's steps as far as this machine allows."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rltrain.algorithms.registry import compares_groups
from rltrain.config.keys import flatten
from rltrain.config.load import Source, given_settings, load_config, require_secrets
from rltrain.config.schema import Config
from rltrain.errors import InputError, RunStoppedError
from rltrain.launch.inputs import Inputs, read_inputs
from rltrain.launch.user_code import pinned_code
from rltrain.models.chat import Chat
from rltrain.runs.display import logging_to_console
from rltrain.tools.audit import summary
from rltrain.tools.audit.auditor import Auditor, has_reward
from rltrain.tools.audit.findings import AuditReport

log = logging.getLogger(__name__)


def audit(
    config: Source, overrides: Sequence[str] = (), *, rows: int | None = None, sample: bool | None = None
) -> AuditReport:
    """Tries the reward of the run that `config` describes, as `rltrain.train` takes it. It writes nothing.

    `rows` is how many training rows to try. `sample` says whether to sample the model's own responses too; by default
    it does where this machine can. A fault is in the report, and only bad input raises `InputError`.
    """
    if rows is not None and (type(rows) is not int or rows < 2):
        raise InputError(f"rows should be a whole number of at least 2, not {rows!r:.40}.")
    settings = _load(config, overrides)
    if sample and not settings.model.path:
        raise InputError("There is no model to sample. Set model.path.")
    with logging_to_console(), ExitStack() as stack:
        require_secrets(settings)
        stack.enter_context(pinned_code(settings))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rltrain-audit-")))
        inputs = read_inputs(settings, scratch)
        if not has_reward(settings, inputs):
            return AuditReport()
        _move_reward_models(settings)
        chat, obstacle = _load_chat(settings, must=bool(sample))
        auditor = Auditor(settings, inputs, chat, stack, rows)
        log.info(f"{auditor.report.summary[0]}\n")
        if chat is None:
            auditor.report.not_tried.append(f"The model's own responses, and its tokenizer: {obstacle}")
        elif sample is False or auditor.scorer.is_down:
            auditor.report.not_tried.append("The model's own responses")
        else:
            _sample(settings, inputs, auditor, scratch, must=bool(sample))
        report = auditor.check()
        if report.samples:
            ties_teach = not compares_groups(settings.algorithm.advantage) or settings.distill.on or not inputs.train
            sampled = [one for one in auditor.trial.rows if one.samples]
            report.findings += summary.sample_warnings(report.samples, sampled, ties_teach)
        for part in filter(None, [*report.summary[1:], report.details()]):
            log.info(f"{part}\n")
    return report


def _load(source: Source, overrides: Sequence[str]) -> Config:
    """A copy. It need not name a model."""
    try:
        config = load_config(source, overrides).model_copy(deep=True)
    except InputError:
        if flatten(given_settings(source, overrides)).get("model.path"):
            raise
        config = load_config(source, [*overrides, "model.path=none"]).model_copy(deep=True)
        if isinstance(config, Config):
            config.model.path = None
    if not isinstance(config, Config):
        raise InputError("audit is for the rewards of language models. A control environment has its own.")
    return config


def _move_reward_models(config: Config) -> None:
    for term in config.reward.terms:
        if term.device != "cpu":
            from rltrain.tools.audit.sampling import has_device  # Loads torch.

            if not has_device(term.device):
                log.info(f"This machine has no {term.device}, so {term.model} runs on the CPU.")
                term.device = "cpu"


def _load_chat(config: Config, must: bool) -> tuple[Chat | None, str]:
    """Or else why it cannot be had."""
    if not config.model.path:
        return None, "model.path is not set"
    from rltrain.models.cpu.without_triton import import_dynamo_without_triton  # Loads torch.

    import_dynamo_without_triton()
    from rltrain.tools.audit.sampling import load_chat

    try:
        return load_chat(config), ""
    except InputError as error:
        if must or not str(error).startswith("Cannot load"):
            raise
        return None, f"{config.model.path} did not load. --sample says why"


def _sample(config: Config, inputs: Inputs, auditor: Auditor, scratch: Path, must: bool) -> None:
    from rltrain.tools.audit import sampling

    report, trials = auditor.report, sampling.choose_rows(config, auditor.trial.rows, auditor.is_learned)
    try:
        if not must:
            sampling.refuse_slow(config, auditor.scorer.max_new_tokens(trials[0].sample.dataset))
        log.info(f"Sampling {config.model.path} on {len(trials)} rows. --no-sample skips this.")
        report.samples = sampling.sample(config, inputs, auditor.agent, auditor.rewards, trials, scratch)
    except (InputError, RunStoppedError) as error:
        if must:
            raise
        report.not_tried.append(f"The model's own responses: {error}")
    else:
        report.summary.append(summary.of_samples(report.samples, sum(bool(one.samples) for one in trials)))
