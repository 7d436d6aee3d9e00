"""Loads new weights or a new adapter into one rank's model, and compares what it then holds with what came."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.model_loader.reload import finish_reload, plan_loads, start_reload, trace
from vllm.model_executor.model_loader.reload.direct import loadable_tensors, mark_loaded, reloads_directly

from rltrain.errors import describe
from rltrain.models.adapters import PREFIX, read_tensors
from rltrain.models.architecture import drops_towers
from rltrain.models.experts import apart
from rltrain.weight_sync.checksums import checksum

_MIXTRAL_NAMES = {"experts.gate_up_proj": "experts.w13", "experts.down_proj": "experts.w2"}
# vLLM 0.35's load plan does not know this view, and would lose track of the convolutions of recurrent layers.
trace.VIEW_OPS |= {Tensor.view_as}


class UpdateReport(TypedDict):
    """One rank's account of an update. vLLM carries only plain values between its processes."""

    wrong: list[str]
    unused: list[str]
    """Received, but stored nowhere on this rank."""
    adapter: bool
    """Whether a new adapter has replaced the old one."""
    refusal: str | None
    """Why no update of this kind can succeed."""


def adapter_request(serial: int) -> LoRARequest:
    """vLLM keeps an adapter's weights by its id and its prefix cache by its name, so neither is used twice."""
    return LoRARequest(f"update-{serial}", serial, lora_path=os.devnull)


@dataclass(frozen=True)
class AdapterFile:
    """A `WeightBucket` of the adapter in a folder, which each rank reads for itself."""

    folder: str

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        return [(name.removeprefix(PREFIX), tensor) for name, tensor in read_tensors(self.folder).items()]


LoadPlan = dict[str, list[tuple[tuple[slice, ...], Tensor]] | None]
"""By vLLM's name: each part that this rank needs, and the view of a parameter that it goes to. None: unknown."""


class FullUpdate:
    """An update of the model's own weights, which vLLM loads.

    Its load plan, a trace of the model's own loader, says where to find each tensor afterwards, through any fusing,
    transposing, sharding and padding. One that a loader computes with, as in quantisation, has no such place, and is
    checked only as it was received.
    """

    def __init__(self, runner: Any, device: torch.device, parts: LoadPlan) -> None:
        self._runner, self._model, self._device, self._parts = runner, runner.get_model(), device, parts
        self._expected: dict[str, list[tuple[Tensor, int]]] = {}
        conversions = get_checkpoint_conversion_mapping(runner.model_config.hf_text_config.model_type) or []
        self._per_expert = any("mlp.experts.*.gate_proj.weight" in c.source_patterns for c in conversions)
        self._refusal: str | None = None
        self._modules = dict(self._model.named_modules())
        self._is_part = "language_model" in self._modules and drops_towers(runner.model_config.hf_config)
        start_reload(self._model)

    def load(self, tensors: list[tuple[str, Tensor]], received: dict[str, int]) -> None:
        pieces = {name: self._as_in_files(name, tensor) for name, tensor in tensors}
        self._locate({own: piece for of in pieces.values() for own, piece in of.items() if own not in self._parts})
        for name, tensor in tensors:
            if all(self._parts[own] is not None for own in pieces[name]):
                self._expected[name] = [
                    (view, received[name] if _is_whole(view, tensor) else checksum(piece[part].to(view.dtype)))
                    for own, piece in pieces[name].items()
                    for part, view in self._parts[own] or ()
                ]
        try:
            # A loader that does more than copy may keep a tensor until the rest of its layer has come.
            self._model.load_weights(
                (own, piece if name in self._expected else piece.clone())
                for name, of in pieces.items()
                for own, piece in of.items()
            )
        except (KeyError, ValueError, AttributeError, AssertionError) as error:
            self._refusal = f"vLLM cannot load this model's updates. Set rollout.engine=torch. {describe(error)}"

    def finish(self, report: UpdateReport, serial: int) -> None:
        # The views are in the checkpoint's layout only until vLLM repacks the parameters for its kernels.
        for name, views in self._expected.items():
            if not views:
                report["unused"].append(name)
            elif any(checksum(view) != expected for view, expected in views):
                report["wrong"].append(name)
        report["refusal"] = self._refusal
        # vLLM 0.35 insists on being sent frozen tensors too. The checksums already show what else is missing.
        for name, _ in loadable_tensors(self._model):
            mark_loaded(self._model, name)
        finish_reload(self._model, self._runner.model_config, self._device)
        self._runner.on_target_weights_replaced()

    def _locate(self, tensors: dict[str, Tensor]) -> None:
        self._parts |= dict.fromkeys(tensors)
        if not tensors or not reloads_directly(self._model):
            return
        with suppress(RuntimeError):  # The loader cannot be traced.
            plan = plan_loads(self._model, [ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in tensors.items()])
            for name in tensors:
                if (parts := plan.get_dest(name)) is not None:
                    self._parts[name] = [(tuple(slice(*ends) for ends in box), view) for box, view in parts]

    def _as_in_files(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """transformers 5 fuses experts as it loads them, and renames Mixtral's. vLLM knows the files' names."""
        if self._is_part:  # The trainer has only the language model of what vLLM builds.
            name = f"language_model.{name}"
        layer, found, rest = name.partition(".mlp.")
        if found and f"{layer}.block_sparse_moe" in self._modules:
            return {f"{layer}.block_sparse_moe.{_MIXTRAL_NAMES.get(rest, rest)}": tensor}
        return apart(name, tensor) if self._per_expert else {name: tensor}


_Slices = list[tuple[str, Tensor | None]]
"""For each slice of one of vLLM's fused layers, the trainer's name and the values for it: '' where there is none."""


class AdapterUpdate:
    """Gathers a whole adapter, has vLLM load it, and reads it back from the slot that requests will use."""

    def __init__(self, manager: Any, rank: int, alpha: float, dtype: torch.dtype) -> None:
        self._manager, self._rank, self._scale, self._dtype = manager, rank, alpha / rank, dtype
        self._tensors: dict[str, Tensor] = {}

    def load(self, tensors: list[tuple[str, Tensor]], received: dict[str, int]) -> None:
        # vLLM would scale B in place. Doing it here leaves the very values that its slots must hold.
        for name, tensor in tensors:
            self._tensors[name] = (tensor * (self._scale if ".lora_B." in name else 1)).to("cpu", self._dtype)

    def finish(self, report: UpdateReport, serial: int) -> None:
        if report["wrong"] or not self._tensors:
            return
        layers = self._layers()
        placed = {name for _, *sides in layers for names in sides for name in names}
        if ignored := [name for name in self._tensors if name not in placed]:
            report["refusal"] = (
                f"model.lora.target_modules: vLLM would ignore {ignored[0]}, and {len(ignored) - 1} more of the "
                "adapter's tensors. Leave that layer out, or set rollout.engine=torch."
            )
            return
        for layer, *_ in layers:
            # vLLM 0.35 divides B among the ranks as if it had two halves, even for Qwen3-Next's layers of one part.
            if len(getattr(layer.base_layer, "output_sizes", ())) == 1:
                layer.is_merged_col_linear = False
        request = adapter_request(serial)
        self._manager.remove_all_adapters()
        report["adapter"] = self._manager.add_adapter(
            _TensorLoRARequest(
                request.lora_name,
                request.lora_int_id,
                request.lora_path,
                _lora_tensors={_saved_name(name): tensor for name, tensor in self._tensors.items()},
                _peft_config={"r": self._rank, "lora_alpha": self._rank, "target_modules": []},
            )
        )
        slot = self._manager._adapter_manager.lora_index_to_id.index(serial)
        for layer, a_names, b_names in layers:
            a_slices, b_slices = self._by_slice(layer, a_names, b_names)
            if a_slices:  # Otherwise vLLM regroups the tensors in some other way, and they count as received.
                report["wrong"] += _differing(a_slices, layer.slice_lora_a, layer.lora_a_stacked, slot)
                report["wrong"] += _differing(b_slices, layer.slice_lora_b, layer.lora_b_stacked, slot)

    def _layers(self) -> list[tuple[Any, list[str], list[str]]]:
        """Each layer that takes an adapter, with the trainer's names of its parts' A and B: '' where there is none."""
        manager = self._manager._adapter_manager
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        mapper = mapper and mapper.get_rename_mapper()
        sent_as = {}
        for name in self._tensors:
            with suppress(ValueError):
                sent_as[parse_fine_tuned_lora_name(_saved_name(name), mapper)] = name

        def find(module: str, is_a: bool) -> str:
            aliases = [module, *manager._get_text_lora_names(module)]
            return next((sent_as[alias, is_a] for alias in aliases if (alias, is_a) in sent_as), "")

        layers = []
        for module, layer in manager.modules.items():
            if isinstance(layer, BaseLinearLayerWithLoRA):
                parts = manager.packed_modules.get(module, [])
                parts = parts if any(find(part, True) for part in parts) else [module]
                layers.append((layer, [find(part, True) for part in parts], [find(part, False) for part in parts]))
        return layers

    def _by_slice(self, layer: Any, a_names: list[str], b_names: list[str]) -> tuple[_Slices, _Slices]:
        """A part may cover several of the layer's slices, as Qwen3.5's in_proj_qkv does. They then share its A."""
        a, b = ([self._tensors.get(name) for name in names] for names in (a_names, b_names))
        if len(a) == layer.n_slices:
            return list(zip(a_names, a, strict=True)), list(zip(b_names, b, strict=True))
        if len(a) == 1 or not any(a_names):
            return [], []
        a_slices, b_slices = layer.expand_packed_lora(a, b)
        parts = [next(i for i, own in enumerate(a) if own is shared) for shared in a_slices]
        return (
            [(a_names[part], tensor) for part, tensor in zip(parts, a_slices, strict=True)],
            [(b_names[part], tensor) for part, tensor in zip(parts, b_slices, strict=True)],
        )


def _differing(slices: _Slices, shard: Any, slots: tuple[Tensor, ...], slot: int) -> list[str]:
    names, whole = zip(*slices, strict=True)
    if not any(names):
        return []
    shards = shard(list(whole)) if len(whole) > 1 else [shard(whole[0])]
    return [
        name
        for name, expected, held in zip(names, shards, slots, strict=True)
        if name and checksum(held[slot]) != checksum(expected)
    ]


def _is_whole(view: Tensor, tensor: Tensor) -> bool:
    return (view.shape, view.dtype) == (tensor.shape, tensor.dtype)


def _saved_name(name: str) -> str:
    """As in an adapter's file, which leaves out PEFT's name for the adapter."""
    return name.replace(".default.", ".")
