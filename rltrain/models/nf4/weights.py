"""One tensor in NF4: making it, reading it, and multiplying by it."""

from collections.abc import Iterable, Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rltrain.errors import InputError
from rltrain.models.bitsandbytes_import import import_bitsandbytes
from rltrain.models.cpu.matmul import matmul

BLOCK = 64
"""How many values share a scale."""
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK
_PIECE = 2**22
"""Values that are quantised at once. On a CPU, each takes about 20 bytes meanwhile."""


class Nf4Weight(NamedTuple):
    """A tensor's values in order, in blocks. The last block is padded."""

    codes: Tensor
    """[blocks, values in a block / 2], in uint8: two values a byte."""
    absmax: Tensor
    """[blocks]: the bits of each block's fp32 scale. They are int32 so that no cast of a model rounds them."""
    shape: tuple[int, ...]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        # As rows of one block. For an odd width, bitsandbytes 0.51 would call torch.compile on a CPU.
        state = self._state((len(self.codes), 2 * self.codes.shape[1]), dtype)
        blocks: Tensor = _library().functional.dequantize_4bit(self.codes.view(-1, 1), state)
        return blocks.view(-1)[: prod(self.shape)].view(self.shape)

    def fused_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`. For a few rows on a GPU, the kernel reads the codes as they are."""
        product: Tensor = _library().matmul_4bit(x, self.codes, self._state(self.shape, x.dtype), bias=bias)
        return product

    def _state(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        scales, block = self.absmax.view(torch.float32), 2 * self.codes.shape[1]
        return _library().functional.QuantState(scales, shape, blocksize=block, quant_type="nf4", dtype=dtype)


def _library() -> Any:
    if (library := import_bitsandbytes()) is None:
        raise InputError("A base in nf4 needs the bitsandbytes extra: `uv sync --extra bitsandbytes`.")
    return library


def quantize(weight: Tensor, device: torch.device) -> Nf4Weight:
    """Computed on `device`, a piece at a time. The result is in host memory."""
    codes, scales = [], []
    for blocks in _pieces(weight):
        packed, state = _library().functional.quantize_4bit(blocks.to(device), blocksize=BLOCK, quant_type="nf4")
        codes.append(packed.view(-1, BLOCK // 2).cpu())
        scales.append(state.absmax.cpu())
    return Nf4Weight(torch.cat(codes), torch.cat(scales).view(torch.int32), (*weight.shape,))


def scales_only(weight: Tensor) -> Nf4Weight:
    """As `quantize`, and much faster, for a model that will not compute. Its codes are zeros that take no memory."""
    scales = torch.cat([blocks.abs().amax(1).float() for blocks in _pieces(weight)])
    codes = torch.zeros((), dtype=torch.uint8).expand(len(scales), BLOCK // 2)
    return Nf4Weight(codes, scales.view(torch.int32), (*weight.shape,))


def _pieces(weight: Tensor) -> Iterator[Tensor]:
    for piece in weight.detach().flatten().split(_PIECE):
        yield nn.functional.pad(piece, (0, -len(piece) % BLOCK)).view(-1, BLOCK)


def from_bitsandbytes(weight: Any) -> Nf4Weight:
    """The codes of a `Params4bit` as they are. Scales that are quantised too are expanded, which changes no value."""
    state = weight.quant_state
    scales = state.absmax
    if state.nested:
        scales = _library().functional.dequantize_blockwise(scales, state.state2) + state.offset
    stored = weight.data.flatten().view(torch.uint8)
    codes = nn.functional.pad(stored, (0, len(scales) * state.blocksize // 2 - len(stored)))
    return Nf4Weight(
        codes.view(len(scales), -1), scales.to(torch.float32, copy=True).view(torch.int32), (*state.shape,)
    )


def without_codes(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """What identifies a model on any device. A GPU and a CPU may give a value between two levels different codes."""
    for parameter in parameters:
        if parameter.dtype != torch.uint8:
            yield parameter.view(torch.float32) if parameter.dtype == torch.int32 else parameter


@cache
def byte_values() -> Tensor:
    """[256, 2]: the two values, before scaling, that each byte of codes stands for."""
    levels: Tensor = _library().functional.get_4bit_type("nf4", device="cpu").float()
    return torch.cartesian_prod(levels, levels)


def linear(x: Tensor, weight: Nf4Weight, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, with a gradient for `x` alone."""
    output: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), *weight, bias)
    return output.view(*x.shape[:-1], weight.shape[0])


class _Linear(torch.autograd.Function):
    """The backward pass dequantises again, so that the graph keeps no copy of the weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, absmax: Tensor, shape: tuple[int, ...], bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(codes, absmax)
        ctx.shape, weight = shape, Nf4Weight(codes, absmax, shape)
        if x.is_cuda:
            return weight.fused_product(x, None if bias is None else bias.to(x.dtype))
        output = matmul(x, weight.dequantize(x.dtype).T)
        return output if bias is None else output.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        codes, absmax = ctx.saved_tensors
        return matmul(d_output, Nf4Weight(codes, absmax, ctx.shape).dequantize(d_output.dtype)), None, None, None, None
