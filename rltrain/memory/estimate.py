"""Estimates the memory that a run needs on each GPU, from its models' configs. docs/memory.md gives the method."""

from dataclasses import dataclass
from math import ceil
from textwrap import fill

from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig
from rltrain.config.schema.rollout import EngineGroupConfig
from rltrain.distributed.layout import ProcessLayout
from rltrain.engines.capacity import BYTES_PER_LOGIT
from rltrain.engines.static_batching import PROMPT_TOKENS
from rltrain.engines.vllm.arguments import gpu_share
from rltrain.memory.model_shape import ModelShape, count
from rltrain.memory.workers import MemoryTerm, WorkerEstimator, amount, total
from rltrain.weight_sync.buckets import BUCKET_BYTES

# vLLM's defaults on a GPU of 70 GiB or more.
_VLLM_DEFAULTS = {"max_num_batched_tokens": 16384, "max_num_seqs": 1024}
_VLLM_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class Phase:
    """What one GPU holds at one time."""

    title: str
    terms: list[MemoryTerm]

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
    weight_sync: MemoryTerm | None
    """Where workers and engines are colocated: the moment at which both have their weights on the GPU."""
    host: list[MemoryTerm]
    """For each worker or GPU."""

    @property
    def peak_bytes(self) -> int:
        """The least memory that the fullest GPU must have."""
        phases = [self.worker, self.weight_sync, *self.engines.values()]
        return round(max(phase.bytes for phase in phases if phase))

    def render(self) -> str:
        rows: list[tuple[str, float, str]] = []
        for name, phase in [("Training", self.worker), *((f"Engines {n}", p) for n, p in self.engines.items())]:
            if phase:
                rows += [(name, phase.bytes, phase.title), *((f"  {t.name}", t.bytes, t.how) for t in phase.terms)]
        if self.weight_sync:
            rows.append((self.weight_sync.name, self.weight_sync.bytes, self.weight_sync.how))
        if self.host:
            parts = ", ".join(f"{term.name} {term.bytes / 2**30:.1f}" for term in self.host)
            rows.append(("Host memory", total(self.host), f"For each GPU: {parts}"))
        why = "The largest, as they are colocated" if self.weight_sync else "The fullest GPU"
        rows.append(("Peak", self.peak_bytes, f"{why}. CUDA's context, NCCL and fragmentation come on top."))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'Memory per GPU':<{width}} {'GiB':>7}  How"]
        for name, size, how in rows:
            start = f"{name:<{width}} {size / 2**30:7.1f}  "
            lines.append(fill(how, 120, initial_indent=start, subsequent_indent=" " * len(start)))
        return "\n".join(lines)


def estimate(config: Config, longest_prompt: int, longest_context: int | None = None) -> MemoryEstimate:
    """As if on GPUs that have bfloat16, with vLLM installed. Reads no weights.

    `longest_context` is for episodes of several turns, where all that follows the prompt counts as the response.
    """
    if longest_context:
        config = config.model_copy(deep=True)
        config.rollout.max_new_tokens = longest_context - longest_prompt
    layout, rollout, model = ProcessLayout.of(config, on_gpus=True), config.rollout, config.model
    with_vllm = rollout.engine != "torch"
    width = 4 if config.model.dtype_setting(config.rollout.on_policy, with_vllm) == "float32" else 2
    workers = WorkerEstimator(config, width, longest_prompt + rollout.max_new_tokens)
    worker = max(workers.each(), key=lambda worker: total(worker.terms)) if layout.workers else None
    training, host = (Phase(worker.title, worker.terms), [*worker.offloaded]) if worker else (None, [])

    groups = {group.name: group for group in layout.engines.values()}
    apart = config.cluster.address or config.trainer.backend == "megatron" or config.trainer.fsdp.cpu_offload
    alone = layout.devices == len(layout.engines) == 1 and not any(group.model for group in groups.values())
    engines, shared = {}, []
    for name, group in groups.items():
        shape = workers.models["policy"]
        if group.model or (group.frozen and model.lora.rank):
            plain = model.model_copy(update={"lora": LoraConfig()})
            shape = ModelShape.of(group.model or str(model.path), plain if group.frozen else model)
        engine = _EngineEstimator(config, layout, group, shape, width, longest_prompt)
        if with_vllm:
            engines[name] = Phase(f"vLLM x {group.replicas}, tp {group.tp}", engine.on_vllm())
        elif worker and alone and not apart:
            how = "whose weights it samples from, with their optimizer"
            resident = MemoryTerm("trainer", total(worker.states), how)
            engines[name] = Phase("The torch engine, between updates", engine.on_torch(resident))
            continue
        else:
            engines[name] = Phase(f"The torch engine x {group.replicas}", engine.on_torch(engine.weights()))
        if layout.shares and not group.frozen:
            shared.append(engine.weights().bytes)
    if not (worker and shared):
        return MemoryEstimate(training, engines, None, host)
    sent = max(each.synced for each in workers.each())
    how = f"The engine's weights {max(shared) / 2**30:.1f} + the worker's trained ones {sent / 2**30:.1f} + a bucket"
    if not any(term.name in ("offload", "cpu_offload") for term in host):
        host.append(MemoryTerm("the resting worker", total(worker.states), "weights and optimizer"))
    host.append(MemoryTerm("the sleeping engine", max(shared), "weights"))
    weight_sync = MemoryTerm("Weight sync", max(shared) + sent + BUCKET_BYTES["cuda"], how)
    return MemoryEstimate(training, engines, weight_sync, host)


@dataclass(frozen=True)
class _EngineEstimator:
    """Estimates one GPU of one of a group's engines."""

    config: Config
    layout: ProcessLayout
    group: EngineGroupConfig
    model: ModelShape
    width: int
    prompt: int

    def weights(self) -> MemoryTerm:
        params, group = self.model.params, self.group
        stored = getattr(self.model.config, "quantization_config", None) or {}
        fp8 = self.config.rollout.is_fp8(group) or stored.get("quant_method") == "fp8"
        bits = 8 if fp8 else stored.get("bits")
        small = count(params, "attention", "mlp", "experts") if bits else 0
        size, how = (count(params) - small) * self.width, f"{amount(count(params) - small)} x {self.width} bytes"
        if bits:
            size, how = size + small * bits // 8, f"({amount(small)} x {bits} bits + {how})"
        return MemoryTerm("weights", size / group.tp, how + f" / {group.tp} GPUs" * (group.tp > 1))

    def on_vllm(self) -> list[MemoryTerm]:
        rollout, group, model = self.config.rollout, self.group, self.model
        shares = self.layout.shares and not group.frozen
        given = {**_VLLM_DEFAULTS, "gpu_memory_utilization": gpu_share(shares), **rollout.vllm, **group.vllm}
        tokens, rows = (given[name] or default for name, default in _VLLM_DEFAULTS.items())
        per_token = self._per_token(model.latent_width or max(1, model.key_heads // group.tp) * sum(model.head_widths))
        least = rollout.cache_tokens or self.prompt + rollout.max_new_tokens
        how = f"{'cache_tokens' if rollout.cache_tokens else 'at least'}: {least} tokens x {per_token / 1024:.3g} KiB"
        if not group.frozen:
            batch = self._prompts() * (self.prompt + rollout.group_size * rollout.max_new_tokens)
            how += f". Its share of a step at once would take {batch * per_token / 2**30:.1f} GiB"
        cache = MemoryTerm("cache", least * per_token, how)
        terms = [self.weights(), cache, self._work(tokens, rows, _VLLM_BYTES_PER_LOGIT)]
        if rollout.cache_tokens:  # It then measures nothing, and ignores its share.
            return terms
        share = given["gpu_memory_utilization"] or 1
        how = f"those must fit in gpu_memory_utilization={share:g}; the cache fills the rest of that share"
        return [*terms, MemoryTerm("outside its share", total(terms) * (1 / share - 1), how)]

    def on_torch(self, resident: MemoryTerm) -> list[MemoryTerm]:
        rollout, model, length = self.config.rollout, self.model, self.prompt + self.config.rollout.max_new_tokens
        per_token = self._per_token(model.key_heads * sum(model.head_widths))
        per_row = length * per_token + model.vocabulary * BYTES_PER_LOGIT
        # By default a batch takes up to a quarter of the GPU: on the smallest that will do, a third of the rest.
        budget = rollout.cache_tokens * per_token if rollout.cache_tokens else resident.bytes / 3
        responses = self._prompts() * rollout.group_size
        rows = min(responses, max(1, int(budget // per_row)))
        how = f"{rows} rows x {length} tokens x {per_token / 1024:.3g} KiB"
        if rows < responses:
            how += f". Its share of a step at once would take {responses * per_row / 2**30:.1f} GiB"
        work = self._work(min(PROMPT_TOKENS, ceil(rows / rollout.group_size) * self.prompt), rows, BYTES_PER_LOGIT)
        return [resident, MemoryTerm("cache", rows * length * per_token, how), work]

    def _per_token(self, values: int) -> int:
        return values * self.width * sum(bool(count(layer, "attention")) for layer in self.model.layers)

    def _prompts(self) -> int:
        """How many one engine may be sampling for at once."""
        rollout, engines = self.config.rollout, sum(not group.frozen for group in self.layout.engines.values())
        return ceil(rollout.prompts_per_step * (1 + rollout.max_staleness) / max(1, engines))

    def _work(self, tokens: int, rows: int, each: int) -> MemoryTerm:
        """A forward pass holds one layer's values at a time."""
        model = self.model
        per_token = self.width * (4 * model.hidden + 3 * max(map(model.mlp_width, model.layers)) / self.group.tp)
        how = f"{tokens} tokens x {per_token / 1024:.0f} KiB + {rows} rows x {model.vocabulary} logits x {each} bytes"
        return MemoryTerm("forward pass", tokens * per_token + rows * model.vocabulary * each, how)
