"""Fused AdamW on fp32 master weights."""

from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rltrain.config.schema import OptimConfig
from rltrain.errors import InputError

_WEIGHTS, _STATE = "weights.safetensors", "optimizer.safetensors"


class Optimizer:
    """Takes fp32 parameters. Those named in `reduced` then compute in bf16, and their fp32 values live on here.

    A step of RL is far below bf16's resolution, so both the updates and the sum over micro-batches need the fp32 copy.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], reduced: set[str], config: OptimConfig) -> None:
        self.parameters, self._reduced, self._max_norm = parameters, reduced, config.max_grad_norm
        self.masters: dict[str, Tensor] = dict(parameters)
        for name in reduced:
            parameter = parameters[name]
            self.masters[name] = parameter.data
            parameter.data = parameter.data.bfloat16()
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))
        self._adam = torch.optim.AdamW(
            self.masters.values(), betas=config.betas, eps=config.eps, weight_decay=config.weight_decay, fused=True
        )

    def grad_norm(self) -> float:
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        # Row by row: one fp32 sum over a whole embedding loses digits.
        norms = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
        return float(torch.cat(norms).double().norm()) if norms else 0.0

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float) -> None:
        for master in self.masters.values():
            if master.grad is None:
                # AdamW would skip the tensor, so its momentum would depend on which rows were left out as idle.
                master.grad = torch.zeros_like(master)
            elif self._max_norm is not None and grad_norm > self._max_norm:
                master.grad *= self._max_norm / grad_norm
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._round_down()

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def _round_down(self) -> None:
        for name in self._reduced:
            self.parameters[name].data.copy_(self.masters[name])

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        save_file({name: master.detach().contiguous() for name, master in self.masters.items()}, folder / _WEIGHTS)
        state = {
            f"{name}/{kind}": tensor.contiguous()
            for name, master in self.masters.items()
            for kind, tensor in self._adam.state.get(master, {}).items()
        }
        save_file(state, folder / _STATE)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Only weights and moments are stored, so the settings given now apply from here on."""
        with safe_open(folder / _WEIGHTS, "pt") as file:
            stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            wanted = {name: tuple(master.shape) for name, master in self.masters.items()}
            if differing := stored.items() ^ wanted.items():
                raise InputError(
                    f"{folder} comes from another model, LoRA or freeze setting: they differ at {min(differing)[0]}."
                )
            for name, master in self.masters.items():
                master.copy_(file.get_tensor(name))
        self._round_down()
        with safe_open(folder / _STATE, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                name, _, kind = key.rpartition("/")
                master = self.masters[name]
                self._adam.state[master][kind] = file.get_tensor(key).to(master.device, copy=True)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
