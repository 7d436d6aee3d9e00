"""Supervised fine-tuning (SFT): the cross-entropy of the assistant's tokens."""

from collections.abc import Sequence

from rltrain.evaluation.held_out import held_out_loss
from rltrain.learning.examples import Example
from rltrain.supervised.loop import SupervisedTrainer
from rltrain.types import Metrics


class SftTrainer(SupervisedTrainer):
    """The training loop of `kind: sft`. Its losses are means over trained tokens, so a long row counts for more."""

    def forward_backward(self, rows: list[int], batch: list[Example]) -> Metrics:
        result = self.session.forward_backward([trajectory for (trajectory,) in batch], loss="cross_entropy")
        return {"loss/sft": result.metrics["loss/policy"]}

    def measure(self, name: str, examples: Sequence[Example]) -> Metrics:
        return {"loss": held_out_loss(self.session.policy, examples, self.order.batch_size, self.tick)}
