"""AdamW over one flat tensor. With small networks, the number of calls decides a step's cost."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rltrain.config.control.sections import ControlOptimConfig


class Optimizer:
    """AdamW. Parameters become views of one tensor: move them to their device first, and give each to only one."""

    def __init__(self, parameters: Iterable[nn.Parameter], config: ControlOptimConfig) -> None:
        self._parameters, self._config = list(parameters), config
        self.lr = config.lr
        self._flat = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        parts = self._flat.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.data = part.view_as(parameter)
        self.state = {
            "step": self._flat.new_zeros(()),
            "exp_avg": torch.zeros_like(self._flat),
            "exp_avg_sq": torch.zeros_like(self._flat),
        }

    def step(self, loss: Tensor) -> Tensor:
        """Returns the gradient's norm before clipping. Sets no `.grad`, here or in other networks that `loss` uses."""
        config, state = self._config, self.state
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients])
        norm: Tensor = torch.linalg.vector_norm(gradient)
        state["step"] += 1
        # The kernel behind AdamW(fused=True), whose wrapper takes longer than it does.
        torch._fused_adamw_(
            [self._flat],
            [gradient],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            lr=self.lr,
            beta1=config.betas[0],
            beta2=config.betas[1],
            weight_decay=config.weight_decay,
            eps=config.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=(norm / limit).clamp_(min=1.0) if isinstance(limit := config.max_grad_norm, float) else None,
        )
        return norm
