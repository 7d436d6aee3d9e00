"""Real workers and engines that stay alive from one run to the next, since importing torch is most of a tiny run."""

import gc
import pickle
import sys
from contextlib import contextmanager
from functools import partial

import cloudpickle
import pytest
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from rltrain.rpc.client import ProcessClient, RpcClient
from rltrain.rpc.server import RpcServer


class Switchable(RpcServer):
    """In an engine's process: stands for whichever server the present run asked for."""

    server = None

    async def switch(self, make_server, plant):
        if shutdown := getattr(getattr(self.server, "_engine", None), "shutdown", None):
            shutdown()
        self.server = pickle.loads(make_server)()
        if plant:
            plant(self.server)

    def __getattr__(self, name):
        return getattr(self.server, name)


class Kept(RpcClient):
    def __init__(self, link):
        self.link = link

    def exchange(self, message):
        return self.link.exchange(message)

    def close(self):
        pass


class Engines:
    plant = None
    """Called on each new server, in its own process, to give it a fault."""

    def __init__(self, launch):
        self._launch, self.links = partial(launch, cloudpickle.dumps(Switchable)), {}

    def start(self, name, make_server):
        if name not in self.links:
            self.links[name] = self._launch()
        self.links[name].call("switch", make_server, self.plant).result(300)
        return Kept(self.links[name])


@contextmanager
def local_engine():
    """For runs without Ray."""
    engines = Engines(lambda make_server: ProcessClient(make_server, {}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "rltrain.distributed.cluster.ProcessClient", lambda make_server, _: engines.start("", make_server)
        )
        yield engines
    for link in engines.links.values():
        link.close()


def in_actors(links, call):
    import ray

    return ray.get([link.actor.__ray_call__.remote(call) for link in links])


def leave_group(actor):
    if megatron := sys.modules.get("megatron.core.parallel_state"):
        megatron.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It holds on to device meshes, and so to the old groups.
    if megatron:  # Its many groups each keep threads polling until the models that use them are collected.
        actor._worker._models = {}
        gc.collect()
        gc.freeze()  # So that the next collection is quick.


@contextmanager
def cluster():
    """A private Ray, which runs in this process then join."""
    import ray

    from rltrain.distributed import ray_runtime
    from rltrain.distributed.actors import ActorClient, EngineActor, WorkerActor
    from rltrain.distributed.placement import Placement

    settings, workers = ({"OMP_NUM_THREADS": "1"}, {"GLOO_SOCKET_IFNAME": "lo"}, sys.path), {}
    engines = Engines(
        lambda make_server: ActorClient(ray.remote(num_cpus=0)(EngineActor).remote(make_server, *settings))
    )

    def start_worker(self, rank, threads):
        if rank not in workers:
            workers[rank] = ray.remote(num_cpus=0, concurrency_groups={"aside": 1})(WorkerActor).remote(*settings)
        workers[rank].__ray_call__.remote(leave_group)
        return ActorClient(workers[rank])

    with ray_runtime.private(cpus=4, gpus=0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placement, "start_worker", start_worker)
        patch.setattr(Placement, "start_engine", lambda self, name, server, threads: engines.start(name, server))
        yield engines
