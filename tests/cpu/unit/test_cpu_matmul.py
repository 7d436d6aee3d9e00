"""oneDNN's products against PyTorch's in float64. They are forced on, so that any processor tests them."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from rltrain.models.cpu import matmul as cpu_matmul
from rltrain.models.cpu.matmul import add_matmul_, matmul, use_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch lacks oneDNN.")

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "a slice": lambda rows, columns: torch.randn(rows + 3, columns + 5)[2:-1, 3:-2],
    "one row repeated": lambda rows, columns: torch.randn(columns).expand(rows, -1),
}


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_product_is_right_however_its_factors_lie_in_memory(left, right):
    a, b = LAYOUTS[left](37, 200), LAYOUTS[right](200, 333)
    assert_close(matmul(a, b), a.double() @ b.double())


def test_a_product_is_added_in_blocks_of_which_the_last_may_be_short():
    a, b, total = torch.randn(40, 4099).T, torch.randn(40, 512), torch.randn(4099, 512)
    expected = total.double() + a.double() @ b.double()
    add_matmul_(total, a, b)
    assert_close(total, expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_keeps_its_output_and_gradients_and_leaves_mkl_out(frozen):
    layer, x, d_output = nn.Linear(200, 333), torch.randn(2, 19, 200, requires_grad=True), torch.randn(2, 19, 333)
    layer.weight.requires_grad_(not frozen)
    inputs = [x, layer.bias] if frozen else [x, layer.bias, layer.weight]
    expected = x.double() @ layer.weight.double().T + layer.bias.double()
    use_onednn(layer)
    with torch.profiler.profile() as profile:
        output = layer(x)
        gradients = torch.autograd.grad(output, inputs, d_output)
    assert_close(output, expected)
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, inputs, d_output.double()), strict=True):
        assert_close(actual, wanted.double())
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}


def test_shapes_that_never_repeat_do_not_fill_the_memory():
    code = """
import psutil, torch
from rltrain.models.cpu import matmul as cpu_matmul
cpu_matmul.onednn_is_faster = lambda: True
x, weight, sizes = torch.randn(600, 576), torch.randn(192, 576), []
for rows in range(600, 200, -1):
    cpu_matmul.matmul(x[:rows], weight.T)
    sizes.append(psutil.Process().memory_info().rss)
print((sizes[-1] - sizes[50]) // 2**20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 40


@torch.no_grad()
def test_a_wide_layer_in_blocks_gives_the_whole_product(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "onednn_is_faster", lambda: False)
    x, weight, bias = torch.randn(2, 9, 24), torch.randn(2**14 + 5, 24), torch.randn(2**14 + 5)
    expected = x.double() @ weight.double().T + bias
    assert_close(cpu_matmul.linear(x, weight, bias), expected)
