"""The torch engine on its own copy of the model, for runs whose trainer is sharded, elsewhere, or busy meanwhile."""

from contextlib import ExitStack
from functools import partial

import torch

from rltrain.engines.server import EngineServer, ServerSpec
from rltrain.engines.torch import TorchEngine
from rltrain.errors import InputError
from rltrain.models.capabilities import choose_forward, watch_routers
from rltrain.models.cpu.allocator import keep_freed_memory
from rltrain.models.cpu_offload import CpuOffload
from rltrain.models.experts import slice_of
from rltrain.models.loading import inspect_model, load_network
from rltrain.models.lora import add_lora
from rltrain.models.on_policy import deterministic_kernels, use_fp32_head
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import WeightBucket
from rltrain.weight_sync.checksums import Checksums, checksum
from rltrain.weight_sync.shared_memory import device_uid


class TorchServer(EngineServer):
    """A `TorchEngine` behind the calls of a server."""

    def __init__(self, spec: ServerSpec) -> None:
        super().__init__(spec)
        self._device, self._dtype = torch.device(spec.device), getattr(torch, spec.dtype)
        self._offload, self._settings = CpuOffload(), ExitStack()
        self._sent_as: dict[str, torch.dtype] = {}

    async def start(self) -> list[str]:
        spec, config = self._spec, self._spec.model
        assert config.path
        if spec.on_policy:
            self._settings.enter_context(deterministic_kernels())
        network = load_network(config.path, config, self._device, self._dtype)
        if config.lora.rank:
            add_lora(network, config.lora, seed=0)
        choose_forward(network, config.model_copy(update={"flash_attn": False}), "engine")
        if spec.routing_replay:
            watch_routers(network)
        if spec.on_policy and self._dtype != torch.float32:
            use_fp32_head(network)
        if spec.device == "cpu":
            keep_freed_memory()
        tokenizer = inspect_model(config.path, config.trust_remote_code, config.lora).tokenizer
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._engine = TorchEngine(network, decode, spec.cache_tokens)
        self._parameters = {name: parameter.data for name, parameter in network.model.named_parameters()}
        return [device_uid(self._device)]

    async def generate(self, request: Request) -> Completion:
        return await self._engine.generate(request)

    async def pause(self) -> None:
        await self._engine.pause()

    async def begin_update(self) -> None:
        self._offload.restore()

    async def receive(self, bucket: WeightBucket) -> None:
        for name, tensor in bucket.open(0, self._device):
            if (within := slice_of(name)) and within.fused in self._parameters:
                self._parameters[name] = self._parameters[within.fused][within.expert].chunk(within.parts)[within.part]
            if name not in self._parameters or self._parameters[name].shape != tensor.shape:
                raise InputError(f"The engine's model {self._spec.model.path} has no place for the policy's {name}.")
            self._parameters[name].copy_(tensor)
            self._sent_as[name] = tensor.dtype
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    async def commit(self, version: int, checksums: Checksums) -> list[str]:
        self._engine.version = version
        held = {name: checksum(self._parameters[name].to(dtype)) for name, dtype in self._sent_as.items()}
        return [name for name, sent in checksums.items() if held.get(name) != sent]

    async def sleep(self) -> None:
        await self._engine.pause()  # Drops the cache.
        self._offload.offload(tensor for tensor in self._parameters.values() if tensor.is_cuda)

    async def wake(self) -> None:
        self._offload.restore()

    async def check(self) -> None:
        """It depends on no other process."""
