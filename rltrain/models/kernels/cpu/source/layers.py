"""The small operators between a layer's products. For each, a task is a row."""

import math

from rltrain.models.kernels.cpu.source.vectors import (
    LANES,
    Floats,
    at,
    copy,
    exp,
    fma,
    load,
    splat,
    sqrt,
    store,
    total,
)

# The tanh form of GELU is x * sigmoid(x * (a + b x^2)).
_GELU_A = 2 * math.sqrt(2 / math.pi)
_GELU_B = 0.044715 * _GELU_A


def rms_norm(
    begin: int, end: int, x: Floats, weight: Floats, output: Floats, width: int, eps: float, offset: float
) -> None:
    for row in range(begin, end):
        own, squares = at(x, row * width), splat(0)
        for index in range(0, width, LANES):
            value = load(own, index, width)
            squares = fma(value, value, squares)
        factor = splat(1) / sqrt(splat(total(squares) / width + eps))
        for index in range(0, width, LANES):
            gain = load(weight, index, width) + splat(offset)
            store(at(output, row * width), index, width, load(own, index, width) * factor * gain)


def rms_norm_backward(
    begin: int, end: int, x: Floats, weight: Floats, d_output: Floats, d_x: Floats, d_weight: Floats,
    width: int, eps: float, offset: float,
) -> None:  # fmt: skip
    """`d_weight` gets each row's term of the weight's gradient."""
    for row in range(begin, end):
        own, given, squares, products = at(x, row * width), at(d_output, row * width), splat(0), splat(0)
        for index in range(0, width, LANES):
            value, gain = load(own, index, width), load(weight, index, width) + splat(offset)
            squares, products = fma(value, value, squares), fma(load(given, index, width) * gain, value, products)
        factor = splat(1) / sqrt(splat(total(squares) / width + eps))
        along = splat(total(products) / width) * factor
        for index in range(0, width, LANES):
            normed, gradient = load(own, index, width) * factor, load(given, index, width)
            gain = load(weight, index, width) + splat(offset)
            store(at(d_x, row * width), index, width, (gradient * gain - normed * along) * factor)
            store(at(d_weight, row * width), index, width, gradient * normed)


def gated_activation(begin: int, end: int, gate: Floats, up: Floats, output: Floats, width: int, is_gelu: int) -> None:
    """output = activation(gate) * up, with SiLU or the tanh form of GELU."""
    for row in range(begin, end):
        start = row * width
        for index in range(0, width, LANES):
            x = load(at(gate, start), index, width)
            logit = x * fma(x * x, splat(_GELU_B), splat(_GELU_A)) if is_gelu else x
            activated = x / (splat(1) + exp(splat(0) - logit))
            store(at(output, start), index, width, activated * load(at(up, start), index, width))


def gated_activation_backward(
    begin: int, end: int, gate: Floats, up: Floats, d_output: Floats, d_gate: Floats, d_up: Floats,
    width: int, is_gelu: int,
) -> None:  # fmt: skip
    for row in range(begin, end):
        start = row * width
        for index in range(0, width, LANES):
            x, gradient = load(at(gate, start), index, width), load(at(d_output, start), index, width)
            logit = x * fma(x * x, splat(_GELU_B), splat(_GELU_A)) if is_gelu else x
            logit_slope = fma(x * x, splat(3 * _GELU_B), splat(_GELU_A)) if is_gelu else splat(1)
            sigmoid = splat(1) / (splat(1) + exp(splat(0) - logit))
            slope = fma(x * sigmoid, (splat(1) - sigmoid) * logit_slope, sigmoid)
            store(at(d_gate, start), index, width, gradient * slope * load(at(up, start), index, width))
            store(at(d_up, start), index, width, gradient * x * sigmoid)


def rotary(
    begin: int, end: int, x: Floats, x_token: int, x_head: int, cos: Floats, sin: Floats, output: Floats,
    heads: int, dim: int, turned: int,
) -> None:  # fmt: skip
    """Turns the first `turned` values of each head, with value i paired to i + turned / 2. Its output is by token."""
    half = turned // 2
    for token in range(begin, end):
        own_cos, own_sin = at(cos, token * turned), at(sin, token * turned)
        for head in range(heads):
            own, result = at(x, token * x_token + head * x_head), at(output, (token * heads + head) * dim)
            for i in range(0, half, LANES):
                first, second = load(own, i, half), load(at(own, half), i, half)
                store(result, i, half, first * load(own_cos, i, half) - second * load(own_sin, i, half))
                second = second * load(at(own_cos, half), i, half) + first * load(at(own_sin, half), i, half)
                store(at(result, half), i, half, second)
            copy(at(own, turned), at(result, turned), dim - turned)
