"""The sampler check: stops training where the sampler's log-probs are not those of the policy being trained."""

import logging
from collections.abc import Mapping

from rltrain.config.schema.run import CheckConfig
from rltrain.errors import RunStoppedError
from rltrain.types import Metrics

log = logging.getLogger(__name__)

REPEAT_WARNING_EVERY = 25
_PROBE_SLACK = 2
"""A probe's gap is the mean of a few tokens, so it may be this many times the limit."""


def default_gap_limit(full_precision: bool, has_experts: bool, fp8: bool, on_policy: bool) -> float:
    """Rounding can send a token to another expert, which moves its log-prob by more than the rounding itself."""
    exact, reduced = (0.0001, 0.03) if on_policy else (0.001, 0.05)
    return (0.15 if fp8 else exact if full_precision else reduced) * (2 if has_experts else 1)


class SamplerCheck:
    """Follows `logprob_gap` and `probe_gap` from step to step. `replay` is true for training on saved rollouts."""

    def __init__(self, config: CheckConfig, limit: float, steps: int | None, on_policy: bool, replay: bool) -> None:
        self.limit, self._on_policy, self._replay = limit, on_policy, replay
        self._stops = config.on_breach != "warn"
        self._patience = min(config.patience, steps or config.patience)
        self._warned_at = -REPEAT_WARNING_EVERY
        self.state: dict[str, float] = {}
        """Saved with each checkpoint, so that a resumed run stops where an unbroken one would."""

    def restore(self, saved: Mapping[str, float]) -> None:
        self.state = {name: saved[name] for name in ("gap", "by_probe", "breaches", "agreed") if name in saved}

    def observe(self, step: int, metrics: Metrics) -> None:
        """Warns, and never stops."""
        gap, by_probe = metrics.get("logprob_gap"), False
        if (probed := metrics.get("probe_gap")) is not None and (
            gap is None or gap <= self.limit < probed / _PROBE_SLACK
        ):
            gap, by_probe = probed / _PROBE_SLACK, True
        if gap is None:
            return
        self.state.update(gap=gap, by_probe=by_probe)
        if gap <= self.limit:
            self.state.update(breaches=0, agreed=1)
            return
        self.state["breaches"] = self.state.get("breaches", 0) + 1
        if step >= self._warned_at + REPEAT_WARNING_EVERY:
            self._warned_at, (name, value, limit) = step, self._last_gap()
            log.warning(f"Step {step}: {name} is {value:.3g}, over {limit:g}: sampler and trainer disagree.")

    def enforce(self, step: int) -> None:
        """Raises if the gap has been over the limit for `check.patience` steps, or in every step of a shorter run."""
        # Saved rollouts that once agreed come from this model. If they no longer do, this run went its own way.
        excused = not self._stops or (self._replay and self.state.get("agreed"))
        # A probe is short, so in bf16 a single one may be over its limit by chance.
        patience = 1 if self._on_policy and not self.state.get("by_probe") else self._patience
        if excused or self.state.get("breaches", 0) < patience or self.state["gap"] <= self.limit:
            return
        cause = "The sampler is not the policy being trained"
        if self._replay:
            cause = "Other weights sampled the saved rollouts"
        name, value, limit = self._last_gap()
        raise RunStoppedError(
            f"The sampler check failed at step {step}: {name} is {value:.3g}, "
            f"and has been over {limit:g} for {self.state['breaches']:.0f} steps. {cause}. "
            "If that is expected, raise check.max_logprob_gap or set check.on_breach=warn."
        )

    def _last_gap(self) -> tuple[str, float, float]:
        """Its metric, its value and its limit."""
        name, slack = ("probe_gap", _PROBE_SLACK) if self.state.get("by_probe") else ("logprob_gap", 1)
        return name, self.state["gap"] * slack, self.limit * slack
