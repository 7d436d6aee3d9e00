"""Whether Triton's kernels can run here."""

from functools import cache

import torch

from rltrain.errors import describe


@cache
def triton_obstacle() -> str | None:
    """Triton comes with PyTorch's CUDA wheels for Linux, but builds its launchers with the machine's C compiler."""
    try:
        from rltrain.models.kernels.triton_layers import gated_activation

        gated_activation(*torch.ones(2, 16, device="cuda"), "silu")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"Triton cannot run. {describe(error)}"
    return None
