"""Attention under a mask, with soft-capped scores or sinks, that keeps no scores for the backward pass."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

# Capped scores per chunk: 8 MiB in fp32 on a CPU, 256 MiB on a GPU.
CHUNK_SCORES = {"cpu": 2**21, "cuda": 2**26}
# CUDA's memory-efficient kernel needs a head's width, and the stride of a mask's rows, to be multiples of this.
_ALIGNMENT = 8


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention would otherwise copy the mask once per layer, to convert it or to align its rows, and keep the copy."""
    *rows, width = visible.shape
    aligned = visible.new_zeros((*rows, width + -width % _ALIGNMENT), dtype=dtype)
    return aligned[..., :width].masked_fill_(~visible, -torch.inf)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Causal attention over [1, heads, tokens, dim] inputs, whose last keys are the queries' own.

    `mask` is additive, [queries, keys]. With `sinks` it has one more column at the front, of zeros, which is theirs.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if softcap is not None:
        return _capped_attention(q, k, v, mask, scale, softcap, sinks)
    width = v.shape[-1]
    if sinks is not None:
        q, k, v = _with_sink_key(q, k, v, sinks / scale)
    output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return output if sinks is None else output[..., :width]


def _with_sink_key(q: Tensor, k: Tensor, v: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a key with no value in front, whose product with each of head i's queries is `products[i]`.

    The queries carry it in a new feature, which only that key has. So heads still share keys, and a fused kernel fits.
    """
    dim = q.shape[-1]
    width = max(dim + 1, v.shape[-1])
    width += -width % _ALIGNMENT
    features = pad(products.to(q.dtype)[None, :, None, None], (0, width - dim - 1))
    k, v = (pad(x, (0, width - x.shape[-1], 1, 0)) for x in (k, v))
    k[:, :, 0, dim] = 1
    return torch.cat([q, features.expand(*q.shape[:3], -1)], dim=-1), k, v


def _capped_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """No fused kernel of torch's caps, so scores are made a chunk of queries at a time, and again in backward."""
    attend = partial(_capped_chunk, scale=scale, softcap=softcap)
    if torch.is_grad_enabled():
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    rows = max(1, CHUNK_SCORES[q.device.type] // (q.shape[1] * k.shape[2]))
    outputs, seen = [], k.shape[2] - q.shape[2]
    for queries, own_mask in zip(q.split(rows, dim=2), mask[:, -k.shape[2] :].split(rows), strict=True):
        seen += queries.shape[2]
        outputs.append(attend(queries, k[:, :, :seen], v[:, :, :seen], own_mask[:, :seen], sinks))
    return torch.cat(outputs, dim=2)


def _capped_chunk(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor | None, scale: float, softcap: float
) -> Tensor:
    _, heads, rows, dim = q.shape
    # The heads that share a key head act as more queries of it, so keys and values are never repeated.
    products = (q.reshape(k.shape[1], -1, dim) @ k[0].mT).view(heads, rows, -1)
    scores = torch.add(mask, (products.float() * (scale / softcap)).tanh_(), alpha=softcap)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([sinks[:, None, None].expand(-1, rows, 1), scores], dim=-1).softmax(-1)[..., 1:]
    return (weights.to(v.dtype).reshape(k.shape[1], -1, k.shape[2]) @ v[0]).view(1, heads, rows, -1)
