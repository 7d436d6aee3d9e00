"""Running statistics, kept as buffers so that they are saved and exported with the weights."""

import math

import torch
from torch import Tensor, nn

_LIMIT = 10.0
"""In deviations. A value that has hardly varied so far would otherwise swamp the rest."""
_RESOLUTION = 1e-6
"""Of float32, roughly: a deviation below this share of the mean is only rounding."""


class RunningMeanStd(nn.Module):
    """The mean and variance of all the rows that it has observed. Only `observe` changes them."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(shape, dtype=torch.float64))
        self.shift, self.scale = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.epsilon: float | None = None
        """Is added to the variance, where it is set."""

    def observe(self, rows: Tensor) -> None:
        if not len(rows):
            return
        variance, mean = torch.var_mean(rows.double(), 0, correction=0)
        self.count.add_(len(rows))
        share, gap = len(rows) / self.count, mean - self.mean
        self.mean.add_(share * gap)
        self.variance.copy_((1 - share) * (self.variance + share * gap.square()) + share * variance)
        self.shift.copy_(self.mean)
        spread = self.variance + (self.epsilon or (_RESOLUTION * self.mean).square())
        self.scale.copy_(spread.rsqrt().where(spread > 0, 1.0).clamp_(max=torch.finfo(self.scale.dtype).max))

    def standardize(self, rows: Tensor) -> Tensor:
        return (rows - self.shift).mul_(self.scale).clamp_(-_LIMIT, _LIMIT)

    def rescale(self, rows: Tensor) -> Tensor:
        """Without a shift or a clip, either of which would change what a policy is rewarded for."""
        return rows * torch.minimum(self.scale, _LIMIT / self.shift.abs())


class Range(nn.Module):
    """The least and the largest value that it has observed, which it maps to 0 and 1."""

    def __init__(self, width: float) -> None:
        """`width` stands in until it has seen two different values."""
        super().__init__()
        self.low, self.high = nn.Buffer(torch.tensor(math.inf)), nn.Buffer(torch.tensor(-math.inf))
        self.shift, self.scale = nn.Buffer(torch.zeros(())), nn.Buffer(torch.tensor(1 / width))

    def observe(self, values: Tensor) -> None:
        if not values.numel():
            return
        # PyTorch has no reduction for the wider unsigned types.
        low, high = (values if values.dtype == torch.uint8 else values.float()).aminmax()
        self.low.copy_(self.low.minimum(low))
        self.high.copy_(self.high.maximum(high))
        varies = self.high > self.low
        self.shift.copy_(self.low.where(varies, self.shift))
        self.scale.copy_((self.high - self.low).reciprocal().where(varies, self.scale))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.shift).mul_(self.scale)
