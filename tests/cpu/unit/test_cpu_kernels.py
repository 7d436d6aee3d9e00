"""The CPU's kernels: their results, and how they are compiled, kept and run."""

import pytest
import torch
from cpu_kernel_checks import CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_a_kernel_computes_its_formula(check):
    torch.manual_seed(0)
    check()
