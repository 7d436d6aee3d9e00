"""Where a run's processes live: in and beside the driver, on a private Ray, or on a cluster that it joins."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from rltrain.backends.fsdp.shard_group import ShardGroup
from rltrain.backends.megatron.plan import check_run
from rltrain.backends.model_specs import ModelSpecs
from rltrain.config.schema import Config
from rltrain.distributed import ray_runtime
from rltrain.distributed.hardware import AvailableMemory, gpu_memory, host_memory, process_memory
from rltrain.distributed.layout import ProcessLayout, assign_devices
from rltrain.models.loading import choose_device, choose_dtype
from rltrain.rpc.client import ProcessClient, RpcClient

if TYPE_CHECKING:
    from rltrain.distributed.placement import Placement

_gpus_taken: list[int] = []
"""By each open `Cluster` on this process's private Ray."""


class Cluster:
    """The devices of one run or session, and the means to start its workers and engines on them.

    Making one refuses a layout that does not fit, and starts nothing. Whatever it starts later, `stack` ends.
    Several may be open in one process, and close in any order.
    """

    def __init__(self, config: Config, stack: ExitStack) -> None:
        self._trainer, self._timeout_s, self._stack = config.trainer, config.cluster.timeout_s, stack
        self._address = ray_runtime.named_address(config.cluster.address)
        self._placement: Placement | None = None
        if self._address:
            ray_runtime.hold(stack, self._address)
            from rltrain.distributed.placement import free_devices, has_gpus

            on_gpus = config.trainer.device == "cuda" or (config.trainer.device == "auto" and has_gpus())
        else:
            on_gpus = choose_device(config.trainer.device).type == "cuda"
        self.device: Literal["cpu", "cuda"] = "cuda" if on_gpus else "cpu"
        self._unit = "GPU" if on_gpus else "CPU" if self._address else ray_runtime.PROCESS_SLOT
        self.layout = layout = ProcessLayout.of(config, on_gpus)
        on_megatron = config.trainer.backend == "megatron" and layout.workers > 0
        if on_megatron:
            check_run(config, on_gpus)
        # Those two need a process group, and Megatron a process of its own.
        needs_group = config.trainer.fsdp.cpu_offload or on_megatron
        alone = layout.devices == 1 and len(layout.engines) <= 1 and not needs_group
        self.uses_ray = bool(self._address) or not alone
        if self._address:
            free = free_devices(self._unit, layout.devices)
            self._plan = assign_devices(layout, free, self._unit, f"the cluster at {self._address}")
        elif on_gpus:
            self._check_gpus()

    def _check_gpus(self) -> None:
        """A session without Ray shares the driver's GPU with whatever else is on it. Ray gives each GPU to one."""
        taken = sum(_gpus_taken) if self.uses_ray else 0
        where = f"this machine, where other open sessions hold {taken}," if taken else "this machine"
        assign_devices(self.layout, {"here": torch.cuda.device_count() - taken}, "GPU", where)

    def reserve(self, marker: Path | None = None) -> None:
        """`marker` is a file in the run's folder, if there is one."""
        if self._placement or not self.uses_ray:
            return
        devices = self.layout.devices
        if not self._address:
            if self.device == "cuda":
                self._check_gpus()
                _gpus_taken.append(devices)
                self._stack.callback(_gpus_taken.remove, devices)
            ray_runtime.hold(self._stack, None, cpus=devices, gpus=torch.cuda.device_count())
        from rltrain.distributed.placement import Placement, free_devices

        if not self._address:
            self._plan = assign_devices(self.layout, free_devices(self._unit, devices), self._unit, "this machine")
        self._placement = Placement(self._plan, self._unit, marker, self._timeout_s)
        self._stack.callback(self._placement.close)

    def dtype(self, setting: str) -> torch.dtype:
        if self._placement and self._address and self.device == "cuda":  # The driver may have no GPU to ask.
            return self._placement.run_on(range(1), choose_dtype, setting, torch.device("cuda"))[0]
        return choose_dtype(setting, torch.device(self.device))

    def memory(self) -> tuple[AvailableMemory, AvailableMemory | None]:
        """`Hardware.memory` and `Hardware.host`, as the reserved devices' own nodes see them."""
        devices, placement = self.layout.devices, self._placement
        host = host_memory().scaled(1 / devices)
        if placement:
            on_node = Counter(self._plan.nodes)
            shares = zip(placement.slots, self._plan.nodes, strict=True)
            host = AvailableMemory.least(slot.host_memory.scaled(1 / on_node[node]) for slot, node in shares)
        if self.device == "cuda":
            return AvailableMemory.least(
                placement.run_on(range(devices), gpu_memory)
            ) if placement else gpu_memory(), host
        if self._address:
            return host.scaled(devices), None
        # Each process inherits the driver's limits, and has them to itself.
        processes = self.layout.workers + len(self.layout.engines) if placement else 1
        return AvailableMemory.least([host.scaled(devices), process_memory().scaled(processes)]), None

    def adopt(self, config: Config) -> None:
        """Takes the same settings with a memory plan's values. Offloading may need Ray, and so another `reserve`."""
        self._trainer, self.layout = config.trainer, ProcessLayout.of(config, self.device == "cuda")
        self.uses_ray = self.uses_ray or bool(config.trainer.fsdp.cpu_offload)

    def describe(self) -> str:
        if not self.uses_ray:
            return "without Ray"
        if not self._address:
            return "on a private Ray"
        nodes = len(set(self._plan.nodes))
        return f"on {nodes} node{'s' * (nodes > 1)} of the Ray cluster at {self._address}"

    def build_models(self, specs: ModelSpecs) -> dict[str, Any]:
        count = self.layout.workers
        if not count or self._placement is None:
            return specs.build(ShardGroup()) if count else {}
        from rltrain.distributed.workers import Workers

        clients = [self._placement.start_worker(rank, self._threads(count)) for rank in range(count)]
        hosts = [self._placement.slots[index].host for index in self._plan.workers]
        return Workers(clients, hosts, self.device == "cuda", self._timeout_s).build(specs, self._trainer)

    def launcher(self, engine: str, make_server: bytes) -> Callable[[], RpcClient]:
        if self._placement is None:
            return partial(ProcessClient, make_server, {})
        threads = self._threads(sum(group.tp for group in self.layout.engines.values()))
        return partial(self._placement.start_engine, engine, make_server, threads)

    @property
    def sender_host(self) -> str:
        return self._placement.sender_host if self._placement else "127.0.0.1"

    def _threads(self, running_at_once: int) -> int | None:
        """Each process's share of this machine's cores. None on a cluster, where the node decides."""
        if self._address:
            return None
        if given := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
            return int(given)
        return max(1, torch.get_num_threads() // (running_at_once if self.layout.shares else self.layout.devices))
