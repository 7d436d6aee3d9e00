"""The user's own advantage and loss. It loads no torch, so a wrong one is refused in a moment."""

from typing import TYPE_CHECKING, Any

from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.errors import InputError
from rltrain.user_code.function import RaisedError, UserFunction

if TYPE_CHECKING:
    from torch import Tensor


class TensorFunction(UserFunction):
    def compute(self, **tensors: "Tensor") -> Any:
        """It gets copies, so that changing one in place changes nothing of the run's."""
        try:
            return self({name: tensors[name].clone() for name in self.takes})
        except RaisedError as error:
            raise InputError(f"{self._key}: {error}") from error.__cause__


def load_advantage(config: AlgorithmConfig) -> TensorFunction | None:
    """None for one that is built in."""
    if ":" not in config.advantage:
        return None
    return TensorFunction("algorithm.advantage", config.advantage, ("rewards", "mask", "groups"), config.timeout_s)


def load_loss(config: AlgorithmConfig) -> TensorFunction | None:
    """None for one that is built in."""
    if ":" not in config.loss:
        return None
    offered = ("logprobs", "old_logprobs", "advantages", "mask")
    loss = TensorFunction("algorithm.loss", config.loss, offered, config.timeout_s)
    if "logprobs" not in loss.takes:
        raise InputError('algorithm.loss: it should take the argument "logprobs", which alone has a gradient.')
    return loss
