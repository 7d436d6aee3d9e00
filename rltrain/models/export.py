"""Writes trained tensors as a folder that transformers or PEFT loads."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError
from rltrain.models.cpu_tuning import release_freed_memory
from rltrain.models.loading import load_network, quiet_transformers
from rltrain.models.lora import add_lora
from rltrain.models.network import Network

_VALUE_HEAD = "value_head.safetensors"


def export_model(
    path: str, config: ModelConfig, trained: Iterable[tuple[str, Tensor]], folder: Path, is_critic: bool
) -> None:
    """The model at `path`, with `trained` in place of its own. In fp32: bf16 would lose most of what RL changed.

    A critic is written whole, with its value head beside it, so that `critic.path` can load it.
    """
    whole = is_critic or not config.lora.rank
    release_freed_memory()  # transformers loads in threads.
    write_trained(load_untrained(path, config, whole), trained, folder, whole)


def load_untrained(path: str, config: ModelConfig, whole: bool) -> Network:
    """On the CPU. For an adapter alone, the weights stay mapped from their files."""
    network = load_network(path, config, torch.device("cpu"), torch.float32 if whole else None)
    if config.lora.rank:
        add_lora(network, config.lora, seed=0)
    return network


def write_trained(
    network: Network,
    trained: Iterable[tuple[str, Tensor]],
    folder: Path,
    whole: bool,
    extra: Mapping[str, Tensor] | None = None,
) -> None:
    """`whole` merges any adapter. `extra` goes into a whole model's files, though its class has no place for it."""
    parameters, value_head = dict(network.model.named_parameters()), {}
    for name, tensor in trained:
        if name.startswith("value_head."):
            value_head[name] = tensor.cpu()
        else:
            parameters[name].data = tensor.cpu()
    if whole:
        with quiet_transformers():
            model = network.adapter.merge_and_unload() if network.adapter else network.model
            model.save_pretrained(folder, state_dict={**model.state_dict(), **extra} if extra else None)
    else:
        save_adapter(network, folder)
    if network.sight:
        network.sight.vision.processor.save_pretrained(folder)
    if value_head:
        save_value_head(value_head, folder)


def save_adapter(network: Network, folder: Path) -> None:
    with quiet_transformers():
        # Left to decide, PEFT asks the Hub whether the base model's vocabulary has changed.
        network.adapter.save_pretrained(folder, save_embedding_layers=False)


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
