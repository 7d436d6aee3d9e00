"""The `megatron` backend: a Hugging Face checkpoint on Megatron-Core, with no conversion step.

The driver imports `plan` and what that imports, which loads no Megatron. The rest runs in workers, after `prepare`.
"""

import importlib
import logging
import os
import sys
import warnings

import torch

from rltrain.errors import InputError, describe

# TransformerEngine chooses its attention by the variables that begin so. Megatron sets them from a model's config, but
# refuses to build the model if they already say otherwise.
_ATTENTION_VARIABLES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN", "NVTE_PLUGIN")


def prepare(device: torch.device, dtype: torch.dtype) -> None:
    """Makes this process ready for Megatron, for good."""
    if ignored := sorted(name for name in os.environ if name.startswith(_ATTENTION_VARIABLES)):
        given = ", ".join(f"{name}={os.environ.pop(name)}" for name in ignored)
        logging.getLogger(__name__).info(f"model.flash_attn overrides {given}.")
    # These speak of packages and calls that the user did not choose.
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    if device.type == "cpu" or dtype == torch.float32:
        # Megatron's routers use it whenever it imports, and it multiplies float32 in TF32.
        sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
    # Importing it replaces the function that a pickled tensor names, so the driver would have to import it too.
    unpickle = torch.storage._load_from_bytes
    try:
        importlib.import_module("megatron.core")
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"Megatron-Core, or a package that it uses, does not load. {describe(error)}") from None
    torch.storage._load_from_bytes = unpickle
    if device.type == "cpu":
        from rltrain.backends.megatron.cpu import stand_in_for_cuda

        stand_in_for_cuda()
