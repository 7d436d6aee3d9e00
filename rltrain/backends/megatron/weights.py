"""Pairs a worker's Megatron tensors with transformers' own, and converts each in both directions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from rltrain.backends import spare_groups
from rltrain.backends.megatron.family import Names
from rltrain.backends.megatron.plan import Plan
from rltrain.backends.tensor_files import Piece
from rltrain.models.experts import apart

_OUTSIDE_LAYERS: Names = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
    "value_head": "value_head",
}
_VOCABULARY = ("word_embeddings", "output_layer")
_LATENT = ("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj")
_BY_OUTPUT = (*_VOCABULARY, *_LATENT, "linear_qkv", "linear_fc1", "eh_proj")
_BY_INPUT = ("linear_proj", "linear_fc2")
# Local experts are modules, and TransformerEngine's are numbered tensors of one module.
_EXPERT = re.compile(r"(?<=\.experts\.)local_experts\.\d+\.|(?<=\.weight)\d+$")
_FUSED_BYTES = 2**30
"""Larger layers of experts go an expert at a time. DeepSeek-V3's would take 22 GB on every device."""


class Reader(Protocol):
    """A source of tensors by their Hugging Face names: a model's files, or a checkpoint."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, into: Piece) -> None: ...


@dataclass(frozen=True, eq=False)
class Weight:
    """One of Megatron's tensors, or the same tensor of all the experts that this worker has of a layer."""

    names: tuple[str, ...]
    """In transformers, where a layer's experts are the rows of one tensor."""
    tensors: Sequence[Tensor]
    modules: Sequence[nn.Module] = ()
    group: Any = None
    """The workers that divide each tensor, along `dim`."""
    dim: int = 0
    expert_group: Any = None
    ratios: tuple[int, ...] = (1,)
    """The relative rows of the parts that it fuses, which take turns in each of `blocks`."""
    blocks: int = 1
    rows: int | None = None
    """Without padding, if it has any."""
    swaps_inputs: bool = False
    is_mtp: bool = False

    @property
    def trained(self) -> bool:
        return self.tensors[0].requires_grad

    @property
    def is_copy(self) -> bool:
        """Whether the first stage has it too: the embedding, for a tied head or for multi-token prediction."""
        return bool(getattr(self.tensors[0], "shared", False))

    @property
    def first_expert(self) -> int:
        return self.expert_group.rank() * len(self.tensors) if self.expert_group else 0

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shape = list(self.tensors[0].shape)
        shape[self.dim] *= self.group.size() if self.group else 1
        experts = (len(self.tensors) * self.expert_group.size(),) if self.expert_group else ()
        parts = self._split(torch.empty(shape, device="meta"))
        return {name: (*experts, *part.shape) for name, part in zip(self.names, parts, strict=True)}

    def shard(self, whole: Sequence[Tensor]) -> Tensor:
        """From transformers' tensors, or one expert's, to this worker's."""
        parts = whole if len(whole) == len(self.ratios) else whole[0].chunk(len(self.ratios))
        fused = torch.cat([part.unflatten(0, (self.blocks, -1)) for part in parts], 1).flatten(0, 1)
        fused = fused.roll(fused.shape[1] // 2, 1) if self.swaps_inputs else fused
        if not self.group:
            return fused
        fused = pad(fused, (0, 0, 0, -self.rows % self.group.size())) if self.rows else fused
        return fused.chunk(self.group.size(), self.dim)[int(self.group.rank())]

    def join(self, shard: Tensor) -> list[Tensor]:
        """The reverse of `shard`. All of `group` must call it."""
        return self._split(_all_gather(shard, self.group, self.dim))

    def _split(self, fused: Tensor) -> list[Tensor]:
        fused = fused[: self.rows]
        fused = fused.roll(fused.shape[1] // 2, 1) if self.swaps_inputs else fused
        unit = len(fused) // self.blocks // sum(self.ratios)
        parts = fused.unflatten(0, (self.blocks, -1)).split([ratio * unit for ratio in self.ratios], 1)
        whole = [part.flatten(0, 1) for part in parts]
        return whole if len(whole) == len(self.names) else [torch.cat(whole)]

    def read(self, reader: Reader, suffix: str = "") -> Iterator[tuple[Tensor, Tensor]]:
        """Each of `tensors`, with its value in fp32."""
        for index, tensor in enumerate(self.tensors):
            whole = [torch.empty((1, *s[1:]) if self.expert_group else s) for s in self.shapes.values()]
            for name, buffer in zip(self.names, whole, strict=True):
                reader.read(name + suffix, Piece(buffer, self.first_expert + index))
            yield tensor, self.shard([buffer[0] for buffer in whole] if self.expert_group else whole)

    def pieces(self, value: Callable[[Tensor], Tensor]) -> dict[str, Piece]:
        """transformers' tensors, with this worker's experts alone. All of `group` must call it."""
        split = [self.join(value(tensor)) for tensor in self.tensors]
        whole = [torch.stack(parts) for parts in zip(*split, strict=True)] if self.expert_group else split[0]
        return {name: Piece(tensor, self.first_expert) for name, tensor in zip(self.names, whole, strict=True)}


def _all_gather(tensor: Tensor, group: Any, dim: int) -> Tensor:
    if not group or group.size() == 1:
        return tensor
    whole = tensor.new_empty((group.size() * len(tensor), *tensor.shape[1:]))
    spare_groups.all_gather_into_tensor(whole, tensor.contiguous(), group)
    return torch.cat(whole.chunk(group.size()), dim) if dim else whole


def find_weights(stage: Any, plan: Plan, groups: Any) -> list[Weight]:
    held: dict[str, list[tuple[Tensor, nn.Module]]] = defaultdict(list)
    biases = [(name, buffer) for name, buffer in stage.named_buffers() if name.endswith(".expert_bias")]
    for name, tensor in [*stage.named_parameters(), *biases]:
        held[_EXPERT.sub("", name)].append((tensor, stage.get_submodule(name.rpartition(".")[0])))
    weights, config, mtp = [], stage.config, plan.family.mtp
    for name, found in held.items():
        kind, routed = name.split(".")[-2], ".experts." in name
        group = (groups.expt_tp if routed else groups.tp) if kind in _BY_OUTPUT + _BY_INPUT else None
        fusing: dict[str, Any] = {}
        if kind == "linear_qkv":
            queries = config.num_attention_heads // config.num_query_groups
            fusing = {"ratios": (queries, 1, 1), "blocks": config.num_query_groups}
        elif kind == "linear_fc1" and group:
            fusing = {"ratios": (1, 1), "blocks": group.size()}
        weights.append(
            Weight(
                _transformers_names(name, stage, plan),
                [tensor for tensor, _ in found],
                [module for _, module in found],
                group=group,
                dim=int(kind in _BY_INPUT),
                expert_group=groups.ep if routed else None,
                rows=plan.hf.vocab_size if kind in _VOCABULARY else None,
                swaps_inputs=bool(kind == "eh_proj" and mtp and mtp.hidden_first),
                is_mtp=name.startswith("mtp."),
                **fusing,
            )
        )
    return weights


def _transformers_names(name: str, stage: Any, plan: Plan) -> tuple[str, ...]:
    family, prefix, table = plan.family, "", _OUTSIDE_LAYERS
    if name == "output_layer.weight" and stage.share_embeddings_and_output_weights:
        name = "embedding.word_embeddings.weight"
    elif match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
        layer = stage.decoder.layers[int(match[1])].layer_number - 1
        name, prefix, table = match[2], f"model.layers.{layer}.", family.layer
    elif (match := re.fullmatch(r"mtp\.layers\.(\d+)\.(?:mtp_model_layer\.)?(.+)", name)) and family.mtp:
        name, prefix = match[2], family.mtp.prefix(plan.hf, int(match[1])) + "."
        table = {**family.layer, **family.mtp.names}
    module, _, leaf = name.rpartition(".")
    if name not in table and module not in table:
        raise KeyError(f"families/{plan.hf.model_type}.py does not say what transformers calls {name}")
    found, suffix = (table[name], "") if name in table else (table[module], f".{leaf}")
    return tuple(prefix + part + suffix for part in ([found] if isinstance(found, str) else found))


def whole_tensors(weights: Sequence[Weight], pipeline: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Gives every worker each whole tensor in turn. `weights` are this worker's. All must go through all of it."""
    shapes = [(name, t.shape, t.dtype) for weight in weights for name, t in _gathered(weight, dry=True)]
    lists = [shapes] * pipeline.size()
    dist.all_gather_object(lists, shapes, pipeline)
    own = (tensor.contiguous() for weight in weights for _, tensor in _gathered(weight, dry=False))
    for owner, listed in enumerate(lists):
        for name, shape, dtype in listed:
            tensor = next(own) if owner == pipeline.rank() else torch.empty(shape, dtype=dtype, device=device)
            if len(lists) > 1:
                dist.broadcast(tensor, group=pipeline, group_src=owner)
            yield name, tensor


def _gathered(weight: Weight, dry: bool) -> Iterator[tuple[str, Tensor]]:
    """Over the workers of this stage. A `dry` run gives only names and shapes, and sends nothing."""
    blanks = {n: torch.empty(shape, dtype=weight.tensors[0].dtype, device="meta") for n, shape in weight.shapes.items()}
    (name, shape), held = next(iter(weight.shapes.items())), len(weight.tensors)
    if weight.expert_group and prod(shape) * weight.tensors[0].itemsize > _FUSED_BYTES:
        for index, tensor in enumerate(weight.tensors):
            if dry:
                each = blanks[name][index::held]
            else:
                each = _all_gather(weight.join(tensor.detach())[0][None], weight.expert_group, 0)
            for worker, expert in enumerate(each):
                yield from apart(name, expert[None], worker * held + index).items()
    elif dry:
        yield from blanks.items()
    else:
        for name, piece in weight.pieces(Tensor.detach).items():
            yield name, _all_gather(piece.tensor, weight.expert_group, 0)
