"""Recognises a model's RMS norms, gated MLPs and rotary embedding, and gives them fused kernels.

Families differ in small ways under the same names, so each part is tried on random input against its formula. One that
differs keeps its own code. Only this model's modules change, not their classes.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_ROTARY = "apply_rotary_pos_emb"
_WIDEST_NORM = 2**14


class RmsNorm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight)"""

    eps: float
    offset: float


def as_rms_norm(module: nn.Module) -> RmsNorm | None:
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.ndim == 1 and eps):
        return None
    x, weight = _random(2, len(weight)) * torch.tensor([[1], [eps**0.5]]), _random(len(weight))
    trial = _with(module, _parameters={"weight": weight})
    for offset in (0.0, 1.0):
        if _gives(partial(type(module).forward, trial, x), functional.rms_norm(x, weight.shape, offset + weight, eps)):
            return RmsNorm(eps, offset)
    return None


def as_gated_mlp(module: nn.Module) -> str | None:
    """The activation, if the module is down_proj(activation(gate_proj(x)) * up_proj(x))."""
    parts = {"gate_proj": lambda x: x * 2, "up_proj": lambda x: x.flip(1), "down_proj": lambda x: x + 1}
    if not parts.keys() <= module._modules.keys():
        return None
    x = _random(4, 16) * torch.tensor([[0.5], [2], [20], [200]])  # A clamp shows only on large values.
    trial = partial(type(module).forward, _with(module, _modules=parts), x)
    return next((name for name, f in ACTIVATIONS.items() if _gives(trial, f(x * 2) * x.flip(1) + 1)), None)


def _pairs_halves(function: Callable[..., Any], turned: int, width: int) -> bool:
    """Whether it turns the first `turned` values of each head, with value i paired to i + turned / 2."""
    q, cos, sin = _random(1, 2, 3, width), _random(1, 3, turned), _random(1, 3, turned).flip(1)
    first, second = q[..., :turned].chunk(2, -1)
    expected = torch.cat([q[..., :turned] * cos + torch.cat([-second, first], -1) * sin, q[..., turned:]], -1)
    return _gives(lambda: torch.cat(function(q, -q, cos, sin)), torch.cat([expected, -expected]))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32, device="cpu")


def _with(module: nn.Module, **members: dict[str, Any]) -> nn.Module:
    """A copy with some parameters or submodules replaced."""
    trial = object.__new__(type(module))  # Not `copy.copy`: FSDP's `__new__` calls `__init__`, without arguments.
    vars(trial).update(vars(module) | {kind: {**getattr(module, kind), **own} for kind, own in members.items()})
    return trial


def _gives(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        result = compute()
        return result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-5, atol=1e-5)
    except Exception:  # It takes other arguments, or other shapes.
        return False


def fused_forwards(model: nn.Module, kernels: Any = None) -> dict[nn.Module, Callable[..., Any]]:
    """A `forward` for each module that is recognised, with `kernels`, a module like Triton's, which is the default."""
    kernels = kernels or import_module("rltrain.models.kernels.triton_layers")

    def norm(module: Any, found: RmsNorm, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or x.dtype != module.weight.dtype:
            return type(module).forward(module, x, *args, **kwargs)
        return kernels.rms_norm(x, module.weight, *found)

    def mlp(module: Any, activation: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return type(module).forward(module, x, *args, **kwargs)
        return module.down_proj(kernels.gated_activation(module.gate_proj(x), module.up_proj(x), activation))

    forwards: dict[nn.Module, Callable[..., Any]] = {}
    attention_forwards: dict[type, FunctionType | None] = {}
    for module in model.modules():
        if "forward" in vars(module):
            continue
        kind = type(module)
        if kind not in attention_forwards:
            attention_forwards[kind] = _with_rotary(kind.forward, kernels.rotary)
        if (found := as_rms_norm(module)) and module.get_parameter("weight").numel() <= _WIDEST_NORM:
            forwards[module] = partial(norm, module, found)
        elif activation := as_gated_mlp(module):
            forwards[module] = partial(mlp, module, activation)
        elif forward := attention_forwards[kind]:
            forwards[module] = MethodType(forward, module)
    return forwards


def _with_rotary(forward: Any, kernel: Callable[..., tuple[Tensor, Tensor]]) -> FunctionType | None:
    """The same code with another `apply_rotary_pos_emb`, which is a global of the model's file and no module."""
    if not isinstance(forward, FunctionType):
        return None
    if (decorated := getattr(forward, "__wrapped__", None)) and (changed := _with_rotary(decorated, kernel)):
        cells = (CellType(changed) if cell.cell_contents is decorated else cell for cell in forward.__closure__ or ())
        return _rebuilt(forward, forward.__globals__, tuple(cells))
    own = forward.__globals__.get(_ROTARY) if _ROTARY in forward.__code__.co_names else None
    if own is None or not _pairs_halves(own, 8, 8):
        return None
    turns_part = _pairs_halves(own, 4, 12)

    def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        _, _, tokens, width = q.shape if q.ndim == 4 else (0, 0, 0, 0)
        shapes_suit = len(q) == 1 and k.shape[2:] == q.shape[2:] and cos.shape[:-1] == (1, tokens)
        if args or kwargs or cos.requires_grad or not (shapes_suit and (turns_part or cos.shape[-1] == width)):
            return own(q, k, cos, sin, *args, **kwargs)
        return kernel(q, k, cos, sin)

    return _rebuilt(forward, {**forward.__globals__, _ROTARY: rotary}, forward.__closure__)


def _rebuilt(function: FunctionType, names: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    rebuilt = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt
