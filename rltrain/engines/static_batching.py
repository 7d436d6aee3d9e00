"""Static batching, for a model that decodes with its own cache, which no row can join."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rltrain.engines.capacity import Capacity
from rltrain.engines.sequence import Detokenize, NextTokens, Row, SequenceState, branches, into_rows
from rltrain.models.decoding.batch_decoder import BatchDecoder
from rltrain.models.network import Network

PROMPT_TOKENS = 2**15
"""A batch reads its prompts in one forward pass, whose activations dwarf their cache."""
# About how many tokens a device reads in the time that even the smallest step of decoding takes.
_TOKENS_PER_STEP = {"cpu": 16, "cuda": 256}


class StaticScheduler:
    """Decodes one batch after another, each with room for all its responses at their longest.

    Sequences that arrive during a batch wait, until their wait has cost as much as reading its unfinished responses
    again. Those then go on in the next batch, beside the newcomers.
    """

    def __init__(
        self, network: Network, decoder: Callable[[Network], BatchDecoder], capacity: Capacity, detokenize: Detokenize
    ) -> None:
        self._network, self._new_decoder, self._capacity, self._detokenize = network, decoder, capacity, detokenize
        self._decoder = decoder(network)
        self._waiting: deque[Row] = deque()
        self._rows: list[Row] = []
        self._parents: list[int] = []
        self._waited: int | None = None
        """In tokens that could have been read, since the first arrival during this batch."""

    @property
    def sequences(self) -> list[SequenceState]:
        return [sequence for row in (*self._rows, *self._waiting) for sequence in row]

    @property
    def is_idle(self) -> bool:
        return not (self._rows or self._waiting)

    def add(self, sequences: Sequence[SequenceState]) -> None:
        self._waiting += into_rows(sequences)
        self._waited = self._waited or 0

    @torch.no_grad()
    def step(self) -> list[SequenceState]:
        if self._waited is not None:
            if self._waited > sum(row[0].length for row in self._rows):
                self._waiting.extendleft(reversed(self._rows))
                self._rows = []
            self._waited += _TOKENS_PER_STEP[self._network.device.type]
        if starts := not self._rows:
            self._decoder, self._rows, self._waited = self._new_decoder(self._network), self._next_batch(), None
        if not self._rows:
            return []
        records = any(sequence.request.sampling.record_experts for row in self._rows for sequence in row)
        logits = self._read_and_record(starts) if records else self._read(starts)
        finished = NextTokens(self._rows, logits).append(self._detokenize)
        children = [(parent, branch) for parent, row in enumerate(self._rows) for branch in branches(row)]
        self._parents, self._rows = [parent for parent, _ in children], [branch for _, branch in children]
        if not self._rows:
            self.close()
        return finished

    def close(self) -> None:
        self._decoder = self._new_decoder(self._network)

    def _next_batch(self) -> list[Row]:
        """Whole rows. Only one too large for any batch is divided."""
        rows: list[Row] = []
        sequences = prompt_tokens = width = new_tokens = 0
        while self._waiting:
            if not (row := [sequence for sequence in self._waiting.popleft() if sequence.goes_on]):
                continue
            sequences, prompt_tokens = sequences + len(row), prompt_tokens + row[0].length
            width, new_tokens = max(width, row[0].length), max(new_tokens, *(s.tokens_left for s in row))
            room = max(1, min(self._capacity.sequences, self._capacity.tokens // (width + new_tokens)))
            if rows and (sequences > room or prompt_tokens > PROMPT_TOKENS):
                self._waiting.appendleft(row)
                break
            rows.append(row[:room])
            if row[room:]:
                self._waiting.appendleft(row[room:])
                break
        return rows

    def _read(self, starts: bool) -> Tensor:
        leaders = [row[0] for row in self._rows]
        if starts:
            return self._decoder.start([s.context for s in leaders], [s.request.images for s in leaders])
        return self._decoder.advance(self._parents, [s.token_ids[-1] for s in leaders])

    def _read_and_record(self, starts: bool) -> Tensor:
        assert self._network.routers
        with self._network.routers.recording() as chosen:
            logits = self._read(starts)
        experts = chosen()
        for row, places in zip(self._rows, self._decoder.places(), strict=True):
            for sequence in row:
                if sequence.request.sampling.record_experts:
                    sequence.experts.append(experts[places[sequence.first_unrecorded - sequence.length :]])
        return logits
