"""What the probe at load takes for rounding."""

from types import SimpleNamespace

import pytest
import torch

from rltrain.models.probe import agree


@pytest.mark.parametrize(
    ("errors", "is_rounding"),
    [
        ([6e-6, 2e-6, 1e-6, 2e-5, 6e-6, 4e-4], True),  # SmolLM2-135M-Instruct after ten steps of LoRA.
        ([4e-4] * 6, False),
        ([0, 0, 0, 4e-4, 4e-4, 4e-4], False),
        ([0, 0, 0, 0, 0, 1e-2], False),
        ([0, 0, 0, 0, 0, float("nan")], False),
    ],
)
def test_rounding_may_be_magnified_at_a_few_tokens_but_not_at_most_and_not_without_limit(errors, is_rounding):
    expected = torch.ones(6, 8)
    result = expected * (1 + torch.tensor(errors)[:, None])
    assert agree(result, expected, SimpleNamespace(dtype=torch.float32)) == is_rounding
