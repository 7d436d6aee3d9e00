"""The torch engine: samples from a transformers model in this process."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from rltrain.engines.decode_batch import DecodeBatch, SequenceState
from rltrain.models.capabilities import choose_decoder
from rltrain.models.cpu_tuning import tile_linear_layers
from rltrain.models.network import Network
from rltrain.types import Completion, Request, Sampling

_CPU_CACHE_BYTES = 2**31
# A batch reads its prompts in one forward pass, whose activations dwarf their cache.
PROMPT_TOKENS = 2**15
# Sampling holds a row's logits, log-probs and probabilities in fp32, and their running total in fp64.
BYTES_PER_LOGIT = 28
# About how many tokens a device reads in the time that even the smallest step of decoding takes.
_TOKENS_PER_STEP = {"cpu": 16, "cuda": 256}
_LOOP_TURNS = 16


class TorchEngine:
    """An engine on the very tensors that a backend trains, or on a server's copy of them.

    Requests that arrive together are sorted and decoded in batches, so the result does not depend on their timing.
    Later ones wait for the batch under way, until their wait has cost as much as reading its unfinished responses
    again. Those then go on in the next batch, beside the newcomers.
    """

    def __init__(self, network: Network, decode: Callable[[list[int]], str], cache_tokens: int | None = None) -> None:
        self.network, self._decode = network, decode
        self._cache_tokens = cache_tokens
        self._decoder = choose_decoder(network)
        if network.packed:
            tile_linear_layers(network.model)
        self.version = 0
        self._waiting: list[SequenceState] = []
        self._results: dict[SequenceState, asyncio.Future[Completion]] = {}
        self._decoding: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        sequence = SequenceState(request)
        self._results[sequence] = asyncio.get_running_loop().create_future()
        self._waiting.append(sequence)
        if self._decoding is None or self._decoding.done():
            self._decoding = asyncio.create_task(self._decode_all())
        try:
            return await self._results[sequence]
        finally:
            sequence.aborted = True  # No effect on a sequence that has finished.
            del self._results[sequence]

    async def pause(self) -> None:
        """Completes every request with what it has so far."""
        for sequence in self._results:
            sequence.aborted = True
            self._complete(sequence)
        if self._decoding is not None and not self._decoding.done():
            await self._decoding

    async def _decode_all(self) -> None:
        try:
            while self._waiting:
                for sequences in self._batches(await self._admit()):
                    await self._run(sequences)
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)

    async def _admit(self) -> list[SequenceState]:
        """Waits until the event loop brings no new request."""
        count = -1
        while count != len(self._waiting):
            count = len(self._waiting)
            await _let_episodes_run()
        sequences, self._waiting = self._waiting, []
        return sorted(sequences, key=lambda s: (len(s.context), s.request.group, s.request.seed))

    def _batches(self, sequences: list[SequenceState]) -> list[list[SequenceState]]:
        """Fills each batch with whole groups. Only a group too large for any batch is divided."""
        batches: list[list[SequenceState]] = []
        prompt_tokens = response_tokens = 0
        groups = groupby(sequences, lambda s: (s.request.group, s.context, s.request.sampling))
        for (_, context, sampling), members in groups:
            group = list(members)
            prompt_tokens, response_tokens = prompt_tokens + len(context), max(response_tokens, sampling.max_new_tokens)
            rows = self._rows_that_fit(len(context) + response_tokens)
            has_room = batches and len(batches[-1]) + len(group) <= rows and prompt_tokens <= PROMPT_TOKENS
            if has_room and _differ_only_in_limit(batches[-1][0].request.sampling, sampling):
                batches[-1] += group
            else:
                prompt_tokens, response_tokens = len(context), sampling.max_new_tokens
                rows = self._rows_that_fit(prompt_tokens + response_tokens)
                batches += [group[start : start + rows] for start in range(0, len(group), rows)]
        return batches

    def _rows_that_fit(self, length: int) -> int:
        model, device = self.network.model, self.network.device
        config = model.config.get_text_config()
        layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        per_token = config.num_hidden_layers * max(map(_cached_values, layers)) * self.network.dtype.itemsize
        # Not from the memory that is free: batches, and so the last bits of the result, would vary between runs.
        size = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else _CPU_CACHE_BYTES
        if self._cache_tokens:
            size = self._cache_tokens * per_token
        return max(1, int(size // (length * per_token + config.vocab_size * BYTES_PER_LOGIT)))

    async def _run(self, sequences: list[SequenceState]) -> None:
        if not (sequences := [sequence for sequence in sequences if not sequence.aborted]):
            return
        batch = DecodeBatch(sequences, self.network, self._decoder(self.network), self._decode)
        waited = 0
        while sequences := batch.sequences:
            if waited > sum(len(row[0].request.token_ids) + len(row[0].token_ids) for row in batch.rows):
                self._waiting += sequences
                return
            finished = batch.step()
            for sequence in finished:
                self._complete(sequence)
            await (_let_episodes_run() if finished else asyncio.sleep(0))
            if self._waiting and not sequences[0].request.sampling.score_prompt:
                waited += _TOKENS_PER_STEP[self.network.device.type]

    def _complete(self, sequence: SequenceState) -> None:
        if (result := self._results.get(sequence)) and not result.done():
            versions = [self.version] * len(sequence.token_ids)
            experts = np.concatenate(sequence.experts) if sequence.experts else None
            sampled = [*sequence.token_ids], [*sequence.logprobs], versions
            result.set_result(Completion(*sampled, sequence.stop_reason, 0, experts, sequence.prompt_logprobs))


def _differ_only_in_limit(first: Sampling, second: Sampling) -> bool:
    return replace(first, max_new_tokens=second.max_new_tokens) == second


async def _let_episodes_run() -> None:
    """A step blocks the event loop, and an episode needs several of its turns to get from a response to a tool."""
    for _ in range(_LOOP_TURNS):
        await asyncio.sleep(0)


def _cached_values(config: Any) -> int:
    """Of a token in a layer. Latent attention's `head_dim` is only the rotary part of a key."""
    heads = getattr(config, "num_attention_heads", 1)
    key = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    value = getattr(config, "v_head_dim", None) or key
    return int((key + value) * (getattr(config, "num_key_value_heads", None) or heads))
