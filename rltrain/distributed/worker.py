"""A training worker: its part of each of the run's models. `workers.py` is the driver's end."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from rltrain.backends.fsdp.shard_group import FsdpShardGroup, ShardGroup
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.shares import InputSpec, Share, ShareResult
from rltrain.backends.spare_groups import SpareGroups
from rltrain.config.schema.trainer import TrainerConfig
from rltrain.errors import describe, is_out_of_memory
from rltrain.models.on_policy import deterministic_kernels
from rltrain.rpc.rendezvous import Address, Rendezvous
from rltrain.rpc.server import RpcServer
from rltrain.runs.seeding import seeded
from rltrain.user_code import deadlines


class Worker(RpcServer):
    """The server in a training worker's process. It holds that worker's part of each model."""

    def __init__(self) -> None:
        self._models: dict[str, Any] = {}
        self._snapshots: dict[int, Callable[[Path], None]] = {}
        self._stopping = False
        self._spare_groups: SpareGroups | None = None
        self._settings = ExitStack()
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

    def pack_error(self, error: BaseException) -> Exception:
        """The driver explains a file's or the memory's failure as it would its own."""
        if isinstance(error, OSError):
            return error
        if isinstance(error, SafetensorError):
            return OSError(str(error))
        return MemoryError(describe(error)) if is_out_of_memory(error) else super().pack_error(error)

    def ping(self) -> None:
        pass

    def note_stop(self) -> None:
        self._stopping = True

    def listen(self, host: str) -> Address:
        self._rendezvous = Rendezvous(host)
        return self._rendezvous.address

    def join(self, rank: int, size: int, address: Address, on_gpu: bool, timeout_s: float) -> None:
        self._address, self._timeout_s, timeout = address, timeout_s, timedelta(seconds=timeout_s)
        self._on_gpu, self._stopping, self._spare_groups = on_gpu, False, None
        if on_gpu:
            torch.cuda.set_device(0)  # Ray shows each worker its own GPU alone.
        store = address.connect(timeout_s)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)

    def build(self, specs: ModelSpecs, config: TrainerConfig) -> tuple[dict[str, InputSpec], list[tuple[int, str]]]:
        """Returns what each model takes in here, by role, and what building them logged."""
        if specs.compute.on_policy:
            self._settings.enter_context(deterministic_kernels())
        logger, kept = logging.getLogger("rltrain"), BufferingHandler(capacity=10_000)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [kept], False
        if config.backend == "megatron":
            self._models = specs.build_on_megatron(config, self._timeout_s)
        elif dist.get_world_size() > 1 or config.fsdp.cpu_offload:
            self._models = specs.build(FsdpShardGroup(config.fsdp, specs.compute, config.parallel.cp))
        else:
            self._models = specs.build(ShardGroup())
        inputs = {role: model.input_spec() for role, model in self._models.items()}
        return inputs, [(record.levelno, record.getMessage()) for record in kept.buffer]

    def input_spec(self, role: str) -> InputSpec:
        spec: InputSpec = self._models[role].input_spec()
        return spec

    def run(self, role: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int) -> Any:
        """All workers have the same result, so only the first returns it."""
        with seeded(seed):
            result = getattr(self._models[role], method)(*args, **kwargs)
        return result if dist.get_rank() == 0 else None

    def run_share(self, role: str, call: str, share: Share, seed: int) -> ShareResult:
        model = self._models[role]
        with seeded(seed), deadlines.abandoning_when(lambda: self._stopping):
            result: ShareResult = model.score_share(share) if call == "score" else model.train_share(share)
        return result

    def snapshot(self, role: str, number: int) -> None:
        self._snapshots[number] = self._models[role].snapshot()

    def write_snapshot(self, number: int, folder: Path) -> None:
        self._snapshots[number](folder)

    def drop_snapshots(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._snapshots[number]

    def halt(self, role: str) -> int:
        count: int = self._models[role].halt()
        return count

    def rescue(self, role: str, folder: Path) -> None:
        """Saves after a failure, beside whatever collective this worker may still be waiting in."""
        self._spare_groups = self._spare_groups or SpareGroups(self._address.connect(self._timeout_s))
        # On a GPU, the default stream waits for that collective too.
        streams: Any = torch.cuda
        with self._spare_groups.in_use(), streams.stream(streams.Stream()) if self._on_gpu else nullcontext():
            self._models[role].save(folder)
