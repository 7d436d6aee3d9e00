"""A private Ray whose training workers stay alive from one run to the next. Tests get it as the fixture `cluster`."""

import gc
import pickle
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import cloudpickle
import pytest

from rltrain.distributed import ray_runtime

CPUS = 4


class WarmCluster:
    """Ray starts with the first test that joins. It is real, and so are the workers, but Ray does not place them."""

    def __init__(self):
        self._stack = ExitStack()
        self._running = self._on_megatron = False
        self._workers, self._users = [], {}
        """The actors, and the placement that holds each one which is in use."""

    @contextmanager
    def joined(self, on_megatron):
        """Within this, every run joins the cluster, as it would join one that its program had started."""
        if not self._running:
            self._stack.enter_context(ray_runtime.private(cpus=CPUS, gpus=0))
            self._running = True
        from rltrain.distributed.placement import Placement

        if on_megatron != self._on_megatron:  # On a CPU, Megatron changes torch for the whole process.
            self._end_workers()
        self._on_megatron, close = on_megatron, Placement.close
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Placement, "start_worker", lambda placement, *_: self._lend(placement))
            patch.setattr(Placement, "close", lambda placement: self._take_back(placement) or close(placement))
            try:
                yield self
            finally:
                self._users.clear()
                self._end_workers_if_stuck()

    def stop(self):
        self._stack.close()
        self._running, self._workers = False, []

    def _lend(self, placement):
        import ray

        from rltrain.distributed.actors import ActorClient, WorkerActor

        if len(self._users) == len(self._workers):
            settings = {"OMP_NUM_THREADS": "1"}, {"GLOO_SOCKET_IFNAME": "lo"}, sys.path
            self._workers.append(ray.remote(num_cpus=0, concurrency_groups={"aside": 2})(WorkerActor).remote(*settings))
        worker = next(worker for worker in self._workers if worker not in self._users)
        self._users[worker] = placement
        worker.__ray_call__.remote(_leave_group)
        return ActorClient(worker)

    def _take_back(self, placement):
        self._users = {worker: user for worker, user in self._users.items() if user is not placement}

    def _end_workers_if_stuck(self):
        """A test of a failure leaves workers dead, asleep or waiting in a collective."""
        import ray

        def answers(call):
            try:
                return ray.get(call, timeout=0)
            except ray.exceptions.RayError:
                return False

        calls = [worker.__ray_call__.remote(lambda _: True) for worker in self._workers]
        ray.wait(calls, num_returns=len(calls), timeout=2)
        if not all(map(answers, calls)):
            self._end_workers()

    def _end_workers(self):
        import ray

        for worker in self._workers:
            ray.kill(worker)
        self._workers = []


@contextmanager
def off_cluster():
    """Within this, a run does not join the cluster: one that needs no Ray stays in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray_runtime, "named_address", lambda _: None)
        yield


def in_actors(clients, call):
    """The results of `call(actor)` in each one's process."""
    import ray

    return ray.get([client.actor.__ray_call__.remote(call) for client in clients])


def _leave_group(actor):
    import torch.distributed as dist
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    if megatron := sys.modules.get("megatron.core.parallel_state"):
        megatron.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It holds on to device meshes, and so to the old groups.
    actor._worker._models = {}
    gc.collect()  # Each group keeps threads polling until the models that use it are collected.


class Engines:
    """Tests get it as the fixture `engines`."""

    plant = None
    """Called on each new engine's server, in its own process, to give it a fault."""

    def __init__(self, patch):
        from rltrain.distributed.cluster import Cluster

        def launcher(cluster, name, make_server):
            return real(cluster, name, cloudpickle.dumps(partial(_make_planted, make_server, self.plant)))

        real = Cluster.launcher
        patch.setattr(Cluster, "launcher", launcher)


def _make_planted(make_server, plant):
    server = pickle.loads(make_server)()
    if plant:
        plant(server)
    return server
