"""Watches each step's metrics for the faults that would otherwise waste a run in silence."""

import logging
from collections.abc import Sequence

from rltrain.config.schema import CheckConfig, RewardConfig
from rltrain.errors import RunStoppedError
from rltrain.trajectory import Metrics, StopReason, Trajectory

log = logging.getLogger(__name__)

_REPEAT_WARNING_EVERY = 25
_COLLAPSED_ENTROPY = 0.1
"""As a share of the first step's."""
_COLLAPSED_STEPS = 3
_PROBE_SLACK = 2
"""A probe's gap is the mean of a few tokens, so it may be this many times the limit."""


def default_gap_limit(full_precision: bool, has_experts: bool, fp8: bool, on_policy: bool) -> float:
    """Rounding can send a token to another expert, which moves its log-prob by more than the rounding itself."""
    exact, reduced = (0.0001, 0.03) if on_policy else (0.001, 0.05)
    return (0.15 if fp8 else exact if full_precision else reduced) * (2 if has_experts else 1)


class Health:
    def __init__(
        self,
        reward: RewardConfig,
        check: CheckConfig,
        gap_limit: float,
        steps: int,
        compares_groups: bool,
        replay: bool,
        max_staleness: int = 0,
        on_policy: bool = False,
    ) -> None:
        self._reward, self._check, self._gap_limit, self._steps = reward, check, gap_limit, steps
        self._compares_groups, self._replay, self._max_staleness = compares_groups, replay, max_staleness
        self._on_policy = on_policy
        self.state: dict[str, float] = {}
        """Saved with each checkpoint, so that a resumed run stops where an unbroken one would."""
        self._warned_at: dict[str, int] = {}

    def _count(self, name: str, happened: bool) -> None:
        self.state[name] = self.state.get(name, 0) + 1 if happened else 0

    def _persists(self, name: str, patience: int) -> bool:
        """Whether it has happened `patience` times in a row, or in every step of a shorter run."""
        return self.state.get(name, 0) >= min(patience, self._steps)

    def check_rewards(self, trajectories: Sequence[Trajectory]) -> None:
        """Before the update."""
        config, total = self._reward, len(trajectories)
        broken = sum(t.failure is not None for t in trajectories)
        cut = 0 if config.on_truncated == "score" else sum(t.stop_reason is StopReason.LENGTH for t in trajectories)
        # A fixed score for a cut answer still teaches, as long as some answers end. So does a reward that skips some.
        lost = broken + (cut if config.on_truncated == "drop" else 0)
        if broken + cut == total or all(t.reward is None for t in trajectories):
            lost = total
        self._count("failed_steps", lost > config.max_failure_rate * total)
        if self._persists("failed_steps", config.patience):
            causes = [
                (broken, "timed out or raised (see the warnings above, and reward.timeout_s)"),
                (cut, "were cut off at rollout.max_new_tokens (see reward.on_truncated)"),
                (lost - broken - cut, "got None"),
            ]
            raise RunStoppedError(
                f"The reward has failed for {self.state['failed_steps']:.0f} steps in a row. "
                f"Of the last {total} answers, "
                f"{' and '.join(f'{count} {cause}' for count, cause in causes if count > 0)}. "
                "Mend the cause, or raise reward.max_failure_rate."
            )

    def check_staleness(self, step: int, metrics: Metrics) -> None:
        """Before the update."""
        if (age := metrics["staleness/max"] or 0) > self._max_staleness and not self._replay:
            raise RunStoppedError(
                f"The sampler check failed at step {step}: a sync was dropped. Version {step - 1 - age:.0f} sampled "
                f"some of its tokens, and rollout.max_staleness is {self._max_staleness}."
            )

    def check_sampler(self, step: int) -> None:
        """After `observe`, and after the step is recorded."""
        # Saved rollouts that once agreed come from this model. If they no longer do, this run went its own way.
        excused = self._check.on_breach == "warn" or (self._replay and self.state.get("agreed"))
        # A probe is short, so in bf16 a single one may be over its limit by chance.
        patience = 1 if self._on_policy and not self.state.get("by_probe") else self._check.patience
        if excused or not self._persists("breaches", patience) or self.state["gap"] <= self._gap_limit:
            return
        cause = "The sampler is not the policy being trained"
        if self._replay:
            cause = "Other weights sampled the saved rollouts"
        name, slack = _gap_metric(self.state)
        raise RunStoppedError(
            f"The sampler check failed at step {step}: {name} is {self.state['gap'] * slack:.3g}, "
            f"and has been over {self._gap_limit * slack:g} for {self.state['breaches']:.0f} steps. {cause}. "
            "If that is expected, raise check.max_logprob_gap or set check.on_breach=warn."
        )

    def observe(self, step: int, metrics: Metrics) -> None:
        """After the update. Warns, and never stops."""
        sampled, probed = metrics.get("logprob_gap"), metrics.get("probe_gap")
        by_probe = probed is not None and (sampled is None or sampled <= self._gap_limit < probed / _PROBE_SLACK)
        if (gap := probed / _PROBE_SLACK if probed is not None and by_probe else sampled) is not None:
            self.state.update(gap=gap, by_probe=by_probe)
            name, slack = _gap_metric(self.state)
            self._count("breaches", not gap <= self._gap_limit)
            if self.state["breaches"]:
                breach = f"{name} is {gap * slack:.3g}, over {self._gap_limit * slack:g}"
                self._warn(step, "gap", f"{breach}: sampler and trainer disagree.")
            else:
                self.state["agreed"] = 1
        if self._compares_groups and metrics["reward/tied_groups"] == 1:
            self._warn(
                step,
                "ties",
                "all groups tie, so the reward teaches nothing. The task may be too hard or already solved: "
                "read some answers, and try a higher rollout.temperature or rollout.group_size.",
            )
        cut, samples = metrics["reward/truncated"] or 0, metrics["samples"] or 0
        if cut > samples / 2:
            self._warn(
                step,
                "cut",
                f"{cut} of {samples} answers were cut off. Raise rollout.max_new_tokens or set rollout.stop.",
            )
        entropy = metrics["entropy"] or 0.0
        first = self.state.setdefault("first_entropy", entropy)
        self._count("low_entropy", entropy < _COLLAPSED_ENTROPY * first)
        if self.state["low_entropy"] >= _COLLAPSED_STEPS:
            self._warn(
                step,
                "entropy",
                f"entropy has collapsed from {first:.2g} to {entropy:.2g}. Unless the task is solved, "
                "try a lower optim.lr or an algorithm.entropy_coef.",
            )

    def _warn(self, step: int, kind: str, message: str) -> None:
        if step >= self._warned_at.get(kind, -_REPEAT_WARNING_EVERY) + _REPEAT_WARNING_EVERY:
            self._warned_at[kind] = step
            log.warning(f"Step {step}: {message}")


def _gap_metric(state: dict[str, float]) -> tuple[str, int]:
    return ("probe_gap", _PROBE_SLACK) if state.get("by_probe") else ("logprob_gap", 1)
