"""Starts a run's models and engines on its cluster, and connects them."""

import gc
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import torch

from rltrain.backends.colocated import Colocated
from rltrain.backends.fsdp import FsdpScorer
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Backend, Compute, Scorer
from rltrain.config.adapter import base_quantization, frozen_model, is_adapter, merge_advice, read_options
from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig, ModelConfig
from rltrain.config.schema.rollout import EngineGroupConfig
from rltrain.distributed.cluster import Cluster
from rltrain.distributed.hardware import Hardware
from rltrain.distributed.teacher import ServedTeacher
from rltrain.engines.launch import make_server
from rltrain.engines.pool import EnginePool
from rltrain.engines.protocol import Engine
from rltrain.engines.server import ServerSpec
from rltrain.engines.torch import TorchEngine
from rltrain.engines.vllm.arguments import check_updates
from rltrain.errors import InputError
from rltrain.models.adapters import check_base, is_other_base
from rltrain.models.loading import inspect_model
from rltrain.models.on_policy import deterministic_kernels
from rltrain.weight_sync.transfer import PoolTransfer, SharedTensors

log = logging.getLogger(__name__)

MaxLength = Callable[[str | None], int]
"""The longest prompt with its response, for a frozen group or, given None, for the policy."""


@dataclass(frozen=True)
class Parts:
    """A session's models and engines, once they have started."""

    compute: Compute
    trained: Mapping[str, Backend]
    """The policy and any critic, by role. Empty in a run that only samples."""
    reference: Scorer | None
    teacher: Scorer | None
    """Whether the workers hold it or a frozen group serves it."""
    engine: Engine | None
    """None in a run that samples nothing."""
    frozen: Mapping[str, Engine]
    transfer: PoolTransfer | SharedTensors | None
    """Gives `engine` its weights, if it needs any."""


class Deployment:
    """Which models and engines a config has, and where. Making one refuses what cannot run here, and starts nothing.

    Whatever it starts later, `stack` ends.
    """

    def __init__(self, config: Config, stack: ExitStack, takes_any_sampling: bool = False) -> None:
        """With `takes_any_sampling`, a request to train on may truncate though the settings do not."""
        self._records_masks = takes_any_sampling or bool(config.rollout.truncation)
        self._config, self._stack, self._cluster = config, stack, Cluster(config, stack)
        self._layout, engine = self._cluster.layout, config.engine
        wants_vllm = engine == "vllm" or (engine == "auto" and self._cluster.device == "cuda")
        self._kind: Literal["torch", "vllm"] = "vllm" if wants_vllm and find_spec("vllm") else "torch"
        groups = self._layout.engines.values()
        self.samples_ahead = config.rollout.max_staleness > 0 and not config.rollout.load
        self.samples_in_fp8 = any(config.rollout.is_fp8(group) for group in groups if not group.frozen)
        self.uses_vllm, on_gpu = self._kind == "vllm", self._cluster.device == "cuda"
        config.enforce(
            config.machine_rules(groups, with_vllm=self.uses_vllm, on_gpu=on_gpu, shares_tensors=self._shares_tensors)
        )
        self._check_teacher()
        self._check_base()
        self._check_engines()

    @property
    def uses_ray(self) -> bool:
        return self._cluster.uses_ray

    @property
    def _shares_tensors(self) -> bool:
        apart = self.uses_ray or self.samples_ahead or any(group.model for group in self._layout.engines.values())
        return self._kind == "torch" and not apart

    def _check_teacher(self) -> None:
        """Models with one tokenizer may pad their embeddings differently. The policy can sample its padding too."""
        model, distill = self._config.model, self._config.distill
        served = (group.model for group in self._layout.engines.values() if group.name == distill.engine_group)
        if not (self._layout.workers and model.path and (path := distill.teacher or next(served, None))):
            return
        trust = model.trust_remote_code
        policy, teacher = inspect_model(model.path, trust, model.lora), inspect_model(path, trust)
        if teacher.vocabulary < policy.vocabulary:
            raise InputError(
                f"distill.{'teacher' if distill.teacher else 'engine_group'}: {path} has {teacher.vocabulary} "
                f"embeddings, so it cannot score all {policy.vocabulary} ids that the policy may sample. Choose a "
                "teacher with the policy's tokenizer and at least as many embeddings."
            )

    def _check_base(self) -> None:
        """Another base may be meant where the user named it, but not where the adapter's own has been overwritten."""
        base, adapter = str(self._config.model.path), self._config.model.lora.init
        if adapter and read_options(adapter).get("base_model_name_or_path") == base:
            check_base(adapter, base)
        elif adapter and is_other_base(adapter, base):
            log.warning(f"{adapter} was trained on other weights than those of {base}, and is now put on these.")
        if adapter and base_quantization(adapter) and self._config.model.quantization != "nf4":
            log.warning(f"{adapter} was trained on a base in nf4, and is now put on one that is not quantised.")

    def _check_engines(self) -> None:
        for group in self._layout.engines.values():
            if group.model and not group.frozen and is_adapter(group.model):
                advice = merge_advice(group.model)
                raise InputError(f"rollout.engine_groups: only a frozen group can serve {group.model}. {advice}")
            if self.uses_vllm:
                model = self._served(group)
                self._config.enforce(model.quantization_rules(None, "vllm"))
                info = inspect_model(str(model.path), model.trust_remote_code, model.lora)
                check_updates(model.lora, info.has_experts, info.quantization if self._is_updated(group) else None)

    def _is_updated(self, group: EngineGroupConfig) -> bool:
        return bool(self._layout.workers) and not group.frozen

    def _served(self, group: EngineGroupConfig) -> ModelConfig:
        model = self._config.model
        if group.frozen and group.model:
            return frozen_model(model, group.model, teaches=group.name == self._config.distill.engine_group)
        lora = model.lora if model.lora.init or self._is_updated(group) else LoraConfig()
        return model.model_copy(update={"path": group.model or model.path, "lora": lora})

    def reserve(self, marker: Path | None) -> Hardware:
        """Takes the devices, and asks what they are. `marker` is a file in the run's folder."""
        config, cluster, self._marker = self._config, self._cluster, marker
        gc.collect()  # The models of this process's earlier runs would count as memory that is taken.
        cluster.reserve(marker)
        self._dtype = cluster.dtype(config.model.dtype_setting(config.rollout.on_policy, self.uses_vllm))
        return Hardware(cluster.device, self._dtype.itemsize, self.uses_vllm, *cluster.memory())

    def start(self, config: Config, max_length: MaxLength, decode: Callable[[list[int]], str]) -> Parts:
        """After `reserve`. `config` has the same settings as before, with the values of a memory plan."""
        rollout, cluster, dtype = config.rollout, self._cluster, self._dtype
        cluster.adopt(config)
        cluster.reserve(self._marker)
        self._config, self._layout = config, cluster.layout
        device, tokens = torch.device(cluster.device), config.trainer.micro_batch_tokens
        compute = Compute(device, dtype, rollout.temperature, tokens, rollout.on_policy, rollout.routing_replay)
        precision = str(dtype).removeprefix("torch.")
        precision += " with the base in nf4" * (config.model.quantization == "nf4")
        log.info(f"Running on {device} in {precision}, {cluster.describe()}: {self._describe()}.")
        if rollout.on_policy and not cluster.uses_ray:
            self._stack.enter_context(deterministic_kernels())
        if not self._shares_tensors:
            return self._start_apart(compute, max_length)
        models = cluster.build_models(ModelSpecs.of(config, compute))
        assert config.model.path
        policy = models.get("policy") or FsdpScorer.frozen("policy", config.model.path, config.model, compute)
        engine = TorchEngine(policy.network, decode, rollout.cache_tokens) if self._layout.engines else None
        reference, teacher = models.pop("reference", None), models.pop("teacher", None)
        transfer = SharedTensors(models["policy"].send_weights, engine) if models and engine else None
        return Parts(compute, models, reference, teacher, engine, {}, transfer)

    def _start_apart(self, compute: Compute, max_length: MaxLength) -> Parts:
        config, layout, cluster = self._config, self._layout, self._cluster
        built: dict[str, Any] = {}
        fixed: list[EnginePool] = []

        def rest_trainer() -> None:
            for model in built.values():
                model.offload()

        def pool(frozen_group: str | None, synced: bool) -> EnginePool:
            launchers = {
                name: cluster.launcher(name, self._recipe(group, compute, max_length(frozen_group)))
                for name, group in layout.engines.items()
                if (group.name if group.frozen else None) == frozen_group
            }
            rest = rest_trainer if synced and layout.shares else None
            made = EnginePool(launchers, config.cluster.timeout_s, config.cluster.max_restarts, synced, rest)
            self._stack.callback(made.close)
            # They load while the trainer does. On its GPUs, they have to wait until it has made room.
            if not (rest and cluster.device == "cuda"):
                made.launch()
            if not synced:
                fixed.append(made)
            return made

        engine = pool(None, bool(layout.workers)) if layout.samples else None
        frozen = {name: pool(name, False) for name in {g.name for g in layout.engines.values() if g.frozen}}
        built |= cluster.build_models(ModelSpecs.of(config, compute))
        # No weight sync waits for these, and their loading must not count towards an episode's time.
        for each in fixed:
            each.await_launch()
        route = cluster.sender_host, config.rollout.transport == "cpu"
        transfer = PoolTransfer(built["policy"].send_weights, engine, *route) if built and engine else None
        models = {role: Colocated(m, engine.sleep) if engine and layout.shares else m for role, m in built.items()}
        served = config.distill.engine_group
        teacher = ServedTeacher(frozen[served]) if served and layout.workers else models.pop("teacher", None)
        reference = models.pop("reference", None)
        return Parts(compute, models, reference, teacher, engine, frozen, transfer)

    def _recipe(self, group: EngineGroupConfig, compute: Compute, max_length: int) -> bytes:
        rollout = self._config.rollout
        spec = ServerSpec(
            kind=self._kind,
            model=self._served(group),
            device=self._cluster.device,
            dtype="float32" if compute.dtype == torch.float32 else "bfloat16",
            max_length=max_length,
            tp=group.tp,
            cache_tokens=rollout.cache_tokens,
            fp8=rollout.is_fp8(group),
            on_policy=rollout.on_policy,
            routing_replay=rollout.routing_replay and not group.frozen,
            sampling_masks=self._records_masks and not group.frozen,
            shares_device=self._layout.shares and not group.frozen,
            arguments=rollout.vllm | group.vllm,
        )
        return bytes(cloudpickle.dumps(partial(make_server, spec)))

    def _describe(self) -> str:
        layout = self._layout
        parts = [f"{layout.workers} worker{'s' * (layout.workers > 1)}"] if layout.workers else []
        if layout.engines:
            names = "" if self._shares_tensors else f" ({', '.join(layout.engines)})"
            colocation = ", colocated" if layout.shares and layout.samples and not self._shares_tensors else ""
            parts.append(f"the {self._kind} engine{names}{colocation}")
        return " and ".join(parts)
