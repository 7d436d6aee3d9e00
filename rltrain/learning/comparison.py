"""How far the policy is from the sampler, the reference and the teacher.

`logprobs` are the policy's before an update, and NaN in the rows that were not computed.
"""

import torch
from torch import Tensor

from rltrain.algorithms import losses
from rltrain.algorithms.batch import Batch, padded
from rltrain.backends.protocol import Scorer
from rltrain.types import Metrics, Trajectory

_CHECKED_ROWS = 4


def score_some(policy: Scorer, batch: Batch, logprobs: Tensor) -> None:
    """If no row of `logprobs` was computed, fills in a few, so that the sampler check always has some."""
    if logprobs[:, 0].isnan().all():
        scores = policy.score(batch.trajectories[:_CHECKED_ROWS])
        logprobs[: len(scores), : scores.shape[1]] = scores


def sampled_by(batch: Batch, version: int, session_id: str | None = None) -> Tensor:
    """True at each token that this version of that session's weights sampled."""
    is_own = torch.tensor([trajectory.session_id in (None, session_id) for trajectory in batch.trajectories])
    versions = padded([trajectory.sampled_versions for trajectory in batch.trajectories])
    return (versions == version) & is_own[:, None] & batch.targets.mask


def logprob_gaps(batch: Batch, logprobs: Tensor, current: Tensor) -> Tensor:
    """|log p_policy - log p_sampler|, at the `current` tokens, which the present weights sampled."""
    exact = torch.tensor([_replays_exactly(trajectory) for trajectory in batch.trajectories])
    return (logprobs - batch.targets.sampler_logprobs)[current & exact[:, None] & ~logprobs.isnan()].abs()


def compare(batch: Batch, logprobs: Tensor, version: int, kl_estimator: str) -> Metrics:
    targets, gaps = batch.targets, logprob_gaps(batch, logprobs, sampled_by(batch, version))
    known = targets.mask & ~logprobs.isnan()
    metrics: Metrics = {"logprob_gap": float(gaps.mean()) if len(gaps) else None}
    if targets.reference_logprobs is not None:
        metrics["kl"] = float(losses.kl(logprobs, targets.reference_logprobs, known, kl_estimator)[known].mean())
    if targets.teacher_logprobs is not None:
        metrics["distill/kl"] = float((logprobs - targets.teacher_logprobs)[known].mean())
    return metrics


def _replays_exactly(trajectory: Trajectory) -> bool:
    """Weights that continued a response routed its beginning anew, while the record keeps the older weights' choice."""
    if all(segment.experts is None for segment in trajectory.segments):
        return True
    versions = trajectory.sampled_versions
    return bool((versions == versions[0]).all())
