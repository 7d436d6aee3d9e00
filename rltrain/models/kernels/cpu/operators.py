"""The kernels as functions of tensors, without gradients.

A kernel trusts its pointers, so each function checks types and shapes first. Indices into the cache are trusted.
"""

import torch
from torch import Tensor, nn

from rltrain.models.attention import AttentionOptions
from rltrain.models.kernels.cpu.library import kernel

LEAST_WIDTH, LEAST_VOCABULARY = 256, 2**14
"""Of a model that is worth loading the kernels for."""
THREAD_PRODUCTS, THREAD_VALUES = 2**17, 2**13
"""The least work that is worth another thread: multiplications in a product, and values in an activation."""
IS_GELU = {"silu": 0, "gelu_tanh": 1}
_FLOAT = torch.float32
_PLAIN = (Tensor, nn.Parameter)


def is_plain(x: Tensor) -> bool:
    """Whether it is fp32 in this process's memory. A shard or another subclass has no address of its own."""
    return x.dtype is _FLOAT and x.is_cpu and type(x) in _PLAIN


def address(x: Tensor, size: int) -> int:
    """Of a tensor that has to be `size` dense floats."""
    if not (x.dtype is _FLOAT and x.is_cpu and x.numel() == size and x.is_contiguous()):
        raise TypeError(f"A CPU kernel needs {size} dense fp32 values, and got {tuple(x.shape)} in {x.dtype}.")
    return x.data_ptr()


def _dense(x: Tensor) -> Tensor:
    if not (x.dtype is _FLOAT and x.is_cpu and type(x) in _PLAIN):
        raise TypeError(f"A CPU kernel takes plain fp32 tensors, and got a {type(x).__name__}, {x.dtype}, {x.device}.")
    return x.contiguous()


def _strided(x: Tensor) -> Tensor:
    """Only the last dimension has to be dense."""
    return x if is_plain(x) and x.stride(-1) == 1 else _dense(x)


def _mismatch(*tensors: Tensor | None) -> ValueError:
    return ValueError(f"These shapes do not match: {[tuple(x.shape) for x in tensors if x is not None]}.")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0, addend: Tensor | None = None
) -> Tensor:
    """(x @ weight.T + bias) * scale + addend"""
    x, weight = _dense(x), _dense(weight)
    bias, addend = None if bias is None else _dense(bias), None if addend is None else _dense(addend)
    (*leading, width), (outputs, weight_width) = x.shape, weight.shape
    output = x.new_empty((*leading, outputs))
    if width != weight_width or (bias is not None and bias.shape != (outputs,)):
        raise _mismatch(x, weight, bias)
    if addend is not None and addend.shape != output.shape:
        raise _mismatch(output, addend)
    if size := x.numel():
        optional = 0 if bias is None else bias.data_ptr(), 0 if addend is None else addend.data_ptr()
        kernel("linear")(
            outputs, THREAD_PRODUCTS // size, x.data_ptr(), weight.data_ptr(), *optional, output.data_ptr(),
            size // width, width, outputs, scale,
        )  # fmt: skip
    return output


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (offset + weight)"""
    x, weight = _dense(x), _dense(weight)
    output, width = torch.empty_like(x), x.shape[-1]
    if weight.shape != (width,):
        raise _mismatch(x, weight)
    pointers = x.data_ptr(), weight.data_ptr(), output.data_ptr()
    kernel("rms_norm")(x.numel() // width, 4 * THREAD_VALUES // width, *pointers, width, eps, offset)
    return output


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up"""
    gate, up = _dense(gate), _dense(up)
    output, shape, is_gelu = torch.empty_like(gate), gate.shape, IS_GELU[activation]
    if up.shape != shape:
        raise _mismatch(gate, up)
    pointers, width = (gate.data_ptr(), up.data_ptr(), output.data_ptr()), shape[-1]
    kernel("gated_activation")(gate.numel() // width, THREAD_VALUES // width, *pointers, width, is_gelu)
    return output


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turns q and k, [1, heads, tokens, dim], by angles of [1, tokens, at most dim]."""
    cos, sin = _dense(cos), _dense(sin)
    return _turned(_strided(q), cos, sin), _turned(_strided(k), cos, sin)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (batch, heads, tokens, dim), (_, x_head, x_token, _), angles = x.shape, x.stride(), cos.shape
    turned = angles[-1]
    if batch != 1 or angles != (1, tokens, turned) or angles != sin.shape or turned > dim or turned % 2:
        raise _mismatch(x, cos, sin)
    output = x.new_empty_strided((1, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1))
    kernel("rotary")(
        tokens, 4 * THREAD_VALUES // (heads * dim), x.data_ptr(), x_token, x_head, cos.data_ptr(), sin.data_ptr(),
        output.data_ptr(), heads, dim, turned,
    )  # fmt: skip
    return output


def _indices(x: Tensor) -> Tensor:
    return (x if x.dtype is torch.int32 and x.is_cpu else x.to("cpu", torch.int32)).contiguous()


def write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """As `paged_attention.write`."""
    slots = _indices(slots)
    for pool, new in (keys, _strided(k)), (values, _strided(v)):
        (tokens, heads, dim), (pool_slot, pool_head, step) = new.shape, pool.stride()
        if not is_plain(pool) or step != 1 or pool.shape[1:] != (heads, dim) or slots.shape != (tokens,):
            raise _mismatch(pool, slots, new)
        kernel("write_slots")(
            tokens, 4 * THREAD_VALUES // (heads * dim), slots.data_ptr(), heads, dim,
            new.data_ptr(), *new.stride()[:2], pool.data_ptr(), pool_slot, pool_head,
        )  # fmt: skip


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, rows: Tensor, lengths: Tensor, options: AttentionOptions
) -> Tensor:
    """As `paged_attention.paged_attention`."""
    q, keys, values = _strided(q), _strided(keys), _strided(values)
    table, rows, lengths = _indices(table), _indices(rows), _indices(lengths)
    sinks = None if options.sinks is None else _dense(options.sinks.float())
    (queries, heads, dim), (_, key_heads, key_dim), (_, value_heads, value_dim) = q.shape, keys.shape, values.shape
    if dim != key_dim or key_heads != value_heads or heads % key_heads or not rows.shape == lengths.shape == (queries,):
        raise _mismatch(q, keys, values, rows, lengths)
    if sinks is not None and sinks.numel() != heads:
        raise _mismatch(q, sinks)
    output, scratch = q.new_empty((queries, heads, value_dim)), q.new_empty((2, queries, heads))
    parts, width, peaks = torch.get_num_threads(), table.shape[1], scratch.data_ptr()
    kernel("paged_attention")(
        parts, 1, parts, queries, key_heads, heads // key_heads, dim, value_dim, q.data_ptr(), *q.stride()[:2],
        keys.data_ptr(), *keys.stride()[:2], values.data_ptr(), *values.stride()[:2],
        table.data_ptr(), width, rows.data_ptr(), lengths.data_ptr(), options.window or width,
        0 if sinks is None else sinks.data_ptr(), output.data_ptr(), peaks, peaks + scratch.nbytes // 2,
        dim**-0.5 if options.scale is None else options.scale, options.softcap or 0.0,
    )  # fmt: skip
    return output


def sample(logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """For each i, the token of `logits[rows[i]]` at the quantile `draws[i]`, and its log-prob.

    A temperature of 0 takes the first most likely token. Logits that are no distribution give a log-prob of NaN.
    """
    logits, temperatures = _dense(logits.float()), _dense(temperatures.float())
    rows, draws = rows.to("cpu", torch.long).contiguous(), draws.to("cpu", torch.float64).contiguous()
    if not rows.shape == temperatures.shape == draws.shape == (len(rows),):
        raise _mismatch(rows, temperatures, draws)
    tokens, log_weights, weight_sums = torch.empty_like(rows), torch.empty_like(temperatures), torch.empty_like(draws)
    pointers = [x.data_ptr() for x in (rows, temperatures, draws, tokens, log_weights, weight_sums)]
    kernel("sample")(len(rows), 1, logits.data_ptr(), logits.shape[1], *pointers)
    return tokens, (log_weights - weight_sums.log()).float()
