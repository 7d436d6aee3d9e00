"""Reserves a plan's devices in the Ray cluster, and starts actors on them."""

import ipaddress
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rltrain.distributed.actors import ActorClient, DeviceSlot, EngineActor, WorkerActor, inspect_slot
from rltrain.distributed.layout import DevicePlan
from rltrain.errors import InputError, describe
from rltrain.rpc.client import in_background

T = TypeVar("T")
_SETTLE_S, _RESERVE_S = 10.0, 60.0
_WORKER_THREADS: dict[str, Any] = {"concurrency_groups": {"aside": 2}}


def free_devices(unit: str, needed: int) -> dict[str, int]:
    """By node. Ray takes a moment to count the devices of a run that has just ended as free."""
    deadline = time.monotonic() + (_SETTLE_S if ray.cluster_resources().get(unit, 0) >= needed else 0)
    while True:
        free = {node: int(resources.get(unit, 0)) for node, resources in available_resources_per_node().items()}
        if sum(free.values()) >= needed or time.monotonic() > deadline:
            return free
        time.sleep(0.1)


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


class Placement:
    """A Ray placement group with a bundle for each device of a plan. `unit` is the resource that is one device."""

    def __init__(self, plan: DevicePlan, unit: str, marker: Path | None, timeout_s: float) -> None:
        """`marker` is a file of the run's folder, if it has one, which every worker must be able to see."""
        self._plan, self._unit, self._timeout_s = plan, unit, timeout_s
        selectors = [{"ray.io/node-id": node} for node in plan.nodes]
        self._group = ray.util.placement_group([{unit: 1}] * len(selectors), bundle_label_selector=selectors)
        try:
            if not self._group.wait(_RESERVE_S):
                raise InputError(f"Another job took some of the cluster's free {unit}s before this run could.")
            self.slots: list[DeviceSlot] = self.run_on(range(len(selectors)), inspect_slot, marker and str(marker))
            blind = [self.slots[i].host for i in plan.workers if not self.slots[i].sees_folder]
            if marker and blind:
                raise InputError(f"run.dir: node {blind[0]} cannot see {marker.parent}. Use a shared file system.")
        except BaseException:
            self.close()
            raise

    @property
    def sender_host(self) -> str:
        """Where weights come from: the first worker or, without workers, the driver."""
        workers = self._plan.workers
        return self.slots[workers[0]].host if workers else str(ray.util.get_node_ip_address())

    def run_on(self, indices: range, function: Callable[..., T], *args: Any) -> list[T]:
        """Calls the function once on each of those devices."""
        task: Any = ray.remote(function)
        try:
            calls = [task.options(max_retries=0, **self._on(index)).remote(*args) for index in indices]
            return list(ray.get(calls, timeout=self._timeout_s))
        except ray.exceptions.RayError as error:
            cause = describe(getattr(error, "cause", None) or error)
            raise InputError(f"A node cannot run rltrain. Install the same version on each. {cause}") from None

    def start_worker(self, rank: int, threads: int | None) -> ActorClient:
        index = self._plan.workers[rank]
        actor: Any = ray.remote(**_WORKER_THREADS)(WorkerActor)
        return ActorClient(actor.options(**self._on(index)).remote(*self._settings(index, threads, {})))

    def start_engine(self, name: str, make_server: bytes, threads: int | None) -> ActorClient:
        """It asks Ray for no device: a worker may hold the same one, and an engine's may lie in several bundles."""
        indices = self._plan.engines[name]
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(self.slots[index].gpu or "" for index in indices).strip(",")}
        actor: Any = ray.remote(EngineActor)
        options = self._on(indices[0]) | {"num_cpus": 0, "num_gpus": 0, "resources": {}}
        return ActorClient(actor.options(**options).remote(make_server, *self._settings(indices[0], threads, gpus)))

    def close(self) -> None:
        """Ends its actors too."""
        wait([in_background(lambda: ray.util.remove_placement_group(self._group))], _SETTLE_S)

    def _on(self, index: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        # Ray takes its own two resources by name only.
        built_in = {"CPU": {"num_cpus": 1}, "GPU": {"num_gpus": 1}}
        one_device: dict[str, Any] = built_in.get(self._unit) or {"resources": {self._unit: 1}}
        return {"scheduling_strategy": strategy, "num_cpus": 0, "num_gpus": 0, **one_device}

    def _settings(self, index: int, threads: int | None, environment: dict[str, str]) -> tuple[Any, ...]:
        slot, node = self.slots[index], self._plan.nodes[index]
        if threads is None:  # Its device's share of the node's cores.
            resources = next(entry["Resources"] for entry in ray.nodes() if entry["NodeID"] == node)
            threads = max(1, int(resources.get("CPU", 1) // resources[self._unit]))
        # gloo would look up the host's name, which many systems resolve to an address that no other node can reach.
        defaults = {"GLOO_SOCKET_IFNAME": slot.interface} if slot.interface else {}
        if slot.interface and ipaddress.ip_address(slot.host).is_loopback:
            defaults["NCCL_SOCKET_IFNAME"] = slot.interface
        import_path = [os.path.abspath(entry) for entry in sys.path]
        return {**environment, "OMP_NUM_THREADS": str(threads)}, defaults, import_path
