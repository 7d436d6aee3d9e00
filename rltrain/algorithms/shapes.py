"""Shape checks. Broadcasting would turn most shape mistakes into a wrong number, not an error."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def check_tokens(mask: "Tensor", **tensors: "Tensor") -> None:
    if mask.dim() != 2 or str(mask.dtype) != "torch.bool":
        raise ValueError(f"mask should be bool [trajectories, tokens], not {mask.dtype} {list(mask.shape)}")
    for name, tensor in tensors.items():
        if tensor.shape != mask.shape:
            raise ValueError(f"{name} should have the mask's shape {list(mask.shape)}, not {list(tensor.shape)}")
