"""Lets Megatron-Core 0.21 run on a CPU, by answering the CUDA calls that it makes whatever its config says.

That changes torch for the whole process, so only a worker without a GPU imports this.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

_CPU = torch.device("cpu")


class _Stream:
    """Also its events. On a CPU, all work has finished by the time that it is waited for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_Stream"]:
        return _Stream


class _View:
    """A module as one of Megatron's sees it. Replacing `torch.zeros` for all would break `with torch.device(...)`."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _gather_unequal(parts: list[torch.Tensor], own: torch.Tensor, group: Any) -> None:
    """gloo gathers only tensors of one size, and workers that divide an expert receive different numbers of tokens."""
    padded = [own.new_empty(max(map(len, parts)), *own.shape[1:]) for _ in parts]
    padded[group.rank()][: len(own)] = own
    dist.all_gather(padded, padded[group.rank()].clone(), group)
    for part, received in zip(parts, padded, strict=True):
        part.copy_(received[: len(part)])


@cache
def stand_in_for_cuda() -> None:
    torch._dynamo.config.disable = True  # Compiling its small fused functions takes longer than a run on a CPU.
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.tensor_parallel import mappings, random
    from megatron.core.transformer.moe import token_dispatcher

    answers: dict[Any, dict[str, Any]] = {
        torch.Tensor: {"cuda": lambda tensor, *args, **kwargs: tensor},
        torch.cuda: {
            "current_device": lambda: _CPU,
            "synchronize": lambda device=None: None,
            "Stream": _Stream,
            "current_stream": _Stream,
            "stream": lambda stream: torch.cuda.StreamContext(None),
            "is_current_stream_capturing": lambda: False,
            "get_rng_state": torch.get_rng_state,
            "set_rng_state": torch.set_rng_state,
        },
        schedules: {"torch": _View(torch, zeros=lambda *args, device, **kwargs: torch.zeros(*args, **kwargs))},
        mappings: {"torch": _View(torch, distributed=_View(dist, all_gather=_gather_unequal))},
        random: {
            "_get_cuda_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
            "_set_cuda_rng_state": lambda state, *args, **kwargs: torch.set_rng_state(state),
        },
        token_dispatcher: {
            "maybe_move_tensor_to_cpu": lambda tensor, as_numpy=False, **kwargs: (
                tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
            )
        },
    }
    for owner, replacements in answers.items():
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
