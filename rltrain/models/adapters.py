"""Loads, checks and merges an existing PEFT adapter."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rltrain.config.adapter import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    INITIAL_ADAPTER,
    PICKLED_WEIGHTS,
    read_options,
)
from rltrain.errors import InputError, describe
from rltrain.models.architecture import is_tied
from rltrain.models.downloads import quiet_transformers
from rltrain.models.files import weights_checksum
from rltrain.models.network import Network
from rltrain.models.nf4.layers import dequantize
from rltrain.models.probe import ProbeBatch

PREFIX = "base_model.model."
"""Of every tensor's name in an adapter's file."""
BASE_CHECKSUM = "base.crc32"
"""Beside an adapter that a run wrote: `weights_checksum` of the model that it was trained on."""
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.(\w+\.)*weight$")


def read_tensors(folder: str) -> dict[str, Tensor]:
    """Mapped from the file, under its names."""
    file, pickled = Path(folder, ADAPTER_WEIGHTS), Path(folder, PICKLED_WEIGHTS)
    try:
        if pickled.is_file() and not file.exists():
            return dict(torch.load(file := pickled, "cpu", weights_only=True))
        return load_file(file)
    except (OSError, SafetensorError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot read {file}. {describe(error)}") from None


def saved_embeddings(folder: str) -> dict[str, Tensor]:
    """What a plain LoRA adapter holds beside its own tensors. PEFT saves embeddings that it adapts or finds resized."""
    return {name: tensor for name, tensor in read_tensors(folder).items() if ".lora_" not in name}


def adapted_layers(folder: str) -> list[str]:
    """The last part of each one's name, such as q_proj."""
    modules = (name.partition(".lora_")[0] for name in read_tensors(folder) if ".lora_" in name)
    return sorted({module.replace(".base_layer", "").rpartition(".")[2] for module in modules})


def embedding_rows(folder: str) -> int | None:
    """An adapter that was trained with added tokens brings embeddings of its own size."""
    return next((len(tensor) for name, tensor in saved_embeddings(folder).items() if _EMBEDDING.search(name)), None)


def attach_adapter(network: Network, folder: str) -> None:
    """As PEFT loads it, but a tensor that has no place, or a layer that has no tensor, is refused."""
    import peft

    model, rows = network.model, embedding_rows(folder)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), quiet_transformers():
        torch.default_generator.manual_seed(0)
        if rows and rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
        try:
            options: Any = peft.PeftConfig.from_pretrained(folder)
            options.base_model_name_or_path, options.revision, options.inference_mode = None, None, False
            adapter: Any = peft.get_peft_model(model, options)
            renames = getattr(model, "_checkpoint_conversion_mapping", None)
            report = adapter.load_adapter(folder, "default", torch_device="cpu", key_mapping=renames)
        except (ValueError, KeyError, TypeError, RuntimeError, ImportError) as error:
            raise InputError(f"{folder} does not fit the model. {describe(error):.300}") from None
    if differing := sorted([*report.missing_keys, *report.unexpected_keys]):
        raise InputError(f"{folder} does not fit the model: they differ at {differing[0].removeprefix(PREFIX)}.")
    network.adapter = adapter.eval()


class InitialAdapter:
    """The files of the adapter that a run began with. A checkpoint has a copy, so that it exports without them."""

    def __init__(self, folder: str | None) -> None:
        found = [file for pattern in ADAPTER_FILES for file in Path(folder).glob(pattern)] if folder else []
        self._files = {file.name: file.read_bytes() for file in found if file.is_file()}

    def copy_into(self, checkpoint: Path) -> None:
        for name, content in self._files.items():
            (checkpoint / INITIAL_ADAPTER).mkdir(parents=True, exist_ok=True)
            (checkpoint / INITIAL_ADAPTER / name).write_bytes(content)


@torch.no_grad()
def merge_adapter(network: Network) -> None:
    """Leaves a model without an adapter, and refuses one whose logits are not those that the adapter gave."""
    refusal = f"PEFT cannot merge this {network.adapter.active_peft_config.peft_type.value} adapter"
    tokens = network.tensor([ProbeBatch(network).tokens])
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = network.adapter(input_ids=tokens, use_cache=False).logits
            dequantize(network.model)
            _untie_if_adapted(network.model)
            network.model, network.adapter = network.adapter.merge_and_unload(), None
    except (AttributeError, LookupError, ValueError, RuntimeError) as error:
        raise InputError(f"{refusal}. {describe(error)}") from None
    if not is_tied(model := network.model):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    difference = model(input_ids=tokens, use_cache=False).logits - expected
    if not difference.norm() <= 1e-3 * expected.norm():
        raise InputError(f"{refusal}: the logits would change by {difference.abs().max():.2g}.")


def _untie_if_adapted(model: Any) -> None:
    """An adapter on the head or on the embedding changes only that one, and merging must not change the other."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if any(hasattr(layer, "get_base_layer") for layer in layers) and is_tied(model):
        head = layers[1].get_base_layer() if hasattr(layers[1], "get_base_layer") else layers[1]
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)


def is_other_base(folder: str, base: str) -> bool:
    """Whether the adapter is known to have been trained on other weights: by its record, or the folder it names."""
    record, named = Path(folder, BASE_CHECKSUM), read_options(folder).get("base_model_name_or_path")
    if record.is_file():
        expected: str | None = record.read_text().strip()
    else:
        expected = weights_checksum(named) if named and named != base and Path(named).is_dir() else None
    return expected is not None and weights_checksum(base) not in (None, expected)


def check_base(folder: str, base: str) -> None:
    if is_other_base(folder, base):
        raise InputError(
            f"{folder} was trained on other weights than those of {base}. Name its own base as model.path. To use it "
            f"with these all the same, name them in its {ADAPTER_CONFIG}, and delete any {BASE_CHECKSUM} beside that."
        )
