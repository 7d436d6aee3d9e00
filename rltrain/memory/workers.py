"""What a training worker holds at the peak of an update, on either backend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rltrain.config.schema import Config
from rltrain.distributed.hardware import Hardware
from rltrain.memory.activations import ActivationEstimator
from rltrain.memory.model_shape import Layer, ModelShape, ParameterShape, count, count_nf4, weight_bytes
from rltrain.memory.terms import MemoryTerm, Workload, amount, dequantized, total
from rltrain.models.nf4.weights import BYTES_PER_WEIGHT

_FROZEN = ("reference", "teacher")


@dataclass(frozen=True)
class WorkerMemory:
    """The estimate for one training worker."""

    title: str
    states: list[MemoryTerm]
    """Each model's weights and optimizer."""
    update: list[MemoryTerm]
    """What comes on top of them, in the update of the policy or the critic, whichever needs more."""
    offloaded: list[MemoryTerm]
    """In host memory."""
    synced: float
    """What is on the GPU while engines are sent the weights."""

    @property
    def terms(self) -> list[MemoryTerm]:
        return [*self.states, *self.update]


class WorkerEstimator:
    """Estimates a run's training workers, which hold `models` by role."""

    def __init__(
        self, config: Config, models: Mapping[str, ModelShape], hardware: Hardware, workload: Workload
    ) -> None:
        self._config, self._models, self._width, self._trainer = config, models, hardware.width, config.trainer
        self._activations, self._accumulates = ActivationEstimator(config, hardware, workload), workload.accumulates
        self._megatron = config.trainer.backend == "megatron"
        self._sharded = config.trainer.workers > 1 or bool(config.trainer.fsdp.cpu_offload)
        self._learners = [role for role in models if role == "critic" or (role == "policy" and not config.critic.only)]

    def each(self) -> list[WorkerMemory]:
        """One for each place in the pipeline."""
        if self._megatron:
            return [self._on_megatron(rank) for rank in range(self._trainer.parallel.pp)]
        return [self._on_fsdp()]

    def _on_fsdp(self) -> WorkerMemory:
        fsdp, width, lora = self._trainer.fsdp, self._width, self._config.model.lora.rank
        shards = fsdp.shard_size or self._trainer.workers
        divided = f" / {shards} workers" * (shards > 1)
        # One worker keeps a rounded copy beside each master. FSDP makes those only as it gathers.
        weight = 4 + width * (width < 4 and not lora and not self._sharded)
        states, gradients = [], {}
        for role, model in self._models.items():
            trained = _trained(model.params) * (role not in _FROZEN)
            each = weight + 8 * (role in self._learners)
            small = count_nf4(model.params)
            parts = [(trained, "trained", each), (count(model.params) - trained - small, "frozen", float(width))]
            parts.append((small, "in nf4", BYTES_PER_WEIGHT))
            how = " + ".join(f"{amount(n)} {kind} x {size:g} bytes" for n, kind, size in parts if n)
            how = f"({how})" if divided and "+" in how else how
            states.append(MemoryTerm(role, sum(n * size for n, _, size in parts) / shards, how + divided, exact=True))
            how = f"{amount(trained)} x 4 bytes{divided}"
            gradients[role] = MemoryTerm("gradients", 4 * trained / shards, how, exact=True)

        def update(role: str) -> list[MemoryTerm]:
            model = self._models[role]
            terms = [] if fsdp.cpu_offload else [gradients[role]]
            terms += [self._gathered(model)] if self._sharded else []
            terms += dequantized(model.dequantized_values, width)
            return [*terms, *self._activations.layers(model, model.layers), *self._head(role)]

        title = f"Each FSDP worker of {self._trainer.workers}" if self._trainer.workers > 1 else "The FSDP worker"
        phases = [update(role) for role in self._learners]
        if "teacher" in self._models:  # It may be much the larger model.
            gathered = [self._gathered(self._models["teacher"], trains=False)] if self._sharded else []
            phases.append([*gathered, self._teaching()])
        updating = max(phases, key=total)
        if fsdp.cpu_offload:
            held = total(states) + max(gradients[role].bytes for role in self._learners)
            host = MemoryTerm("cpu_offload", held, "weights, optimizer and gradients", exact=True)
            return WorkerMemory(title, [], updating, [host], 0)
        sent = _trained(self._models["policy"].params) * (4 if self._sharded or lora else width) / shards
        return WorkerMemory(title, states, updating, [], sent)

    def _gathered(self, model: ModelShape, trains: bool = True) -> MemoryTerm:
        width, layer = self._width, max(model.layers, key=count)
        if self._trainer.fsdp.reshard:
            weights, trained, each = [*model.outside, *layer, *layer], _trained(layer), width + 4
            what = "embeddings, 2 layers", "a layer's gradient"
        else:
            weights, trained, each, what = model.params, _trained(model.params), 4, ("all", "gradients")
        how = f"{amount(count(weights))} ({what[0]}) x {width} bytes" + ", or in nf4" * bool(count_nf4(weights))
        how += f" + {amount(trained)} ({what[1]}) x {each} bytes" * trains
        return MemoryTerm("gathered", weight_bytes(weights, width) + trained * each * trains, how, exact=True)

    def _on_megatron(self, rank: int) -> WorkerMemory:
        trainer, width, own, parallel = self._trainer, self._width, self._trainer.megatron, self._trainer.parallel
        of_experts = parallel.ep * own.expert_tp
        divisors = {"experts": of_experts, "vocabulary": parallel.tp, "attention": parallel.tp, "mlp": parallel.tp}

        def held(params: Iterable[ParameterShape]) -> float:
            return sum(param.size / divisors.get(param.kind, 1) for param in params)

        def sliced(param: ParameterShape) -> float:
            """The optimizer's slice: data-parallel workers divide what they all hold."""
            per_copy = parallel.pp * (of_experts if param.kind == "experts" else parallel.tp)
            return held([param]) * per_copy / trainer.workers

        states, updates, optimizers, sent = {}, {}, 0.0, 0.0
        for role, model in self._models.items():
            stages, ends = self._stages(role, rank)
            params = [*ends, *(param for stage in stages for layer in stage for param in layer)]
            trained = [param for param in params if param.trained and role not in _FROZEN]
            # In float32 on the GPU, the weights are their own masters.
            each, optimized = (
                4 * bool(width < 4 or own.cpu_adam) + 8 * (role in self._learners),
                sum(map(sliced, trained)),
            )
            size, how = held(params) * width, f"its {amount(held(params))} parameters x {width} bytes"
            if own.cpu_adam:
                optimizers += optimized * each
            elif trained:
                size, how = size + optimized * each, f"{how} + its optimizer's {amount(optimized)} x {each} bytes"
            if own.fp8:
                matrices = held(param for param in params if param.kind in ("attention", "mlp", "experts"))
                size, how = size + 2 * matrices, f"{how} + {amount(matrices)} x 2 in FP8"
            states[role], sent = MemoryTerm(role, size, how, exact=True), sent or held(trained) * width
            if role in self._learners:
                # The schedule's forward passes before this worker's first backward pass.
                later, virtual = parallel.pp - 1 - rank, own.virtual_stages
                waiting = 1 + (later if virtual == 1 else 2 * later + (virtual - 1) * parallel.pp)
                how = f"its {amount(held(trained))} trained x 4 bytes"
                updates[role] = [
                    MemoryTerm("gradients", 4 * held(trained), how, exact=True),
                    *max((self._activations.layers(model, stage, waiting) for stage in stages), key=total),
                    *(() if later else self._head(role)),
                ]
                if self._accumulates and not own.cpu_adam:
                    how = f"its optimizer's {amount(optimized)} x 4 bytes, from earlier calls"
                    updates[role].append(MemoryTerm("accumulated", 4 * optimized, how))
        if "teacher" in self._models:
            updates["teacher"] = [self._teaching()]
        host = [MemoryTerm("cpu_adam", optimizers, "masters and moments", exact=True)] if own.cpu_adam else []
        place = f"The fullest Megatron worker, number {rank + 1} of {parallel.pp} in its pipeline"
        title = place if parallel.pp > 1 else f"Each Megatron worker of {trainer.workers}"
        if not own.offload:
            return WorkerMemory(title, [*states.values()], max(updates.values(), key=total), host, sent)
        role = max(updates, key=lambda role: states[role].bytes + total(updates[role]))
        host.append(MemoryTerm("offload", total(states.values()), " and ".join(states), exact=True))
        return WorkerMemory(title, [states[role]], updates[role], host, sent)

    def _stages(self, role: str, rank: int) -> tuple[list[list[Layer]], list[ParameterShape]]:
        """A pipeline worker's layers, by stage, and its other tensors."""
        model, own, depth = self._models[role], self._trainer.megatron, self._trainer.parallel.pp
        number = depth * own.virtual_stages
        given = own.stage_layers if sum(own.stage_layers) == len(model.layers) else []
        sizes = given or [len(model.layers[stage::number]) for stage in range(number)]
        stages = [model.layers[sum(sizes[:stage]) : sum(sizes[: stage + 1])] for stage in range(rank, number, depth)]
        ends = [model.embedding] if rank == 0 else []
        if rank == depth - 1:
            ends += [*model.rest, *[model.head] * (role != "critic")]
            if own.train_mtp and role == "policy":
                projection = ParameterShape("mtp", (model.hidden, 2 * model.hidden), "attention", trained=True)
                drafts = getattr(model.config, "num_nextn_predict_layers", 0)
                stages[-1] = stages[-1] + [[*model.layers[-1], projection]] * drafts
                ends.append(model.embedding)
        return stages, [*dict.fromkeys(ends)]

    def _head(self, role: str) -> list[MemoryTerm]:
        return [] if role == "critic" else self._activations.head(self._models[role])

    def _teaching(self) -> MemoryTerm:
        return self._activations.scoring(self._models["teacher"], "the teacher's pass")


def _trained(params: Iterable[ParameterShape]) -> int:
    return count(param for param in params if param.trained)
