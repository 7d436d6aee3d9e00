"""Writes the trained model as transformers loads it, or the adapter as PEFT does. No worker holds a large one."""

import json
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from rltrain.backends.megatron.files import HEAD, ModelFiles
from rltrain.backends.megatron.lora import peft_layers
from rltrain.backends.megatron.parallel_dims import ParallelDims
from rltrain.backends.megatron.plan import Plan
from rltrain.backends.model_part import gather
from rltrain.backends.tensor_files import Piece
from rltrain.models.experts import apart
from rltrain.models.export import copy_code, save_adapter, save_value_head
from rltrain.models.files import find_file
from rltrain.models.network import Network

_ONE_FILE_BYTES = 2**31
"""A larger model has a file from each worker."""


def export_adapter(own: dict[str, Piece], skeleton: Network, base: str, dims: ParallelDims, folder: Path) -> None:
    """`own` is this worker's share of the trained tensors."""
    _take_adapters(own, skeleton)
    if dims.rank == 0:
        save_adapter(skeleton, base, None, folder)


def export_whole(
    own: dict[str, Piece], plan: Plan, files: ModelFiles, skeleton: Network, dims: ParallelDims, folder: Path
) -> None:
    """In fp32, with any adapter merged. What was not trained stays as it is in the model's files."""
    folder.mkdir(parents=True, exist_ok=True)
    value_head = _take(own, "value_head.")
    _take_adapters(own, skeleton)
    adapted = peft_layers(skeleton)
    for name, original in plan.family.mtp_copies(plan.hf).items():
        if name in files.stored and original in own:
            own[name] = own[original].on_host()
    # A stale copy of a tied head would make transformers untie it.
    done = set([HEAD] * plan.hf.tie_word_embeddings).union(*gather(list(own)))
    for name in sorted(files.stored - done)[dims.rank :: dims.size]:
        tensor = files.rows(name)
        change = adapted[name][1].get_delta_weight("default").detach() if name in adapted else None
        own[name] = Piece(tensor if change is None else tensor + change)
    stored = {
        key: tensor.contiguous()
        for name, piece in own.items()
        for key, tensor in apart(name, piece.tensor, piece.start).items()
    }
    _write(stored, dims, folder)
    if dims.rank == 0:
        _copy_config(plan.path, plan.hf.tie_word_embeddings, folder)
        if value_head:
            save_value_head(value_head, folder)


def _take(own: dict[str, Piece], part: str) -> dict[str, Tensor]:
    """Takes the tensors with `part` in their name out of each worker's share, and gives them all to every worker."""
    taken = {name: own.pop(name).tensor for name in list(own) if part in name}
    return {name: tensor for share in gather(taken) for name, tensor in share.items()}


def _take_adapters(own: dict[str, Piece], skeleton: Network) -> None:
    for name, tensor in _take(own, ".lora_").items():
        skeleton.model.get_parameter(name).data = tensor


def _write(own: dict[str, Tensor], dims: ParallelDims, folder: Path) -> None:
    sizes = gather({key: tensor.nbytes for key, tensor in own.items()})
    total, metadata = sum(sum(share.values()) for share in sizes), {"format": "pt"}
    if total <= _ONE_FILE_BYTES:
        shares: Any = [None] * dims.size if dims.rank == 0 else None
        dist.gather_object({key: tensor.clone() for key, tensor in own.items()}, shares)
        if shares:
            save_file({key: t for share in shares for key, t in share.items()}, folder / SAFE_WEIGHTS_NAME, metadata)
        return
    names = [f"model-{rank + 1:05}-of-{dims.size:05}.safetensors" for rank in range(dims.size)]
    save_file(own, folder / names[dims.rank], metadata)
    if dims.rank == 0:
        where = {key: name for name, share in zip(names, sizes, strict=True) for key in share}
        index = {"metadata": {"total_size": total}, "weight_map": where}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _copy_config(path: str, tied: bool, folder: Path) -> None:
    source = find_file(path, CONFIG_NAME)
    assert source
    config = json.loads(source.read_text())
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config or key == "dtype"}
    config["tie_word_embeddings"] = tied
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2))
    copy_code(path, config.get("auto_map", {}), folder)
