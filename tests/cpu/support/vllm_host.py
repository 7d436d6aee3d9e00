"""A process that holds vLLM servers and runs the tests' async functions on them. So pytest never imports vLLM."""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

import fork_server
import psutil
import torch

from rltrain.config.schema.model import LoraConfig, ModelConfig
from rltrain.engines.server import ServerSpec
from rltrain.engines.vllm.arguments import environment
from rltrain.errors import InputError, RunStoppedError

LORA = LoraConfig(rank=3, alpha=7)  # A rank that vLLM does not list, and a scale that rounds.


def spec_for(path, lora=None, **changes):
    return ServerSpec("vllm", ModelConfig(path=path, lora=lora or LoraConfig()), "cpu", "float32", 1024, **changes)


def serve(descriptor):
    connection, servers = Connection(descriptor), {}

    async def main():
        while True:
            function, name, arguments = await asyncio.to_thread(connection.recv)
            try:
                result = await asyncio.wait_for(function(servers.get(name), *arguments), 300)
                if function is start:
                    servers[name], result = result
            except Exception as error:
                result = error if isinstance(error, InputError | RunStoppedError) else RuntimeError(repr(error))
            connection.send(result)

    asyncio.run(main())


async def start(_, spec):
    os.environ.update(environment(spec))
    from rltrain.engines.vllm.server import VllmServer

    server = VllmServer(spec)
    return server, await server.start()


async def stop(server):
    server._engine.shutdown()


async def generate(server, *requests):
    return await asyncio.gather(*map(server.generate, requests))


async def update(server, buckets, version, checksums):
    await server.pause()
    await server.begin_update()
    for bucket in buckets:
        await server.receive(bucket)
    return await server.commit(version, checksums)


@dataclass
class Inline:
    """Like a real bucket's, its tensors are spoilt when the next one is opened."""

    tensors: list
    opened = ()

    def open(self, rank, device):
        for _, tensor in Inline.opened:
            tensor.fill_(torch.nan)
        Inline.opened = self.tensors
        return self.tensors


@dataclass
class Sabotage:
    """Changes one value in one rank's memory: in a parameter now, or in an adapter's slot once that is filled."""

    rank: int
    target: str

    def open(self, rank, device):
        from vllm.v1.worker.worker_base import WorkerBase

        gc.unfreeze()
        if rank == self.rank:
            model = next(o for o in gc.get_objects() if issubclass(type(o), WorkerBase)).get_model()
            if self.target in dict(model.named_parameters()):
                model.get_parameter(self.target).data.view(-1)[-1] += 1
            else:
                layer = model.get_submodule(self.target)

                def set_lora(*arguments):
                    del layer.set_lora
                    layer.set_lora(*arguments)
                    layer.lora_b_stacked[-1].view(-1)[0] += 1

                layer.set_lora = set_lora
        return []


@contextlib.contextmanager
def hosting(folder, cold):
    """Gives `run(function, name, *arguments)`, which awaits `function(server, *arguments)` in the host."""
    ours, theirs = socket.socketpair()
    code = f"import vllm_host; vllm_host.serve({theirs.fileno()})"
    with theirs, (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-c", code] if cold else fork_server.python(code, preloaded="vllm"),
            env={**os.environ, "VLLM_CACHE_ROOT": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[theirs.fileno()],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    connection = Connection(ours.detach())

    def run(function, name, *arguments):
        connection.send_bytes(pickle.dumps((function, name, arguments)))  # `send` would share the tensors.
        assert connection.poll(600), (folder / "output").read_text()
        result = connection.recv()
        if isinstance(result, Exception):
            print((folder / "output").read_text())
            raise result
        return result

    run.output = folder / "output"
    yield run
    # Python's resource tracker ignores SIGTERM, and frees vLLM's shared memory once the others have gone.
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGTERM)
    psutil.wait_procs(children, timeout=5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    connection.close()
