"""What a training worker holds at the peak of an update, on either backend. docs/memory.md gives the method."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

import torch

from rltrain.algorithms.registry import needs_critic, needs_reference
from rltrain.backends.batching import token_budget
from rltrain.backends.megatron.arguments import with_recomputation
from rltrain.backends.model_specs import critic_model
from rltrain.backends.protocol import Compute
from rltrain.config.adapter import model_at
from rltrain.config.schema import Config
from rltrain.memory.model_shape import ModelShape, ParameterShape, count
from rltrain.models.head import CHUNK_LOGITS

# The backward pass holds a chunk's logits, scaled logits and log-probs, and the last chunk's gradient.
_BYTES_PER_LOGIT = 16
_FROZEN = ("reference", "teacher")


@dataclass(frozen=True)
class MemoryTerm:
    """One line of an estimate: what takes the memory, how much, and the arithmetic in words."""

    name: str
    bytes: float
    how: str


def total(terms: Iterable[MemoryTerm]) -> float:
    return sum(term.bytes for term in terms)


def amount(number: float) -> str:
    unit, suffix = next((pair for pair in [(1e9, " B"), (1e6, " M"), (1e3, " k")] if number >= pair[0]), (1, ""))
    return f"{number / unit:.3g}{suffix}"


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
    """Estimates a run's training workers.

    `width` is the bytes of a value that the models compute with. `length` is the longest prompt with its response.
    """

    def __init__(self, config: Config, width: int, length: int) -> None:
        self._config, self._width, self._length = config, width, length
        self._trainer, model = config.trainer, config.model
        self._megatron = config.trainer.backend == "megatron"
        self._sharded = config.trainer.workers > 1 or config.trainer.fsdp.cpu_offload
        assert model.path
        self.models = {"policy": ModelShape.of(model.path, model)}
        if needs_critic(config.algorithm):
            critic = critic_model(model, config.critic.path or model.path)
            self.models["critic"] = ModelShape.of(str(critic.path), critic, critic=True)
        self._learners = [role for role in self.models if role == "critic" or not config.critic.only]
        if needs_reference(config.algorithm) and (model.lora.init or not model.lora.rank):
            self.models["reference"] = self.models["policy"]
        if config.distill.teacher:
            teacher = model_at(model, config.distill.teacher)
            self.models["teacher"] = ModelShape.of(str(teacher.path), teacher)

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
        for role, model in self.models.items():
            trained = _trained(model.params) * (role not in _FROZEN)
            each = weight + 8 * (role in self._learners)
            parts = [(trained, "trained", each), (count(model.params) - trained, "frozen", width)]
            how = " + ".join(f"{amount(n)} {kind} x {size} bytes" for n, kind, size in parts if n)
            how = f"({how})" if divided and "+" in how else how
            states.append(MemoryTerm(role, sum(n * size for n, _, size in parts) / shards, how + divided))
            gradients[role] = MemoryTerm("gradients", 4 * trained / shards, f"{amount(trained)} x 4 bytes{divided}")

        def update(role: str) -> list[MemoryTerm]:
            model = self.models[role]
            terms = [] if fsdp.cpu_offload else [gradients[role]]
            terms += [self._gathered(model)] if self._sharded else []
            return [*terms, self._activations(model, model.layers), *self._head(role)]

        title = f"Each FSDP worker of {self._trainer.workers}" if self._trainer.workers > 1 else "The FSDP worker"
        phases = [update(role) for role in self._learners]
        if "teacher" in self.models:  # It may be much the larger model.
            gathered = [self._gathered(self.models["teacher"], trains=False)] if self._sharded else []
            phases.append([*gathered, self._teaching()])
        updating = max(phases, key=total)
        if fsdp.cpu_offload:
            held = total(states) + max(gradients[role].bytes for role in self._learners)
            host = MemoryTerm("cpu_offload", held, "weights, optimizer and gradients")
            return WorkerMemory(title, [], updating, [host], 0)
        sent = _trained(self.models["policy"].params) * (4 if self._sharded or lora else width) / shards
        return WorkerMemory(title, states, updating, [], sent)

    def _teaching(self) -> MemoryTerm:
        """Without gradients, a forward pass holds one layer's values at a time."""
        model, tokens = self.models["teacher"], self._tokens()
        per_token = self._width * (4 * model.hidden + 3 * max(map(model.mlp_width, model.layers)))
        per_token /= self._trainer.parallel.tp
        logits = min(tokens * model.vocabulary, CHUNK_LOGITS["cuda"]) if model.packed else tokens * model.vocabulary
        how = f"{tokens} tokens x {per_token / 1024:.0f} KiB + {amount(logits)} logits x {_BYTES_PER_LOGIT} bytes"
        return MemoryTerm("the teacher's pass", tokens * per_token + logits * _BYTES_PER_LOGIT, how)

    def _gathered(self, model: ModelShape, trains: bool = True) -> MemoryTerm:
        width, layer = self._width, max(model.layers, key=count)
        if self._trainer.fsdp.reshard:
            weights, trained, each = count(model.outside) + 2 * count(layer), _trained(layer), width + 4
            what = "embeddings, 2 layers", "a layer's gradient"
        else:
            weights, trained, each, what = count(model.params), _trained(model.params), 4, ("all", "gradients")
        how = f"{amount(weights)} ({what[0]}) x {width} bytes"
        how += f" + {amount(trained)} ({what[1]}) x {each} bytes" * trains
        return MemoryTerm("gathered", weights * width + trained * each * trains, how)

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
        for role, model in self.models.items():
            stages, ends = self._stages(role, rank)
            params = [*ends, *(param for stage in stages for layer in stage for param in layer)]
            trained = [param for param in params if param.trained and role not in _FROZEN]
            # In float32 on the GPU, the weights are their own masters.
            each, optimized = 4 * (width < 4 or own.cpu_adam) + 8 * (role in self._learners), sum(map(sliced, trained))
            size, how = held(params) * width, f"its {amount(held(params))} parameters x {width} bytes"
            if own.cpu_adam:
                optimizers += optimized * each
            elif trained:
                size, how = size + optimized * each, f"{how} + its optimizer's {amount(optimized)} x {each} bytes"
            if own.fp8:
                matrices = held(param for param in params if param.kind in ("attention", "mlp", "experts"))
                size, how = size + 2 * matrices, f"{how} + {amount(matrices)} x 2 in FP8"
            states[role], sent = MemoryTerm(role, size, how), sent or held(trained) * width
            if role in self._learners:
                # The schedule's forward passes before this worker's first backward pass.
                later, virtual = parallel.pp - 1 - rank, own.virtual_stages
                waiting = 1 + (later if virtual == 1 else 2 * later + (virtual - 1) * parallel.pp)
                updates[role] = [
                    MemoryTerm("gradients", 4 * held(trained), f"its {amount(held(trained))} trained x 4 bytes"),
                    max((self._activations(model, stage, waiting) for stage in stages), key=lambda term: term.bytes),
                    *(() if later else self._head(role)),
                ]
        if "teacher" in self.models:
            updates["teacher"] = [self._teaching()]
        host = [MemoryTerm("cpu_adam", optimizers, "masters and moments")] * own.cpu_adam
        place = f"The fullest Megatron worker, number {rank + 1} of {parallel.pp} in its pipeline"
        title = place if parallel.pp > 1 else f"Each Megatron worker of {trainer.workers}"
        if not own.offload:
            return WorkerMemory(title, [*states.values()], max(updates.values(), key=total), host, sent)
        role = max(updates, key=lambda role: states[role].bytes + total(updates[role]))
        host.append(MemoryTerm("offload", total(states.values()), " and ".join(states)))
        return WorkerMemory(title, [states[role]], updates[role], host, sent)

    def _stages(self, role: str, rank: int) -> tuple[list[list[list[ParameterShape]]], list[ParameterShape]]:
        """A pipeline worker's layers, by stage, and its other tensors."""
        model, own, depth = self.models[role], self._trainer.megatron, self._trainer.parallel.pp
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

    def _tokens(self) -> int:
        """A worker's, in its largest micro-batch."""
        trainer, rollout, cp = self._trainer, self._config.rollout, self._trainer.parallel.cp
        tokens = token_budget(Compute(torch.device("cuda"), torch.float32, 1.0, trainer.micro_batch_tokens)) * cp
        if not rollout.load:
            responses = (self._config.algorithm.minibatch_size or rollout.prompts_per_step) * rollout.group_size
            own_responses = ceil(responses * cp * trainer.parallel.tp / trainer.workers)
            tokens = min(tokens, own_responses * self._length)
        return ceil(max(tokens, self._length) / cp)

    def _activations(self, model: ModelShape, layers: list[list[ParameterShape]], micro_batches: int = 1) -> MemoryTerm:
        tokens, own, checkpoints = self._tokens(), self._trainer.megatron, self._config.model.gradient_checkpointing
        if self._megatron:
            checkpoints = with_recomputation(own.args, checkpoints).get("recompute_method") == "uniform"
        saved = [self._saved(model, layer, tokens) / tokens for layer in layers]
        waiting = f" x {micro_batches} micro-batches" * (micro_batches > 1)
        if not checkpoints:
            how = f"{tokens} tokens x {len(layers)} layers x {sum(saved) / len(layers) / 1024:.0f} KiB{waiting}"
            return MemoryTerm("activations", tokens * sum(saved) * micro_batches, how)
        state = model.hidden * self._width / (self._trainer.parallel.tp if own.sequence_parallel else 1)
        how = f"{len(layers)} layers x {state / 1024:.3g} KiB{waiting} + {max(saved) / 1024:.0f} KiB to recompute one"
        size = tokens * (len(layers) * state * micro_batches + max(saved))
        return MemoryTerm("activations", size, f"{tokens} tokens x ({how})")

    def _saved(self, model: ModelShape, layer: list[ParameterShape], tokens: int) -> float:
        """The bytes that a layer's forward pass keeps for its backward pass."""
        width, hidden, own, tp = self._width, model.hidden, self._trainer.megatron, self._trainer.parallel.tp
        key, value = (model.heads * each * bool(count(layer, "attention")) for each in model.head_widths)
        normed, by_head = model.norm_widths(layer)
        inner, routed = model.mlp_width(layer), hidden * model.experts[0] * bool(count(layer, "experts"))
        # Each block of tree attention also has its ancestors' keys and values: on average, half a sequence's.
        attention = (key + value) * (2 + self._length / 2 / max(2048, self._length / 4))
        if self._megatron:
            divided = by_head + attention + value + 5 * inner + 2 * routed * own.expert_tp
            return tokens * width * (2 * normed / (tp if own.sequence_parallel else 1) + divided / tp)
        # transformers' norms keep their input in fp32.
        size = 4 * (normed + by_head) + width * (attention + 3 * inner + routed)
        # Only the gradients of weights need the inputs of the matrices, and those of the norms' scales.
        inputs = width * (2 * hidden + value + inner + routed)
        if not self._config.model.lora.rank:
            return tokens * (size + inputs + width * (normed + by_head))
        # PEFT copies an input for each adapter of another dtype, and makes a whole adapted copy of fused experts.
        adapters = [param for param in layer if ".lora_A." in param.name]
        read = sum(param.shape[1] for param in adapters if ".experts." not in param.name)
        inputs = 4 * read if width < 4 and not self._sharded else min(width * read, inputs)
        merged = count(layer, "experts") * any(".experts." in param.name for param in adapters)
        return tokens * (size + inputs) + width * merged

    def _head(self, role: str) -> list[MemoryTerm]:
        model, width = self.models[role], self._width
        if role == "critic":
            return []
        rows, tokens = ceil(model.vocabulary / self._trainer.parallel.tp), self._tokens()
        which = "without packed attention"
        if model.packed or self._megatron:
            tokens, which = min(tokens, CHUNK_LOGITS["cuda"] // rows), "in a chunk"
        how = f"{tokens} tokens {which} x {rows} logits x {_BYTES_PER_LOGIT} bytes"
        terms = [MemoryTerm("logits", tokens * rows * _BYTES_PER_LOGIT, how)]
        # Its gradient is summed over the chunks in fp32, and then rounded. On-policy mode also copies it to fp32.
        each = (4 + width * (width < 4)) * model.head.trained + 4 * (self._config.rollout.on_policy and width < 4)
        if each:
            size = rows * model.head.shape[1]
            how = f"{amount(size)} x {each} bytes, while it is differentiated"
            terms.append(MemoryTerm("output head", size * each, how))
        return terms


def _trained(params: Iterable[ParameterShape]) -> int:
    return count(param for param in params if param.trained)
