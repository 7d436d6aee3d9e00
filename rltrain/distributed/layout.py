"""Which processes a run has, and which node's devices each one gets. A device is a GPU, or else a CPU core."""

from collections.abc import Mapping
from dataclasses import dataclass

from rltrain.config.schema import Config
from rltrain.config.schema.rollout import EngineGroupConfig
from rltrain.errors import InputError


@dataclass(frozen=True)
class ProcessLayout:
    """How many training workers and which engines a run has, and whether they are colocated."""

    workers: int
    engines: dict[str, EngineGroupConfig]
    """Each engine's group, by the engine's name."""
    shares: bool
    """Whether the workers are colocated with the engines that they train. Frozen engines have their own devices."""

    @classmethod
    def of(cls, config: Config, on_gpus: bool) -> "ProcessLayout":
        rollout, sharing = config.rollout, config.cluster.share_devices
        workers = 0 if rollout.only else config.trainer.workers
        shares = workers > 0 and (not rollout.max_staleness or bool(rollout.load) if sharing == "auto" else sharing)
        replicas = rollout.replicas or (max(1, workers // rollout.tp) if shares and on_gpus else 1)
        groups = rollout.engine_groups or [EngineGroupConfig(name="main", replicas=replicas, tp=rollout.tp)]
        teacher = config.distill.engine_group
        if not (config.samples_to_train or config.sampled_sets):
            groups = [group for group in groups if group.name == teacher]
        if rollout.only and all(dataset.engine_group != teacher for dataset in config.eval.datasets):
            groups = [group for group in groups if group.name != teacher]
        return cls(workers, {f"{group.name}/{i}": group for group in groups for i in range(group.replicas)}, shares)

    @property
    def samples(self) -> bool:
        """Whether any engine holds the policy."""
        return any(not group.frozen for group in self.engines.values())

    @property
    def devices(self) -> int:
        shared = sum(group.tp for group in self.engines.values() if self.shares and not group.frozen)
        return max(self.workers, shared) + sum(group.tp for group in self.engines.values()) - shared


@dataclass(frozen=True)
class DevicePlan:
    """Which devices a layout gets, and which of them go to each worker and engine."""

    nodes: list[str]
    """The node of each device that the run takes. The lists below are indices into this one."""
    workers: list[int]
    engines: dict[str, list[int]]


def assign_devices(layout: ProcessLayout, free: Mapping[str, int], unit: str, where: str) -> DevicePlan:
    """Given each node's free devices. An engine stays within a node, and so do neighbouring workers where they can."""
    if (total := sum(free.values())) < layout.devices:
        raise InputError(
            f"This run needs {_count(layout.devices, unit)} ({_describe(layout)}), and {where} has {total} free: "
            f"{layout.devices - total} missing. {_advice(layout)}"
        )
    left = dict(sorted(free.items(), key=lambda item: -item[1]))
    nodes: list[str] = []

    def take(count: int, candidates: list[str]) -> list[int] | None:
        if (node := next((node for node in candidates if left[node] >= count), None)) is None:
            return None
        left[node] -= count
        nodes.extend([node] * count)
        return list(range(len(nodes) - count, len(nodes)))

    engines, shared = {}, []
    for name, group in sorted(layout.engines.items(), key=lambda item: -item[1].tp):
        shares = layout.shares and not group.frozen
        # Engines with their own devices fill the nodes from the far end, to leave whole nodes to the workers.
        if (devices := take(group.tp, list(left)[:: 1 if shares else -1])) is None:
            raise InputError(
                f"Engine {name} needs {_count(group.tp, unit)} on one node, and no node of {where} has more than "
                f"{max(left.values())} left for it. Lower its tp."
            )
        engines[name] = devices
        shared += devices if shares else []
    workers = shared[: layout.workers]
    while len(workers) < layout.workers:
        workers += take(1, list(left)) or []
    workers.sort(key=lambda index: list(left).index(nodes[index]))
    return DevicePlan(nodes, workers, {name: engines[name] for name in layout.engines})


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _describe(layout: ProcessLayout) -> str:
    engines = sum(group.tp for group in layout.engines.values())
    parts = [f"{count} for {use}" for count, use in [(layout.workers, "workers"), (engines, "engines")] if count]
    return " and ".join(parts) + (", colocated" if layout.shares and layout.samples else "")


def _advice(layout: ProcessLayout) -> str:
    sharing = "" if layout.shares or not layout.workers else " Without rollout.max_staleness, they can share devices."
    return f"Lower trainer.workers, rollout.replicas or rollout.tp.{sharing}"
