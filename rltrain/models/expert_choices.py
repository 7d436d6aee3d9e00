"""Which experts a mixture of experts chooses in a training pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.models.routing import TopKMode, expert_blocks
from rltrain.models.shared_prefix import SharedPrefix
from rltrain.types import Routing


class ExpertChoices:
    """Notes which experts a model's layers choose, on the device, and changes nothing.

    It sees replayed choices only if it is made before the model's `Routers`.
    """

    def __init__(self, blocks: list[Any], routing: Routing) -> None:
        self.routing = routing
        self._latest: dict[int, Tensor] | None = None
        self.sampled: dict[int, Tensor] = {}
        """By layer, [sampled tokens, top-k]: the choices that predicted the last forward pass's sampled tokens."""
        for layer, block in enumerate(blocks):
            experts = block.experts.get_base_layer() if hasattr(block.experts, "get_base_layer") else block.experts
            if len(inspect.signature(experts.forward).parameters) > 1:
                experts.register_forward_pre_hook(partial(self._note_argument, layer))
            else:  # As Llama 4's experts, which are not told of the choice.
                block.forward = partial(self._note_top_k, layer, block.forward)

    @staticmethod
    def of(model: Any) -> "ExpertChoices | None":
        blocks, routing = expert_blocks(model)
        return ExpertChoices(blocks, routing) if blocks and routing.experts else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._latest = {}
        try:
            yield
        finally:
            self._latest, self.sampled = None, {}

    def end_pass(self, tokens: int, rows: Tensor, prefix: SharedPrefix | None = None, padding: int = 0) -> None:
        """Sets `sampled`. `rows` predict the sampled tokens, and count the prefix's tokens and then the pass's own."""
        latest = (self._latest or {}).items()
        own = {layer: chosen[:tokens] for layer, chosen in latest if len(chosen) == tokens + padding}
        if prefix and prefix.chosen_experts is None:
            prefix.chosen_experts = own
        elif prefix and prefix.chosen_experts:
            own = {layer: torch.cat([held, own[layer]]) for layer, held in prefix.chosen_experts.items()}
        self.sampled = {layer: chosen.index_select(0, rows) for layer, chosen in own.items()}

    def _note_argument(self, layer: int, experts: nn.Module, args: tuple[Any, ...]) -> None:
        if self._latest is not None and len(args) > 1 and not args[1].is_floating_point():
            self._latest[layer] = args[1].flatten(0, -2)

    def _note_top_k(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._latest is None:
            return forward(*args, **kwargs)
        with (choice := TopKMode(self.routing, None)):
            output = forward(*args, **kwargs)
        if choice.made is not None:
            self._latest[layer] = choice.made
        return output
