"""Multi-token prediction layers. transformers does not load them, so an export takes them from the model's files."""

import logging
import math
import re
from typing import Any

import torch
from torch import Tensor

from rltrain.models.files import open_weights

log = logging.getLogger(__name__)

_NAMED = re.compile(r"(^|\.)mtp[._]")
_NUMBERED = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")
_SCALES = ("_scale_inv", "_scale")


def mtp_tensors(path: str, model: Any) -> dict[str, Tensor]:
    """Under their names in the files, and dequantised. Their copies of the embedding and the head are the model's."""
    files, own = open_weights(path), model.state_dict()
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None) or math.inf
    tensors = {
        name: file.get_tensor(name)
        for name, file in files.items()
        if name not in own and (_NAMED.search(name) or ((layer := _NUMBERED.match(name)) and int(layer[1]) >= depth))
    }
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]:
        if scale := next((name + suffix for suffix in _SCALES if name + suffix in tensors), None):
            tensors[name] = _scaled(tensors[name], tensors.pop(scale))
    if packed := [name for name, tensor in tensors.items() if tensor.itemsize == 1 or name.endswith("_packed")]:
        log.warning(f"The multi-token prediction layers of {path} are left out: {packed[0]} cannot be dequantised.")
        return {}
    copies = {".embed_tokens.weight": model.get_input_embeddings(), ".head.weight": model.get_output_embeddings()}
    for suffix, original in copies.items():
        tensors |= {name: original.weight.detach().clone() for name in tensors if name.endswith(suffix)}
    return tensors


def _scaled(weight: Tensor, scale: Tensor) -> Tensor:
    """FP8 has a scale for the tensor, for each row, or for each block. The last block may be short."""
    scale = scale.float()
    for dim, count in enumerate(scale.shape):
        block = 1 << (math.ceil(weight.shape[dim] / count) - 1).bit_length()
        scale = scale.repeat_interleave(block, dim).narrow(dim, 0, weight.shape[dim]) if count > 1 else scale
    return weight.float() * scale
