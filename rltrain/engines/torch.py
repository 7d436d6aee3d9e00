"""The torch engine: samples from a transformers model in this process."""

import asyncio
import traceback

from rltrain.engines.capacity import Capacity, default_cache_tokens
from rltrain.engines.continuous_batching import ContinuousScheduler
from rltrain.engines.prompt_scores import score_prompts, scoring_batches
from rltrain.engines.sequence import Detokenize, Scheduler, SequenceState
from rltrain.engines.static_batching import StaticScheduler
from rltrain.models.capabilities import choose_cpu_kernels, choose_decoder
from rltrain.models.decoding.cuda_graphs import choose_graphs
from rltrain.models.decoding.state_pool import state_bytes
from rltrain.models.network import Network
from rltrain.types import Completion, Request

_LOOP_TURNS = 16


class TorchEngine:
    """An engine on the very tensors that a backend trains, or on a server's copy of them.

    Requests that arrive together are sorted, so the result does not depend on their timing.

    The KV cache lasts as long as the event loop that asks, which in the trainer's process is one rollout or one
    evaluation. So the trainer gets its memory back, and nothing in it is from other weights or an earlier step.
    Whoever changes the weights while the loop runs, as a server does, must set `version`.
    """

    def __init__(self, network: Network, decode: Detokenize, cache_tokens: int | None = None) -> None:
        self.network, self._detokenize = network, decode
        self.cache_tokens = cache_tokens or default_cache_tokens(network.model.config, network.dtype, network.device)
        """The most that the KV cache holds, but for one longer sequence. A change applies to the next cache."""
        self._batch_decoder = None if network.packed else choose_decoder(network)
        self._cpu_kernels = choose_cpu_kernels(network)
        self._graphs = choose_graphs(network)
        self._version = 0
        self._arrivals: list[SequenceState] = []
        self._results: dict[SequenceState, asyncio.Future[Completion]] = {}
        self._scheduler: Scheduler | None = None
        self._serving: asyncio.Task[None] | None = None

    @property
    def capacity(self) -> Capacity:
        network = self.network
        return Capacity.of(
            network.model.config, network.dtype, self.cache_tokens, state_bytes(network.recurrent_layers)
        )

    @property
    def version(self) -> int:
        """Marks the tokens that are sampled. Setting it, even to the same number, drops the cache."""
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        self._version = version
        self._drop_cache()

    async def generate(self, request: Request) -> Completion:
        loop, sequence = asyncio.get_running_loop(), SequenceState(request)
        if self._serving is None or self._serving.done() or self._serving.get_loop() is not loop:
            self._drop_cache()
            self._has_work = asyncio.Event()
            self._serving = loop.create_task(self._serve())
        self._results[sequence] = loop.create_future()
        self._arrivals.append(sequence)
        self._has_work.set()
        try:
            return await self._results[sequence]
        finally:
            sequence.aborted = True  # No effect on a sequence that has finished.
            del self._results[sequence]

    async def pause(self) -> None:
        """Completes every request with what it has so far, and drops the cache."""
        for sequence in self._results:
            sequence.aborted = True
        self._complete(list(self._results))
        self._drop_cache()

    def _drop_cache(self) -> None:
        """Sequences that are under way are read again."""
        if self._scheduler:
            self._arrivals += self._scheduler.sequences
            self._scheduler.close()
        if self._graphs:
            self._graphs.clear()
        self._scheduler, self._arrivals = None, [sequence for sequence in self._arrivals if sequence.goes_on]

    async def _serve(self) -> None:
        """Runs until it is cancelled, as `asyncio.run` does at its end."""
        try:
            while True:
                await self._has_work.wait()
                try:
                    await self._work()
                except Exception as error:
                    self._fail(error)
                self._has_work.clear()
        finally:
            self._drop_cache()

    async def _work(self) -> None:
        while self._arrivals or (self._scheduler and not self._scheduler.is_idle):
            if self._arrivals:
                await self._accept()
            finished = self._scheduler.step() if self._scheduler else []
            self._complete(finished)
            await (_let_episodes_run() if finished else asyncio.sleep(0))

    async def _accept(self) -> None:
        """Waits until the event loop brings no new request, and hands them all to the scheduler."""
        count = -1
        while count != len(self._arrivals):
            count = len(self._arrivals)
            await _let_episodes_run()
        arrivals, self._arrivals = sorted(self._arrivals, key=lambda s: (s.length, s.request.group, s.request.seed)), []
        unscored = [s for s in arrivals if s.goes_on and s.request.sampling.score_prompt and not s.prompt_logprobs]
        for rows in scoring_batches(unscored, self.capacity.sequences) if unscored else ():
            if rows := [row for row in rows if any(sequence.goes_on for sequence in row)]:
                self._complete(score_prompts(self.network, rows, self._detokenize))
                await asyncio.sleep(0)
        if arrivals := [sequence for sequence in arrivals if sequence.goes_on]:
            self._scheduler = self._scheduler or self._new_scheduler()
            self._scheduler.add(arrivals)

    def _new_scheduler(self) -> Scheduler:
        if self._batch_decoder:
            return StaticScheduler(self.network, self._batch_decoder, self.capacity, self._detokenize)
        return ContinuousScheduler(self.network, self.capacity, self._detokenize, self._cpu_kernels, self._graphs)

    def _complete(self, sequences: list[SequenceState]) -> None:
        for sequence in sequences:
            if (result := self._results.get(sequence)) and not result.done():
                result.set_result(sequence.completion(self._version))

    def _fail(self, error: Exception) -> None:
        """Fails every request, and keeps nothing of the step that was left halfway."""
        traceback.clear_frames(error.__traceback__)  # Their variables hold the step's activations.
        for sequence, result in self._results.items():
            sequence.aborted = True
            if not result.done():
                result.set_exception(error)
        self._drop_cache()


async def _let_episodes_run() -> None:
    """A step blocks the event loop, and an episode needs several of its turns to get from a response to a tool."""
    for _ in range(_LOOP_TURNS):
        await asyncio.sleep(0)
