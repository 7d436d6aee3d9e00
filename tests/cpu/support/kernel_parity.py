"""The training kernels against their formulas in float64. As a script, it runs them in Triton's interpreter."""

import itertools
import sys
from functools import partial

import numpy as np
import tiny
import torch
from torch.nn import functional

from rltrain.models import softmax
from rltrain.models.attention import AttentionOptions
from rltrain.models.flash import FlashLayout
from rltrain.models.fusion import fused_forwards
from rltrain.models.softmax import LogitTransform
from rltrain.models.tree import build_tree

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2}


def assert_near(found, wanted, dtype, what):
    error = float((found.detach().double() - wanted.detach()).norm() / wanted.detach().norm())
    assert error <= TOLERANCES[dtype], f"{what} is off by {error:.2g}"


def assert_same_function(ours, formula, inputs, what):
    """In the result and in every input's gradient."""
    inputs, exact = ([x.detach().to(kind or x.dtype).requires_grad_() for x in inputs] for kind in (None, torch.double))
    found, wanted = ours(*inputs), formula(*exact)
    assert_near(found, wanted, inputs[0].dtype, what)
    d_out = torch.randn_like(found)
    gradients = torch.autograd.grad(found, inputs, d_out), torch.autograd.grad(wanted, exact, d_out.double())
    for index, pair in enumerate(zip(*gradients, strict=True)):
        assert_near(*pair, inputs[0].dtype, f"{what}: gradient {index}")


def _norm(x, weight, offset):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * (offset + weight)


def _rotary(q, k, cos, sin):
    x, turned = torch.cat([q, k], 1), cos.shape[-1]
    first, second = x[..., :turned].chunk(2, -1)
    return torch.cat([x[..., :turned] * cos + torch.cat([-second, first], -1) * sin, x[..., turned:]], -1)


def check_layers(device, dtype, tokens):
    from rltrain.models.kernels import triton_layers as kernels

    randn = partial(torch.randn, device=device, dtype=dtype)
    for x, offset in [(randn(1, tokens, 576), 0.0), (randn(1, tokens, 3, 128).transpose(1, 2), 1.0)]:
        ours = partial(kernels.rms_norm, eps=0.1, offset=offset)
        assert_same_function(ours, partial(_norm, offset=offset), [x, randn(x.shape[-1])], "the norm")
    for width, turned in [(128, 128), (80, 24)]:
        q, k = (randn(1, 5, heads, width).transpose(1, 2) for heads in (9, 3))
        angles = {"cos": randn(1, 5, turned), "sin": randn(1, 5, turned)}
        ours = partial(lambda q, k, **angles: torch.cat(kernels.rotary(q, k, **angles), 1), **angles)
        assert_same_function(ours, partial(_rotary, **angles), [q, k], "the rotary embedding")
    for name, gate in [("silu", functional.silu), ("gelu_tanh", partial(functional.gelu, approximate="tanh"))]:
        ours, formula = partial(kernels.gated_activation, activation=name), partial(lambda f, a, b: f(a) * b, gate)
        assert_same_function(ours, formula, [randn(7, 200) * 3, randn(7, 200)], name)


def check_softmax(kernels, device, dtype):
    """The last target is another worker's. Masks leave one token, only some of the last block, half, and none."""
    targets = torch.tensor([0, 5002, 77, 6000], device=device)
    masks = torch.rand(4, 5003, device=device) < 0.5
    masks[0], masks[1, :4096], masks[3] = True, True, True
    masks[range(3), targets[:3]] = False
    transforms = [LogitTransform(), LogitTransform(0.5, 3.0)]
    for transform, with_entropy, dropped in itertools.product(transforms, [False, True], [None, masks]):
        raw = torch.randn(4, 5003, device=device) * 4
        exact, (d_logprobs, d_entropy) = raw.double().requires_grad_(), torch.randn(2, 4, device=device)
        z = (exact if transform.softcap is None else 3 * (exact * 0.5 / 3).tanh()) / 0.7
        z = z if dropped is None else z.masked_fill(dropped, -1e9)
        entropy = torch.distributions.Categorical(logits=z).entropy()
        chosen = functional.pad(z, (0, 1000)).gather(1, targets[:, None])[:, 0] - z.logsumexp(1)
        (chosen * d_logprobs + with_entropy * entropy * d_entropy).sum().backward()
        found = kernels.row_statistics(raw, transform, 0.7, True, dropped)
        own, total = slice(4 if dropped is None else 3), found.peak + found.log_total
        assert_near(total[own], z.logsumexp(1)[own], torch.float32, "the log-sum-exp")
        assert_near(found.entropy[own], entropy[own], torch.float32, "the entropy")
        assert found.entropy.isfinite().all() and total.isfinite().all() and (dropped is None or total[3] < -1e20)
        per_row = found, targets, d_logprobs, d_entropy if with_entropy else None
        gradient = kernels.logit_gradient(raw, transform, 0.7, *per_row, dtype, dropped)
        assert_near(gradient, exact.grad, dtype, "the gradient")


def _attention(q, k, v, sinks=None, *, tree, first, window):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    visible = np.zeros((len(tree.tokens),) * 2, bool)
    for path in tree.paths:
        for position, node in enumerate(path):
            visible[node, path[max(0, position + 1 - (window or 10**9)) : position + 1]] = True
    scores = (q @ k.mT * 0.2).masked_fill(~torch.from_numpy(visible[first:]).to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[None, :, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] @ v


def check_flash_layout(device, dtype, length):
    """Branches, a chain and single queries, after no held prefix and after one."""
    draw = np.random.default_rng(0)
    prompt, *rest = (draw.integers(1000, size=size).tolist() for size in (length, length, 7, 2 * length, 1))
    branches = [prompt + own for own in rest] + [prompt + rest[0][:3] + rest[1], prompt[:-2], [2000, *rest[2]]]
    cases = [(branches, 0), (branches[:5], length - 2), (branches[:1], length), ([[*prompt, 1], [*prompt, 2]], length)]
    layers = [(None, False, 64), (length // 2, True, 64), (None, False, 32)]
    for (sequences, first), (window, with_sinks, value_width) in itertools.product(cases, layers):
        tree = build_tree(sequences)
        layout, size = FlashLayout(tree, torch.device(device), first), len(tree.tokens)
        shapes = [(1, size - first, 4, 64), (1, size, 2, 64), (1, size, 2, value_width)]
        inputs = [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]
        inputs += [torch.randn(4, device=device, dtype=dtype) + 3] * with_sinks

        def ours(q, k, v, sinks=None, layout=layout, window=window):
            return layout.attend(None, q, k, v, AttentionOptions(0.2, window, None, sinks))

        formula = partial(_attention, tree=tree, first=first, window=window)
        assert_same_function(ours, formula, inputs, f"attention from {first}, with window {window}")


def check_fused_model(path):
    """Returns the kinds of module that were fused."""
    model, ids = tiny.load_oracle(path), torch.tensor([[7, 9, 8, 12]])
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    results, forwards = [], fused_forwards(model)
    for _ in range(2):
        loss = model(ids, labels=ids).loss
        results.append({"loss": loss.detach(), **dict(enumerate(torch.autograd.grad(loss, list(model.parameters()))))})
        for module, forward in forwards.items():
            module.forward = forward
    tiny.assert_same_tensors(*results)
    return [kind for kind in ("Attention", "MLP", "RMSNorm") if any(kind in type(own).__name__ for own in forwards)]


if __name__ == "__main__":
    from rltrain.models.kernels import triton_layers, triton_softmax

    torch.manual_seed(0)
    triton_layers._NORM_PROGRAMS = 2
    check_layers("cpu", torch.float32, tokens=13)
    for module in (softmax, triton_softmax):
        check_softmax(module, "cpu", torch.float32)
    for folder in sys.argv[1:]:
        print(*check_fused_model(folder))
