"""A backend that is reached through a function: in other processes, or once it is its turn on a shared device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from rltrain.backends.protocol import Loss, NamedTensors, PassResult, T
from rltrain.errors import RltrainError
from rltrain.types import Trajectory

_NEED_NO_ROOM = ("zero_grad", "halt", "trained_parameters", "rest", "send_weights")
"""An engine that asks for the last two has made room already."""


@dataclass(frozen=True)
class Proxy:
    call: Callable[..., Any]
    """Takes a method's name and its arguments."""

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        return cast(Tensor, self.call("score", trajectories))

    def rest(self) -> None:
        self.call("rest")

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss, weight: float = 1.0) -> PassResult:
        return cast(PassResult, self.call("forward_backward", trajectories, loss, weight))

    def optim_step(self, lr: float, grad_scale: float = 1.0) -> dict[str, float]:
        return cast(dict[str, float], self.call("optim_step", lr, grad_scale))

    def zero_grad(self) -> None:
        self.call("zero_grad")

    def halt(self) -> int:
        return cast(int, self.call("halt"))

    def trained_parameters(self) -> int:
        return cast(int, self.call("trained_parameters"))

    def send_weights(self, send: Callable[[NamedTensors], T]) -> T:
        return cast(T, self.call("send_weights", send))

    def save(self, folder: Path) -> None:
        self.call("save", folder)

    def snapshot(self) -> Callable[[Path], None]:
        return cast(Callable[[Path], None], self.call("snapshot"))

    def load(self, folder: Path) -> None:
        self.call("load", folder)

    def export(self, folder: Path) -> None:
        self.call("export", folder)


def colocated(backend: Any, clear_device: Callable[[], None]) -> Proxy:
    def call(method: str, *args: Any) -> Any:
        if method == "save":
            with suppress(RltrainError):  # The engine's failure may be why the run is saving.
                clear_device()
        elif method not in _NEED_NO_ROOM:
            clear_device()
        return getattr(backend, method)(*args)

    return Proxy(call)
