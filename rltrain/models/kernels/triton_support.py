"""Whether Triton's kernels can run here."""

from functools import cache

import torch

from rltrain.errors import describe


@cache
def triton_obstacle() -> str | None:
    """Triton comes with PyTorch's CUDA wheels for Linux, but builds its launchers with the machine's C compiler."""
    try:
        from rltrain.models.kernels.triton_layers import gated_activation

        ones = torch.ones(16, device="cuda")
        gated_activation(ones, ones, "silu")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"Triton cannot run. {describe(error)}"
    return None
