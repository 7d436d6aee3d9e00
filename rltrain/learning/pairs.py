"""Preference pairs as a backend takes them, and their loss.

A backend is given each pair as one trajectory: the chosen response's segments, and then the rejected one's. No plan
splits a trajectory, so both responses meet in one micro-batch, where the prefix tree computes their prompt once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rltrain.algorithms import preferences
from rltrain.backends.protocol import Outputs, Scorer
from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.errors import InputError
from rltrain.learning.given import ModelLimits, as_given, check_trajectories
from rltrain.models.upload import upload
from rltrain.types import Trajectory, is_list_like

Pair = Sequence[Trajectory]
"""The chosen response, and then the rejected one."""
PairLogprobs = NDArray[np.float64]
"""[pairs, 2]: the log-prob of each whole response. The loss reads a small difference of these, which fp32 blurs."""
_TIE = 1e-4
"""Log-ratios that are nearer than this differ by rounding, which would else decide the accuracy before training."""


def joined(pairs: Sequence[Pair]) -> list[Trajectory]:
    """Whatever sampled a response, the policy and the reference score it as given."""
    return [
        as_given(Trajectory([*chosen.segments, *rejected.segments], None, chosen.stop_reason, group, chosen.row))
        for group, (chosen, rejected) in enumerate(pairs)
    ]


def token_counts(pairs: Sequence[Pair]) -> NDArray[np.int64]:
    """[pairs, 2]: the length of each response."""
    return np.array([[response.sampled_count for response in pair] for pair in pairs], np.int64).reshape(-1, 2)


def score_pairs(scorer: Scorer, pairs: Sequence[Pair]) -> PairLogprobs:
    if not pairs:
        return np.zeros((0, 2))
    return pair_sums(scorer.score(joined(pairs)), torch.from_numpy(token_counts(pairs))).numpy()


def pair_sums(scores: Tensor, counts: Tensor) -> Tensor:
    """From the joined trajectories' scores, which are 0 past each one's end, to [pairs, 2]."""
    is_chosen, scores = torch.arange(scores.shape[1], device=scores.device) < counts[:, :1], scores.double()
    return torch.stack([scores.where(is_chosen, 0).sum(1), scores.where(~is_chosen, 0).sum(1)], dim=1)


@dataclass(frozen=True)
class PairLoss:
    """The objective of preference training: the mean over pairs of DPO's or IPO's loss, and of the SFT term."""

    config: AlgorithmConfig
    counts: NDArray[np.int64]
    reference: PairLogprobs
    pairs: int
    chosen_tokens: int
    """These two are the whole mini-batch's."""
    needs_entropy: bool = False

    @classmethod
    def of(cls, config: AlgorithmConfig, counts: NDArray[np.int64], reference: PairLogprobs) -> Self:
        """`counts` are the mini-batch's `token_counts`."""
        return cls(config, counts, reference, len(counts), int(counts[:, 0].sum()))

    def check_adds_up(self) -> None:
        """Calls are weighted by their pairs, which would give a term that is a mean over tokens the wrong weight."""
        if self.config.sft_coef and self.config.aggregation == "token_mean":
            raise InputError(
                "forward_backward_pairs: the SFT term is a mean over a step's tokens, so give all its pairs in one "
                "call, which takes no more memory. Or set algorithm.aggregation=sequence_mean."
            )

    def take(self, rows: list[int]) -> Self:
        return replace(self, counts=self.counts[rows], reference=self.reference[rows])

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        counts = upload(self.counts, outputs.scores.device)
        loss, metrics = self._of_sums(pair_sums(outputs.scores, counts), counts)
        return loss.float(), metrics

    def metrics(self, logprobs: PairLogprobs) -> dict[str, float]:
        """For a policy with these log-probs."""
        _, metrics = self._of_sums(torch.from_numpy(logprobs), torch.from_numpy(self.counts))
        return {name: value.item() for name, value in metrics.items()}

    def _of_sums(self, logprobs: Tensor, counts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        config, beta = self.config, self.config.beta
        chosen, rejected = (logprobs - upload(self.reference, logprobs.device)).unbind(1)
        chosen_tokens, rejected_tokens = counts.unbind(1)
        if config.loss == "ipo":
            losses = preferences.ipo(chosen, rejected, chosen_tokens, rejected_tokens, beta)
        else:
            losses = preferences.dpo(chosen, rejected, beta)
        per_pair = {
            "loss/dpo": losses,
            "dpo/accuracy": (chosen - rejected > _TIE).double(),
            "dpo/margin": beta * (chosen - rejected),
            "dpo/chosen_reward": beta * chosen,
            "dpo/rejected_reward": beta * rejected,
        }
        if config.sft_coef:
            tokens = self.chosen_tokens / self.pairs if config.aggregation == "token_mean" else chosen_tokens
            per_pair["loss/sft"] = preferences.sft_term(logprobs[:, 0], tokens)
            losses = losses + config.sft_coef * per_pair["loss/sft"]
        return losses.sum() / self.pairs, {name: values.sum() / self.pairs for name, values in per_pair.items()}


def check_pairs(given: Any, limits: ModelLimits) -> list[Pair]:
    """Those of a user's own loop."""
    if not is_list_like(given):
        raise InputError(f"pairs should be a list, not a {type(given).__name__}.")
    pairs = list(given)
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            found = f"has {len(pair)}" if isinstance(pair, tuple | list) else f"is a {type(pair).__name__}"
            hint = " session.tokenize_pairs makes pairs of rows." * isinstance(pair, dict)
            raise InputError(f"pairs[{index}] should be two trajectories, (chosen, rejected), but {found}.{hint}")
        check_trajectories(pair, limits, name=f"pairs[{index}]")
    return pairs


def check_reference(given: Any, pairs: int) -> PairLogprobs:
    try:
        reference = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        reference = np.zeros(())
    if reference.shape != (pairs, 2) and (pairs or reference.size):
        raise InputError(
            f"reference_logprobs should have two numbers for each of the {pairs} pairs, as pair_logprobs returns them."
        )
    if not np.isfinite(reference).all():
        raise InputError(f"reference_logprobs[{np.isfinite(reference).all(1).argmin()}] is not finite.")
    return reference
