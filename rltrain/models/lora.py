"""LoRA layers, new or from an existing adapter."""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING, Any

import torch

from rltrain.errors import InputError, describe, suggest
from rltrain.models.adapters import attach_adapter
from rltrain.models.architecture import TOWERS
from rltrain.models.bitsandbytes_import import import_bitsandbytes
from rltrain.models.network import Network
from rltrain.models.nf4.layers import placeholders
from rltrain.models.vision import is_vision_language

if TYPE_CHECKING:
    from rltrain.config.schema.model import LoraConfig


def add_lora(network: Network, config: LoraConfig, seed: int) -> None:
    """Freezes the model and adds adapters, which PEFT keeps in fp32 over a bf16 base."""
    import_bitsandbytes()
    with placeholders(network.model):
        if config.init:
            attach_adapter(network, config.init)
        else:
            _add_new_adapter(network, config, seed)


def _add_new_adapter(network: Network, config: LoraConfig, seed: int) -> None:
    import peft
    from transformers.pytorch_utils import Conv1D

    within = _language_prefix(network.model)
    modules = {name: module for name, module in network.model.named_modules() if name.startswith(within)}
    targets: Any = "all-linear" if config.target_modules in ([], ["all-linear"]) else config.target_modules
    # PEFT ignores a name that matches nothing, as long as another one does.
    for target in targets if isinstance(targets, list) else []:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            linear = {n.rpartition(".")[2] for n, m in modules.items() if isinstance(m, torch.nn.Linear | Conv1D)}
            raise InputError(
                f'model.lora.target_modules: the model has no "{target}".{suggest(target, linear)} '
                f"Its linear layers are {', '.join(sorted(linear))}."
            )
    if within:
        targets = _pattern(within, modules, targets)
    # Text never reaches the towers of a model that is shown no images, and vLLM has no place for their adapters.
    spares_towers = (
        not within and "model.language_model" in modules and not any(map(TOWERS.match, config.target_modules))
    )
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha,  # type: ignore[arg-type]  # Annotated int, but only ever divided.
        target_modules=targets,
        exclude_modules=TOWERS.pattern if spares_towers else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merge_adapter` unties them.
        warnings.filterwarnings("ignore", ".*no modules were excluded")
        torch.default_generator.manual_seed(seed)
        try:
            network.adapter = peft.get_peft_model(network.model, settings).eval()
        except ValueError as error:
            raise InputError(f"Name other layers in model.lora.target_modules. {describe(error)}") from None


def _language_prefix(model: Any) -> str:
    """A vision tower gets no adapters: vLLM would leave them out."""
    if not is_vision_language(model.config):
        return ""
    return next(f"{name}." for name, module in model.named_modules() if module is model.get_decoder())


def _pattern(prefix: str, modules: dict[str, Any], targets: list[str] | str) -> str:
    """PEFT takes a string for a pattern over whole names. The tower's layers end in the same names as these."""
    if isinstance(targets, str):
        targets = sorted({name.rpartition(".")[2] for name, m in modules.items() if isinstance(m, torch.nn.Linear)})
    return rf"(?={re.escape(prefix)})(.*\.)?({'|'.join(map(re.escape, targets))})"
