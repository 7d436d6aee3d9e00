"""Decides where a run's models and engines live, in this process or on Ray, and starts them there."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import cloudpickle
import torch

from rltrain.backends.fsdp import FsdpScorer
from rltrain.backends.fsdp.team import Team
from rltrain.backends.protocol import Compute
from rltrain.backends.proxy import taking_turns
from rltrain.backends.roster import Roster
from rltrain.cluster import session
from rltrain.cluster.layout import Layout, seat
from rltrain.config.schema import Config, EngineGroupConfig, LoraConfig
from rltrain.engines.launch import make_server
from rltrain.engines.link import Link, ProcessLink
from rltrain.engines.pool import EnginePool, Updates
from rltrain.engines.protocol import Engine
from rltrain.engines.server import ServerSpec
from rltrain.engines.torch import TorchEngine
from rltrain.engines.vllm import TEMPERATURES
from rltrain.errors import InputError
from rltrain.models.flash import flash_obstacle
from rltrain.models.loading import choose_device, choose_dtype
from rltrain.models.lora import read_adapter
from rltrain.models.on_policy import deterministic_kernels
from rltrain.models.transfer import Receipt, WeightSender

if TYPE_CHECKING:
    from rltrain.cluster.placement import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    compute: Compute
    models: dict[str, Any]
    """As `Roster.build` returns them. Empty in a run that only samples."""
    engine: Engine | None
    """None in a run that samples nothing."""
    frozen: Mapping[str, Engine]
    send: Callable[[WeightSender, int], Receipt] | None
    """Gives `engine` its weights, if it needs any."""


class Deployment:
    """Making one refuses what cannot run here, and starts nothing. Whatever it starts later, `stack` ends."""

    def __init__(self, config: Config, stack: ExitStack) -> None:
        self._config, self._stack = config, stack
        self._address = session.named_address(config.cluster.address)
        self._placement: Placement | None = None
        if self._address:
            stack.enter_context(session.joined(self._address))
            from rltrain.cluster.placement import free_devices, has_gpus

            on_gpus = config.trainer.device == "cuda" or (config.trainer.device == "auto" and has_gpus())
        else:
            on_gpus = choose_device(config.trainer.device).type == "cuda"
        self._device: Literal["cpu", "cuda"] = "cuda" if on_gpus else "cpu"
        self._unit = "GPU" if on_gpus else "CPU"
        wants_vllm = config.rollout.engine == "vllm" or (config.rollout.engine == "auto" and on_gpus)
        self._kind: Literal["torch", "vllm"] = "vllm" if wants_vllm and find_spec("vllm") else "torch"
        self._layout = layout = Layout.of(config, on_gpus)
        alone = layout.devices == 1 and len(layout.engines) <= 1 and not config.trainer.fsdp.cpu_offload
        self._in_process = alone and not self._address and not self.samples_ahead
        self._check_settings()
        if self._address:
            free = free_devices(self._unit, layout.devices)
            self._seating = seat(layout, free, self._unit, f"the cluster at {self._address}")
        elif on_gpus:
            seat(layout, {"here": torch.cuda.device_count()}, self._unit, "this machine")

    def _check_settings(self) -> None:
        config, groups = self._config, self._layout.engines.values()
        rollout = config.rollout
        needing_vllm = {
            "rollout.tp": any(group.tp > 1 for group in groups),
            "rollout.fp8": any(self._fp8(group) for group in groups),
            "rollout.vllm": any(group.vllm or rollout.vllm for group in groups),
        }
        for key, given in needing_vllm.items():
            if given and self._kind != "vllm":
                raise InputError(f"{key} has no effect on the torch engine. Set rollout.engine=vllm.")
        if needing_vllm["rollout.fp8"] and self._device == "cpu":
            raise InputError("rollout.fp8 needs a GPU with compute capability 8.9 or later.")
        for key, value in [("rollout.temperature", rollout.temperature), ("eval.temperature", config.eval.temperature)]:
            if self._kind == "vllm" and groups and value and not TEMPERATURES[0] <= value <= TEMPERATURES[1]:
                raise InputError(f"{key}: vLLM samples at {TEMPERATURES[0]} to {TEMPERATURES[1]}, not {value:g}.")
        if config.model.flash_attn is True and self._device == "cpu":
            obstacle = flash_obstacle(torch.device("cpu"), torch.bfloat16)
            raise InputError(f"model.flash_attn=true, but this run cannot use flash-attn: {obstacle}.")
        if rollout.transport != "auto" and self._shares_tensors:
            raise InputError("rollout.transport has no effect: this run samples from the trainer's own tensors.")

    @property
    def _shares_tensors(self) -> bool:
        return self._in_process and self._kind == "torch" and not any(g.model for g in self._layout.engines.values())

    def _fp8(self, group: EngineGroupConfig) -> bool:
        return self._config.rollout.fp8 if group.fp8 is None else group.fp8

    @property
    def samples_ahead(self) -> bool:
        return self._config.rollout.max_staleness > 0 and not self._config.rollout.load

    @property
    def samples_in_fp8(self) -> bool:
        return any(self._fp8(group) for group in self._layout.engines.values() if not group.frozen)

    def start(self, marker: Path, max_length: Callable[[str | None], int], decode: Callable[[list[int]], str]) -> Parts:
        """`marker` is a file in the run's folder. `max_length` is of a frozen group's requests, or the policy's."""
        config, layout = self._config, self._layout
        if not self._in_process:
            self._place(marker)
        compute = self._compute()
        log.info(self._describe(compute))
        if self._in_process and config.rollout.on_policy:
            self._stack.enter_context(deterministic_kernels())
        if self._shares_tensors:
            models = self._models(compute)
            assert config.model.path
            policy = models.get("policy") or FsdpScorer.frozen("policy", config.model.path, config.model, compute)
            local = TorchEngine(policy.network, decode, config.rollout.cache_tokens) if layout.engines else None
            return Parts(compute, models, local, {}, models["policy"].publish if models else None)

        models = {}

        def rest_trainer() -> None:
            for model in models.values():
                model.rest()

        launchers = {name: self._launcher(name, compute, max_length) for name in layout.engines}
        frozen = {}
        for group in {group.name for group in layout.engines.values() if group.frozen}:
            frozen[group] = self._pool(
                {n: launchers.pop(n) for n, g in layout.engines.items() if g.name == group}, None
            )
            frozen[group].launch()
        engine = None
        if launchers:
            updates = Updates(
                self._sender_host(), config.rollout.transport == "cpu", rest_trainer if layout.shares else None
            )
            engine = self._pool(launchers, updates if layout.workers or config.model.lora.init else None)
            if not (layout.shares and self._device == "cuda"):  # There, they start once the trainer has made room.
                engine.launch()
        models |= self._models(compute)
        send = models["policy"].publish if models else None
        if adapter := not models and config.model.lora.init:
            send = partial(_send_adapter, adapter)
        if engine and layout.shares:
            return Parts(compute, {r: taking_turns(m, engine.sleep) for r, m in models.items()}, engine, frozen, send)
        return Parts(compute, models, engine, frozen, send)

    def _place(self, marker: Path) -> None:
        layout = self._layout
        if not self._address:
            # On a CPU, a layout may have more processes than the machine has cores.
            cpus, gpus = (0, torch.cuda.device_count()) if self._device == "cuda" else (layout.devices, 0)
            self._stack.enter_context(session.private(cpus, gpus))
        import ray

        from rltrain.cluster.placement import Placement

        if not self._address:
            self._seating = seat(layout, {ray.nodes()[0]["NodeID"]: layout.devices}, self._unit, "this machine")
        self._placement = Placement(self._seating, self._unit, marker, self._config.cluster.timeout_s)
        self._stack.callback(self._placement.close)

    def _compute(self) -> Compute:
        config, device = self._config, torch.device(self._device)
        # Only in float32 can two different sets of kernels agree closely.
        setting = "float32" if config.rollout.on_policy and config.model.dtype == "auto" else config.model.dtype
        if self._placement and self._address and self._device == "cuda":  # The driver may have no GPU to ask.
            dtype = self._placement.on_seats(range(1), choose_dtype, setting, device)[0]
        else:
            dtype = choose_dtype(setting, device)
        rollout = config.rollout
        return Compute(device, dtype, rollout.temperature, config.trainer.micro_batch_tokens, rollout.on_policy)

    def _describe(self, compute: Compute) -> str:
        layout, dtype = self._layout, str(compute.dtype).removeprefix("torch.")
        where = f"Running on {self._device} in {dtype}"
        if self._placement is None:
            return f"{where}, without Ray{f', sampling with {self._kind}' if layout.engines else ''}."
        nodes = len(set(self._seating.nodes))
        cluster = f"{nodes} node{'s' * (nodes > 1)} of the Ray cluster at {self._address}" if self._address else None
        parts = [f"{layout.workers} worker{'s' * (layout.workers != 1)}"] if layout.workers else []
        if layout.engines:
            sharing = ", taking turns with them" if layout.shares else ""
            parts.append(f"{self._kind} as {', '.join(layout.engines)}{sharing}")
        return f"{where}, on {cluster or 'a private Ray'}: {'; '.join(parts)}."

    def _threads(self, running_at_once: int) -> int | None:
        """Each process's share of this machine's cores. None on a cluster, where the node decides."""
        if self._address:
            return None
        if given := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
            return int(given)
        return max(1, torch.get_num_threads() // (running_at_once if self._layout.shares else self._layout.devices))

    def _models(self, compute: Compute) -> dict[str, Any]:
        config, count = self._config, self._layout.workers
        if not count:
            return {}
        if self._placement is None:
            return Roster.of(config, compute).build(Team())
        from rltrain.cluster.workers import Workers

        links = [self._placement.start_worker(rank, self._threads(count)) for rank in range(count)]
        hosts = [self._placement.seats[index].host for index in self._seating.workers]
        workers = Workers(links, hosts, self._device == "cuda", config.cluster.timeout_s)
        return workers.build(Roster.of(config, compute), config.trainer, config.algorithm.loss)

    def _sender_host(self) -> str:
        if self._placement is None:
            return Updates.host
        if self._seating.workers:
            return self._placement.seats[self._seating.workers[0]].host
        import ray

        return str(ray.util.get_node_ip_address())

    def _launcher(self, name: str, compute: Compute, max_length: Callable[[str | None], int]) -> Callable[[], Link]:
        config, group = self._config, self._layout.engines[name]
        adapts = not group.frozen and (self._layout.workers or config.model.lora.init)
        lora = config.model.lora if adapts else LoraConfig()
        spec = ServerSpec(
            kind=self._kind,
            model=config.model.model_copy(update={"path": group.model or config.model.path, "lora": lora}),
            device=self._device,
            dtype="float32" if compute.dtype == torch.float32 else "bfloat16",
            max_length=max_length(group.name if group.frozen else None),
            tp=group.tp,
            cache_tokens=config.rollout.cache_tokens,
            fp8=self._fp8(group),
            on_policy=config.rollout.on_policy,
            shares_device=self._layout.shares and not group.frozen,
            arguments=config.rollout.vllm | group.vllm,
        )
        recipe = cloudpickle.dumps(partial(make_server, spec))
        if self._placement is None:
            return partial(ProcessLink, recipe, {})
        threads = self._threads(sum(group.tp for group in self._layout.engines.values()))
        return partial(self._placement.start_engine, name, recipe, threads)

    def _pool(self, launchers: Mapping[str, Callable[[], Link]], updates: Updates | None) -> EnginePool:
        pool = EnginePool(launchers, updates, self._config.cluster.timeout_s, self._config.cluster.max_restarts)
        self._stack.callback(pool.close)
        return pool


def _send_adapter(folder: str, sender: WeightSender, version: int) -> Receipt:
    return sender(read_adapter(folder).items(), version)
