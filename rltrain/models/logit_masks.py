"""Sampling masks on a device: from a sampler's logits to bitmaps, and from masks to the logits that they drop.

Neither way waits for the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rltrain import sampling_masks
from rltrain.models.upload import upload
from rltrain.sampling_masks import SamplingMasks


def drawable_bitmaps(logits: Tensor) -> Tensor:
    """For `sampling_masks.encode`: the tokens whose logit is above minus infinity, whatever has lowered the others."""
    drawable = pad(logits > -torch.inf, (0, -logits.shape[1] % sampling_masks.WORD_BITS))
    if drawable.is_cpu:
        return torch.from_numpy(np.packbits(drawable.numpy(), axis=1, bitorder="little"))
    return pack_bits(drawable)


def pack_bits(bits: Tensor) -> Tensor:
    return (bits.view(torch.uint8).view(len(bits), -1, 8) << _shifts(bits.device)).sum(2, dtype=torch.uint8)


def dropped_logits(
    masks: Sequence[bytes | None] | SamplingMasks, width: int, device: torch.device, first_token: int = 0
) -> Tensor:
    """[masks, width]: whether the token `first_token` + column could not be drawn."""
    found = sampling_masks.columns(masks, first_token, first_token + width)
    dropped = torch.ones(len(masks), width, dtype=torch.bool, device=device)
    dropped.view(-1).index_fill_(0, upload(found.id_rows * width + found.ids, device), False)
    if len(found.unmasked_rows):
        dropped.index_fill_(0, upload(found.unmasked_rows, device), False)
    if len(found.bitmap_rows):
        bits = (upload(~found.bitmaps, device)[:, :, None] >> _shifts(device)).bitwise_and_(1).view(torch.bool)
        dropped.index_copy_(0, upload(found.bitmap_rows, device), bits.flatten(1).narrow(1, first_token % 8, width))
    return dropped


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
