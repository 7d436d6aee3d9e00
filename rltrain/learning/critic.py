"""Updates the critic on one step's batch."""

from rltrain.algorithms.batch import Batch
from rltrain.algorithms.losses import Aggregation
from rltrain.backends.protocol import Backend
from rltrain.learning.minibatches import mean_metrics
from rltrain.learning.objectives import ValueLoss
from rltrain.types import Metrics


def update_critic(
    critic: Backend, batch: Batch, minibatches: list[list[int]], lr: float, clip: float | None, mode: str, length: int
) -> Metrics:
    """`mode` and `length` are those of `Aggregation`."""
    results: list[Metrics] = []
    targets, ragged = batch.targets, batch.targets.ragged()
    for rows in minibatches:
        tokens = int(targets.mask[rows].count_nonzero())
        loss = ValueLoss(clip, ragged.take(rows), Aggregation(mode, tokens, len(rows), length))
        result = critic.forward_backward([batch.trajectories[row] for row in rows], loss)
        results.append({**result.metrics, "critic/grad_norm": critic.optim_step(lr)["grad_norm"]})
    assert targets.old_values is not None and targets.returns is not None
    values, returns = targets.old_values[targets.mask], targets.returns[targets.mask]
    variance = float(returns.var(correction=0))
    explained = 1 - float((returns - values).var(correction=0)) / variance if variance > 0 else None
    fit: Metrics = {"critic/value": float(values.mean()), "critic/explained_variance": explained}
    return mean_metrics(results) | {"critic/lr": lr} | fit
