"""The distributed optimizer: each data-parallel worker keeps AdamW's state for one slice of Megatron's buffers.

Megatron adds the gradients up into that slice, and gathers the updated slices. The update between them is PyTorch's
AdamW, as in the FSDP backend. Megatron's own optimizer is one of four classes, by what is installed and offloaded,
each with its own layout of state, and it loses AdamW's step count on a resume without TransformerEngine.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from torch import Tensor

from rltrain.backends import spare_groups
from rltrain.backends.update_count import UpdateCount
from rltrain.config.schema.algorithm import OptimConfig

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _Slice:
    """What this worker updates of a flattened parameter. It may be nothing."""

    span: slice
    group: Any
    master: Tensor


class DistributedAdamW:
    """AdamW on this worker's slices of the fp32 master weights, and the gradient that has accumulated for them."""

    def __init__(self, stages: Sequence[Any], config: OptimConfig, on_host: bool, buffers: Any) -> None:
        self.wrapped = [DistributedDataParallel(stage.config, buffers, stage) for stage in stages]
        stages[0].config.no_sync_func = self._holding_gradients
        self._slices: dict[Tensor, _Slice] = {}
        for model in self.wrapped:
            for buffer in (*model.buffers, *model.expert_parallel_buffers):
                self._divide(buffer, on_host)
            model.offload_grad_buffers(empty_cache=False)
        masters = [part.master for part in self._slices.values() if len(part.master)]
        self._adam = torch.optim.AdamW(
            [{"params": masters}], betas=config.betas, eps=config.eps, weight_decay=config.weight_decay, fused=True
        )
        self._in_buffers = False
        """Where the accumulated gradient is: in Megatron's buffers, or else in the masters' `grad`, if anywhere."""
        self.steps = 0
        self.updates = UpdateCount()

    def _divide(self, buffer: Any, on_host: bool) -> None:
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            size = bucket.grad_data.numel() // group.size()
            for parameter, (start, stop) in bucket.param_to_index.items():
                span = slice(*(min(max(rank * size, start), stop) - start for rank in (group.rank(), group.rank() + 1)))
                own = parameter.detach().view(-1)[span]
                master = own.to("cpu" if on_host else own.device, torch.float32, copy=on_host)
                self._slices[parameter] = _Slice(span, group, master)

    @contextmanager
    def _holding_gradients(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self.wrapped:
                stack.enter_context(model.no_sync())
            yield

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Adds the gradient of the backward passes in here, summed over the workers, to the accumulated gradient.

        Megatron sums whole buffers in place, so what it has summed before must be kept out of them meanwhile.
        """
        self.free_buffers()
        self._allocate_buffers()
        yield
        finalize_model_grads(self.wrapped)
        self._add_kept()

    def free_buffers(self) -> None:
        """Keeps only this worker's slice of the accumulated gradient, beside the masters."""
        if self._in_buffers:
            for parameter, part in self._slices.items():
                part.master.grad = self._gradient(parameter).to(part.master.device, copy=True)
            self._release_buffers()

    def fill_buffers(self) -> None:
        """The reverse of `free_buffers`, which `squares` and `step` need."""
        if not self._in_buffers:
            self._allocate_buffers()
            self._add_kept()

    def zero_grad(self) -> None:
        for part in self._slices.values():
            part.master.grad = None
        self._release_buffers()

    def _allocate_buffers(self) -> None:
        for model in self.wrapped:
            model.restore_grad_buffers()
            model.zero_grad_buffer()
        self._in_buffers = True

    def _release_buffers(self) -> None:
        for model in self.wrapped:
            model.offload_grad_buffers(empty_cache=False)
        self._in_buffers = False

    def _add_kept(self) -> None:
        for parameter, part in self._slices.items():
            if part.master.grad is not None:
                self._gradient(parameter).add_(part.master.grad.to(parameter.device))
                part.master.grad = None

    def squares(self, parameters: Iterable[Tensor]) -> float:
        """The squared norm of this worker's slices of their gradients."""
        # In blocks: one fp32 sum over a whole embedding loses digits.
        norms = [torch.linalg.vector_norm(block) for p in parameters for block in self._gradient(p).split(2**20)]
        return float(torch.stack(norms).double().square().sum()) if norms else 0.0

    def _gradient(self, parameter: Any) -> Tensor:
        gradient: Tensor = parameter.main_grad.view(-1)[self._slices[parameter].span]
        return gradient

    @torch.no_grad()
    def step(self, lr: float, scales: Mapping[Tensor, float]) -> None:
        """`scales` multiply the gradients."""
        for parameter, part in self._slices.items():
            part.master.grad = self._gradient(parameter).mul_(scales[parameter]).to(part.master.device)
        self._adam.param_groups[0]["lr"] = lr
        self.updates.begin()
        self._adam.step()
        self.steps += 1
        for parameter, part in self._slices.items():
            part.master.grad = None
            parameter.view(-1)[part.span] = part.master
        for model in self.wrapped:
            model.start_param_sync(force_sync=True)

    def gathered(self, kind: str, parameter: Tensor) -> Tensor:
        """Its `master`, or one of its `MOMENTS`. All of its data-parallel workers must call it."""
        part, whole = self._slices[parameter], torch.zeros_like(parameter, dtype=torch.float32)
        if len(part.master):
            whole.view(-1)[part.span] = part.master if kind == "master" else self._adam.state[part.master][kind]
        spare_groups.all_reduce(whole.view(torch.int32), part.group)  # As integers, so that every bit survives.
        return whole

    def reset(self, steps: int) -> None:
        """Drops the moments, for `set` to give those after so many steps."""
        self.steps = steps
        self._adam.state.clear()

    def set(self, kind: str, parameter: Tensor, value: Tensor) -> None:
        """The reverse of `gathered`."""
        part = self._slices[parameter]
        own = value.reshape(-1)[part.span]
        if kind == "master":
            part.master.copy_(own)
        elif len(own):
            step = torch.tensor(float(self.steps), device=part.master.device)
            self._adam.state[part.master].update({kind: own.to(part.master.device, copy=True), "step": step})

    def tensors(self) -> list[Tensor]:
        states = [tensor for state in self._adam.state.values() for tensor in state.values()]
        masters = [part.master for part in self._slices.values()]
        return [*masters, *states, *(master.grad for master in masters if master.grad is not None)]
