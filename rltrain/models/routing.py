"""Records and replays the choices of a mixture of experts' routers (Ma et al., 2025, arXiv:2510.11370).

Routers differ in how they score and normalise, but nearly all choose with one `topk` over the experts. That one call is
intercepted. The rest stays the model's own code, so the gate weights come from its router and carry a gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig

from rltrain.errors import InputError
from rltrain.models.architecture import model_class
from rltrain.models.vision import is_vision_language
from rltrain.types import Experts, Routing, Segment

_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def inspect_routing(path: str, trust_remote_code: bool) -> Routing:
    """Reads no weights."""
    config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    if is_vision_language(config):
        raise InputError(f"rollout.routing_replay needs a mixture of experts, and {path} is dense.")
    with torch.device("meta"):
        model = model_class(config).from_config(config, trust_remote_code=trust_remote_code)
    return _find(model)[1]


def experts_per_token(text_config: Any) -> int:
    """0 for a dense model."""
    return _first([text_config], _TOP_K)


def expert_blocks(model: Any) -> tuple[list[Any], Routing]:
    """The modules that hold experts, in depth order. What is not found is 0."""
    blocks = [module for module in model.modules() if isinstance(getattr(module, "experts", None), nn.Module)]
    config = model.config.get_text_config()
    count = _first([*(block.experts for block in blocks[:1]), config], _EXPERTS)
    return blocks, Routing(len(blocks), experts_per_token(config), count)


def _find(model: Any) -> tuple[list[Any], Routing]:
    """As `expert_blocks`, for a model whose routers can be replayed."""
    blocks, routing = expert_blocks(model)
    if not blocks and not routing.top_k:
        raise InputError(f"rollout.routing_replay needs a mixture of experts, and {type(model).__name__} is dense.")
    if not (blocks and routing.top_k and routing.experts):
        raise unsupported(model, "no layer has experts and a top-k in the usual form")
    watched = {module for block in blocks for module in block.modules()}
    if any("topk" in type(module).__name__.lower() for module in model.modules() if module not in watched):
        raise unsupported(model, "some are outside its layers of experts")
    return blocks, routing


def _first(owners: list[Any], names: Sequence[str]) -> int:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def unsupported(model: Any, cause: str) -> InputError:
    return InputError(f"rollout.routing_replay cannot record or replay {type(model).__name__}'s routers: {cause}.")


class Routers:
    """A model's routers. Tokens are numbered as a forward pass reads them, row after row."""

    def __init__(self, model: Any) -> None:
        blocks, self.routing = _find(model)
        self.forced: Tensor | None = None
        """[tokens, layers, top-k], with -1 where the router decides. Checkpointed layers read it again in backward."""
        self._chosen: list[list[Tensor]] | None = None
        for layer, block in enumerate(blocks):
            block.forward = partial(self._forward, layer, block.forward)

    @contextmanager
    def recording(self) -> Iterator[Callable[[], Experts]]:
        """Yields a function that returns the choices in all forward passes so far."""
        chosen: list[list[Tensor]] = [[] for _ in range(self.routing.layers)]
        self._chosen = chosen
        try:
            yield lambda: torch.stack([torch.cat(passes) for passes in chosen], 1).short().cpu().numpy()
        finally:
            self._chosen = None

    def of_context(self, segment: Segment) -> Experts:
        """The record for the tokens that the model reads."""
        length = segment.context_length
        if segment.experts is None:
            return np.full((length, self.routing.layers, self.routing.top_k), -1, np.int16)
        return segment.experts[:length]

    def _forward(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.forced is None and self._chosen is None:
            return forward(*args, **kwargs)
        choice = TopKMode(self.routing, None if self.forced is None else self.forced[:, layer])
        with choice:
            output = forward(*args, **kwargs)
        if choice.made is None:
            raise UnsupportedRouterError("a layer does not choose its experts by top-k")
        if self._chosen is not None:
            self._chosen[layer].append(choice.made)
        return output


class UnsupportedRouterError(Exception):
    """A layer ran without the call that would be recorded or replayed."""


class TopKMode(TorchFunctionMode):
    """Watches one layer for its top-k over the experts, and puts the `forced` ones in its result."""

    def __init__(self, routing: Routing, forced: Tensor | None) -> None:
        self._routing, self._forced = routing, forced
        self._masked: tuple[Tensor, Tensor] | None = None
        self.made: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.masked_fill:
            self._masked = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, (values, indices) = args[0], result
        if (scores.shape[-1], indices.shape[-1]) != (self._routing.experts, self._routing.top_k):
            return result
        if self._forced is not None:
            forced = self._forced.reshape(indices.shape)
            indices = torch.where(forced < 0, indices, forced)
            # A group-limited router blanks the groups that it passes over, and a recorded expert may be in one.
            if self._masked and self._masked[0] is scores:
                scores = self._masked[1]
            values = scores.gather(-1, indices)
        self.made = indices.flatten(0, -2)
        return type(result)((values, indices))
