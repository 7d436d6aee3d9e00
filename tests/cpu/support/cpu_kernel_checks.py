"""The CPU's kernels against their formulas in float64. As a script, it checks the build that Numba's variables name."""

import itertools
import math
from functools import partial
from itertools import product

import torch
from torch.nn import functional

from rltrain.models.attention import AttentionOptions
from rltrain.models.cpu import layers as cpu_layers
from rltrain.models.cpu_attention import CpuTreeLayout
from rltrain.models.fusion import ACTIVATIONS
from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernel
from rltrain.models.tree import build_tree


def assert_close(result, expected, tolerance=2e-5):
    torch.testing.assert_close(result.double(), expected.double(), atol=tolerance, rtol=tolerance, equal_nan=True)


def fenced(*shape):
    """Random values between NaNs, and not aligned. A read past either end spoils the result."""
    size = math.prod(shape)
    values = torch.full((size + 130,), math.nan)[65:-65]
    return values.normal_().view(shape)


def check_linear():
    for rows, width, outputs in itertools.product([1, 3, 4, 9, 17], [1, 5, 16, 67], [1, 3, 8, 13]):
        x, weight, bias, addend = fenced(rows, width), fenced(outputs, width), fenced(outputs), fenced(rows, outputs)
        product = x.double() @ weight.double().T
        assert_close(operators.linear(x, weight), product)
        assert_close(operators.linear(x, weight, bias, 0.5, addend), (product + bias) * 0.5 + addend)
    for width in (641, 1536, 26000):  # In chunks, and in blocks of rows.
        x, weight = fenced(2, width, 67).mT, fenced(width, 11).T / width**0.5
        bias, addend, product = fenced(11), fenced(2, 67, 11), x.double() @ weight.double().T
        assert_close(operators.linear(x, weight), product)
        assert_close(operators.linear(x, weight, bias, 2.0, addend), (product + bias) * 2 + addend)
    assert operators.linear(x[:0], weight).shape == (0, 67, 11)


def check_linear_nf4():
    levels = torch.randn(16)
    pairs = torch.cartesian_prod(levels, levels)
    for rows, width, outputs in itertools.product([1, 6], [64, 1344], [1, 13]):
        codes, scales = torch.randint(256, (outputs * width // 2,)), fenced(outputs * width // 64, 1).div_(width**0.5)
        weight = (levels[torch.stack([codes // 16, codes % 16], 1)].view(-1, 64) * scales).view(outputs, width)
        x, bias, output = fenced(rows, width), fenced(outputs), fenced(rows, outputs)
        expected, given = x.double() @ weight.double().T + bias + output, (x, codes.byte(), scales, pairs, bias, output)
        kernel("linear_nf4")(outputs, 1, *(t.data_ptr() for t in given), output.data_ptr(), rows, width, outputs)
        assert_close(output, expected)


def check_layers():
    for width in (1, 7, 16, 83):
        x, weight = fenced(2, 3, width) * torch.tensor([[1e-4], [1], [300]]), fenced(width)
        for offset in (0, 1):
            expected = functional.rms_norm(x.double(), [width], weight.double() + offset, 1e-6)
            assert_close(operators.rms_norm(x, weight, 1e-6, offset), expected)
    gate = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e4, -90, 0, 90, 1e4, math.nan, math.inf])])[None]
    up = fenced(*gate.shape)
    assert_close(operators.gated_activation(gate, up, "silu"), functional.silu(gate.double()) * up, 1e-6)
    gelu = gate.double() * (1 + torch.tanh((2 / math.pi) ** 0.5 * (gate.double() + 0.044715 * gate.double() ** 3))) / 2
    assert_close(operators.gated_activation(gate, up, "gelu_tanh"), gelu * up, 1e-6)
    for dim, turned in (2, 2), (64, 64), (50, 38):
        q, k = fenced(1, 5, 3, dim).transpose(1, 2), fenced(1, 2, 5, dim)
        cos, sin = fenced(1, 5, turned), fenced(1, 5, turned)
        for x, result in zip((q, k), operators.rotary(q, k, cos, sin), strict=True):
            first, second = x[..., :turned].chunk(2, -1)
            assert_close(result[..., :turned], x[..., :turned] * cos + torch.cat([-second, first], -1) * sin)
            assert torch.equal(result[..., turned:], x[..., turned:])


def paged_inputs(key_heads=2, group=3, dim=64, value_dim=64):
    """Rows that share a prefix, in scattered slots of a pool whose other slots hold NaN."""
    slots = torch.randperm(700)[:600].int()
    table = slots.view(3, 200).clone()
    table[1, :90] = table[0, :90]
    keys, values = torch.full((key_heads, 700, dim), math.nan), torch.full((700, key_heads, value_dim), math.nan)
    keys, k, v = keys.transpose(0, 1), fenced(600, key_heads, dim), fenced(key_heads, 600, value_dim).transpose(0, 1)
    operators.write(keys, values, slots, k, v)
    assert torch.equal(keys[slots], k) and torch.equal(values[slots], v) and keys.isnan().sum() == 100 * k[0].numel()
    rows, lengths = torch.tensor([[0, 1, 2, 1, 2, 0], [200, 129, 1, 128, 64, 7]], dtype=torch.int32)
    return fenced(key_heads * group, 6, dim).transpose(0, 1), keys, values, table, rows, lengths


def check_attention():
    for shape in (2, 3, 64, 64), (1, 9, 20, 7), (3, 1, 3, 130):
        q, keys, values, table, rows, lengths = inputs = paged_inputs(*shape)
        sinks = 3 * fenced(q.shape[1])
        choices = [{}, {"window": 5}, {"scale": 4.0}, {"softcap": 50.0}, {"window": 70, "softcap": 0.8, "sinks": sinks}]
        for options in (AttentionOptions(**choice) for choice in choices):
            for query, row, length, result in zip(
                q, rows, lengths, operators.paged_attention(*inputs, options), strict=True
            ):
                seen = table[row, :length][-(options.window or 200) :]
                k, v = (pool[seen].double().repeat_interleave(shape[1], 1) for pool in (keys, values))
                scores = torch.einsum("hd,thd->ht", query.double(), k) * (options.scale or shape[2] ** -0.5)
                scores = options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores
                scores = scores if options.sinks is None else torch.cat([scores, sinks[:, None]], 1)
                assert_close(result, torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(seen)], v), 5e-5)


def check_sampling():
    for vocabulary in (1, 5, 256, 1003):
        logits = 4 * fenced(3, vocabulary)
        logits[1, 1:300] = logits[2, max(1, vocabulary - 300) :] = -math.inf
        rows, draws = torch.arange(300) % 3, torch.rand(300, dtype=torch.float64)
        draws[:3], draws[3:6] = 0, 1 - 2**-53
        for temperature in (0.0, 0.6, 1.0):
            tokens, logprobs = operators.sample(logits, rows, torch.full((300,), temperature), draws)
            distribution = (logits.double() / (temperature or 1)).log_softmax(1)[rows]
            assert_close(logprobs, distribution[range(300), tokens])
            assert logprobs.isfinite().all()
            if temperature:
                after = distribution.exp().cumsum(1)[range(300), tokens]
                assert ((after - logprobs.exp() - 1e-6 <= draws) & (draws <= after + 1e-6)).all()
            else:
                assert torch.equal(tokens, distribution.argmax(1))
    broken = fenced(3, 40)
    broken[0, 17], broken[1, 39], broken[2] = math.nan, math.inf, -math.inf
    for temperature in (0.0, 1.0):
        tokens, logprobs = operators.sample(broken, torch.arange(3), torch.full((3,), temperature), torch.rand(3))
        assert logprobs.isnan().all() and ((tokens >= 0) & (tokens < 40)).all()


def check_layers_gradients():
    """Against autograd on each formula, in float64."""
    cos, sin = torch.randn(2, 1, 5, 22)

    def turn(x):
        first, second = x[..., :22].chunk(2, -1)
        return torch.cat([x[..., :22] * cos + torch.cat([-second, first], -1) * sin, x[..., 22:]], -1)

    cases = [
        (
            [(2, 5, 37), (37,)],
            lambda x, weight: cpu_layers.rms_norm(x.transpose(0, 1), weight, 0.5, 1.0),
            lambda x, weight: torch.nn.functional.rms_norm(x.transpose(0, 1), (37,), 1 + weight, 0.5),
        ),
        (
            [(1, 4, 5, 30), (1, 2, 5, 30)],
            lambda q, k: torch.cat(cpu_layers.rotary(q, k, cos, sin), 1),
            lambda q, k: torch.cat([turn(q), turn(k)], 1),
        ),
    ]
    for name, activate in ACTIVATIONS.items():
        fused = partial(cpu_layers.gated_activation, activation=name)
        cases.append(([(3, 41), (3, 41)], fused, lambda gate, up, activate=activate: activate(gate) * up))
    for (shapes, fused, formula), size in product(cases, (1, 60)):
        inputs = [(torch.randn(shapes[0]) * size).requires_grad_(), torch.randn(shapes[1], requires_grad=True)]
        actual, expected = fused(*inputs), formula(*(x.double() for x in inputs)).float()
        d_output = torch.randn_like(expected)
        results = ([result, *torch.autograd.grad(result, inputs, d_output)] for result in (actual, expected))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def check_tree_attention():
    """Against attention over the whole tree in float64, with a mask read from the sequences' paths."""
    prompt, tokens = list(range(70)), iter(range(100, 1000))
    responses = [[next(tokens) for _ in range(length)] for length in (150, 1, 37, 64)]
    tree = build_tree([*(prompt + response for response in responses), prompt[:9] + [99] * 20, [98] * 5])
    nodes = len(tree.tokens)
    cases = [(9, 3, 64, None, 0, None), (7, 7, 41, 30, 0, 0.9), (4, 1, 80, None, 70, None), (2, 2, 128, 1, 9, None)]
    for heads, key_heads, dim, window, first, scale in cases:
        visible = torch.zeros(nodes, nodes, dtype=torch.bool)
        for path in tree.paths:
            for position, node in enumerate(path):
                visible[node, path[max(0, position + 1 - (window or nodes)) : position + 1]] = True
        sizes = (heads, nodes - first), (key_heads, nodes), (key_heads, nodes)
        q, k, v = inputs = [torch.randn(1, *size, dim, requires_grad=True) for size in sizes]
        keys, values = (x.double().repeat_interleave(heads // key_heads, dim=1) for x in (k, v))
        scores = q.double() @ keys.mT * (scale or dim**-0.5)
        expected = scores.masked_fill(~visible[first:], -torch.inf).softmax(-1) @ values
        layout, d_output = CpuTreeLayout(tree, first), torch.randn_like(q)
        actual = layout.attend(None, q, k, v, AttentionOptions(scale, window))
        assert not layout._blocks, "It fell back on masks."
        torch.testing.assert_close(
            [actual, *torch.autograd.grad(actual, inputs, d_output)],
            [expected.float(), *torch.autograd.grad(expected, inputs, d_output.double())],
            atol=1e-4,
            rtol=1e-4,
        )


CHECKS = [check_linear, check_layers, check_layers_gradients, check_attention, check_tree_attention, check_sampling]
CHECKS += [check_linear_nf4]

if __name__ == "__main__":
    torch.manual_seed(0)
    for check in CHECKS:
        check()
