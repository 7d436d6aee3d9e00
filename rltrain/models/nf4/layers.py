"""Modules whose weights are in NF4: linear layers, and a layer's fused experts.

In place of its tensor NAME, such a module has the frozen parameters NAME_codes and NAME_absmax.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rltrain.models.nf4.weights import Nf4Weight, byte_values, linear


class _Nf4Layer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, nf4_weight(self, "weight"), self._parameters["bias"])

    def __getattr__(self, name: str) -> Any:
        """Some models, such as Mamba, read a layer's weight and never call it."""
        return _values(self, name) if name == "weight" and name not in self._parameters else super().__getattr__(name)


class Nf4Linear(_Nf4Layer, nn.Linear):
    """A frozen linear layer in NF4."""

    byte_values = staticmethod(byte_values)
    """For the CPU's decoding kernel."""


class Nf4Conv1D(_Nf4Layer, Conv1D):
    """The same for GPT-2's kind, whose `weight` is the transpose of what it stores."""


_IN_NF4: dict[type, type] = {nn.Linear: Nf4Linear, Conv1D: Nf4Conv1D}


def nf4_weight(module: Any, name: str) -> Nf4Weight:
    held = module._parameters
    return Nf4Weight(held[f"{name}_codes"], held[f"{name}_absmax"], module.nf4_shapes[name])


def put_weight(module: Any, name: str, weight: Nf4Weight, dtype: torch.dtype) -> None:
    """In place of the module's tensor `name`. Whoever reads it gets `dtype`."""
    del module._parameters[name]
    module.register_parameter(f"{name}_codes", nn.Parameter(weight.codes, requires_grad=False))
    module.register_parameter(f"{name}_absmax", nn.Parameter(weight.absmax, requires_grad=False))
    module.nf4_shapes, module.nf4_dtype = _shapes(module) | {name: weight.shape}, dtype
    module.__class__ = _IN_NF4.get(type(module), type(module))


def dequantize_while_called(block: nn.Module, experts: nn.Module) -> None:
    """For the module that holds `experts`: PEFT's layers around them read their tensors before they call them."""
    block.forward = partial(_with_experts, experts, block.forward)


def _with_experts(experts: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _holding([experts], _values):
        return forward(*args, **kwargs)


@contextmanager
def placeholders(model: nn.Module) -> Iterator[None]:
    """Shows each weight's shape, dtype and device under its own name, as PEFT needs to add an adapter."""
    with _holding(model.modules(), _placeholder):
        yield


def dequantize(model: nn.Module) -> None:
    """Leaves ordinary modules with the same values."""
    ordinary = {quantized: plain for plain, quantized in _IN_NF4.items()}
    for module in model.modules():
        for name in list(_shapes(module)):
            module._parameters[name] = nn.Parameter(_values(module, name).contiguous(), requires_grad=False)
            del module._parameters[f"{name}_codes"], module._parameters[f"{name}_absmax"], _shapes(module)[name]
            module.__class__ = ordinary.get(type(module), type(module))


@contextmanager
def _holding(modules: Iterable[nn.Module], make: Callable[[Any, str], Tensor]) -> Iterator[None]:
    places = [(module, name) for module in modules for name in _shapes(module)]
    try:
        for module, name in places:
            module._parameters[name] = nn.Parameter(make(module, name), requires_grad=False)
        yield
    finally:
        for module, name in places:
            module._parameters.pop(name, None)


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = vars(module).get("nf4_shapes", {})
    return shapes


def _values(module: Any, name: str) -> Tensor:
    values = nf4_weight(module, name).dequantize(module.nf4_dtype)
    return values.T if isinstance(module, Conv1D) else values


def _placeholder(module: Any, name: str) -> Tensor:
    weight = nf4_weight(module, name)
    shape = weight.shape[::-1] if isinstance(module, Conv1D) else weight.shape
    return torch.full((), torch.nan, dtype=module.nf4_dtype, device=weight.codes.device).expand(shape)
