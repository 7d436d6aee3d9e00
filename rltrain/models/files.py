"""The files of a model in a folder or on the Hub, read without building the model."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from rltrain.models.downloads import loading


def find_file(path: str, name: str) -> Path | None:
    with loading(path):
        found = cached_file(
            path, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    return Path(found) if found else None


def open_weights(path: str) -> dict[str, Any]:
    """By each tensor's name in the files, the open file that has it. Empty for a model without safetensors files."""
    files: dict[str, Any] = {}
    with loading(path):
        if find_file(path, SAFE_WEIGHTS_NAME):
            names = {SAFE_WEIGHTS_NAME}
        else:
            index = find_file(path, SAFE_WEIGHTS_INDEX_NAME)
            names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else set()
        for name in sorted(names):
            file = safe_open(cached_file(path, name), "pt")
            files |= dict.fromkeys(file.keys(), file)
    return files


def weights_checksum(path: str) -> str | None:
    """Of a sample of each tensor. It does not depend on their names, their dtype, the shards or a tied head's copy."""
    if not (files := open_weights(path)):
        return None
    tensors = (file.get_tensor(name) for name, file in files.items())
    # A few runs of neighbouring values, so that little of a large file is read.
    samples = (torch.cat([part[:64] for part in tensor.flatten().chunk(8)]) for tensor in tensors)
    return f"{sum({zlib.crc32(sample.bfloat16().float().numpy().tobytes()) for sample in samples}) % 2**32:08x}"
