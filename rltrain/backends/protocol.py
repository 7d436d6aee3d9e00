"""The seam between a run and whatever holds a model. A backend knows no algorithm.

Per-token tensors are [trajectories, sampled tokens], filled from the left: entry (i, t) is about trajectory i's t-th
sampled token, across all its segments.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rltrain.types import Trajectory

T = TypeVar("T")
NamedTensors = Iterable[tuple[str, Tensor]]

CHECKPOINT_BYTES = 12
"""For each trained parameter: its weight and AdamW's two moments, in fp32."""


@dataclass(frozen=True)
class Compute:
    """How every model of a run is computed."""

    device: torch.device
    dtype: torch.dtype
    temperature: float = 1.0
    micro_batch_tokens: int | None = None
    on_policy: bool = False
    routing_replay: bool = False
    """Whether the policy uses the experts that a segment records. The critic and the reference never do."""


@dataclass(frozen=True)
class Outputs:
    """The model's results for one micro-batch of whole trajectories."""

    mask: Tensor
    scores: Tensor
    """Log-probs from a policy; values from a critic."""
    entropy: Tensor | None
    token_ids: Tensor
    """The sampled tokens."""


class Loss(Protocol):
    """An objective over a pass's trajectories, which a backend computes one micro-batch at a time."""

    @property
    def needs_entropy(self) -> bool: ...

    def take(self, rows: list[int]) -> "Loss":
        """The loss for a micro-batch of those trajectories. It holds their targets alone, and goes to one worker."""

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the loss and of each metric. The backend adds shares up.

        A metric that some micro-batches lack is scaled up, as if their tokens had the others' mean.
        """


@dataclass(frozen=True)
class PassResult:
    """The result of one forward and backward pass."""

    metrics: dict[str, float]
    scores: Tensor
    """What `score` would have returned."""


class Scorer(Protocol):
    """A model that is only run forwards, such as the reference model or a teacher."""

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """Log-probs from a policy, or values from a critic, in fp32 on the CPU."""

    def offload(self) -> None:
        """Gives up its GPU memory until the next call."""


class Backend(Scorer, Protocol):
    """A model that trains, with its optimizer: the policy or the critic."""

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss, weight: float = 1.0) -> PassResult:
        """Adds `weight` times the loss's gradient to the accumulated gradient. The metrics are not weighted.

        If it raises, the accumulated gradient is dropped. `load` and `zero_grad` drop it too; other calls keep it.
        """

    def optim_step(self, lr: float, grad_scale: float = 1.0) -> dict[str, float]:
        """One optimizer step on `grad_scale` times the accumulated gradient, which is zero afterwards.

        Returns `grad_norm`, before clipping, and the same of any layers that are clipped apart, and a policy's
        experts' load. If a loss or the gradient is not finite, changes no weight and raises `RunStoppedError`.
        """

    def zero_grad(self) -> None:
        """Drops the accumulated gradient."""

    def halt(self) -> int:
        """Refuses all further steps, and returns how many have begun to change the model since it was built."""

    def trained_parameters(self) -> int:
        """How many numbers train, over all workers."""

    def send_weights(self, send: Callable[[NamedTensors], T]) -> T:
        """Calls `send` on the trained tensors, under their Hugging Face names and as it computes with them."""

    def save(self, folder: Path) -> None:
        """Writes all that `load` needs to continue exactly."""

    def snapshot(self) -> Callable[[Path], None]:
        """A `save` of the present state, for another thread to call while training goes on."""

    def load(self, folder: Path) -> None:
        """From any number of workers' save."""

    def export(self, folder: Path) -> None:
        """Writes the model as transformers loads it, or the adapter as PEFT does."""
