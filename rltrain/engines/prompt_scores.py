"""The log-probs of a prompt's own tokens, which is what a teacher is asked for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rltrain.models.head import chunked_logprobs
from rltrain.models.network import Network
from rltrain.types import Request, Segment


def score_prompts(network: Network, requests: Sequence[Request]) -> tuple[list[Tensor], Tensor | None]:
    """From each prompt's second token on. Where the head can be applied apart, also the next token's logits."""
    segments = [_as_response(request, network.reserved_ids) for request in requests]
    if not (network.packed or network.vision_encoder):  # All logits are made at once, so one prompt at a time.
        return [network.logprobs([segment], 1.0)[0][:-1] for segment in segments], None
    hidden, head = network.hidden(segments), network.model.get_output_embeddings()
    targets = network.tensor([token for request in requests for token in [*request.token_ids[1:], 0]])
    rows = torch.arange(len(targets), device=network.device)
    scores, _ = chunked_logprobs(head, hidden, rows, targets, 1.0, False, network.fp32_head)
    lengths = [len(request.token_ids) for request in requests]
    return [own[:-1] for own in scores.split(lengths)], head(hidden[network.tensor(lengths).cumsum(0) - 1])


def _as_response(request: Request, reserved: frozenset[int]) -> Segment:
    """With one more token, so that the model reads the whole prompt."""
    ids = request.token_ids
    if ids[-1] in reserved:  # A response ends where the policy samples a placeholder. It is scored, but cannot be read.
        ids = [*ids[:-1], 0]
    return Segment.from_turn(ids[:1], [*ids[1:], 0], [0.0] * len(ids), [0] * len(ids), images=request.images)
