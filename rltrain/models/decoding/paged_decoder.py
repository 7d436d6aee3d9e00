"""Forward passes over the KV cache, for a model with packed attention: prefill, and a step of decoding."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rltrain.models.attention import AttentionOptions
from rltrain.models.decoding.cuda_graphs import StepGraphs, padded_size
from rltrain.models.decoding.kv_cache import KVCache, LayerCache, Slots
from rltrain.models.decoding.paged_attention import PagedKernels, choose_kernels
from rltrain.models.decoding.state_pool import StatePool
from rltrain.models.linear_attention.layer import Recurrence
from rltrain.models.linear_attention.recurrence import START, resumed
from rltrain.models.network import Network
from rltrain.models.tree import PrefixTree
from rltrain.models.upload import upload
from rltrain.models.vision_encoder import ImagePositions
from rltrain.types import Experts, Images

PREFILL_TOKENS = {"cpu": 2**10, "cuda": 2**13}
"""The most tokens in one forward pass, which bounds its activations."""
# Up to so many tokens, the kernels for decoding also suit a prefill.
_SHORT_PREFILL = 128


class Step(NamedTuple):
    """The inputs of a forward pass, in int32, with an entry for each token. Padding is zeros, with a length of 1."""

    tokens: Tensor
    positions: Tensor
    rows: Tensor
    lengths: Tensor
    """How many of its row's slots the token sees, its own included."""
    slots: Tensor


_PADDING = np.array([[name == "lengths"] for name in Step._fields], np.int32)


@dataclass(frozen=True)
class Prompt:
    """A row that has a slot for each of its tokens. Those before `cached` are filled, or will be by an earlier row."""

    row: int
    tokens: NDArray[np.int32]
    cached: int = 0
    images: Images = ()
    checkpoints: dict[int, int] = field(default_factory=dict)
    """By a number of its first tokens: another row, which gets the recurrent state after them."""


class _Span(NamedTuple):
    """The tokens of a prompt that one forward pass reads."""

    prompt: Prompt
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def tree(self) -> PrefixTree:
        """Of the prompt up to its end."""
        nodes = np.arange(self.end)
        return PrefixTree(self.prompt.tokens[: self.end].astype(np.int64), nodes, np.full(self.end, self.end), [nodes])


class PagedDecoder:
    """Reads tokens into rows of a `KVCache`, and returns the next token's logits."""

    def __init__(
        self,
        network: Network,
        tokens: int = sys.maxsize,
        rows: int = sys.maxsize,
        kernels: PagedKernels | None = None,
        graphs: StepGraphs | None = None,
    ) -> None:
        self.network, self.cache = network, KVCache(network.device, tokens, rows, network.recurrent_layers)
        self.kernels, self._graphs = kernels or choose_kernels(network.device), graphs
        self._lags: dict[int, int] = {}
        """For a row with images, how far its positions are from its tokens' indices."""
        self._experts: Experts | None = None
        self._rows: list[int] = []

    def prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        """[prompts, vocabulary]. They are read in order, in passes of a bounded size."""
        last = [self._read(spans) for spans in _chunks(prompts, PREFILL_TOKENS[self.network.device.type])]
        with self.kernels.replacing_forwards():
            return self.network.logits(torch.cat(last))

    def decode(self, rows: Sequence[int], tokens: Sequence[int] | Tensor) -> Tensor:
        """Adds a token to each row. Returns [rows, vocabulary]. The device may still be drawing the tokens."""
        indices = np.array(rows, np.int32)
        slots = self.cache.extend_each(indices)
        lengths = self.cache.lengths[indices]
        positions = lengths - 1 + ([self._lags.get(row, 0) for row in rows] if self._lags else 0)
        step = _PADDING.repeat(padded_size(len(rows)) if self._graphs else len(rows), axis=1)
        step[1:, : len(rows)] = positions, indices, lengths, slots
        inputs = upload(step, self.network.device)
        inputs[0, : len(rows)] = upload(tokens, self.network.device)
        with self._recording(slots), self.kernels.replacing_forwards():
            hidden = self._graphs.run(self._step, inputs, self.cache.moves) if self._graphs else self._step(inputs)
            return self.network.logits(hidden[: len(rows)])

    def _step(self, inputs: Tensor) -> Tensor:
        """The hidden states after a `Step`. It reads nothing from the host, and allocates nothing that lasts."""
        step = Step(*inputs)
        self.cache.table[step.rows, step.lengths - 1] = step.slots
        layout = PagedLayout(self.cache, self.kernels, step)
        recurrence = self.cache.states.stepping(step.rows) if self.cache.states else None
        return self.network.packed_hidden(step.tokens, step.positions, layout, None, recurrence)

    def fork(self, row: int) -> int:
        """A new row with the same tokens, in the same slots."""
        new = self.cache.open(self.cache.slots(row), row)
        if row in self._lags:
            self._lags[new] = self._lags[row]
        return new

    def close(self, row: int) -> None:
        self.cache.close(row)
        self._lags.pop(row, None)

    def experts(self, row: int, start: int) -> Experts:
        """Those that the row's tokens went to, from `start` on, whichever row they were read for."""
        assert self._experts is not None
        return self._experts[self.cache.slots(row, start)]

    def start(self, prompts: Sequence[list[int]], images: Sequence[Images] = ()) -> Tensor:
        """With `advance`, it is a `Decoder` of one batch, which can be compared with any other."""
        self._rows = [self.cache.open() for _ in prompts]
        for row, prompt in zip(self._rows, prompts, strict=True):
            self.cache.extend(row, len(prompt))
        given = zip(self._rows, prompts, images or [()] * len(prompts), strict=True)
        return self.prefill([Prompt(row, np.array(prompt, np.int32), 0, shown) for row, prompt, shown in given])

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        old, self._rows = self._rows, [self.fork(self._rows[parent]) for parent in parents]
        for row in old:
            self.close(row)
        return self.decode(self._rows, tokens)

    def _read(self, spans: list[_Span]) -> Tensor:
        """The last hidden state of each prompt that ends among the spans."""
        network, cache = self.network, self.cache
        tokens = np.concatenate([prompt.tokens[start:end] for prompt, start, end in spans])
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
        rows = np.repeat([span.prompt.row for span in spans], [span.size for span in spans])
        slots = np.concatenate([cache.slots(prompt.row, start, end) for prompt, start, end in spans])
        step = Step(*upload(np.array([tokens, positions, rows, positions + 1, slots], np.int32), network.device))
        layout = _PrefillLayout(network, cache, self.kernels, step, spans)
        recurrence = _recurrence(cache.states, spans) if cache.states else None
        image_positions = self._image_positions(spans)
        is_short = len(tokens) <= _SHORT_PREFILL and not image_positions
        with self._recording(slots), self.kernels.replacing_forwards() if is_short else nullcontext():
            hidden = network.packed_hidden(step.tokens, step.positions, layout, image_positions, recurrence)
        for prompt, _, end in spans:
            if cache.states and end in prompt.checkpoints:
                cache.states.copy([prompt.row], [prompt.checkpoints[end]])
        ends = np.cumsum([span.size for span in spans])
        return hidden[network.tensor(ends[[span.end == len(span.prompt.tokens) for span in spans]] - 1)]

    def _image_positions(self, spans: list[_Span]) -> ImagePositions | None:
        prompts = [span.prompt for span in spans]
        if not (self.network.vision_encoder or any(prompt.images for prompt in prompts)):
            return None
        bounds = np.cumsum([0, *(len(prompt.tokens) for prompt in prompts)])
        places = [np.arange(start, end) for start, end in pairwise(bounds)]
        whole = self.network.image_positions(
            [prompt.tokens for prompt in prompts], [prompt.images for prompt in prompts], places, bounds[-1]
        )
        if not (whole and whole.images):
            return None
        self._lags |= {prompt.row: lag for prompt, lag in zip(prompts, whole.lags, strict=True) if lag}
        return whole.part(np.concatenate([own[span.start : span.end] for own, span in zip(places, spans, strict=True)]))

    @contextmanager
    def _recording(self, slots: Slots) -> Iterator[None]:
        """In a run with routing replay, a slot also holds its token's experts."""
        if not self.network.routers:
            yield
            return
        with self.network.routers.recording() as chosen:
            yield
        experts = chosen()
        known = experts[:0] if self._experts is None else self._experts
        if missing := self.cache.size - len(known):
            known = np.pad(known, [(0, missing), (0, 0), (0, 0)])
        known[slots], self._experts = experts, known


def _chunks(prompts: Sequence[Prompt], size: int) -> Iterator[list[_Span]]:
    spans, room = list[_Span](), size
    for prompt in prompts:
        start = prompt.cached
        while start < len(prompt.tokens):
            if not room:
                yield spans
                spans, room = [], size
            spans.append(span := _Span(prompt, start, min(start + room, len(prompt.tokens))))
            start, room = span.end, room - span.size
    yield spans


def _recurrence(states: StatePool, spans: list[_Span]) -> Recurrence:
    """Each span goes on from its row's state, and leaves its own there, and at any checkpoint within it."""
    sizes = np.array([span.size for span in spans])
    ends, parents = sizes.cumsum(), np.arange(sizes.sum()) - 1
    parents[ends - sizes] = [resumed(span.prompt.row) if span.start else START for span in spans]
    keep: dict[int, int] = {}
    for end, span in zip(ends.tolist(), spans, strict=True):
        saved = span.prompt.checkpoints.items()
        keep |= {end - 1 - (span.end - length): row for length, row in saved if span.start < length < span.end}
        keep[end - 1] = span.prompt.row
    return states.reading(parents, keep)


class PagedLayout:
    """Attention for a step of decoding: stores each token's key and value, and has the token read its row."""

    def __init__(self, cache: KVCache, kernels: PagedKernels, step: Step) -> None:
        self._cache, self._kernels, self._step = cache, kernels, step

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        own, step, table = self._store(layer, k, v), self._step, self._cache.table
        output = self._kernels.attention(_by_token(q), own.keys, own.values, table, step.rows, step.lengths, options)
        return _by_head(output)

    def _store(self, layer: nn.Module, k: Tensor, v: Tensor) -> LayerCache:
        own = self._cache.layer(layer, k, v)
        if own.writer is layer:
            self._kernels.write(own.keys, own.values, self._step.slots, _by_token(k), _by_token(v))
        return own


class _PrefillLayout(PagedLayout):
    """Attention for spans of prompts. All their keys are stored first, so a span may continue another of its pass."""

    def __init__(self, network: Network, cache: KVCache, kernels: PagedKernels, step: Step, spans: list[_Span]) -> None:
        super().__init__(cache, kernels, step)
        device, sizes = cache.table.device, np.array([span.size for span in spans])
        self._few = upload(np.flatnonzero(np.repeat(sizes <= kernels.few_tokens, sizes)), device)
        self._few_rows, self._few_lengths = step.rows[self._few], step.lengths[self._few]
        self._long = [
            (
                slice(end - span.size, end),
                cache.table[span.prompt.row, : span.end],
                network.layout(span.tree, span.start),
            )
            for span, end in zip(spans, sizes.cumsum().tolist(), strict=True)
            if span.size > kernels.few_tokens
        ]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        own, queries = self._store(layer, k, v), _by_token(q)
        output = queries.new_empty(*queries.shape[:2], v.shape[3])
        if len(self._few):
            where = self._cache.table, self._few_rows, self._few_lengths
            output[self._few] = self._kernels.attention(queries[self._few], own.keys, own.values, *where, options)
        for tokens, slots, layout in self._long:
            keys, values = (_by_head(pool.index_select(0, slots)) for pool in (own.keys, own.values))
            output[tokens] = _by_token(layout.attend(layer, q[:, :, tokens], keys, values, options))
        return _by_head(output)


def _by_token(x: Tensor) -> Tensor:
    """From [1, heads, tokens, dim] to [tokens, heads, dim]."""
    return x[0].transpose(0, 1)


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
