"""Fused AdamW on this worker's shard of the fp32 master weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rltrain.backends.tensor_files import Piece, PieceReader
from rltrain.backends.update_count import UpdateCount
from rltrain.models.cpu.allocator import release_freed_memory
from rltrain.models.cpu.mapped_memory import mapped_zeros
from rltrain.models.in_place_gradients import allow_in_place

if TYPE_CHECKING:
    from rltrain.config.schema.algorithm import OptimConfig


def local(tensor: Tensor) -> Tensor:
    """This worker's part, over the same memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class ShardedAdamW:
    """AdamW with gradient clipping, on this worker's shards.

    Parameters are fp32, but for those with an entry in `masters`, which are rounded copies of that.
    A step of RL is far below bf16's resolution, so both the updates and the sum over micro-batches need the fp32 copy.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], masters: dict[str, Tensor], config: OptimConfig) -> None:
        self.parameters, self._reduced, self._max_norm = parameters, list(masters), config.max_grad_norm
        self._masters = {name: masters.get(name, local(parameter)) for name, parameter in parameters.items()}
        for name, master in masters.items():
            parameters[name].register_post_accumulate_grad_hook(partial(_move_gradient, master))
        self._whole = [name for name, parameter in parameters.items() if not isinstance(parameter, DTensor)]
        for name in self._whole:
            allow_in_place(parameters[name], masters.get(name))
        self._adam = torch.optim.AdamW(
            self._masters.values(), betas=config.betas, eps=config.eps, weight_decay=config.weight_decay, fused=True
        )
        self.updates = UpdateCount()

    def prepare_gradients(self) -> None:
        """Before a backward pass: on a CPU, the gradients take the place of what sampling has freed."""
        masters = [self._masters[name] for name in self._whole]
        if lacking := [master for master in masters if master.is_cpu and master.grad is None]:
            release_freed_memory()
            for master, zeros in zip(lacking, mapped_zeros(lacking), strict=True):
                master.grad = zeros

    def collect_gradients(self) -> None:
        """After a backward pass: gives each master its shard of the gradient, over the same memory."""
        for name, parameter in self.parameters.items():
            if isinstance(parameter.grad, DTensor):
                self._masters[name].grad = local(parameter.grad)

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self._masters.values() if master.grad is not None]

    def grad_norm(self) -> float:
        """Of this worker's shards."""
        # Row by row: one fp32 sum over a whole embedding loses digits.
        norms = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in self._gradients()]
        return float(torch.cat(norms).double().norm()) if norms else 0.0

    @torch.no_grad()
    def step(self, lr: float, scale: float, grad_norm: float) -> None:
        """`scale` multiplies the gradient, whose norm is then `grad_norm`."""
        if self._max_norm is not None and grad_norm > self._max_norm:
            scale *= self._max_norm / grad_norm
        for master in self._masters.values():
            if master.grad is None:
                # AdamW would skip the tensor, so its momentum would depend on which rows were left out as idle.
                master.grad = torch.zeros_like(master)
            elif scale != 1:
                master.grad *= scale
        self._make_moments()
        self._adam.param_groups[0]["lr"] = lr
        self.updates.begin()
        self._adam.step()
        self._round_down()

    def _make_moments(self) -> None:
        """AdamW would make them once its first step has begun, when running out of memory cannot be undone."""
        masters = [master for master in self._masters.values() if not self._adam.state.get(master)]
        for master, first, second in zip(masters, mapped_zeros(masters), mapped_zeros(masters), strict=True):
            self._adam.state[master] = {"step": master.new_zeros(()), "exp_avg": first, "exp_avg_sq": second}

    def zero_grad(self) -> None:
        for tensor in (*self.parameters.values(), *self._masters.values()):
            tensor.grad = None

    def _round_down(self) -> None:
        for name in self._reduced:
            self.parameters[name].data.copy_(self._masters[name])

    def tensors(self) -> list[Tensor]:
        moments = [tensor for state in self._adam.state.values() for tensor in state.values()]
        return [*self._masters.values(), *moments, *self._gradients()]

    def whole_masters(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            yield name, self._masters[name] if name in self._reduced else whole(parameter.detach().to(device))

    def pieces(self, shard: int) -> dict[str, dict[str, Piece]]:
        """By file. Only weights and moments are stored, so the settings given at a load apply from there on."""
        return {
            "weights": {name: self._piece(name, master, shard) for name, master in self._masters.items()},
            "optimizer": {
                f"{name}/{kind}": self._piece(name, tensor, shard)
                for name, master in self._masters.items()
                for kind, tensor in self._adam.state.get(master, {}).items()
            },
        }

    def _piece(self, name: str, tensor: Tensor, shard: int) -> Piece:
        parameter = self.parameters[name]
        if not (isinstance(parameter, DTensor) and tensor.ndim):
            return Piece(tensor.detach())
        rows, shards = parameter.shape[0], parameter.device_mesh.shape[-1]
        return Piece(tensor.detach(), start=min(rows, shard * -(-rows // shards)))  # As torch.chunk divides.

    @torch.no_grad()
    def load(self, weights: PieceReader, moments: PieceReader, shard: int) -> None:
        for name, master in self._masters.items():
            weights.read(name, self._piece(name, master, shard))
        self._round_down()
        self._adam.state.clear()  # A checkpoint from before the first update has no moments.
        if moments.shapes:
            self._make_moments()
        for key in moments.shapes:
            name, _, kind = key.rpartition("/")
            moments.read(key, self._piece(name, self._adam.state[self._masters[name]][kind], shard))


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    if parameter.grad is None:  # It was added in place.
        return
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
