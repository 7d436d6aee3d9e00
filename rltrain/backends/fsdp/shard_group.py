"""The workers that hold a model together: how they divide it and its micro-batches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from rltrain.backends.protocol import Compute
from rltrain.models.architecture import kept_in_fp32

if TYPE_CHECKING:
    from rltrain.config.schema.trainer import FsdpConfig

T = TypeVar("T")


class RootModule(nn.Module):
    """FSDP's root. The embedding and the head are gathered when it is called, so all work passes through it."""

    def __init__(self, model: nn.Module, value_head: nn.Linear | None) -> None:
        super().__init__()
        self.model, self.value_head = model, value_head

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class ShardGroup:
    """The workers that shard a model. This base is one worker alone, which divides nothing."""

    size = 1
    copies = 1
    """How many workers hold the same shard."""
    shard = 0
    writes = True
    """Whether this is the worker that saves its shard."""
    data_rank, data_size = 0, 1
    """Workers of one data-parallel rank divide the same micro-batches between them, by context parallelism."""
    reports = True
    """Whether this is the worker that reports its data-parallel rank's results."""
    sequence_group: dist.ProcessGroup | None = None

    def before_backward(self, root: RootModule, last: bool) -> None:
        pass

    def release(self, root: RootModule) -> None:
        """Leaves only the shards."""


class FsdpShardGroup(ShardGroup):
    """All workers of the default process group. Neighbours share a sequence, and a copy of the model."""

    def __init__(self, config: FsdpConfig, compute: Compute, cp: int) -> None:
        self._config, self._compute, kind = config, compute, compute.device.type
        rank, self.size = dist.get_rank(), dist.get_world_size()
        shards = config.shard_size or self.size
        self.copies, self.shard, self.writes = self.size // shards, rank % shards, rank < shards
        self.data_rank, self.data_size, self.reports = rank // cp, self.size // cp, rank % cp == 0
        shape = {"copy": self.copies, "shard": shards} if self.copies > 1 else {"shard": shards}
        self._mesh = init_device_mesh(kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
        if cp > 1:
            self.sequence_group = dist.new_subgroups(cp)[0]

    def divide(self, root: RootModule) -> None:
        """A layer at a time, so that no device ever holds the whole model."""
        whole = set(getattr(root.model, "_no_split_modules", None) or ())
        layers = [m for m in root.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in whole]
        in_fp32 = _fp32_modules(root.model) if self._compute.dtype != torch.float32 else []
        if root.value_head is not None:
            self._shard(root.value_head, torch.float32, self._config.reshard)
        for layer in [*reversed(layers), root]:
            for module in [m for m in layer.modules() if m in in_fp32 and not isinstance(m, FSDPModule)][::-1]:
                self._shard_in_fp32(module, layer)
            if not isinstance(layer, FSDPModule):
                self._shard(layer, self._compute.dtype, self._config.reshard and layer is not root)

    def _shard_in_fp32(self, module: nn.Module, layer: nn.Module) -> None:
        """FSDP has one dtype for all that it gathers together, so this module and its parts are each gathered apart."""
        is_adapted = hasattr(module, "base_layer")
        parts = [] if is_adapted else [part for part in module.children() if any(True for _ in part.parameters())]
        for part in parts:
            if not isinstance(part, FSDPModule):
                self._shard(part, self._compute.dtype, self._config.reshard)
        self._shard(module, torch.float32, reshard=False)
        for unit in [module, *parts]:  # A layer may read their weights without calling them.
            layer.register_forward_pre_hook(partial(_gather, unit))
            layer.register_forward_hook(partial(_gather_for_backward, unit))

    def _shard(self, module: nn.Module, dtype: torch.dtype, reshard: bool) -> None:
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter and parameter.is_floating_point():
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        pinned = self._compute.device.type == "cuda"
        fully_shard(
            module,
            mesh=self._mesh,
            reshard_after_forward=reshard,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=pinned) if self._config.cpu_offload else OffloadPolicy(),
        )

    def before_backward(self, root: Any, last: bool) -> None:
        root.set_requires_gradient_sync(last or self._config.reshard)
        root.set_requires_all_reduce(last)
        root.set_reshard_after_backward(last or self._config.reshard)

    def release(self, root: RootModule) -> None:
        for module in root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def _gather(unit: Any, *_: object) -> None:
    unit.unshard()


def _gather_for_backward(unit: nn.Module, layer: nn.Module, args: object, output: Any) -> None:
    """Other backward passes, each of which frees the weights, come between a held prefix's forward pass and its own."""
    hidden = output[0] if isinstance(output, tuple) else output
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        hidden.register_hook(partial(_gather, unit))


def _fp32_modules(model: nn.Module) -> list[nn.Module]:
    """Those with a parameter that stays in fp32, or the LoRA layers around them."""
    names = {name.rpartition(".")[0].partition(".base_layer")[0] for name in kept_in_fp32(model)}
    return [model.get_submodule(name) for name in names]
