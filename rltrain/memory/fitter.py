"""`Fitter`: makes a session's memory plan, and changes it where the session needs more than was planned."""

import logging
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from rltrain.backends.batching import Lengths
from rltrain.config.keys import within
from rltrain.config.schema import Config
from rltrain.config.schema.model import Recomputation
from rltrain.distributed.hardware import Hardware
from rltrain.errors import describe
from rltrain.memory.activations import default_tokens
from rltrain.memory.plan import RECOMPUTATION, MemoryPlan
from rltrain.memory.planner import MemoryPlanner
from rltrain.memory.refusal import refuse_what_cannot_fit
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import Workload, gib, total
from rltrain.types import Trajectory

log = logging.getLogger(__name__)

PlanRecord = dict[str, Any]
"""A plan and what it was made for, as JSON."""
_CONDITIONS = (
    "model",
    *(f"trainer.{key}" for key in ("backend", "workers", "micro_batch_tokens", "parallel", "fsdp", "megatron")),
    *(f"rollout.{key}" for key in ("max_new_tokens", "replicas", "tp", "engine_groups", "vllm", "cache_tokens")),
)


class Fitter:
    """A session's `MemoryPlan`. Making one logs it, or refuses what cannot fit. It loads no weights."""

    def __init__(
        self, config: Config, workload: Workload, hardware: Hardware, earlier: PlanRecord | None = None
    ) -> None:
        """`earlier` is the `record` of the run that this one resumes."""
        self._config, self._workload, self._made_for = config, workload, _conditions(config, hardware)
        self.models: list[Any] = []
        """The loaded models, which follow the plan."""
        self.remember: Callable[[PlanRecord], None] = lambda record: None
        """Is called whenever the plan changes."""
        remembered = _read(earlier, self._made_for)
        self._planner: MemoryPlanner | None = None
        try:
            planner = MemoryPlanner(config, workload, hardware, RunModels.of(config))
            self.plan = planner.choose(remembered)
        except Exception as error:  # Loading says what is wrong with the model, if anything is.
            self.plan = remembered or _as_given(config, hardware)
            log.info(f"Memory plan: {self.plan.describe(not config.rollout.only)}. No estimate: {describe(error)}")
            return
        self._planner = planner
        if not planner.fits(self.plan):
            refuse_what_cannot_fit(planner)
        announce(planner, self.plan, is_resumed=self.plan == remembered)

    @property
    def record(self) -> PlanRecord:
        return {"made_for": self._made_for, **asdict(self.plan)}

    @property
    def state(self) -> dict[str, float]:
        """For a session's checkpoint."""
        level = RECOMPUTATION.index(self.plan.recomputation)
        return {"micro_batch_tokens": self.plan.micro_batch_tokens, "recomputation": level} if self.plan.reduced else {}

    def restore(self, state: Mapping[str, float]) -> None:
        """Takes over a checkpoint's reductions, where the user has set nothing."""
        if "recomputation" in state and self._can_refit:
            tokens = self._config.trainer.micro_batch_tokens or int(state["micro_batch_tokens"])
            mode = RECOMPUTATION[int(state["recomputation"])]
            saved = MemoryPlan(tokens, mode if mode in self._modes else self.plan.recomputation)
            if (plan := self.plan.within(saved)) != self.plan:
                log.info(f"Memory plan, as the checkpoint's session had reduced it: {plan.describe_pieces()}.")
            self.adopt(replace(plan, reduced=True))

    def adopt(self, plan: MemoryPlan) -> None:
        before, self.plan = self.plan, plan
        if plan.describe_pieces() != before.describe_pieces():
            for model in self.models:
                model.refit(plan.micro_batch_tokens, plan.recomputation)
        if plan != before:
            self.remember(self.record)

    def expect(self, trajectories: Sequence[Trajectory]) -> None:
        """Plans again for a trajectory that is longer than any so far. A control group kills without an error."""
        if (workload := covering(self._workload, trajectories)) == self._workload:
            return
        self._workload, length = workload, max(workload.length, workload.tree_tokens)
        if self._planner and self._can_refit and (plan := self._planner.for_longer(self.plan, workload)) != self.plan:
            log.info(f"Memory plan, for a sequence of {length} tokens: {plan.describe_pieces()}.")
            self.adopt(replace(plan, reduced=True))

    def smaller(self, trajectories: Sequence[Trajectory], trains: bool) -> MemoryPlan | None:
        """The plan to try after a pass over these has run out of memory. None if nothing is left to try."""
        plan, cp = replace(self.plan, reduced=True), self._config.trainer.parallel.cp
        whole = sum(len(segment.token_ids) for trajectory in trajectories for segment in trajectory.segments)
        tokens, longest = min(plan.micro_batch_tokens, whole // cp), max(map(_longest_segment, trajectories), default=0)
        # Below the longest sequence too, since responses that continue a held prompt count without it.
        if len(trajectories) > 1 and tokens > max(1, longest // (2 * cp)):
            return replace(plan, micro_batch_tokens=tokens // 2)
        further = [mode for mode in self._modes if RECOMPUTATION.index(mode) > RECOMPUTATION.index(plan.recomputation)]
        if trains and further:
            return replace(plan, recomputation=further[0])
        # Beside a long prompt that is held, there may still be several responses in a micro-batch.
        is_divisible = len(trajectories) > 1 and tokens > max(1, max(map(_longest_response, trajectories)) // cp)
        return replace(plan, micro_batch_tokens=tokens // 2) if is_divisible and self._can_refit else None

    @property
    def _modes(self) -> Sequence[Recomputation]:
        return self._planner.recomputation() if self._planner else [self.plan.recomputation]

    @property
    def _can_refit(self) -> bool:
        """Megatron's layers are built for one kind of recomputation."""
        return self._config.trainer.backend != "megatron"


def announce(planner: MemoryPlanner, plan: MemoryPlan, is_resumed: bool = False) -> None:
    """Logs the plan in a line, and warns if it is not sure to fit."""
    found, hardware = planner.estimate(plan), planner.hardware
    memory, host = hardware.memory, hardware.host
    line = plan.describe(trains=found.worker is not None) or "the engine's own"
    size = f"about {gib(found.peak_bytes)} of {gib(max(0, memory.total))} GiB"
    size += " on each GPU" * (hardware.device == "cuda")
    size += f", of which {gib(max(0, memory.free))} are free" * (memory.free < 0.75 * memory.total)
    log.info(f"Memory plan{', as the run had it' * is_resumed}: {line}. It takes {size}.")
    if not planner.fits(plan):
        log.warning(f"The memory may run out: by the estimate, the run takes {size}, which leaves no margin.")
    elif host and found.loading and total([found.loading]) > host.limit:
        log.warning(
            f"The host's memory may run out while the model loads: each worker fuses {gib(found.loading.bytes)} GiB of "
            f"experts, and has {gib(host.total)}. trainer.backend=megatron reads only a worker's own."
        )


def _as_given(config: Config, hardware: Hardware) -> MemoryPlan:
    trainer = config.trainer
    tokens = trainer.micro_batch_tokens or default_tokens(hardware.device)
    offloads = bool(trainer.fsdp.cpu_offload), bool(trainer.megatron.offload), bool(trainer.megatron.cpu_adam)
    return MemoryPlan(tokens, config.model.gradient_checkpointing or False, *offloads, config.rollout.cache_tokens)


def _conditions(config: Config, hardware: Hardware) -> str:
    """A checksum of what a plan answers. With other settings of these, an earlier plan says nothing."""
    given = sorted((key, repr(value)) for key, value in config.changed_settings().items() if within(key, *_CONDITIONS))
    return f"{zlib.crc32(repr((given, hardware.device, hardware.width, hardware.with_vllm)).encode()):08x}"


def _read(record: PlanRecord | None, made_for: str) -> MemoryPlan | None:
    if not record or record.get("made_for") != made_for:
        return None
    return MemoryPlan(**{field.name: record[field.name] for field in fields(MemoryPlan) if field.name in record})


def covering(workload: Workload, trajectories: Iterable[Trajectory]) -> Workload:
    """The same, or one that has grown to hold each of the trajectories."""
    length, segments, tree_tokens = workload.length, workload.segments, workload.tree_tokens
    for trajectory in trajectories:
        lengths = [len(segment.token_ids) for segment in trajectory.segments]
        length, segments = max([length, *lengths]), max(segments, len(lengths))
        if sum(lengths) > max(length, tree_tokens):
            tree_tokens = max(tree_tokens, Lengths([trajectory], "tree").cost([0]))
    return replace(workload, length=length, segments=segments, tree_tokens=tree_tokens)


def _longest_segment(trajectory: Trajectory) -> int:
    return max((len(segment.token_ids) for segment in trajectory.segments), default=0)


def _longest_response(trajectory: Trajectory) -> int:
    """With all that follows it in its segment."""
    return max((len(s.token_ids) - int(s.loss_mask.argmax()) for s in trajectory.segments), default=0)
