"""The held-out loss: how well a model predicts responses that it has not trained on."""

from collections.abc import Callable, Sequence

from rltrain.backends.protocol import Scorer
from rltrain.types import Trajectory


def held_out_loss(
    model: Scorer, examples: Sequence[Sequence[Trajectory]], batch_size: int, tick: Callable[[], None] = lambda: None
) -> float:
    """The mean of -log p over all the set's trained tokens. `tick` is called before each batch."""
    total, tokens = 0.0, 0
    for start in range(0, len(examples), batch_size):
        tick()
        batch = [trajectory for example in examples[start : start + batch_size] for trajectory in example]
        total -= float(model.score(batch).double().sum())
        tokens += sum(trajectory.sampled_count for trajectory in batch)
    return total / tokens
