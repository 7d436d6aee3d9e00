"""Reserves a seating's devices in the Ray cluster, and starts actors on them."""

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

from rltrain.distributed.actors import ActorClient, DeviceSlot, EngineActor, WorkerActor, inspect_seat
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
    def __init__(self, seating: DevicePlan, unit: str, marker: Path, timeout_s: float) -> None:
        """`marker` is a file of the run's folder, which every worker must be able to see."""
        self._seating, self._unit, self._timeout_s = seating, unit, timeout_s
        selectors = [{"ray.io/node-id": node} for node in seating.nodes]
        self._group = ray.util.placement_group([{unit: 1}] * len(selectors), bundle_label_selector=selectors)
        try:
            if not self._group.wait(_RESERVE_S):
                raise InputError(f"Another job took some of the cluster's free {unit}s before this run could.")
            self.seats: list[DeviceSlot] = self.on_seats(range(len(selectors)), inspect_seat, str(marker))
            if blind := [self.seats[i].host for i in seating.workers if not self.seats[i].sees_folder]:
                raise InputError(f"run.dir: node {blind[0]} cannot see {marker.parent}. Use a shared file system.")
        except BaseException:
            self.close()
            raise

    @property
    def sender_host(self) -> str:
        """Where weights come from: the first worker or, without workers, the driver."""
        workers = self._seating.workers
        return self.seats[workers[0]].host if workers else str(ray.util.get_node_ip_address())

    def on_seats(self, indices: range, function: Callable[..., T], *args: Any) -> list[T]:
        task: Any = ray.remote(function)
        try:
            calls = [task.options(max_retries=0, **self._on(index)).remote(*args) for index in indices]
            return list(ray.get(calls, timeout=self._timeout_s))
        except ray.exceptions.RayError as error:
            cause = describe(getattr(error, "cause", None) or error)
            raise InputError(f"A node cannot run rltrain. Install the same version on each. {cause}") from None

    def start_worker(self, rank: int, threads: int | None) -> ActorClient:
        index = self._seating.workers[rank]
        actor: Any = ray.remote(**_WORKER_THREADS)(WorkerActor)
        return ActorClient(actor.options(**self._on(index)).remote(*self._settings(index, threads, {})))

    def start_engine(self, name: str, make_server: bytes, threads: int | None) -> ActorClient:
        """It asks Ray for no device: a worker may hold the same one, and an engine's may lie in several bundles."""
        indices = self._seating.engines[name]
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(self.seats[index].gpu or "" for index in indices).strip(",")}
        actor: Any = ray.remote(EngineActor)
        options = self._on(indices[0]) | {"num_cpus": 0, "num_gpus": 0}
        return ActorClient(actor.options(**options).remote(make_server, *self._settings(indices[0], threads, gpus)))

    def close(self) -> None:
        """Ends its actors too."""
        wait([in_background(lambda: ray.util.remove_placement_group(self._group))], _SETTLE_S)

    def _on(self, index: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        on_gpu = self._unit == "GPU"
        return {"scheduling_strategy": strategy, "num_cpus": int(not on_gpu), "num_gpus": int(on_gpu)}

    def _settings(self, index: int, threads: int | None, environment: dict[str, str]) -> tuple[Any, ...]:
        seat, node = self.seats[index], self._seating.nodes[index]
        if threads is None:  # Its device's share of the node's cores.
            resources = next(entry["Resources"] for entry in ray.nodes() if entry["NodeID"] == node)
            threads = max(1, int(resources.get("CPU", 1) // resources[self._unit]))
        # gloo would look up the host's name, which many systems resolve to an address that no other node can reach.
        defaults = {"GLOO_SOCKET_IFNAME": seat.interface} if seat.interface else {}
        if seat.interface and ipaddress.ip_address(seat.host).is_loopback:
            defaults["NCCL_SOCKET_IFNAME"] = seat.interface
        import_path = [os.path.abspath(entry) for entry in sys.path]
        return {**environment, "OMP_NUM_THREADS": str(threads)}, defaults, import_path
