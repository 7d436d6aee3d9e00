"""The torch engine: samples in this process, from the very tensors that the backend trains."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from rltrain.engines.decode_batch import DecodeBatch, Job
from rltrain.errors import RunStoppedError
from rltrain.models.cpu_tuning import tile_linear_layers
from rltrain.models.network import Network
from rltrain.models.paths import choose_decoder
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import SyncManifest, WeightSender

_CPU_CACHE_BYTES = 2**31
# A wave reads its prompts in one forward pass, whose activations dwarf their cache.
PROMPT_TOKENS = 2**15
# Sampling holds a row's logits, log-probs and probabilities in fp32, and their running total in fp64.
BYTES_PER_LOGIT = 28
# About how many tokens a device reads in the time that even the smallest step of decoding takes.
_TOKENS_PER_STEP = {"cpu": 16, "cuda": 256}
_LOOP_TURNS = 16


class TorchEngine:
    """Requests that arrive together are sorted and decoded in waves, so the result does not depend on their timing.

    Later ones wait for the wave under way, until their wait has cost as much as reading its unfinished answers again.
    Those then go on in the next wave, beside the newcomers.
    """

    def __init__(self, network: Network, decode: Callable[[list[int]], str], cache_tokens: int | None = None) -> None:
        self._network, self._decode = network, decode
        self._cache_tokens = cache_tokens
        self._decoder = choose_decoder(network)
        if network.tuned:
            tile_linear_layers(network.model)
        self.version = 0
        self._waiting: list[Job] = []
        self._results: dict[Job, asyncio.Future[Completion]] = {}
        self._server: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        job = Job(request)
        self._results[job] = asyncio.get_running_loop().create_future()
        self._waiting.append(job)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        try:
            return await self._results[job]
        finally:
            job.aborted = True  # No effect on a job that has finished.
            del self._results[job]

    def sender(self) -> WeightSender:
        return _Shared({parameter.data_ptr() for parameter in self._network.model.parameters()})

    def accept(self, receipt: SyncManifest, probe: Request) -> Mapping[str, Completion]:
        self.version = receipt.version
        return {}

    @property
    def needs_weights(self) -> bool:
        return False

    async def pause(self) -> None:
        """Answers every request with what it has so far."""
        for job in self._results:
            job.aborted = True
            self._answer(job)
        if self._server is not None and not self._server.done():
            await self._server

    async def _serve(self) -> None:
        try:
            while self._waiting:
                for jobs in self._waves(await self._admit()):
                    await self._run(jobs)
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)

    async def _admit(self) -> list[Job]:
        """Waits until the event loop brings no new request."""
        count = -1
        while count != len(self._waiting):
            count = len(self._waiting)
            await _let_episodes_run()
        jobs, self._waiting = self._waiting, []
        return sorted(jobs, key=lambda job: (len(job.context), job.request.group, job.request.seed))

    def _waves(self, jobs: list[Job]) -> list[list[Job]]:
        """Fills each wave with whole groups. Only a group too large for any wave is divided."""
        waves: list[list[Job]] = []
        prompt_tokens = answer_tokens = 0
        for (_, context, sampling), members in groupby(
            jobs, lambda j: (j.request.group, j.context, j.request.sampling)
        ):
            group = list(members)
            prompt_tokens, answer_tokens = prompt_tokens + len(context), max(answer_tokens, sampling.max_new_tokens)
            rows = self._rows_that_fit(len(context) + answer_tokens)
            has_room = waves and len(waves[-1]) + len(group) <= rows and prompt_tokens <= PROMPT_TOKENS
            if has_room and replace(waves[-1][0].request.sampling, max_new_tokens=sampling.max_new_tokens) == sampling:
                waves[-1] += group
            else:
                prompt_tokens, answer_tokens = len(context), sampling.max_new_tokens
                rows = self._rows_that_fit(prompt_tokens + answer_tokens)
                waves += [group[start : start + rows] for start in range(0, len(group), rows)]
        return waves

    def _rows_that_fit(self, length: int) -> int:
        model, device = self._network.model, self._network.device
        config = model.config.get_text_config()
        layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        per_token = config.num_hidden_layers * max(map(_cached_values, layers)) * self._network.dtype.itemsize
        # Not from the memory that is free: batches, and so the last bits of the result, would vary between runs.
        size = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else _CPU_CACHE_BYTES
        if self._cache_tokens:
            size = self._cache_tokens * per_token
        return max(1, int(size // (length * per_token + config.vocab_size * BYTES_PER_LOGIT)))

    async def _run(self, jobs: list[Job]) -> None:
        if not (jobs := [job for job in jobs if not job.aborted]):
            return
        wave = DecodeBatch(jobs, self._network, self._decoder(self._network), self._decode)
        waited = 0
        while jobs := wave.jobs:
            if waited > sum(len(row[0].request.token_ids) + len(row[0].token_ids) for row in wave.rows):
                self._waiting += jobs
                return
            finished = wave.step()
            for job in finished:
                self._answer(job)
            await (_let_episodes_run() if finished else asyncio.sleep(0))
            if self._waiting and not jobs[0].request.sampling.score_prompt:
                waited += _TOKENS_PER_STEP[self._network.device.type]

    def _answer(self, job: Job) -> None:
        if (result := self._results.get(job)) and not result.done():
            versions = [self.version] * len(job.token_ids)
            experts = np.concatenate(job.experts) if job.experts else None
            sampled = [*job.token_ids], [*job.logprobs], versions
            result.set_result(Completion(*sampled, job.stop_reason, 0, experts, job.prompt_logprobs))


class _Shared:
    """Copies nothing, and makes sure that there is nothing to copy."""

    def __init__(self, addresses: set[int]) -> None:
        self._addresses = addresses

    def __call__(self, weights: Iterable[tuple[str, torch.Tensor]], version: int) -> SyncManifest:
        for name, tensor in weights:
            if tensor.data_ptr() not in self._addresses:
                raise RunStoppedError(f"The sampler check failed: the sampler does not hold the trainer's {name}.")
        return SyncManifest(version)


async def _let_episodes_run() -> None:
    """A step blocks the event loop, and an episode needs several of its turns to get from an answer to a tool."""
    for _ in range(_LOOP_TURNS):
        await asyncio.sleep(0)


def _cached_values(config: Any) -> int:
    """Of a token in a layer. Latent attention's `head_dim` is only the rotary part of a key."""
    heads = getattr(config, "num_attention_heads", 1)
    key = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    value = getattr(config, "v_head_dim", None) or key
    return int((key + value) * (getattr(config, "num_key_value_heads", None) or heads))
