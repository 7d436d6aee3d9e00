"""`rltrain rehearse`: checks a recipe at its full size, and then trains a shrunk copy of it on the CPU."""

import logging
import os
import tempfile
from pathlib import Path
from time import monotonic
from unittest.mock import patch

from rltrain.config.load import load_config
from rltrain.config.schema import Config
from rltrain.config.schema.algorithm import MaskConfig
from rltrain.errors import InputError, RltrainError, RunStoppedError
from rltrain.launch.inputs import Inputs, read_inputs
from rltrain.launch.step_plan import StepPlan
from rltrain.launch.train import run
from rltrain.rewards.judge import Judge
from rltrain.runs.display import logging_to_console
from rltrain.runs.folder import RunFolder
from rltrain.runs.signals import unwinding_on_sigterm
from rltrain.tools.audit.auditor import is_learned
from rltrain.tools.audit.findings import AuditReport
from rltrain.tools.rehearsal.recipe import RehearsalRecipe
from rltrain.tools.rehearsal.reward_trial import audit_reward, unhandled_failures
from rltrain.tools.rehearsal.stand_ins import stand_in_for_data, stand_in_for_models, stand_in_for_rewards
from rltrain.types import Failure

log = logging.getLogger(__name__)

_STEPS = 3
_IMAGE_SIDE = 512
_ON_THIS_CPU = {"CUDA_VISIBLE_DEVICES": "", "RAY_ADDRESS": ""}


def rehearse(config: Config, gpu_gib: float | None = None) -> None:
    """The run that it makes is in a temporary folder. `gpu_gib` is the size of the GPUs that the recipe is for."""
    started, recipe = monotonic(), RehearsalRecipe.of(config)
    with (
        unwinding_on_sigterm(),
        patch.dict(os.environ, _ON_THIS_CPU),
        tempfile.TemporaryDirectory(prefix="rehearsal-") as folder,
    ):
        try:
            with logging_to_console():
                small, audit = _prepare(recipe, Path(folder), gpu_gib)
            _check_run(_train(recipe, small), small, recipe)
        except RltrainError as error:
            error.args = (recipe.in_the_users_words(str(error)),)
            raise
    with logging_to_console():
        for part in filter(None, [*audit.summary, audit.details()]):
            log.info(f"\n{recipe.in_the_users_words(part)}")
        log.info("\nNot exercised:\n" + "\n".join(f"- {gap}." for gap in recipe.gaps))
        if not audit.passed:
            raise RunStoppedError(f"{audit.verdict} The rest of the rehearsal passed.")
        log.info(f"\nThe rehearsal passed in {monotonic() - started:.0f} s.")


def _prepare(recipe: RehearsalRecipe, folder: Path, gpu_gib: float | None) -> tuple[Config, AuditReport]:
    """Checks the recipe, cheapest first, and returns its shrunk form and the audit of its reward."""
    config, real_folder = recipe.config, RunFolder.choose(recipe.config)
    real_folder.check(config)
    stand_in_for_data(recipe, folder, offline=False)
    inputs, real_data = read_inputs(config, real_folder.path), not recipe.gaps
    has_stand_ins = is_learned(config)
    if inputs.reward:
        for term in config.reward.terms:
            if term.judge:  # This checks its question and its key, and sends nothing.
                Judge(f"{term.key}.judge", term.judge, config.reward.timeout_s, inputs.reward.has_answers).close()
        stand_in_for_rewards(recipe, folder, offline=False)
        config.reward.workers = 1
    named = config.model.path
    stand_in_for_models(recipe, folder, offline=False)

    from rltrain.launch.prompts import Prompts  # Loads torch.
    from rltrain.launch.supervised import SupervisedData
    from rltrain.tools.rehearsal.full_size import check_layout, plan_memory
    from rltrain.tools.rehearsal.shrink import shrink

    check_layout(config)
    prompts, cache = Prompts(config, inputs), config.rollout.cache_tokens
    data = SupervisedData(config, inputs, prompts) if config.is_supervised else None
    plan = data.plan() if data else StepPlan(config, len(prompts.train), prompts.fingerprint(), inputs.saved_steps)
    if cache and cache < (length := prompts.max_length(None)):
        raise InputError(f"rollout.cache_tokens={cache} is less than a prompt and its response, {length}.")
    start = real_folder.likely_starting_point(config.run.resume)
    # With a stand-in, the prompts are not the real ones.
    if real_data and config.model.path == named and real_folder.finished_at != plan.steps:
        plan.check_start(real_folder, start)
    if start:
        recipe.leave_out(f"Loading {start.path}, which the run would start from")
    plan_memory(config, (data or prompts).workload(), gpu_gib)

    audit = audit_reward(recipe, inputs, prompts.chat if config.model.path == named else None, has_stand_ins)
    shrink(recipe, folder)
    _shrink_images(recipe, bool(data.images) if data else _has_images(inputs))
    for dataset in config.eval.datasets:  # A limit counts the rows that are left out as well.
        sampled, held_out = prompts.evaluation.get(dataset.name), data.held_out.get(dataset.name) if data else None
        kept = [prompt.row for prompt in sampled.prompts[: dataset.limit]] if sampled else []
        kept += [example[0].row for example in held_out[: dataset.limit]] if held_out else []
        dataset.limit = max(kept) + 1
    _shorten(recipe, plan.steps, folder / "run")
    sizes = [f"{kind} {size}" for kind, size in config.trainer.parallel if size > 1]
    layout = f", with {', '.join(sizes)} on {config.trainer.backend}" if sizes else ""
    noise = " and noise on the rewards" * (not config.is_supervised)
    log.info(f"Rehearsing with a tiny model of the same architecture{noise}{layout}.")
    checked = load_config(config)
    assert isinstance(checked, Config)
    return checked, audit


def _has_images(inputs: Inputs) -> bool:
    sets = [inputs.train, *inputs.evaluation.values()]
    return any(message.get("images") for prompts in sets for item in prompts for message in item.task.messages)


def _shrink_images(recipe: RehearsalRecipe, has_images: bool) -> None:
    data = recipe.config.data
    if has_images and (data.max_image_side is None or data.max_image_side > _IMAGE_SIDE):
        recipe.leave_out(f"Images of more than {_IMAGE_SIDE} pixels a side: any were scaled down")
        data.max_image_side = _IMAGE_SIDE


def _shorten(recipe: RehearsalRecipe, steps: int, folder: Path) -> None:
    config = recipe.config
    if config.rollout.load:
        recipe.leave_out("The sampler check and routing replay: the real model sampled the saved rollouts")
        config.rollout.on_policy = config.rollout.routing_replay = False
        config.check.on_breach = "warn"
        if any(bounds for _, bounds in config.algorithm.mask) or config.algorithm.tis_level != "token":
            recipe.leave_out("algorithm.mask and algorithm.tis_level: they would leave the tiny model no gradient")
            config.algorithm.mask, config.algorithm.tis_level = MaskConfig(), "token"
    if config.run.time_limit_s:
        recipe.leave_out("run.time_limit_s")
    config.trainer.steps, config.data.epochs = min(steps, _STEPS) if config.rollout.load else _STEPS, None
    config.run.dir, config.run.resume, config.run.time_limit_s = str(folder), "auto", None
    if not config.rollout.only:
        config.run.save_every, config.eval.every = min(config.run.save_every, 2), min(config.eval.every, 2)


def _train(recipe: RehearsalRecipe, config: Config) -> Path:
    """A filter that keeps none of a random model's responses has been tried, but the update has not."""
    folder = Path(str(config.run.dir))
    try:
        run(config, kept=False)
    except RunStoppedError:
        if not _kept_nothing(folder):
            raise
    if not _kept_nothing(folder):
        return folder
    recipe.leave_out("Training on what rollout.filter keeps: it kept nothing, so a second run went without it")
    unfiltered = ["rollout.filter=null", "rollout.max_oversampling=null"]
    config.run.dir = f"{folder}-unfiltered"
    return run(load_config(config, unfiltered), kept=False)


def _kept_nothing(folder: Path) -> bool:
    return {row.get("filter/groups") for row in RunFolder(folder).metrics.read() if row["step"]} == {0}


def _check_run(folder: Path, config: Config, recipe: RehearsalRecipe) -> None:
    """The run's own checks have passed. These are for what it would only warn of."""
    rows, counts = RunFolder(folder).metrics.read(), {Failure.ERROR: "errors", Failure.TIMEOUT: "timeouts"}
    sections = ["reward", *(f"eval/{dataset.name}" for dataset in config.eval.datasets)]
    if {row["tools/calls"] for row in rows if "tools/calls" in row} == {0}:
        recipe.leave_out("Calling the tools, and the turns after that: the random model wrote no call")
    failing = "reward or the rollout function" if config.rollout.function else "reward"
    for failure, setting in unhandled_failures(config.reward).items():
        if failed := sum(row.get(f"{section}/{counts[failure]}") or 0 for row in rows for section in sections):
            raise InputError(
                f"The {failing} failed on {failed} of the tiny model's random responses, as the warnings above say. "
                f"A run would give such responses no credit. Mend it or, if that is expected, set {setting} to a score."
            )
    if not config.rollout.only and not any(row.get("grad_norm") or row.get("critic/grad_norm") for row in rows):
        raise RunStoppedError("No step had a gradient, so the update was not rehearsed. No response had an advantage.")
