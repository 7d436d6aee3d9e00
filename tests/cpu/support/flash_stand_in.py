"""Flash attention's contract in plain PyTorch, since its kernels need a GPU."""

from contextlib import contextmanager

import torch


def _scores(q, k, q_bounds, k_bounds, longest_q, longest_k, scale, left):
    """[heads, queries, keys], with each sequence's last query at its last key."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32 and (q_bounds[-1], k_bounds[-1]) == (len(q), len(k))
    assert longest_q >= q_bounds.diff().max() and longest_k >= k_bounds.diff().max()
    blocks = []
    for queries, keys in zip(q_bounds.diff().tolist(), k_bounds.diff().tolist(), strict=True):
        behind = (torch.arange(queries) + keys - queries)[:, None] - torch.arange(keys)
        blocks.append((behind >= 0) & ((behind <= left) | (left < 0)))
    scores = torch.einsum("qhd,khd->hqk", q, _repeated(k, q)) * scale
    return scores, ~torch.block_diag(*blocks)


def _repeated(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def flash_attn_varlen_func(q, k, v, *bounds, softmax_scale, causal, window_size, softcap, deterministic):
    """As flash-attn 2.8 documents it."""
    assert causal and v.shape == k.shape
    scores, hidden = _scores(q, k, *bounds, softmax_scale or q.shape[-1] ** -0.5, window_size[0])
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), _repeated(v, q))


def _forward(q, k, v, *rest, scale=None, window_size_left, window_size_right):
    *bounds, dropout, causal, _ = rest
    assert causal and not dropout and v.shape == k.shape
    scores, hidden = _scores(q, k, *bounds, scale or q.shape[-1] ** -0.5, window_size_left)
    scores = scores.masked_fill(hidden, -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _repeated(v, q)).contiguous()
    return out, scores.logsumexp(-1), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _backward(d_out, q, k, v, out, lse, *rest, scale=None, window_size_left, window_size_right):
    """Like the kernel, it trusts the output and the log-sum-exp that it is given."""
    scale = scale or q.shape[-1] ** -0.5
    scores, hidden = _scores(q, k, *rest[:4], scale, window_size_left)
    p = (scores - lse[:, :, None]).exp().masked_fill(hidden, 0)
    d_scores = p * (torch.einsum("qhd,khd->hqk", d_out, _repeated(v, q)) - (d_out * out).sum(-1).T[:, :, None]) * scale
    d_k, d_v = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((d_scores, q), (p, d_out)))
    d_k, d_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (d_k, d_v))
    return torch.einsum("hqk,khd->qhd", d_scores, _repeated(k, q)), d_k, d_v


@contextmanager
def on_the_cpu():
    """Gives PyTorch's two operators a CPU kernel, so the calls are checked against their real schemas."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
