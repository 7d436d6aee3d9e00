"""Which checkpoints `run.keep` deletes."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlgym import pinning
from rltrain.config.objects import object_names
from rltrain.runs import atomic
from rltrain.runs.checkpoints import Checkpoints, DamagedError, Manifest, read_manifest

_SCORES = ("reward/mean", "/reward", "/return")
"""How the names end of the metrics that rank a checkpoint by their highest value."""
HELD_OUT_LOSS = re.compile(r"eval/[^/]+/loss")
SCORING = "scoring"
"""The entry of a manifest's `health` that holds `scoring_checksum`."""

_FAILURE_SCORES = ("on_timeout", "on_error", "on_truncated")


def can_rank(metric: str) -> bool:
    return metric.endswith(_SCORES) or bool(HELD_OUT_LOSS.fullmatch(metric))


def scoring_checksum(settings: Mapping[str, Any], metric: str, prompts: str | None) -> int:
    """Of all that decides a score and may change when a run resumes. `prompts` is the evaluation set's fingerprint."""
    evaluation = dict(settings["eval"]) if metric.startswith("eval/") else {}
    evaluation.pop("every", None)
    if sets := evaluation.get("datasets"):
        evaluation["datasets"] = {key: value for key, value in sets[0].items() if key != "path"}
    failures = [settings.get("reward", {}).get(key) for key in _FAILURE_SCORES]
    objects = object_names([settings.get(section) for section in ("env", "agent", "reward", "rollout")])
    code = sorted(map(zlib.crc32, [*pinning.sources.values(), *map(str.encode, objects)]))
    return zlib.crc32(json.dumps([metric, evaluation, prompts, failures, code], sort_keys=True).encode())


def prune(checkpoints: Checkpoints, keep: int, metric: str, rows: Sequence[Mapping[str, Any]], scoring: int) -> None:
    """Leaves the last `keep`, and the best by `metric` in the run's `rows`: the latest, among equals.

    Scores that were measured differently say nothing of each other, so each `scoring` has a best of its own.
    """
    manifests: list[Manifest] = []
    for step in checkpoints.steps():
        with suppress(DamagedError):
            manifests.append(read_manifest(checkpoints.path_for(step)))
    by_step = {row["step"]: row for row in rows}
    rankings: dict[object, list[tuple[float, int]]] = defaultdict(list)
    for manifest, later in zip(manifests, [*manifests[1:], None], strict=False):
        row, own = {**manifest.scores, **by_step.get(manifest.step, {})}, manifest.health.get(SCORING)
        if _evaluation_in(row) and not _evaluation_in(manifest.scores):  # The run made up for it when it resumed.
            own = later.health.get(SCORING) if later else scoring
        name = metric if own == scoring or metric in row else _evaluation_in(row) or "reward/mean"
        if (score := row.get(name)) is None and not name.startswith("eval/"):  # No episode ended in that step.
            known = (r[name] for r in reversed(rows) if r["step"] < manifest.step and r.get(name) is not None)
            score = next(known, None)
        if score is not None:
            rankings[own, name].append((-score if HELD_OUT_LOSS.fullmatch(name) else score, manifest.step))
    best = {max(ranking)[1] for ranking in rankings.values()}
    for manifest in manifests[:-keep]:
        if manifest.step not in best:
            atomic.remove(checkpoints.path_for(manifest.step))


def _evaluation_in(row: Mapping[str, Any]) -> str | None:
    """The name of the first set's score."""
    return next((name for name in row if name.startswith("eval/") and can_rank(name)), None)
