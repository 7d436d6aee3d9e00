"""What a teacher is asked for: the log-probs of a prompt's own tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rltrain.engines.sequence import Detokenize, NextTokens, Row, SequenceState, into_rows
from rltrain.models.head import chunked_logprobs
from rltrain.models.network import Network
from rltrain.types import Request, Segment

SCORED_TOKENS = 2**15
"""The most tokens in one forward pass, but for a single longer prompt."""


def scoring_batches(sequences: Sequence[SequenceState], max_rows: int) -> Iterator[list[Row]]:
    batch, tokens = list[Row](), 0
    for row in into_rows(sequences):
        if batch and (tokens + row[0].length > SCORED_TOKENS or len(batch) == max_rows):
            yield batch
            batch, tokens = [], 0
        batch.append(row)
        tokens += row[0].length
    if batch:
        yield batch


@torch.no_grad()
def score_prompts(network: Network, rows: Sequence[Row], detokenize: Detokenize) -> list[SequenceState]:
    """Returns the sequences that are finished: where one token is all they want, the same pass gives it."""
    scores, logits = _scores(network, [row[0].request for row in rows])
    for row, own in zip(rows, scores, strict=True):
        for sequence in row:
            sequence.prompt_logprobs = [0.0, *own.tolist()]
    brief = [[s for s in row if s.tokens_left == 1 and not s.request.sampling.record_experts] for row in rows]
    return NextTokens(brief, logits).append(detokenize) if logits is not None and any(brief) else []


def _scores(network: Network, requests: Sequence[Request]) -> tuple[list[Tensor], Tensor | None]:
    """The log-probs of each prompt's own tokens, from its second on.

    Where the head can be applied apart, also the next token's logits.
    """
    segments = [_as_response(request, network.reserved_ids) for request in requests]
    if not network.chunked_head:  # All logits are made at once, so one prompt at a time.
        return [network.logprobs([segment], 1.0)[0][:-1] for segment in segments], None
    hidden, head = network.head_input(segments), network.head
    targets = network.tensor([token for request in requests for token in [*request.token_ids[1:], 0]])
    rows = torch.arange(len(targets), device=network.device)
    scores, _ = chunked_logprobs(head, hidden, rows, targets, 1.0, False, network.fp32_head)
    lengths = [len(request.token_ids) for request in requests]
    return [own[:-1] for own in scores.split(lengths)], network.logits(hidden[network.tensor(lengths).cumsum(0) - 1])


def _as_response(request: Request, reserved: frozenset[int]) -> Segment:
    """With one more token, so that the model reads the whole prompt."""
    ids = request.token_ids
    if ids[-1] in reserved:  # A response ends where the policy samples a placeholder. It is scored, but cannot be read.
        ids = [*ids[:-1], 0]
    return Segment.from_turn(ids[:1], [*ids[1:], 0], [0.0] * len(ids), [0] * len(ids), images=request.images)
