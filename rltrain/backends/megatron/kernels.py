"""What this worker's device and packages allow: whose layers, which attention, FP8 and DeepEP."""

from dataclasses import dataclass
from typing import Literal

import torch

from rltrain.backends.megatron.arguments import ENGINE, OF_MODEL
from rltrain.config.schema.trainer import MegatronConfig
from rltrain.errors import InputError
from rltrain.models.flash import flash_obstacle

_INSTALL = "Install it with `uv sync --extra megatron --extra flash-attn`"
_NAMES = {"flash": "flash-attn", "fused": "cuDNN's fused attention", "local": "PyTorch's attention"}
# Best first, with their range of compute capability. Not `delayed`: checkpoints do not hold its history of scales.
FP8_RECIPES = {"mxfp8": ((10, 0), (11, 0)), "blockwise": ((9, 0), (99, 0)), "tensorwise": ((8, 9), (99, 0))}


@dataclass(frozen=True)
class Kernels:
    """The implementations of layers and of attention that a worker has chosen."""

    engine: bool
    """Whether the layers are TransformerEngine's."""
    attention: Literal["flash", "fused", "local"]
    """Never Megatron's `auto`, under which TransformerEngine prefers its fused attention from Hopper on."""
    why_not_flash: str | None
    fp8_recipe: str | None

    def __str__(self) -> str:
        layers = "TransformerEngine's layers" if self.engine else "local layers"
        fp8 = f" in FP8 ({self.fp8_recipe})" if self.fp8_recipe else ""
        reason = f", not flash-attn: {self.why_not_flash}" if self.why_not_flash else ""
        return f"{layers}{fp8} and {_NAMES[self.attention]}{reason}"


def choose_kernels(
    flash_attn: Literal["auto"] | bool, own: MegatronConfig, device: torch.device, dtype: torch.dtype
) -> Kernels:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    no_bf16 = None if dtype == torch.bfloat16 else "it needs model.dtype=bfloat16"
    no_engine = no_bf16 or _engine_obstacle(device)
    no_flash = _flash_obstacle(device, dtype, capability) if flash_attn else "model.flash_attn=false"
    recipes = [name for name, (first, last) in FP8_RECIPES.items() if first <= capability < last]
    recipe = own.args.get("fp8_recipe", recipes[0] if recipes else None) if own.fp8 else None
    lacks_recipe = recipe and recipe not in recipes
    obstacles = {
        "model.flash_attn=true": flash_attn is True and no_flash,
        "trainer.megatron.fp8": own.fp8 and (_older(capability, (8, 9)) or no_engine),
        f"trainer.megatron.args.fp8_recipe={recipe}": lacks_recipe and f"use {' or '.join(recipes)}",
        "trainer.megatron.deepep": own.deepep and (_older(capability, (9, 0)) or no_bf16 or _deepep_obstacle()),
        **{f"trainer.megatron.args.{name}": no_engine for name in own.args if ENGINE in OF_MODEL.get(name, ())},
    }
    for key, obstacle in obstacles.items():
        if obstacle:
            raise InputError(f"{key} cannot be had here: {obstacle}.")
    # On other GPUs, and with deterministic kernels, cuDNN turns down some packed batches, and only once it sees them.
    fused = not (no_engine or torch.are_deterministic_algorithms_enabled()) and capability[0] in (9, 10)
    if no_flash and not fused and "cp_comm_type" in own.args:
        raise InputError(f"trainer.megatron.args.cp_comm_type has no effect on PyTorch's attention ({no_flash}).")
    attention: Literal["flash", "fused", "local"] = "flash" if not no_flash else "fused" if fused else "local"
    return Kernels(not no_engine, attention, no_flash, recipe)


def _older(capability: tuple[int, int], needed: tuple[int, int]) -> str | None:
    return f"it needs a GPU with compute capability {needed[0]}.{needed[1]} or later" if capability < needed else None


def _engine_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "TransformerEngine needs a CUDA GPU"
    from megatron.core.extensions.transformer_engine import HAVE_TE

    return None if HAVE_TE else f"TransformerEngine is missing. {_INSTALL}"


def _deepep_obstacle() -> str | None:
    from megatron.core.transformer.moe.fused_a2a import HAVE_DEEP_EP

    return None if HAVE_DEEP_EP else "the deep_ep package is missing, or does not load"


def _flash_obstacle(device: torch.device, dtype: torch.dtype, capability: tuple[int, int]) -> str | None:
    obstacle = flash_obstacle(device, dtype) or _older(capability, (8, 0)) or _engine_obstacle(device)
    return obstacle or _version_obstacle()


def _version_obstacle() -> str | None:
    """TransformerEngine passes over a flash-attn that is too old or too new, or that does not load."""
    from transformer_engine.pytorch.attention.dot_product_attention.utils import FlashAttentionUtils as found

    if not found.is_installed:
        return f"TransformerEngine takes flash-attn {found.version_required} to {found.max_version}. {_INSTALL}"
    return None
