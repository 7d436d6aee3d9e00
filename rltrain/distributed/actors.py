"""The Ray actors that hold a run's servers, and their client. An engine's only relays, so it loads no torch."""

import asyncio
import os
import re
import sys
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from rltrain.distributed.hardware import AvailableMemory, host_memory
from rltrain.errors import describe
from rltrain.rpc.client import ProcessClient, RpcClient, complete, in_background
from rltrain.rpc.messages import DiedError


@dataclass(frozen=True)
class DeviceSlot:
    """One of the run's devices, as its own node sees it."""

    host: str
    interface: str | None
    gpu: str | None
    sees_folder: bool
    host_memory: AvailableMemory


def inspect_slot(marker: str | None) -> DeviceSlot:
    host = ray.util.get_node_ip_address()
    names = [name for name, found in psutil.net_if_addrs().items() if any(entry.address == host for entry in found)]
    gpu = next(map(str, ray.get_gpu_ids()), None)
    sees_folder = marker is None or Path(marker).exists()
    return DeviceSlot(host, min(names, default=None), gpu, sees_folder, host_memory())


def _adopt(environment: Mapping[str, str], defaults: Mapping[str, str], import_path: list[str]) -> None:
    os.environ.update({**defaults, **os.environ, **environment})
    sys.path += [entry for entry in import_path if entry not in sys.path]


class EngineActor:
    """A relay to an engine's server in a child process. Inside an actor, vLLM could not be ended as a whole."""

    def __init__(self, make_server: bytes, *settings: Any) -> None:
        _adopt(*settings)
        self._client = ProcessClient(make_server)

    async def exchange(self, request: bytes) -> bytes:
        return await asyncio.wrap_future(self._client.exchange(request))


class WorkerActor:
    """The process of a training worker."""

    def __init__(self, *settings: Any) -> None:
        _adopt(*settings)
        from rltrain.distributed.worker import Worker  # Loads torch, which reads those variables.

        self._worker = Worker()

    def exchange(self, request: bytes) -> bytes:
        return self._worker.handle(request)

    @ray.method(concurrency_group="aside")
    def exchange_aside(self, request: bytes) -> bytes:
        """In another thread, beside whatever `exchange` is doing."""
        return self._worker.handle(request)


@dataclass(frozen=True)
class ActorClient(RpcClient):
    """The client of a server in a Ray actor. It is picklable, so that a worker can reach an engine."""

    actor: Any
    entry: str = "exchange"

    def exchange(self, request: Any) -> Future[bytes]:
        future: Future[bytes] = Future()

        def call() -> bytes:
            try:
                sent = getattr(self.actor, self.entry).remote(request)
                future.add_done_callback(lambda done: done.cancelled() and in_background(lambda: ray.cancel(sent)))
                reply: bytes = sent.future().result()
            except ray.exceptions.RayError as error:
                raise DiedError(_cause(error)) from None
            return reply

        # Even handing Ray a request can block, if this node's own Ray is stuck.
        in_background(call).add_done_callback(lambda done: complete(future, done.result))
        return future

    def close(self) -> None:
        wait([in_background(lambda: ray.kill(self.actor))], timeout=5)


def _cause(error: BaseException) -> str:
    text = str(error)
    if "connection error" in text or isinstance(error, ray.exceptions.ActorUnavailableError):
        return "its process died. It or its node crashed or was killed, perhaps for lack of memory"
    if detail := re.search(r"(?:exit detail:|The actor died because|The actor is dead because) ([^\n]{1,200})", text):
        return f"its process died: {detail[1].rstrip('. ')}"
    return describe(error)
