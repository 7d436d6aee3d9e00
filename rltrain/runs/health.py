"""Watches each step's metrics for the faults that would otherwise waste a run in silence."""

import logging

from rltrain.config.schema.reward import RewardConfig
from rltrain.errors import RunStoppedError
from rltrain.runs.sampler_check import REPEAT_WARNING_EVERY
from rltrain.types import Metrics

log = logging.getLogger(__name__)

_COLLAPSED_ENTROPY = 0.1
"""As a share of the first step's."""
_COLLAPSED_STEPS = 3
_EMPTY_STEPS = 3
_LARGE_MASKS_MIB = 2048


def limits_hit(metrics: Metrics) -> str:
    """The settings that cut episodes off, the most frequent first."""
    has_turns = (metrics["episode/turns"] or 1) > 1 or "tools/calls" in metrics
    limits = {
        "rollout.max_new_tokens" + (" or agent.max_tokens" if has_turns else ""): metrics["cut_off/length"] or 0,
        "agent.max_turns": metrics["cut_off/turns"] or 0,
        "agent.timeout_s": metrics["cut_off/time"] or 0,
    }
    hit = sorted((name for name in limits if limits[name]), key=lambda name: -limits[name])
    return hit[0] if len(hit) == 1 else ", ".join(f"{name} ({limits[name]})" for name in hit)


class Health:
    """The checks on rewards, lengths and entropy. `compares_groups` is false where tied rewards still teach."""

    def __init__(self, reward: RewardConfig, steps: int, compares_groups: bool, max_staleness: int | None = 0) -> None:
        """`max_staleness` is None for saved rollouts, which may be of any age."""
        self._reward, self._steps = reward, steps
        self._compares_groups, self._max_staleness = compares_groups, max_staleness
        self.state: dict[str, float] = {}
        """Saved with each checkpoint, so that a resumed run stops where an unbroken one would."""
        self._warned_at: dict[str, int] = {}

    def _count(self, name: str, happened: bool) -> None:
        self.state[name] = self.state.get(name, 0) + 1 if happened else 0

    def _persists(self, name: str, patience: int) -> bool:
        """Whether it has happened `patience` times in a row, or in every step of a shorter run."""
        return self.state.get(name, 0) >= min(patience, self._steps)

    def check_rewards(self, metrics: Metrics) -> None:
        """Before the update. The counts cover the groups that a filter rejected."""
        config, total = self._reward, metrics["samples"] or 0
        broken = (metrics["reward/timeouts"] or 0) + (metrics["reward/errors"] or 0)
        cut = 0 if config.on_truncated == "score" else metrics["reward/truncated"] or 0
        # A penalty for a failed or cut response still teaches, as long as some responses earn a score.
        lost = (metrics.get("reward/dropped") or 0) + (cut if config.on_truncated == "drop" else 0)
        if broken + cut >= total or metrics["reward/unscored"] == total:
            lost = total
        self._count("failed_steps", lost > config.max_failure_rate * total)
        if self._persists("failed_steps", config.patience):
            causes = [
                (broken, "timed out or raised (see the warnings above, and reward.timeout_s)"),
                (cut, f"were cut off at {limits_hit(metrics)} (see reward.on_truncated)"),
                (lost - broken - cut, "got None"),
            ]
            raise RunStoppedError(
                f"The reward has failed for {self.state['failed_steps']:.0f} steps in a row. "
                f"Of the last {total} responses, "
                f"{' and '.join(f'{count} {cause}' for count, cause in causes if count > 0)}. "
                "Mend the cause, or raise reward.max_failure_rate."
            )

    def check_staleness(self, step: int, metrics: Metrics) -> None:
        """Before the update."""
        if self._max_staleness is not None and (age := metrics["staleness/max"] or 0) > self._max_staleness:
            raise RunStoppedError(
                f"The sampler check failed at step {step}: a sync was dropped. Version {step - 1 - age:.0f} sampled "
                f"some of its tokens, and rollout.max_staleness is {self._max_staleness}."
            )

    def observe(self, step: int, metrics: Metrics) -> None:
        """After the update. Warns, and never stops."""
        if "filter/kept" in metrics:
            self._observe_filter(step, metrics)
        replaced = 0 < (metrics.get("filter/kept") or 0) < 1  # The batch that tied is not the one that was trained.
        if self._compares_groups and metrics["reward/tied_groups"] == 1 and not replaced:
            self._warn(
                step,
                "ties",
                "all groups tie, so the reward teaches nothing. The task may be too hard or already solved: "
                f"{_read_samples(step)}, and try a higher rollout.temperature or rollout.group_size.",
            )
        cut, samples = metrics["reward/truncated"] or 0, metrics["samples"] or 0
        if cut > samples / 2:
            advice = " or set rollout.stop" if metrics["cut_off/length"] else ""
            self._warn(step, "cut", f"{cut} of {samples} responses were cut off. Raise {limits_hit(metrics)}{advice}.")
        if metrics.get("sampling_mask/forced") == 1:
            message = "only one token could be drawn each time, so there is no gradient"
            self._warn(step, "forced", f"{message}. Raise rollout.top_p or rollout.temperature.")
        if (size := metrics.get("sampling_mask/mib") or 0) > _LARGE_MASKS_MIB:
            message = f"the sets of tokens that could be drawn take {size / 1024:.1f} GiB of memory"
            self._warn(step, "masks", f"{message}. rollout.top_k bounds them.")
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

    def _observe_filter(self, step: int, metrics: Metrics) -> None:
        """Never stops the run: a task that is solved also leaves nothing to keep."""
        groups, missing, prompts = (metrics.get(f"filter/{name}") or 0 for name in ("groups", "missing", "prompts"))
        self._count("empty_streak", not groups)
        empty = self.state["empty_steps"] = self.state.get("empty_steps", 0) + (not groups)
        advice = (
            f"The task may be too hard or already solved: {_read_samples(step)}, or raise rollout.max_oversampling."
        )
        if (streak := self.state["empty_streak"]) >= _EMPTY_STEPS:
            message = f"rollout.filter has kept no group for {streak:.0f} steps in a row, so the run is not learning."
            self._warn(step, "starved", f"{message} {advice}")
        elif not groups:
            self._warn(step, "empty", f"rollout.filter kept none of {prompts} groups, so nothing is trained. {advice}")
        elif missing:
            message = f"rollout.filter kept {groups} of {prompts} groups, so the batch is {missing} short."
            self._warn(step, "short", f"{message} Raise rollout.max_oversampling to fill it.")
        if step == self._steps and empty:
            log.warning(f"rollout.filter kept no group in {empty:.0f} of {step} steps. They trained nothing.")

    def _warn(self, step: int, kind: str, message: str) -> None:
        if step >= self._warned_at.get(kind, -REPEAT_WARNING_EVERY) + REPEAT_WARNING_EVERY:
            self._warned_at[kind] = step
            log.warning(f"Step {step}: {message}")


def _read_samples(step: int) -> str:
    return f"read samples/step_{step}.json in the run's folder"
