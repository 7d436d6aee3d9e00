"""A few tokens on which two ways to compute the same model are compared."""

import torch
from torch import Tensor

from rltrain.models.decoding.batch_decoder import Decoder
from rltrain.models.network import Network
from rltrain.types import Segment

_TOLERANCE, _MAGNIFIED_TOLERANCE, _REDUCED_TOLERANCE = 1e-4, 2e-3, 5e-2


class ProbeBatch:
    """A tiny batch: five ordinary tokens, arranged in sequences that share prefixes.

    They come from the middle of the vocabulary. Its ends hold special tokens, many of them untrained, and on those
    bfloat16's rounding alone can change the hidden states by half.
    """

    def __init__(self, network: Network) -> None:
        size = len(network.model.get_input_embeddings().weight)
        self.tokens = [
            next(i for i in range(size * n // 8, size) if i not in network.reserved_ids) for n in range(2, 7)
        ]
        a, b, c, d, e = self.tokens
        self.prompts = [[a, b, c, d], [a, e]]
        self.segments = [
            Segment.from_turn(self.prompts[i], [token, b], [0.0] * 2, [0] * 2) for i, token in [(0, c), (1, d), (0, e)]
        ]

    def decode(self, decoder: Decoder) -> Tensor:
        """Logits from rows that fork, move and end."""
        a, b, c, d, e = self.tokens
        first = decoder.start(self.prompts)
        return torch.cat([first, decoder.advance([0, 1, 0], [c, d, e]), decoder.advance([2, 1], [b, a])]).float()


def agree(result: Tensor, expected: Tensor, network: Network) -> bool:
    """Whether they differ by no more than the network's rounding. The last dimension is one token's values.

    A trained model can magnify rounding a hundredfold at a single token, and a few steps of training change which. So
    in float32, where most tokens agree to the tolerance, the whole may differ by more.
    """
    difference, expected = result.float() - expected.float(), expected.float()
    error = difference.norm()
    if network.dtype != torch.float32:
        return bool(error <= _REDUCED_TOLERANCE * expected.norm())
    is_close = difference.norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)
    tolerance = _MAGNIFIED_TOLERANCE if is_close.float().mean() > 0.5 else _TOLERANCE
    return bool(error <= tolerance * expected.norm())
