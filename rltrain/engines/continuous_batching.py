"""Continuous batching, for a model with packed attention: a row that ends makes room for one that waits."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rltrain.engines.capacity import Capacity
from rltrain.engines.sequence import Detokenize, NextTokens, Row, SequenceState, branches, into_rows
from rltrain.models.decoding.cuda_graphs import StepGraphs
from rltrain.models.decoding.paged_attention import PagedKernels
from rltrain.models.decoding.paged_decoder import PREFILL_TOKENS, PagedDecoder, Prompt
from rltrain.models.decoding.prefix_cache import Match, PrefixCache
from rltrain.models.network import Network
from rltrain.models.tree import Ints

# A row is admitted if every sequence then has room for this many more tokens. Most end far below their limit.
_HEADROOM = 256
# A prefill holds up the running rows for a step on a CPU, and for several on a GPU. So waiting rows gather meanwhile.
_STEPS_BETWEEN_PREFILLS = {"cpu": 4, "cuda": 16}
# How many tokens a saved recurrent state must spare from being read again.
_WORTH_A_CHECKPOINT = 32


class ContinuousScheduler:
    """Each step either reads the contexts of rows that were waiting, or adds a token to every running row.

    What has been read stays in the prefix cache while there is room. When the running rows outgrow the cache, the
    newest go back to wait, and keep their tokens. No choice depends on the clock or on free memory.

    With `graphs`, a step is launched before the host has read the tokens that it is given, so the GPU never idles.
    """

    def __init__(
        self,
        network: Network,
        capacity: Capacity,
        detokenize: Detokenize,
        kernels: PagedKernels | None = None,
        graphs: StepGraphs | None = None,
    ) -> None:
        self._network, self._capacity, self._detokenize = network, capacity, detokenize
        self._decoder = PagedDecoder(network, capacity.tokens, capacity.rows, kernels, graphs)
        self._cache, self._prefixes = self._decoder.cache, PrefixCache(self._decoder.cache)
        self._running: dict[int, Row] = {}
        """By row of the cache, oldest first. Each has sampled a token that only a `_launched` step has read."""
        self._continuing: deque[Row] = deque()
        """Waiting rows that are mostly in the cache. They go first, before that is evicted."""
        self._fresh: deque[Row] = deque()
        self._steps_to_prefill = 0
        self._overlaps = graphs is not None
        self._launched: tuple[list[int], Tensor] | None = None
        """The rows and logits of a step that was launched early. Some of those rows may have ended since."""

    @property
    def sequences(self) -> list[SequenceState]:
        return [sequence for row in (*self._running.values(), *self._continuing, *self._fresh) for sequence in row]

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._continuing or self._fresh)

    def add(self, sequences: Sequence[SequenceState]) -> None:
        for row in into_rows(sequences):
            continues = 2 * len(self._prefixes.match(self._keys(row[0])).slots) > row[0].length
            (self._continuing if continues else self._fresh).append(row)
        if self._network.device.type == "cuda":  # A tensor that moves there costs every graph that was captured.
            lengths = [sequence.length + sequence.tokens_left for sequence in self.sequences]
            self._cache.reserve(sum(lengths), len(lengths) * (2 if self._cache.states else 1), max(lengths))

    @torch.no_grad()
    def step(self) -> list[SequenceState]:
        if not self._launched and (not self._running or self._steps_to_prefill <= 0):
            if admitted := self._admit():
                return self._sample([prompt.row for prompt in admitted], self._decoder.prefill(admitted))
            if not self._running:
                return []
        self._steps_to_prefill -= 1
        indices, logits = self._launched or self._launch()
        return self._sample(indices, logits, self._can_launch_early())

    def close(self) -> None:
        self._cache.release()

    def _launch(self, tokens: Tensor | None = None) -> tuple[list[int], Tensor]:
        """A step of decoding for all running rows. By default, it reads the last token that each has."""
        self._make_room()
        indices = list(self._running)
        if tokens is not None:
            return indices, self._decoder.decode(indices, tokens)
        return indices, self._decoder.decode(indices, [row[0].token_ids[-1] for row in self._running.values()])

    def _can_launch_early(self) -> bool:
        """Whether the next step is for the same rows, unless one stops. The step is then only wasted on that row."""
        if not self._overlaps or ((self._continuing or self._fresh) and self._steps_to_prefill <= 0):
            return False
        has_room = len(self._running) <= self._cache.limit - self._cache.held
        return has_room and all(row[0].tokens_left > 1 for row in self._running.values())

    def _admit(self) -> list[Prompt]:
        """Opens rows for as many as fit, or for about as many tokens as one forward pass reads."""
        if not (self._continuing or self._fresh):
            return []
        running = [sequence for row in self._running.values() for sequence in row]
        places, reserved = self._capacity.sequences - len(running), _headroom(running)
        admitted, device = list[Prompt](), self._network.device.type
        branch_points: list[tuple[Prompt, Ints]] = []
        budget = PREFILL_TOKENS[device]
        while budget > 0 and (queue := self._continuing or self._fresh):
            if not (waiting := [sequence for sequence in queue[0] if sequence.goes_on]):
                queue.popleft()
                continue
            row, rest = waiting[: self._capacity.sequences], waiting[self._capacity.sequences :]
            places, reserved = places - len(row), reserved + _headroom(row)
            if places < 0:
                break
            keys = self._keys(row[0])
            match = self._prefixes.match(keys[:-1])  # The last token is always read, for its logits.
            needed = self._cache.count_unheld(match.slots) + len(keys) - len(match.slots) + reserved
            if self._running and self._cache.held + needed > self._cache.limit:  # One that is alone always gets in.
                break
            queue.popleft()
            queue.extendleft([rest] if rest else [])
            admitted.append(prompt := self._open(row, keys, match))
            if match.known - prompt.cached >= _WORTH_A_CHECKPOINT:
                branch_points.append((prompt, keys[: match.known]))
            budget -= len(prompt.tokens) - prompt.cached
        if budget > 0:
            self._steps_to_prefill = _STEPS_BETWEEN_PREFILLS[device]
        self._add_checkpoints(branch_points)
        return admitted

    def _open(self, row: Row, keys: Ints, match: Match) -> Prompt:
        cache, prefix, new = self._cache, match.slots, len(keys) - len(match.slots)
        self._prefixes.free_a_row(sparing=match.state)
        index = cache.open(prefix, match.state)
        self._prefixes.make_room(new)
        cache.extend(index, new)
        # Before it is read, so that the rows admitted with it share what they have in common.
        self._prefixes.insert(keys, cache.slots(index))
        self._running[index] = row
        for sequence in row:
            if not sequence.token_ids:
                sequence.cached = len(prefix)
        return Prompt(index, np.array(row[0].context, np.int32), len(prefix), row[0].request.images)

    def _add_checkpoints(self, branch_points: list[tuple[Prompt, Ints]]) -> None:
        """Saves the recurrent state where a prompt leaves what was read before, since later ones will get that far.

        A chat template that rewrites the last response would otherwise have every turn read from the start.
        """
        rows = self._prefixes.plan_checkpoints([keys for _, keys in branch_points])
        for (prompt, keys), row in zip(branch_points, rows, strict=True):
            if row is not None:
                prompt.checkpoints[len(keys)] = row

    def _make_room(self) -> None:
        """For one more token in each running row. The oldest is never preempted, so some row always gets on."""
        while len(self._running) > max(1, self._cache.limit - self._cache.held):
            index, row = self._running.popitem()
            self._remember(index, row[0])
            self._decoder.close(index)
            self._continuing.appendleft(row)
        self._prefixes.make_room(len(self._running))

    def _sample(self, indices: list[int], logits: Tensor, launch_early: bool = False) -> list[SequenceState]:
        rows = [self._running.get(index, []) for index in indices]
        if self._network.routers:
            self._record_experts(indices)
        tokens = NextTokens(rows, logits)
        launched = self._launch(tokens.on_device) if launch_early else None
        finished = tokens.append(self._detokenize)
        for index, row in zip(indices, rows, strict=True):
            if len(row) > 1 or (row and not row[0].goes_on):
                self._branch(index, row)
        self._launched = launched if self._running else None
        return finished

    def _record_experts(self, indices: list[int]) -> None:
        for index in indices:
            for sequence in self._running[index]:
                if sequence.request.sampling.record_experts:
                    sequence.experts.append(self._decoder.experts(index, sequence.first_unrecorded))

    def _branch(self, index: int, row: Row) -> None:
        """Leaves a row for each token with which its sequences go on."""
        if not all(sequence.goes_on for sequence in row):
            self._remember(index, row[0])
        # A step that is launched early cannot wait to see which sequences drew the same token.
        if children := [[sequence] for sequence in row if sequence.goes_on] if self._overlaps else branches(row):
            self._running[index] = children[0]
            for child in children[1:]:
                self._prefixes.free_a_row()
                self._running[self._decoder.fork(index)] = child
        else:
            del self._running[index]
            self._decoder.close(index)

    def _remember(self, index: int, sequence: SequenceState) -> None:
        slots = self._cache.slots(index)
        # An early step also reads the token that ended a response. No context goes on from an image's placeholder.
        if len(slots) < sequence.length or sequence.token_ids[-1] not in self._network.reserved_ids:
            self._prefixes.insert(self._keys(sequence, len(slots)), slots, index)

    def _keys(self, sequence: SequenceState, length: int | None = None) -> Ints:
        tokens = sequence.context[:length]
        [keys] = self._network.keys([tokens], [sequence.request.images]) or [tokens]
        return np.asarray(keys, np.int64)


def _headroom(sequences: Sequence[SequenceState]) -> int:
    return sum(min(sequence.tokens_left, _HEADROOM) for sequence in sequences)
