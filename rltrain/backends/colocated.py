"""A model that takes turns with engines on the same devices."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rltrain.errors import RltrainError

_NEED_NO_ROOM = ("zero_grad", "halt", "trained_parameters", "refit", "offload", "send_weights")
"""An engine that asks for the last two has made room already."""


@dataclass(frozen=True)
class Colocated:
    """A `Backend` or a `Scorer` that has the engines leave its devices before each call that needs their memory."""

    model: Any
    clear_device: Callable[[], None]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call_model = getattr(self.model, method)

        def call(*args: Any, **kwargs: Any) -> Any:
            if method == "save":
                with suppress(RltrainError):  # The engine's failure may be why the run is saving.
                    self.clear_device()
            elif method not in _NEED_NO_ROOM:
                self.clear_device()
            return call_model(*args, **kwargs)

        return call
