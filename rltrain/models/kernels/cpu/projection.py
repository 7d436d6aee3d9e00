"""A linear layer, with or without LoRA, as calls of the product kernel."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernel

_Parameters = dict[str, Any]
_NF4_BLOCK = 64


@dataclass(frozen=True, slots=True)
class _Adapter:
    """PEFT's layer, and its one adapter."""

    layer: Any
    name: str
    rank: int
    a: _Parameters
    b: _Parameters

    def applies(self) -> bool:
        layer = self.layer
        if layer.disable_adapters:
            if layer.merged:
                layer.unmerge()
            return False
        return not layer.merged and self.name in layer.active_adapters


@dataclass(frozen=True, slots=True)
class Projection:
    """Looks up the layer's weights at each call, so it follows their updates and keeps no copy."""

    base: _Parameters
    outputs: int
    width: int
    byte_values: Tensor | None = None
    """For a base in NF4, what each byte of its codes stands for."""
    adapter: _Adapter | None = None

    @staticmethod
    def of(module: Any) -> "Projection | None":
        if _is_linear(module):
            return Projection(module._parameters, *module.weight.shape)
        if (byte_values := _byte_values(module)) is not None:
            return Projection(module._parameters, module.out_features, module.in_features, byte_values)
        if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
            return None
        if module.lora_variant or len(module.lora_A) != 1:
            return None
        [(name, a)], [b], [dropout] = module.lora_A.items(), module.lora_B.values(), module.lora_dropout.values()
        base = Projection.of(module.base_layer)
        if not (base and _is_linear(a) and _is_linear(b)) or any(map(has_hooks, (module.base_layer, a, b))):
            return None
        if dropout.training and type(dropout) is not nn.Identity:
            return None
        return replace(base, adapter=_Adapter(module, name, len(a.weight), a._parameters, b._parameters))

    @property
    def rank(self) -> int:
        return self.adapter.rank if self.adapter else 0

    def forward(self, x: Tensor) -> Tensor:
        if self.byte_values is None:
            output = operators.linear(x, self.base["weight"], self.base["bias"])
        else:
            x, output = x.contiguous(), x.new_empty((*x.shape[:-1], self.outputs))
            if rows := x.shape[:-1].numel():
                self._run_base(rows, operators.address(x, rows * self.width), output.data_ptr(), 0)
        if (adapter := self.adapter) and adapter.applies():
            reduced = operators.linear(x, adapter.a["weight"], adapter.a["bias"])
            scale = adapter.layer.scaling[adapter.name]
            return operators.linear(reduced, adapter.b["weight"], adapter.b["bias"], scale, output)
        return output

    def run(self, rows: int, x: int, output: int, scratch: int, addend: int = 0) -> None:
        """The same on addresses, which the caller vouches for. `scratch` has room for `rank` values a row."""
        self._run_base(rows, x, output, addend)
        if (adapter := self.adapter) and adapter.applies():
            scale = adapter.layer.scaling[adapter.name]
            _multiply(adapter.a, rows, self.width, adapter.rank, x, scratch, 0, 1.0)
            _multiply(adapter.b, rows, adapter.rank, self.outputs, scratch, output, output, scale)

    def _run_base(self, rows: int, x: int, output: int, addend: int) -> None:
        base, width, outputs = self.base, self.width, self.outputs
        if self.byte_values is None:
            _multiply(base, rows, width, outputs, x, output, addend, 1.0)
            return
        absmax = operators.address(base["weight_absmax"].view(torch.float32), outputs * width // _NF4_BLOCK)
        weight = base["weight_codes"].data_ptr(), absmax, self.byte_values.data_ptr()
        bias = 0 if base["bias"] is None else operators.address(base["bias"], outputs)
        grain = operators.THREAD_PRODUCTS // (rows * width)
        kernel("linear_nf4")(outputs, grain, x, *weight, bias, addend, output, rows, width, outputs)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and operators.is_plain(module.weight) and module.weight.is_contiguous()


def _byte_values(module: Any) -> Tensor | None:
    """Of an `Nf4Linear` whose rows are whole blocks, in this process's memory."""
    if type(module).__name__ != "Nf4Linear" or module.in_features % _NF4_BLOCK:
        return None
    codes = module.weight_codes
    suits = type(codes) is nn.Parameter and codes.is_cpu and codes.is_contiguous() and 2 * codes.shape[1] == _NF4_BLOCK
    return module.byte_values() if suits else None


def _multiply(
    parameters: _Parameters, rows: int, width: int, outputs: int, x: int, output: int, addend: int, scale: float
) -> None:
    weight, bias = operators.address(parameters["weight"], outputs * width), parameters["bias"]
    bias = 0 if bias is None else operators.address(bias, outputs)
    grain = operators.THREAD_PRODUCTS // (rows * width)
    kernel("linear")(outputs, grain, x, weight, bias, addend, output, rows, width, outputs, scale)
