"""The workers that hold a model together: how they divide it, and how they add up their results."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from rltrain.backends.protocol import Compute
from rltrain.config.schema.trainer import FsdpConfig

T = TypeVar("T")


class Root(nn.Module):
    """FSDP gathers the embedding and the head when its root is called, so all work on a model passes through here."""

    def __init__(self, model: nn.Module, value_head: nn.Linear | None) -> None:
        super().__init__()
        self.model, self.value_head = model, value_head

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Team:
    """One worker, which divides nothing."""

    size = 1
    copies = 1
    """How many workers hold the same shard."""
    shard = 0
    writes = True
    """Whether this is the worker that saves its shard."""
    lane, lanes = 0, 1
    """Workers of one lane divide the same micro-batches between them."""
    reports = True
    """Whether this is the worker that counts its lane's results."""
    sequence_group: dist.ProcessGroup | None = None

    def before_backward(self, root: Root, last: bool) -> None:
        pass

    def release(self, root: Root) -> None:
        """Leaves only the shards."""

    def add_up(self, tensor: Tensor) -> None:
        pass

    def gather(self, value: T) -> list[T]:
        return [value]


class ShardedTeam(Team):
    """All workers of the default process group. Neighbours share a sequence, and a copy of the model."""

    def __init__(self, config: FsdpConfig, compute: Compute, cp: int) -> None:
        self._config, self._compute, kind = config, compute, compute.device.type
        rank, self.size = dist.get_rank(), dist.get_world_size()
        shards = config.shard_size or self.size
        self.copies, self.shard, self.writes = self.size // shards, rank % shards, rank < shards
        self.lane, self.lanes, self.reports = rank // cp, self.size // cp, rank % cp == 0
        shape = {"copy": self.copies, "shard": shards} if self.copies > 1 else {"shard": shards}
        self._mesh = init_device_mesh(kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
        if cp > 1:
            self.sequence_group = dist.new_subgroups(cp)[0]

    def divide(self, root: Root) -> None:
        """A layer at a time, so that no device ever holds the whole model."""
        config, compute = self._config, self._compute
        whole = set(getattr(root.model, "_no_split_modules", None) or ())
        layers = [m for m in root.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in whole]
        offload = CPUOffloadPolicy(pin_memory=compute.device.type == "cuda") if config.cpu_offload else OffloadPolicy()
        heads = [] if root.value_head is None else [root.value_head]
        for module in [*reversed(layers), *heads, root]:
            for parameter in module.parameters():
                if type(parameter) is nn.Parameter:
                    parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else compute.dtype)
            dtype = torch.float32 if module in heads else compute.dtype
            fully_shard(
                module,
                mesh=self._mesh,
                reshard_after_forward=config.reshard and module is not root,
                mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
                offload_policy=offload,
            )

    def before_backward(self, root: Any, last: bool) -> None:
        root.set_requires_gradient_sync(last or self._config.reshard)
        root.set_requires_all_reduce(last)
        root.set_reshard_after_backward(last or self._config.reshard)

    def release(self, root: Root) -> None:
        for module in root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def add_up(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values
