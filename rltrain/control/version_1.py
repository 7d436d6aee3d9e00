"""The scales that networks in format version 1 were trained with, and that their weights only make sense under."""

import torch
from torch import Tensor, nn

from rltrain.control.distributions import Gaussian
from rltrain.control.networks import ImageEncoder
from rltrain.control.normalization import RunningMeanStd


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, values: Tensor) -> Tensor:
        return values * self.factor


def use_its_scales(networks: nn.Module) -> None:
    """Before a checkpoint is loaded. They follow from the declared spaces, so it holds none of them."""
    for module in list(networks.modules()):
        if isinstance(module, RunningMeanStd):
            module.epsilon = 1e-8
        elif isinstance(module, ImageEncoder):
            module.range = _Scale(1 / module.upper_bound if 0 < module.upper_bound < 2**16 else 1.0)
        elif isinstance(module, Gaussian):
            low, high = module.low, module.high
            module.register_buffer("centre", torch.zeros_like(low).clamp(low, high), persistent=False)
            module.register_buffer("radius", torch.ones_like(low), persistent=False)
            module.span(low, high, high - low <= 1e4)
