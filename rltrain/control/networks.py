"""Turns any observation into a vector, and builds the layers that follow."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rlgym.control.checks import is_binary
from rlgym.control.env import MASK
from rlgym.trees import Tree
from rltrain.config.control.sections import ControlModelConfig
from rltrain.control.normalization import Range, RunningMeanStd
from rltrain.errors import InputError

Path = tuple[str | int, ...]
Function = Callable[[Tensor], Tensor]
RELU_GAIN = math.sqrt(2)


def parts(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    """The leaves of nested Dicts and Tuples, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from parts(part, (*path, key))
    else:
        yield path, space


def at(tree: Tree, path: Path) -> Tensor:
    leaf: Tensor = reduce(getitem, path, tree)
    return leaf


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def mlp(inputs: int, outputs: int, model: ControlModelConfig, gain: float | None = None) -> nn.Sequential:
    """Through `model.hidden`. With a `gain`, weights start orthogonal and the last layer's have that scale."""
    layers = hidden_layers(inputs, model.hidden, model.activation, orthogonal=gain is not None)
    last = nn.Linear([inputs, *model.hidden][-1], outputs)
    return layers.append(last if gain is None else orthogonalized(last, gain))


def hidden_layers(inputs: int, widths: Sequence[int], activation: str, orthogonal: bool = True) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in zip([inputs, *widths], widths, strict=False):
        layer = nn.Linear(before, after)
        layers.append(orthogonalized(layer, RELU_GAIN) if orthogonal else layer)
        layers.append(nn.Tanh() if activation == "tanh" else nn.ReLU())
    return layers


def orthogonalized(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def frozen(layers: nn.Sequential) -> Function:
    """What `hidden_layers` or `mlp` compute now, without gradients, and in fewer calls than the modules take."""
    steps: list[Function] = []
    for layer in layers:
        if isinstance(layer, nn.Linear):
            steps.append(partial(torch.addmm, layer.bias.detach(), mat2=layer.weight.detach().T.contiguous()))
        else:
            steps.append(torch.tanh_ if isinstance(layer, nn.Tanh) else torch.relu_)

    def compute(values: Tensor) -> Tensor:
        for step in steps:
            values = step(values)
        return values

    return compute


class Encoder(nn.Module):
    """Maps a batch of observations to [batch, width]. It leaves action masks out, and only images have weights."""

    def __init__(self, space: Space[Any], model: ControlModelConfig) -> None:
        super().__init__()
        self.vectors, self.pictures = nn.ModuleList(), nn.ModuleList()  # Saved weights have these names.
        leaves: list[_Numbers | _OneHot | ImageEncoder] = []
        for path, part in parts(space):
            if MASK in path:
                continue
            if isinstance(part, spaces.Box) and _is_image(part):
                leaves.append(ImageEncoder(path, part))
            elif isinstance(part, spaces.Box | spaces.MultiBinary):
                leaves.append(_Numbers(path, part, model.normalize_observations))
            elif isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                leaves.append(_OneHot(path, part))
            else:
                raise InputError(
                    f"env.id: {dotted(('observation', *path))} is a {type(part).__name__}, which no network reads. "
                    "Wrap the environment to drop it, or to make it a Box, Discrete, MultiDiscrete or MultiBinary."
                )
        self._vectors = [leaf for leaf in leaves if not isinstance(leaf, ImageEncoder) and leaf.width]
        self._images = [leaf for leaf in leaves if isinstance(leaf, ImageEncoder)]
        self.vectors.extend(self._vectors)
        self.pictures.extend(self._images)
        self.width = sum(leaf.width for leaf in leaves)
        if not self.width:
            raise InputError("env.id: the observation holds nothing to act on. Give it at least one number.")

    def observe(self, batch: Tree) -> None:
        """Updates the running statistics, if there are any."""
        self.observe_images(batch)
        for leaf in self._vectors:
            if isinstance(leaf, _Numbers) and leaf.moments is not None:
                leaf.moments.observe(at(batch, leaf.path).reshape(-1, leaf.width))

    def observe_images(self, batch: Tree) -> None:
        for leaf in self._images:
            if isinstance(leaf.range, Range):
                leaf.range.observe(at(batch, leaf.path))

    def forward(self, observation: Tree) -> Tensor:
        return self.embed(self.prepare(observation))

    def prepare(self, observation: Tree) -> tuple[Tensor, ...]:
        """The half that needs no weights, so that it is done once for many updates. Images stay as they are."""
        images = [at(observation, leaf.path) for leaf in self._images]
        vectors = [leaf.forward(at(observation, leaf.path)) for leaf in self._vectors]
        return (*images, side_by_side(vectors)) if vectors else tuple(images)

    def embed(self, prepared: tuple[Tensor, ...]) -> Tensor:
        images = [leaf(image) for leaf, image in zip(self._images, prepared, strict=False)]
        return side_by_side([*images, *prepared[len(images) :]])


def check_mask_place(space: Space[Any]) -> None:
    """`space` is one agent's observation. Deeper down, a mask would be neither followed nor seen."""
    for path, _ in parts(space):
        if MASK in path and path[0] != MASK:
            raise InputError(f"env.id: move {dotted(('observation', *path))} to the top level, as observation.{MASK}.")


def is_normalizable(space: Space[Any]) -> bool:
    boxes = (part for path, part in parts(space) if isinstance(part, spaces.Box) and MASK not in path)
    return any(not _is_image(box) and not is_binary(box) for box in boxes)


def side_by_side(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


class _Numbers(nn.Module):
    def __init__(self, path: Path, space: spaces.Box | spaces.MultiBinary, normalize: bool) -> None:
        super().__init__()
        self.path, self.width = path, math.prod(space.shape)
        self.moments = RunningMeanStd(self.width) if normalize and not is_binary(space) else None

    def forward(self, values: Tensor) -> Tensor:
        if values.dim() != 2 or values.dtype != torch.float32:
            values = values.reshape(-1, self.width).float()
        return values if (moments := self.moments) is None else moments.standardize(values)


class _OneHot(nn.Module):
    def __init__(self, path: Path, space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        values = [int(start) + i for start, size in zip(np.ravel(space.start), sizes, strict=True) for i in range(size)]
        self.path, self.width, self.count = path, len(values), len(sizes)
        self.values = nn.Buffer(torch.tensor(values), persistent=False)
        self.owners = nn.Buffer(torch.tensor(np.repeat(np.arange(len(sizes)), sizes)), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, self.count).long().index_select(1, self.owners) == self.values).float()


def _layout(shape: tuple[int, ...]) -> tuple[bool, int, int]:
    """Whether channels come last, then the height and width. The shorter end of the last three axes is the channels."""
    if len(shape) > 2 and shape[-1] <= shape[-3]:
        return True, shape[-3], shape[-2]
    return False, shape[-2], shape[-1]


def _is_image(space: spaces.Box) -> bool:
    if len(space.shape) < 2:
        return False
    side = min(_layout(space.shape)[1:])
    return side >= 5 if space.dtype == np.uint8 else side >= 32 and len(space.shape) > 2


class ImageEncoder(nn.Module):
    """DQN's convolutions (Mnih et al., 2015), or finer ones where those do not fit. Stacked frames are channels."""

    def __init__(self, path: Path, space: spaces.Box) -> None:
        super().__init__()
        self.path, (self.channels_last, height, width) = path, _layout(space.shape)
        channels = math.prod(space.shape) // (height * width)
        self.shape = (channels, height, width)
        self.upper_bound = float(space.high.max())
        self.range: nn.Module = Range(max(self.upper_bound, 1.0) if space.dtype == np.uint8 else 1.0)
        if (side := min(height, width)) >= 36:
            self.width, plan = 512, [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        else:
            self.width, plan = 128, [(16, 3, 2 if side > 16 else 1, 1), (32, 3, 2 if side > 8 else 1, 1)]
        self.layers = nn.Sequential()
        for filters, kernel, stride, padding in plan:
            self.layers.append(orthogonalized(nn.Conv2d(channels, filters, kernel, stride, padding), RELU_GAIN))
            self.layers.append(nn.ReLU())
            channels, height, width = filters, *((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
        self.layers.append(nn.Flatten()).extend(hidden_layers(channels * height * width, [self.width], "relu"))

    def forward(self, images: Tensor) -> Tensor:
        if self.channels_last:
            images = images.movedim(-1, -3)
        features: Tensor = self.layers(self.range(images.reshape(-1, *self.shape).float()))
        return features
