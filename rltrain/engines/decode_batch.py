"""Decodes one batch of requests to the end, a token at a time."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rltrain.errors import RunStoppedError
from rltrain.models.decoding import Decoder
from rltrain.models.head import chunked_logprobs
from rltrain.models.network import Network
from rltrain.models.softmax import log_distribution
from rltrain.types import Experts, Images, Request, Segment, StopReason


@dataclass(eq=False)
class SequenceState:
    """A request and what has been sampled for it so far."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    stop_reason: StopReason | None = None
    aborted: bool = False

    def __post_init__(self) -> None:
        # A stream of its own makes a request's draws independent of what it is batched with.
        self.random = random.Random(self.request.seed)
        self.response = self.request.token_ids[len(self.request.token_ids) - self.request.begun :]

    @property
    def context(self) -> list[int]:
        return self.request.token_ids + self.token_ids

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_new_tokens - len(self.token_ids)


class DecodeBatch:
    """Sequences that are decoded together, since their sampling differs only in its limit.

    Those with the same tokens and images share a row of the decoder.
    """

    def __init__(
        self, sequences: Sequence[SequenceState], network: Network, decoder: Decoder, decode: Callable[[list[int]], str]
    ) -> None:
        self._network = network
        self._decoder, self._decode, self._sampling = decoder, decode, sequences[0].request.sampling
        by_prompt: dict[tuple[tuple[int, ...], Images], list[SequenceState]] = {}
        for sequence in sequences:
            by_prompt.setdefault((tuple(sequence.context), sequence.request.images), []).append(sequence)
        self.rows = list(by_prompt.values())
        self._most_tokens = max(sequence.tokens_left for sequence in sequences)
        self._parents: list[int] | None = None

    @property
    def sequences(self) -> list[SequenceState]:
        """Those that go on."""
        return [sequence for row in self.rows for sequence in row if not sequence.aborted]

    @torch.no_grad()
    def step(self) -> list[SequenceState]:
        """Samples one more token for every sequence, and returns those that it finished."""
        logits = self._score() if self._sampling.score_prompt and self._parents is None else None
        if logits is None:
            logits = self._read_and_record() if self._sampling.record_experts else self._read()
        finished = []
        branches: dict[tuple[int, int], list[SequenceState]] = {}
        for parent, (row, tokens, logprobs) in enumerate(zip(self.rows, *self._sample(logits), strict=True)):
            for sequence, token, logprob in zip(row, tokens, logprobs, strict=False):
                sequence.token_ids.append(token)
                sequence.logprobs.append(logprob)
                sequence.response.append(token)
                sequence.stop_reason = sequence.request.sampling.stop_reason(sequence.response, self._decode)
                if sequence.stop_reason:
                    finished.append(sequence)
                elif not sequence.aborted:
                    branches.setdefault((parent, token), []).append(sequence)
        order = _keep_in_place(list(branches))
        self.rows, self._parents = [branches[key] for key in order], [parent for parent, _ in order]
        return finished

    def _score(self) -> Tensor | None:
        """Returns the next token's logits, if they spare the decoder from reading the prompts again."""
        scores, logits = _score_prompts(self._network, [row[0].request for row in self.rows])
        for row, own in zip(self.rows, scores, strict=True):
            for sequence in row:
                sequence.prompt_logprobs = [0.0, *own.tolist()]
        return None if self._sampling.record_experts or self._most_tokens > 1 else logits

    def _read(self) -> Tensor:
        if self._parents is None:
            prompts = [row[0].context for row in self.rows]
            images = [row[0].request.images for row in self.rows]
            return self._decoder.start(prompts, sum(map(len, self.rows)), self._most_tokens, images)
        return self._decoder.advance(self._parents, [row[0].token_ids[-1] for row in self.rows])

    def _read_and_record(self) -> Tensor:
        assert self._network.routers
        with self._network.routers.recording() as chosen:
            logits = self._read()
        experts = chosen()
        for row, places in zip(self.rows, self._decoder.places(), strict=True):
            own = experts[places if self._parents is None else places[-1:]]
            for sequence in row:
                sequence.experts.append(own[-1:] if sequence.experts else own[sequence.request.recorded :])
        return logits

    def _sample(self, logits: Tensor) -> tuple[list[list[int]], list[list[float]]]:
        """Tokens and log-probs as [rows, the most sequences in a row]."""
        temperature, width = self._sampling.temperature, max(map(len, self.rows))
        distribution = log_distribution(logits, temperature or 1.0)
        if distribution[:, 0].isnan().any():
            raise RunStoppedError("The model's logits are not finite. Its weights are damaged or have diverged.")
        if temperature == 0:
            tokens = distribution.argmax(-1, keepdim=True).expand(-1, width)
        else:
            # In fp32, a running total near 1 would round the rarest tokens' shares away.
            cumulative = distribution.exp().cumsum(-1, dtype=torch.float64)
            draws = [[sequence.random.random() for sequence in row] + [0.0] * (width - len(row)) for row in self.rows]
            points = cumulative.new_tensor(draws) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[1] - 1)
        return tokens.tolist(), distribution.gather(1, tokens).tolist()


def _keep_in_place(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Orders (parent row, token) pairs so that as many as possible keep their parent's row and need no copy."""
    staying = {branch[0]: branch for branch in branches}
    moving = (branch for branch in branches if branch[0] >= len(branches) or staying[branch[0]] != branch)
    return [staying[row] if row in staying else next(moving) for row in range(len(branches))]


def _score_prompts(network: Network, requests: Sequence[Request]) -> tuple[list[Tensor], Tensor | None]:
    """What a teacher is asked for: the log-probs of each prompt's own tokens, from its second on.

    Where the head can be applied apart, also the next token's logits.
    """
    segments = [_as_response(request, network.reserved_ids) for request in requests]
    if not (network.packed or network.vision_encoder):  # All logits are made at once, so one prompt at a time.
        return [network.logprobs([segment], 1.0)[0][:-1] for segment in segments], None
    hidden, head = network.hidden(segments), network.head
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
