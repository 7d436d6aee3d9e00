"""The engine server on vLLM's asynchronous engine."""

import asyncio
import itertools
import math
import pickle
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from vllm import ModelRegistry, RequestOutput, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import RequestOutputCollector

from rltrain.engines.server import EngineServer, ServerSpec
from rltrain.engines.vllm.arguments import engine_config
from rltrain.engines.vllm.prompts import PromptRenderer
from rltrain.engines.vllm.sampler import RECORD_MASKS, masks_of
from rltrain.engines.vllm.updates import AdapterFile, adapter_request
from rltrain.errors import InputError, LostError, RunStoppedError
from rltrain.models.loading import inspect_model
from rltrain.types import Completion, Experts, Request, StopReason
from rltrain.weight_sync.buckets import WeightBucket
from rltrain.weight_sync.checksums import Checksums, checksum

T = TypeVar("T")
_CORE_DIED = "vLLM's engine core died"
_NOT_FINITE = "The model's logits are not finite. Its weights are damaged or have diverged."


class VllmServer(EngineServer):
    """A server on vLLM. No request outlives a change of weights, so all of a completion's tokens have one version."""

    def __init__(self, spec: ServerSpec) -> None:
        super().__init__(spec)
        self._version = 0
        self._adapter: LoRARequest | None = None
        self._serials = itertools.count(1)
        self._running: set[str] = set()
        self._pauses = 0
        self._changed = asyncio.Event()
        self._updating = False
        self._asleep: set[str] = set()

    async def start(self) -> list[str]:
        config, model = engine_config(self._spec), self._spec.model
        self._model = inspect_model(config.model_config.model, model.trust_remote_code, model.lora)
        try:
            self._engine = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
        except RuntimeError as error:
            if not set(config.model_config.architectures) & set(ModelRegistry.get_supported_archs()):
                raise InputError(
                    f"vLLM does not support the architecture of {self._spec.model.path}. Set rollout.engine=torch."
                ) from None
            raise RuntimeError(
                "vLLM did not start, and has logged why. If it lacks memory, see rollout.cache_tokens, rollout.tp and "
                "rollout.vllm.gpu_memory_utilization. If it cannot run the model, set rollout.engine=torch."
            ) from error
        # The engine core has its own copy. This one would refuse requests that are greedy or have no top-k.
        self._engine.input_processor.model_config.return_sampling_mask = False
        # Once it knows these, vLLM registers a request without yielding, so `pause` cannot miss one.
        await self._alive(self._engine.get_supported_tasks())
        self._prompts = PromptRenderer(self._engine.renderer, self._model.vision, config.model_config.model)
        if self._model.vision:  # Waits for the thread in which vLLM warms its processor up.
            await self._alive(self._engine.reset_mm_cache())
        devices = await self._workers("rltrain_start")
        if self._spec.routing_replay:
            self._routed_layers, *_ = await self._workers("rltrain_routed_layers")
        if self._spec.tp > 1:
            _unlink_shared_memory()
        if model.lora.init:
            await self._load_adapter(AdapterFile(model.lora.init))
        return devices

    async def _load_adapter(self, file: AdapterFile) -> None:
        await self.begin_update()
        await self.receive(file)
        checksums = {name: checksum(tensor) for name, tensor in file.open(0, torch.device("cpu"))}
        if wrong := await self.commit(0, checksums):
            raise RunStoppedError(f"vLLM does not hold the {wrong[0]} of {file.folder}.")

    async def generate(self, request: Request) -> Completion:
        parameters, pauses = self._parameters(request), self._pauses
        while self._updating or self._asleep:
            await self._alive(self._changed.wait())
            if self._pauses != pauses:
                return Completion([], [], [], None)
        name, version = str(next(self._serials)), self._version
        self._running.add(name)
        try:
            prompt = self._prompts.render(request)
            outputs = await self._engine.add_request(name, prompt, parameters, lora_request=self._adapter)
            return await self._collect(name, request, outputs, version)
        except EngineDeadError:
            raise LostError(_CORE_DIED) from None
        finally:
            self._running.remove(name)
            if not self._engine.errored:
                await self._engine.abort(name)  # Sends nothing for a request that has finished.

    async def pause(self) -> None:
        await asyncio.sleep(0)  # A call that was only just scheduled counts too.
        self._pauses += 1
        self._notify()
        await self._alive(self._engine.abort(list(self._running)))

    async def begin_update(self) -> None:
        self._updating = True
        await self._alive(self._engine.abort(list(self._running)))
        # Returns once the device is idle: a batch may still be running for requests that were aborted.
        await self._alive(self._engine.pause_generation(clear_cache=False))
        await self._wake({"weights"})
        lora = self._spec.model.lora
        await self._workers("rltrain_begin", lora.rank, lora.alpha or 2 * lora.rank)

    async def receive(self, bucket: WeightBucket) -> None:
        await self._workers("rltrain_receive", pickle.dumps(bucket))

    async def commit(self, version: int, checksums: Checksums) -> list[str]:
        serial = next(self._serials)
        reports = await self._workers("rltrain_commit", dict(checksums), serial)
        for report in reports:
            if report["refusal"]:
                raise InputError(report["refusal"])
        wrong = {name for report in reports for name in report["wrong"]}
        wrong |= set.intersection(*(set(report["unused"]) for report in reports))
        if all(report["adapter"] for report in reports):
            self._adapter = adapter_request(serial)
        if not wrong:
            self._version = version
        await self._clear_cache()
        if not self._asleep:
            await self._alive(self._engine.resume_generation())
        self._updating = False
        self._notify()
        return [name for name in checksums if name in wrong]

    async def sleep(self) -> None:
        if self._spec.shares_device and "weights" not in self._asleep:
            self._asleep = {"weights", "kv_cache"}
            # Level 2 would discard the frozen weights, which no update brings back.
            await self._alive(self._engine.sleep(level=1))

    async def wake(self) -> None:
        if self._asleep:
            await self._wake({"weights", "kv_cache"})
            self._notify()

    async def check(self) -> None:
        if self._engine.errored:
            raise LostError(_CORE_DIED)

    def _parameters(self, request: Request) -> SamplingParams:
        sampling, truncation = request.sampling, request.sampling.truncation
        return SamplingParams(
            temperature=sampling.temperature,
            top_k=truncation.top_k if truncation.top_k < self._model.vocabulary else 0,
            top_p=truncation.top_p,
            min_p=truncation.min_p,
            extra_args={RECORD_MASKS: True} if sampling.record_masks and sampling.truncates else None,
            seed=request.seed % 2**63,
            max_tokens=sampling.max_new_tokens - request.begun,
            stop_token_ids=[i for i in sampling.stop_ids if 0 <= i < self._model.vocabulary],
            ignore_eos=True,
            logprobs=0,
            # These ignore the temperature. vLLM reads such a prompt whole, whatever its prefix cache holds.
            prompt_logprobs=0 if sampling.score_prompt else None,
            flat_logprobs=True,
            detokenize=False,
            skip_clone=True,
            routed_experts_prompt_start=request.recorded if sampling.record_experts else len(request.token_ids) - 1,
            output_kind=RequestOutputKind.DELTA if sampling.stop_strings else RequestOutputKind.FINAL_ONLY,
        )

    async def _collect(self, name: str, request: Request, outputs: RequestOutputCollector, version: int) -> Completion:
        response = request.token_ids[len(request.token_ids) - request.begun :]
        logprobs: list[float] = []
        masks: list[bytes] = []
        reason, finish, cached, scores = None, None, 0, None
        while not (reason or finish):
            output = await outputs.get()
            assert isinstance(output, RequestOutput)
            new: Any = output.outputs[0]
            finish, cached = new.finish_reason, max(cached, output.num_cached_tokens or 0)
            if request.sampling.score_prompt and new.token_ids and scores is None:
                scores = _prompt_scores(output.prompt_logprobs, request)
            masks += masks_of(new)
            for token, logprob in zip(new.token_ids, new.logprobs.logprobs, strict=True):
                if not math.isfinite(logprob):
                    raise RunStoppedError(_NOT_FINITE)
                response.append(token)
                logprobs.append(logprob)
                if reason := request.sampling.stop_reason(response, self._decode):
                    break
        if not reason and finish == "length":
            reason = StopReason.LENGTH  # The context is full.
        elif not reason and finish != "abort":
            raise RuntimeError(f"vLLM ended a request early, with the reason {finish!r}.")
        experts = None
        if request.sampling.record_experts and logprobs:
            if not finish:  # vLLM sends the record with a request's last output, and does not know that this is it.
                await self._engine.abort(name)
            while not output.finished:
                output = await outputs.get()
            experts = self._experts(output, len(request.token_ids) - request.recorded + len(logprobs) - 1)
        if request.sampling.record_masks and request.sampling.truncates and len(masks) < len(logprobs):
            raise RunStoppedError("vLLM did not record which tokens it could draw. Set rollout.engine=torch.")
        sampled = response[request.begun :], logprobs, [version] * len(logprobs)
        return Completion(*sampled, reason, cached, experts, scores, masks[: len(logprobs)] or None)

    def _experts(self, last: Any, count: int) -> Experts:
        """vLLM may have sampled on past a stop string."""
        record = last.outputs[0].routed_experts
        if record is None or len(record) < count:
            raise RunStoppedError("rollout.routing_replay: vLLM did not record every token's experts for this model.")
        return np.ascontiguousarray(record[:count, self._routed_layers], np.int16)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._model.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _notify(self) -> None:
        """Has the requests that wait for the end of an update or of sleep look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wake(self, parts: set[str]) -> None:
        if parts := parts & self._asleep:
            await self._alive(self._engine.wake_up(sorted(parts)))
            self._asleep -= parts

    async def _clear_cache(self) -> None:
        if not await self._alive(self._engine.reset_prefix_cache()):
            raise RuntimeError("vLLM could not clear its prefix cache.")
        if self._model.vision:
            await self._alive(self._engine.reset_encoder_cache())
            await self._alive(self._engine.reset_mm_cache())

    async def _workers(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `WorkerExtension` on all ranks at once."""
        return list(await self._alive(self._engine.collective_rpc(method, args=arguments)))

    async def _alive(self, call: Awaitable[T]) -> T:
        """vLLM 0.35 fails the requests of an engine core that dies, but leaves other calls to it waiting for ever."""
        assert self._engine.output_handler is not None
        result = asyncio.ensure_future(call)
        try:
            await asyncio.wait([result, self._engine.output_handler], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise EngineDeadError
            return result.result()
        except EngineDeadError:
            raise LostError(_CORE_DIED) from None
        finally:
            result.cancel()


def _prompt_scores(flat: Any, request: Request) -> list[float]:
    if not flat or list(flat.token_ids) != request.token_ids[1:]:
        raise RunStoppedError("vLLM did not score every token of a prompt. Serve the teacher with the torch engine.")
    return [0.0, *flat.logprobs]


def _unlink_shared_memory() -> None:
    """Every rank has opened vLLM's message queues by now. Without names, they vanish however the processes end."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for region in process.memory_maps():
                if region.path.startswith("/dev/shm/psm_"):
                    Path(region.path).unlink(missing_ok=True)
