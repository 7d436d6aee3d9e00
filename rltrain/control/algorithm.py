"""What the control loop needs of an algorithm, and how its state is saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gymnasium import Space
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlgym.control.usage import VERSION
from rltrain.control.optimizer import Optimizer
from rltrain.control.replay import ReplayBuffer
from rltrain.types import Metrics

_TENSORS, _REPLAY = "state.safetensors", "replay"


class Algorithm(ABC):
    """The base of the control algorithms. A constructor raises `InputError` for spaces that it cannot train."""

    policy: nn.Module
    """From a batch of observations to the most likely actions, as the environment takes them. It changes no state."""
    observation_space: Space[Any]
    action_space: Space[Any]
    networks: nn.Module
    """Holds every weight and statistic that a resumed run needs, the policy's included."""
    optimizers: Mapping[str, Optimizer]
    replay: ReplayBuffer | None = None
    """Saved with the weights."""
    rows_per_step: int = 0
    """The most that a step adds to `replay`."""
    version: int = VERSION
    """Of the `Usage` that its networks began to train under."""
    data: str | None = None
    """A fingerprint of the recorded episodes that it learns from."""

    @abstractmethod
    def step(self) -> Metrics:
        """One step of the run. Has `loss/policy` or `loss/value`, and `grad_norm`: None before the first update."""

    def _tensors(self) -> dict[str, Tensor]:
        """They share memory with the live ones."""
        tensors = {f"networks.{name}": tensor for name, tensor in self.networks.state_dict().items()}
        for role, optimizer in self.optimizers.items():
            tensors |= {f"optimizers.{role}.{name}": tensor for name, tensor in optimizer.state.items()}
        return tensors

    def snapshot(self) -> Callable[[Path], None]:
        """Without the replay buffer."""
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self._tensors().items()}

        def write(folder: Path) -> None:
            folder.mkdir()
            save_file(tensors, folder / _TENSORS)

        return write

    def save(self, folder: Path) -> None:
        self.snapshot()(folder)
        if self.replay is not None:
            self.replay.save(folder / _REPLAY)

    def before_step(self) -> Callable[[Path], None]:
        """A function that saves what there is now, should the next step fail. It takes that step's rows back."""
        networks, replay = self.snapshot(), self.replay
        if replay is None:
            return networks
        rewind = replay.rewinder(self.rows_per_step)

        def write(folder: Path) -> None:
            networks(folder)
            rewind()
            replay.save(folder / _REPLAY)

        return write

    def load(self, folder: Path, with_replay: bool = True) -> None:
        """Raises ValueError for the state of other networks."""
        saved, own = load_file(folder / _TENSORS), self._tensors()
        for name in own | saved:
            theirs, ours = (list(side[name].shape) if name in side else "absent" for side in (saved, own))
            if theirs != ours:
                raise ValueError(f"{name} is {theirs} there, and {ours} here")
        for name, tensor in own.items():
            tensor.copy_(saved[name])
        if self.replay is not None and with_replay:
            self.replay.restore(folder / _REPLAY)
