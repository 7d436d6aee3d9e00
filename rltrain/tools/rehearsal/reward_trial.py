"""A rehearsal's audit of the reward. A random model never gives a right response, so training would not try one."""

from contextlib import ExitStack
from dataclasses import replace

from rlgym.scoring.numbers import as_text
from rltrain.config.schema.reward import RewardConfig
from rltrain.errors import InputError
from rltrain.launch.inputs import Inputs
from rltrain.models.chat import Chat
from rltrain.rewards.outcome import RewardOutcome
from rltrain.tools.audit.auditor import Auditor, has_reward
from rltrain.tools.audit.findings import AuditReport, Finding
from rltrain.tools.audit.probes import NOT_SURE, RIGHT
from rltrain.tools.rehearsal.recipe import RehearsalRecipe
from rltrain.types import Failure


def audit_reward(recipe: RehearsalRecipe, inputs: Inputs, chat: Chat | None, has_stand_ins: bool) -> AuditReport:
    """All of the audit that needs no weights. Stand-ins for a judge or a reward model leave only failures to find."""
    config = recipe.config
    if not has_reward(config, inputs):
        return AuditReport()
    with ExitStack() as stack:
        auditor = Auditor(config, inputs, chat, stack)
    for row, scored in auditor.scorer.history:
        probe, outcome = scored.probe, scored.outcome
        if outcome.excused or probe.kind == RIGHT or probe.text in (NOT_SURE, as_text(row.task.answer)):
            _refuse_failure(outcome, config.reward, f"{row.place}, given the response {probe.text!r:.80}")
    if has_stand_ins:
        recipe.leave_out("The audit of the reward: `rltrain audit` asks the real judge or reward model")
        return AuditReport()
    report = auditor.check()
    for gap in [*report.not_tried, "The reward on the model's own responses, which `rltrain audit` samples"]:
        recipe.leave_out(gap)
    report.not_tried = []
    report.findings = [
        replace(one, is_fault=False) if config.distill.only or _may_yet_be_earned(one, report) else one
        for one in report.findings
    ]
    return report


def unhandled_failures(config: RewardConfig) -> dict[Failure, str]:
    """The kinds that have no fixed score, and the setting that would give them one."""
    settings = {Failure.ERROR: "on_error", Failure.TIMEOUT: "on_timeout"}
    return {failure: f"reward.{key}" for failure, key in settings.items() if isinstance(getattr(config, key), str)}


def _may_yet_be_earned(finding: Finding, report: AuditReport) -> bool:
    """Other rows earn it, or it has no opinion of the reference answers. Only the real model's responses can tell."""
    has_no_opinion = all(one.reward is None for one in finding.responses)
    return finding.kind == "unearned" and (report.knows_right_responses or has_no_opinion)


def _refuse_failure(outcome: RewardOutcome, config: RewardConfig, where: str) -> None:
    culprit = config.function or ("that term" if config.terms else "the environment")
    failed = f"The reward failed on {where}: {outcome.detail.rstrip('.')}."
    if outcome.excused:
        raise InputError(f"{failed} A run would leave such responses out. Mend {culprit}.")
    if outcome.failure and (setting := unhandled_failures(config).get(outcome.failure)):
        raise InputError(
            f"{failed} A run would give such responses no credit. "
            f"Mend {culprit} or, if that is expected, set {setting} to a score."
        )
