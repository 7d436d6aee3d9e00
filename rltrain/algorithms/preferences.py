"""The losses of preference training. Each takes one number for each pair, and returns one loss for each pair.

`chosen` and `rejected` are log-ratios, log(p(y | x) / p_ref(y | x)), of a whole response y to the prompt x.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def dpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """DPO (arXiv:2305.18290): -log sigmoid(beta (chosen - rejected))."""
    return (beta * (rejected - chosen)).logaddexp(chosen.new_zeros(()))


def ipo(chosen: Tensor, rejected: Tensor, chosen_tokens: Tensor, rejected_tokens: Tensor, beta: float) -> Tensor:
    """IPO (arXiv:2310.12036): (chosen / chosen_tokens - rejected / rejected_tokens - 1 / (2 beta))^2.

    `beta` is the paper's tau. The log-ratios are per token, as in TRL, so that one `beta` suits all lengths.
    """
    return (chosen / chosen_tokens - rejected / rejected_tokens - 1 / (2 * beta)).square()


def sft_term(chosen_logprobs: Tensor, tokens: Tensor | float) -> Tensor:
    """RPO's addition to DPO (arXiv:2404.19733): -log p(chosen | x) / tokens.

    In the paper, `tokens` is each response's own length. With their mean length instead, the mean over the pairs is
    the mean over all chosen tokens.
    """
    return -chosen_logprobs / tokens
