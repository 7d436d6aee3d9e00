"""Writes trained tensors as a folder that transformers or PEFT loads."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig

from rltrain.config.adapter import ADAPTER_WEIGHTS, is_adapter, record_nf4_base, untrainable_option
from rltrain.errors import InputError
from rltrain.models.adapters import BASE_CHECKSUM, merge_adapter, read_tensors, saved_embeddings
from rltrain.models.architecture import drops_towers, model_class, named_for_multimodal, put_language_model
from rltrain.models.cpu.allocator import release_freed_memory
from rltrain.models.downloads import loading, quiet_transformers
from rltrain.models.files import find_file, weights_checksum
from rltrain.models.loading import load_model, load_network
from rltrain.models.lora import add_lora
from rltrain.models.mtp import mtp_tensors
from rltrain.models.network import Network
from rltrain.models.nf4.layers import dequantize
from rltrain.models.nf4.weights import scales_only

if TYPE_CHECKING:
    from rltrain.config.schema.model import ModelConfig

_VALUE_HEAD = "value_head.safetensors"


def export_model(
    path: str,
    config: ModelConfig,
    names: Collection[str],
    trained: Iterable[tuple[str, Tensor]],
    folder: Path,
    is_critic: bool,
) -> None:
    """The model at `path`, with `trained` in place of its own. In fp32: bf16 would lose most of what RL changed.

    `names` are those of `trained`, which is read a tensor at a time, so that the host never holds the model twice.
    A critic is written whole, with its value head beside it, so that `critic.path` can load it.
    """
    whole = is_critic or not config.lora.rank
    release_freed_memory()  # transformers loads in threads.
    network = _load_unread(path, config, names) or load_untrained(path, config, whole)
    write_trained(network, path, config, trained, folder, whole)


def _load_unread(path: str, config: ModelConfig, trained: Collection[str]) -> Network | None:
    """The model with its weights still mapped from their files, if `trained` names every one of them."""
    if config.lora.rank or config.lora.init or config.freeze_embeddings:
        return None
    network = load_network(path, config, torch.device("cpu"), None)
    model = network.model
    has_stored_buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
    if has_stored_buffers or model.config.sub_configs or dict(model.named_parameters()).keys() != set(trained):
        return None
    model.config.dtype = torch.float32
    return network


def load_untrained(path: str, config: ModelConfig, whole: bool) -> Network:
    """On the CPU. For an adapter alone, the weights stay mapped from their files."""
    dtype, quantize = (torch.float32, None) if whole else (None, scales_only)
    network = load_network(path, config, torch.device("cpu"), dtype, quantize)
    if whole and config.lora.init and untrainable_option(config.lora.init):
        dequantize(network.model)  # Such an adapter may rewrite its base, as PiSSA does.
    if config.lora.rank or config.lora.init:
        add_lora(network, config.lora, seed=0)
    return network


def write_trained(
    network: Network,
    path: str,
    config: ModelConfig,
    trained: Iterable[tuple[str, Tensor]],
    folder: Path,
    whole: bool,
    trained_mtp: Mapping[str, Tensor] | None = None,
) -> None:
    """`network` is from `load_untrained`. `whole` merges any adapter."""
    parameters, value_head = dict(network.model.named_parameters()), {}
    for name, tensor in trained:
        if name.startswith("value_head."):
            value_head[name] = tensor.cpu()
        else:
            parameters[name].data = tensor.cpu()
    if whole:
        _save_whole(network, path, config.trust_remote_code, trained_mtp or {}, folder)
    else:
        save_adapter(network, path, config.lora.init, folder)
    if value_head:
        save_value_head(value_head, folder)
    if config.quantization == "nf4":
        record_nf4_base(folder)


def _save_whole(
    network: Network, path: str, trust_remote_code: bool, trained_mtp: Mapping[str, Tensor], folder: Path
) -> None:
    if network.adapter:
        merge_adapter(network)
    model = _with_towers(network.model, path, trust_remote_code)
    extra = {**mtp_tensors(path, model), **trained_mtp}
    model.generation_config = GenerationConfig()  # `save_tokenizer` writes it. transformers refuses some that it read.
    with quiet_transformers():
        model.save_pretrained(folder, state_dict={**model.state_dict(), **extra} if extra else None)
    copy_code(path, getattr(model.config, "auto_map", {}), folder)


def _with_towers(model: Any, path: str, trust_remote_code: bool) -> Any:
    """Where only the language model of a multimodal one was loaded, that model around it."""
    with loading(path):
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    if not drops_towers(config) or model.config.model_type == config.model_type:
        return model
    multimodal, missing = load_model(path, config, trust_remote_code, None, multimodal=True)
    if missing:  # The files have no towers either.
        return model
    put_language_model(model, multimodal)
    return multimodal


def auto_class_of(path: str, trust_remote_code: bool, export: Path) -> str:
    """The name of the class that loads an export of the model at `path` or, for an adapter, its base."""
    with loading(path):
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    with_towers = is_adapter(export) and named_for_multimodal(read_tensors(str(export)))
    return str(model_class(config, with_towers).__name__)


def copy_code(path: str, auto_map: Mapping[str, Any], folder: Path) -> None:
    """The Python files that a config names. transformers copies them only where it has run them."""
    for name in {f"{name.rpartition('.')[0]}.py" for name in auto_map.values() if isinstance(name, str)}:
        if "/" not in name and not (folder / name).exists() and (file := find_file(path, name)):
            shutil.copyfile(file, folder / name)


def save_adapter(network: Network, base: str, initial: str | None, folder: Path) -> None:
    """With the embeddings that came with the `initial` adapter, and a record of the base's weights."""
    with quiet_transformers():
        # Left to decide, PEFT asks the Hub whether the base model's vocabulary has changed.
        network.adapter.save_pretrained(folder, save_embedding_layers=False)
    if initial and (embeddings := saved_embeddings(initial)):
        own = load_file(folder / ADAPTER_WEIGHTS)
        tensors = {name: tensor.clone() for name, tensor in (embeddings | own).items()}
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    if checksum := weights_checksum(base):
        (folder / BASE_CHECKSUM).write_text(checksum)


def save_value_head(tensors: dict[str, Tensor], folder: Path) -> None:
    save_file({name.removeprefix("value_head."): tensor for name, tensor in tensors.items()}, folder / _VALUE_HEAD)


def load_value_head(path: str, network: Network) -> nn.Linear:
    """An earlier run's, or one that starts by predicting 0."""
    width = network.model.get_output_embeddings().in_features
    head = nn.Linear(width, 1, device="meta")
    state = {"weight": torch.zeros(1, width), "bias": torch.zeros(1)}
    if (file := Path(path) / _VALUE_HEAD).is_file():
        state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    try:
        head.load_state_dict(state, assign=True)
    except RuntimeError:
        raise InputError(f"{file} does not fit the model beside it.") from None
    return head.to(network.device)
