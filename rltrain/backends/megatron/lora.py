"""PEFT's adapters, added to what Megatron's layers return.

Every worker of a stage holds them whole and in PEFT's own layout, so they need no conversion. Each call takes from
them the part that matches the worker's part of the layer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rltrain.backends.megatron.weights import Weight
from rltrain.errors import InputError
from rltrain.models.network import Network


def peft_layers(network: Network) -> dict[str, tuple[str, Any]]:
    """By the name of the tensor that each adapts: PEFT's layer and its name."""
    return {
        f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": (name, layer)
        for name, layer in network.model.named_modules()
        if hasattr(layer, "lora_A")
    }


@dataclass(frozen=True)
class _Pair:
    a: Tensor
    b: Tensor
    scale: float


class Adapters:
    """A model's LoRA adapters, which can be switched off together."""

    def __init__(self, network: Network) -> None:
        self._enabled, self._layers = True, peft_layers(network)
        if outside := [name for name in self._layers if not name.startswith("model.layers.")]:
            raise InputError(f"model.lora.target_modules: trainer.backend=megatron cannot adapt {outside[0]}.")

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._enabled = False
        try:
            yield
        finally:
            self._enabled = True

    def attach(self, stage: Any, weights: Sequence[Weight], device: torch.device) -> list[Weight]:
        """Returns the new weights, which have no values yet."""
        added: list[Weight] = []
        divides_tokens = stage.config.sequence_parallel
        for weight in weights:
            pairs: list[_Pair | None] = []
            for name in weight.names:
                if name not in self._layers:
                    pairs.append(None)
                    continue
                prefix, layer = self._layers[name]
                for dim, side in [(1, "lora_A"), (0, "lora_B")]:
                    shape = getattr(layer, side)["default"].weight.shape
                    parameter: Any = nn.Parameter(torch.empty(shape, dtype=stage.config.params_dtype, device=device))
                    divided = weight.group is not None and weight.dim == dim
                    parameter.sum_gradients_across_tp_domain = divides_tokens or divided
                    added.append(Weight((f"{prefix}.{side}.default.weight",), [parameter]))
                pairs.append(_Pair(added[-2].tensors[0], added[-1].tensors[0], layer.scaling["default"]))
            if any(pairs):
                self._hook(weight, pairs, divides_tokens)
        stage.adapters = nn.ParameterList(weight.tensors[0] for weight in added)
        return added

    def _hook(self, weight: Weight, pairs: list[_Pair | None], divides_tokens: bool) -> None:
        module: Any = weight.modules[0]
        if hasattr(module, "gating"):
            module.gating = partial(self._gate, module.gating, partial(_dense, weight, pairs, divides_tokens))
        elif not weight.expert_group:
            module.register_forward_hook(partial(self._add, partial(_dense, weight, pairs, divides_tokens)))
        else:
            for index, module in enumerate(dict.fromkeys(weight.modules)):
                module.register_forward_hook(partial(self._add, partial(_experts, weight, pairs[0], index)))

    def _add(self, change: Any, module: nn.Module, inputs: tuple[Any, ...], output: tuple[Tensor, Any]) -> Any:
        return (output[0] + change(*inputs), output[1]) if self._enabled else None

    def _gate(self, gating: Any, change: Any, hidden: Tensor) -> Any:
        return gating(hidden) + change(hidden) if self._enabled else gating(hidden)


def _dense(weight: Weight, pairs: list[_Pair | None], divides_tokens: bool, x: Tensor) -> Tensor:
    group, a = weight.group, torch.cat([pair.a for pair in pairs if pair])
    # Each part of a fused layer reads its own adapter's columns.
    blocks, used = [], 0
    for pair, (rows, _) in zip(pairs, weight.shapes.values(), strict=True):
        block = pair.b * pair.scale if pair else a.new_zeros(rows, 0)
        blocks.append(pad(block, (used, len(a) - used - block.shape[1])))
        used += block.shape[1]
    if group is None:
        return linear(linear(x, a), blocks[0])
    if divides_tokens:
        spread, add = parallel.gather_from_sequence_parallel_region, parallel.reduce_scatter_to_sequence_parallel_region
    else:
        spread, add = parallel.copy_to_tensor_model_parallel_region, parallel.reduce_from_tensor_model_parallel_region
    if weight.dim == 0:
        return linear(spread(linear(x, a), group=group), weight.shard(blocks))
    return linear(add(linear(x, weight.shard([a])), group=group), blocks[0])


def _experts(weight: Weight, pair: Any, first: int, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
    """For one expert's tokens, or for `counts` of each of this worker's. The dispatcher does all communication."""
    counts, total = [len(x)] if counts is None else list(counts), weight.shapes[weight.names[0]][0]
    held = slice(weight.first_expert + first, weight.first_expert + first + len(counts))
    every_a, every_b = pair.a.unflatten(0, (total, -1))[held], pair.b.unflatten(1, (-1, total))[:, :, held] * pair.scale
    changes = []
    for tokens, a, b in zip(x.split(counts), every_a.unbind(0), every_b.unbind(2), strict=True):
        a, b = (weight.shard([a]), b) if weight.dim else (a, weight.shard([b]))
        changes.append(linear(linear(tokens, a), b))
    return torch.cat(changes)
