"""Estimates the memory that a run needs, from its models' configs. docs/memory-estimate.md gives the method."""

from dataclasses import dataclass
from textwrap import fill

from rltrain.config.schema import Config
from rltrain.distributed.hardware import AvailableMemory, Hardware
from rltrain.distributed.layout import ProcessLayout
from rltrain.memory.engines import EngineEstimator
from rltrain.memory.model_shape import count, count_nf4
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import MemoryTerm, Workload, amount, gib, total
from rltrain.memory.workers import WorkerEstimator
from rltrain.models.nf4.weights import BYTES_PER_WEIGHT
from rltrain.weight_sync.buckets import BUCKET_BYTES

ASSUMED_GPU_GIB = 80


@dataclass(frozen=True)
class Phase:
    """What one device holds at one time."""

    title: str
    terms: list[MemoryTerm]
    devices: int = 1
    """How many hold as much."""

    @property
    def bytes(self) -> float:
        return total(self.terms)


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a run needs, in each of a step's phases."""

    worker: Phase | None
    """The fullest one, in an update."""
    engines: dict[str, Phase]
    """By group."""
    adds_up: bool
    """Whether the phases share one memory all the time, as separate processes on CPUs do."""
    weight_sync: MemoryTerm | None
    """Where workers and engines take turns on a GPU: the moment at which both have their weights there."""
    host: list[MemoryTerm]
    """For each GPU."""
    loading: MemoryTerm | None
    """In host memory, for each GPU, until the workers have their shards."""

    def training_bytes(self, rough: float = 1.0) -> float:
        """On the fullest GPU, or on all CPUs together. `rough` multiplies the terms that are not exact."""
        if self.adds_up:
            phases = [self.worker, *self.engines.values()]
            return sum(total(phase.terms, rough) * phase.devices for phase in phases if phase)
        syncing = self.weight_sync.bytes if self.weight_sync else 0
        return max(total(self.worker.terms, rough), syncing) if self.worker else 0

    def sampling_bytes(self, rough: float = 1.0) -> float:
        if self.adds_up:
            return self.training_bytes(rough)
        return max((total(phase.terms, rough) for phase in self.engines.values()), default=0)

    @property
    def peak_bytes(self) -> int:
        return round(max(self.training_bytes(), self.sampling_bytes()))

    def render(self) -> str:
        """As a table for each GPU."""
        rows: list[tuple[str, float, str]] = []
        for name, phase in [("Training", self.worker), *((f"Engines {n}", p) for n, p in self.engines.items())]:
            if phase:
                rows += [(name, phase.bytes, phase.title), *((f"  {t.name}", t.bytes, t.how) for t in phase.terms)]
        rows += [(term.name, term.bytes, term.how) for term in (self.weight_sync, self.loading) if term]
        if self.host:
            parts = ", ".join(f"{term.name} {gib(term.bytes)}" for term in self.host)
            rows.append(("Host memory", total(self.host), f"For each GPU: {parts}"))
        why = "The largest, as they are colocated" if self.weight_sync else "The fullest GPU"
        rows.append(("Peak", self.peak_bytes, f"{why}. CUDA's context, NCCL and fragmentation come on top."))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'Memory per GPU':<{width}} {'GiB':>7}  How"]
        for name, size, how in rows:
            start = f"{name:<{width}} {gib(size):>7}  "
            lines.append(fill(how, 120, initial_indent=start, subsequent_indent=" " * len(start)))
        return "\n".join(lines)


def assumed_gpus(config: Config, size_gib: float = ASSUMED_GPU_GIB) -> Hardware:
    """GPUs that have bfloat16, with vLLM installed. About 1% of what a GPU is sold with is not a program's to use."""
    with_vllm, size = config.engine != "torch", 0.99 * size_gib * 2**30
    width = 4 if config.model.dtype_setting(config.rollout.on_policy, with_vllm) == "float32" else 2
    return Hardware("cuda", width, with_vllm, AvailableMemory(size, size, size))


def estimate(config: Config, longest_prompt: int, hardware: Hardware | None = None) -> MemoryEstimate:
    """For single turns, by default on `assumed_gpus`. What is left to the memory plan counts at its fastest."""
    workload = Workload(longest_prompt, longest_prompt + config.rollout.max_new_tokens)
    return estimate_for(config, RunModels.of(config), hardware or assumed_gpus(config), workload)


def estimate_for(config: Config, models: RunModels, hardware: Hardware, workload: Workload) -> MemoryEstimate:
    on_gpus = hardware.device == "cuda"
    layout = ProcessLayout.of(config, on_gpus)
    workers = WorkerEstimator(config, models.by_role, hardware, workload).each() if layout.workers else []
    worker = max(workers, key=lambda each: total(each.terms), default=None)
    training = Phase(worker.title, worker.terms, layout.workers) if worker else None
    host, loading = ([*worker.offloaded], _loading(config, models)) if worker and on_gpus else ([], None)

    apart = config.cluster.address or config.trainer.backend == "megatron" or config.trainer.fsdp.cpu_offload
    alone = layout.devices == len(layout.engines) == 1 and not (apart or models.by_group or hardware.with_vllm)
    engines, resting = {}, []
    for name, engine in engine_estimators(config, models, hardware, workload).items():
        group, weights = engine.group, engine.weights()
        if worker and alone:
            how = "whose weights it samples from, with their optimizer"
            terms = engine.on_torch(MemoryTerm("trainer", total(worker.states), how, exact=True))
            engines[name] = Phase("The torch engine, between updates", terms)
            continue
        if hardware.with_vllm and on_gpus:
            engines[name] = Phase(f"vLLM x {group.replicas}, tp {group.tp}", engine.on_vllm())
        else:
            devices = group.replicas * group.tp
            engines[name] = Phase(f"The torch engine x {group.replicas}", engine.on_torch(weights), devices)
        if layout.shares and not group.frozen:
            resting.append(weights.bytes)
    if not (worker and resting and on_gpus):
        return MemoryEstimate(training, engines, not (on_gpus or alone), None, host, loading)
    sent = max(each.synced for each in workers)
    how = f"The engine's weights {gib(max(resting))} + the worker's trained ones {gib(sent)} + a bucket"
    if not any(term.name in ("offload", "cpu_offload") for term in host):
        host.append(MemoryTerm("the resting worker", total(worker.states), "weights and optimizer", exact=True))
    host.append(MemoryTerm("the sleeping engine", max(resting), "weights", exact=True))
    weight_sync = MemoryTerm("Weight sync", max(resting) + sent + BUCKET_BYTES["cuda"], how, exact=True)
    return MemoryEstimate(training, engines, False, weight_sync, host, loading)


def engine_estimators(
    config: Config, models: RunModels, hardware: Hardware, workload: Workload
) -> dict[str, EngineEstimator]:
    """By group."""
    layout = ProcessLayout.of(config, hardware.device == "cuda")
    return {
        group.name: EngineEstimator(config, layout, group, models.served_by(group.name), hardware, workload)
        for group in layout.engines.values()
    }


def _loading(config: Config, models: RunModels) -> MemoryTerm | None:
    """Workers map a model's files and so share them, but each makes its own copy of what it fuses or quantises."""
    if small := max(count_nf4(model.params) for model in models.by_role.values()):
        how = f"In host memory, for each GPU: {amount(small)} in nf4 x {BYTES_PER_WEIGHT} bytes"
        return MemoryTerm("Loading", small * BYTES_PER_WEIGHT, how)
    experts = max(count(model.params, "experts") for model in models.by_role.values())
    if not experts or config.trainer.backend == "megatron":
        return None
    how = f"In host memory, for each GPU: {amount(experts)} of experts x 2 bytes, unless their files have them fused"
    return MemoryTerm("Loading", 2 * experts, how)
