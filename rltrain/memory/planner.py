"""Chooses the fastest `MemoryPlan` that fits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from math import floor

from rltrain.config.schema import Config
from rltrain.config.schema.model import Recomputation
from rltrain.distributed.hardware import PROCESS_BYTES, Hardware
from rltrain.distributed.layout import ProcessLayout
from rltrain.engines.vllm.arguments import gpu_share
from rltrain.memory.activations import default_tokens
from rltrain.memory.estimate import MemoryEstimate, engine_estimators, estimate_for
from rltrain.memory.plan import GPU_SHARE, RECOMPUTATION, MemoryPlan
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import Workload, total
from rltrain.weight_sync.buckets import BUCKET_BYTES

_ROUGH = {"cpu": 1.5, "cuda": 1.2}
"""Multiplies the terms that are not exact. It covers the allocator's fragmentation too."""
_USED_SHARE = 0.95
_CONTEXT_BYTES, _NCCL_BYTES, _RESTING_ENGINE_BYTES = 2**30, 3 * 2**29, 2 * 2**30
"""What lies on a GPU outside PyTorch's allocator."""
_KERNELS_BYTES = 2**27
"""What a process on a CPU goes on to take for compiled kernels and for threads."""
_SMALL_ACTIVATIONS = 2**30
"""Saving less than this is not worth a quarter of a step's speed."""
_FREE_STEPS = 16
"""Free memory counts in so many steps of the total."""
_WORTH_SAVING = 1.1
"""Where nothing fits, a slower plan has to need less by this factor."""
_MOST_GPU_SHARE, _GPU_SHARE_STEPS = 0.9, 20

_SLOWDOWN = {False: 1.0, "selective": 1.2, True: 1.33}
_FIXED_TOKENS = {"cpu": 48, "cuda": 512}
"""A micro-batch costs about as much as so many more tokens."""


@dataclass(frozen=True)
class MemoryPlanner:
    """The plans that the user's settings leave open, and how much memory each needs."""

    config: Config
    workload: Workload
    hardware: Hardware
    models: RunModels

    def estimate(self, plan: MemoryPlan) -> MemoryEstimate:
        return estimate_for(plan.applied_to(self.config), self.models, self.hardware, self.workload)

    def choose(self, earlier: MemoryPlan | None = None) -> MemoryPlan:
        """By the total memory, so that it is the same each time, unless others hold so much that this would not fit.

        `earlier` is what a resumed run last had. It stays if it fits, unless its offloading has become needless.
        """
        memory = self.hardware.memory
        plan = self._fastest(_USED_SHARE * memory.total, memory.total, earlier)
        if min(self.needs(plan), _USED_SHARE * memory.total) > memory.free or self._takes_more_than_is_free(plan):
            step = memory.total / _FREE_STEPS
            room = min(_USED_SHARE * memory.total, memory.free - memory.free % step) if step > 0 else 0
            plan = self._fastest(room, room, plan)
        if earlier and (plan.offloads or not earlier.offloads):
            # The same share of a smaller GPU, or of one that a worker now shares, would leave too little beside it.
            shares = {name: min(share, earlier.gpu_shares.get(name, 1)) for name, share in plan.gpu_shares.items()}
            earlier = replace(earlier, gpu_shares=shares)
            is_same_size = self.needs(earlier) <= max(self.needs(plan), min(memory.free, _USED_SHARE * memory.total))
            if is_same_size and not self._takes_more_than_is_free(earlier):
                return earlier
        return replace(plan, reduced=bool(earlier and earlier.reduced))

    def needs(self, plan: MemoryPlan) -> float:
        """With the margin."""
        found, rough = self.estimate(plan), _ROUGH[self.hardware.device]
        return max(found.training_bytes(rough), found.sampling_bytes(rough)) + self._overhead(found)

    def fits(self, plan: MemoryPlan) -> bool:
        host = self.hardware.host
        fits_host = host is None or total(self.estimate(plan).host) <= host.total
        return fits_host and self.needs(plan) <= _USED_SHARE * self.hardware.memory.total

    def for_longer(self, plan: MemoryPlan, workload: Workload) -> MemoryPlan:
        """For a loaded model that is given a longer trajectory than it was planned for."""
        planner = replace(self, workload=workload)
        pieces = [plan.within(replace(plan, micro_batch_tokens=n, recomputation=r)) for n, r in planner._pieces()]
        room = _USED_SHARE * self.hardware.memory.total
        return _first_within(room, sorted(pieces, key=self._slowdown), planner._training_needs)

    def recomputation(self) -> Sequence[Recomputation]:
        """The modes that are open, fastest first."""
        setting, trainer = self.config.model.gradient_checkpointing, self.config.trainer
        if setting is not None:
            return [setting]
        if trainer.backend == "megatron":
            return [False] if "recompute_granularity" in trainer.megatron.args else [False, True]
        if not all(model.recomputable for role, model in self.models.by_role.items() if role in ("policy", "critic")):
            return [False]
        # On a CPU, what the selective kind keeps fragments the heap, which then takes more than with the full kind.
        return RECOMPUTATION if self.hardware.device == "cuda" else [False, True]

    def smallest(self) -> Iterator[MemoryPlan]:
        """For each way to offload, the least that a run can come down to: a sequence at a time."""
        for plan in self._offloads():
            pieces = replace(plan, micro_batch_tokens=1, recomputation=self.recomputation()[-1])
            yield self._with_engines(pieces, self._caches()[-1], self.hardware.memory.total)

    def _fastest(self, room: float, gpu_bytes: float, ceiling: MemoryPlan | None) -> MemoryPlan:
        """Training comes first, beside the smallest cache. `gpu_bytes` is what vLLM's share is taken from."""
        caches = self._caches()
        if ceiling and ceiling.cache_tokens:
            caches = [ceiling.cache_tokens, *(size for size in caches if size and size < ceiling.cache_tokens)]
        plans: list[MemoryPlan] = []
        for offloaded in self._offloads():
            own = [replace(offloaded, micro_batch_tokens=n, recomputation=r) for n, r in self._pieces()]
            own = [plan.within(ceiling) for plan in own] if ceiling else own
            plans += [replace(plan, cache_tokens=caches[-1]) for plan in sorted(own, key=self._slowdown)]
        plan = _first_within(room, plans, self._training_needs)
        return _first_within(room, [self._with_engines(plan, size, gpu_bytes) for size in caches], self.needs)

    def _pieces(self) -> list[tuple[int, Recomputation]]:
        """A micro-batch holds at least a sequence, so sizes much below that save nothing."""
        trainer = self.config.trainer
        sizes = [trainer.micro_batch_tokens or default_tokens(self.hardware.device)]
        while not trainer.micro_batch_tokens and sizes[-1] * trainer.parallel.cp > max(1, self.workload.response):
            sizes.append(max(1, sizes[-1] // 2))
            if sizes[-1] == 1:
                break
        modes = self.recomputation()
        return list(product(sizes, modes[-1:] if len(modes) > 1 and self._is_wasteful(sizes[0]) else modes))

    def _is_wasteful(self, tokens: int) -> bool:
        """Whether keeping all activations would add much to a run on CPUs, whose memory other programs need too."""
        worker = self.estimate(MemoryPlan(tokens, False)).worker if self.hardware.device == "cpu" else None
        if worker is None:
            return False
        activations = total(term for term in worker.terms if term.name == "activations")
        return activations > max(_SMALL_ACTIVATIONS, total(worker.terms, rough=0) / 4)

    def _slowdown(self, plan: MemoryPlan) -> float:
        return _SLOWDOWN[plan.recomputation] * (1 + _FIXED_TOKENS[self.hardware.device] / plan.micro_batch_tokens)

    def _offloads(self) -> list[MemoryPlan]:
        """Fastest first. Each is slower than any size of micro-batch and any recomputation."""
        trainer, own = self.config.trainer, self.config.trainer.megatron
        helps = self.hardware.device == "cuda" and not self.config.rollout.only and bool(find_spec("ray"))
        on_megatron = trainer.backend == "megatron"

        def values(setting: bool | None, applies: bool) -> list[bool]:
            return [False, True] if setting is None and helps and applies else [bool(setting)]

        ways = product(
            values(trainer.fsdp.cpu_offload, not on_megatron),
            values(own.cpu_adam, on_megatron),
            values(own.offload, on_megatron and len(self.models.by_role) > 1),
        )
        return [MemoryPlan(1, False, fsdp, models, adam) for fsdp, adam, models in ways]

    def _caches(self) -> list[int | None]:
        """Largest first. vLLM on a GPU is given a share instead."""
        config, hardware = self.config, self.hardware
        engines = engine_estimators(config, self.models, hardware, self.workload).values()
        if config.rollout.cache_tokens or not engines or (hardware.with_vllm and hardware.device == "cuda"):
            return [config.rollout.cache_tokens]
        least = max(self.workload.length, self.workload.longest_request)
        most = min(engine.default_tokens for engine in engines)
        if hardware.device == "cuda":  # Where the more rows a step of decoding has, the better.
            most = max(most, *(engine.step_tokens for engine in engines))
        sizes: list[int | None] = [None] if hardware.with_vllm else []  # It allocates all that it is given.
        size = min(most, *(engine.step_tokens for engine in engines)) if hardware.with_vllm else most
        while size > least:
            sizes.append(size)
            size = size * 3 // 4
        return [*sizes, least]

    def _with_engines(self, plan: MemoryPlan, cache_tokens: int | None, gpu_bytes: float) -> MemoryPlan:
        config, hardware, shares = self.config, self.hardware, {}
        if hardware.with_vllm and hardware.device == "cuda":
            layout = ProcessLayout.of(config, on_gpus=True)
            for group in layout.engines.values():
                if GPU_SHARE not in config.rollout.vllm | group.vllm:
                    # A resting worker keeps its context, and gathers the buckets that it sends.
                    worker = _CONTEXT_BYTES + _NCCL_BYTES + 4 * BUCKET_BYTES["cuda"]
                    is_colocated = layout.shares and not group.frozen
                    beside = _RESTING_ENGINE_BYTES + BUCKET_BYTES["cuda"] + worker * is_colocated
                    share = min(_MOST_GPU_SHARE, (_USED_SHARE * gpu_bytes - beside) / hardware.memory.total)
                    # Those sizes are generous, and on a small GPU they would leave the engine next to nothing.
                    share = max(share, gpu_share(is_colocated) * (gpu_bytes / hardware.memory.total))
                    shares[group.name] = max(1, floor(share * _GPU_SHARE_STEPS)) / _GPU_SHARE_STEPS
        return replace(plan, cache_tokens=cache_tokens, gpu_shares=shares)

    def _takes_more_than_is_free(self, plan: MemoryPlan) -> bool:
        """vLLM does not start unless its whole share is free."""
        memory = self.hardware.memory
        margin = min(_NCCL_BYTES + _CONTEXT_BYTES, memory.total / _FREE_STEPS)
        return any(share * memory.total + margin > memory.free for share in plan.gpu_shares.values())

    def _training_needs(self, plan: MemoryPlan) -> float:
        """Infinite for offloading that the host has no room for."""
        found, host = self.estimate(plan), self.hardware.host
        if host and plan.offloads and total(found.host) > host.limit:
            return float("inf")
        return found.training_bytes(_ROUGH[self.hardware.device]) + self._overhead(found)

    def _overhead(self, found: MemoryEstimate) -> float:
        """What is no tensor of the run's."""
        if self.hardware.device == "cpu":
            phases = [found.worker, *found.engines.values()]
            processes = sum(phase.devices for phase in phases if phase)
            return _KERNELS_BYTES + PROCESS_BYTES * processes * (found.adds_up and processes > 1)
        is_one_of_several = found.worker is not None and found.worker.devices > 1
        return _CONTEXT_BYTES + _NCCL_BYTES * is_one_of_several + _RESTING_ENGINE_BYTES * bool(found.weight_sync)


def _first_within(room: float, plans: Sequence[MemoryPlan], needs: Callable[[MemoryPlan], float]) -> MemoryPlan:
    sizes = []
    for plan in plans:
        sizes.append(needs(plan))
        if sizes[-1] <= room:
            return plan
    return next(plan for plan, size in zip(plans, sizes, strict=True) if size <= _WORTH_SAVING * min(sizes))
