"""Changes to vLLM's sampler, the same on a GPU and on a CPU: min-p comes last, and sampling masks are compact.

vLLM 0.35's own masks are for every request or none, and become Python lists of ids, of megabytes for each token that is
drawn from most of a vocabulary. So only their way from a worker to the server is used, and it carries our bytes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.outputs import SamplingMaskLists
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from rltrain import sampling_masks
from rltrain.models.logit_masks import drawable_bitmaps

RECORD_MASKS = "rltrain_record_masks"
"""In a request's `extra_args`."""
_END = b"\1"
"""NumPy would strip the zeros at the end of a mask."""


class TruncatingSampler:
    """Stands in for a model runner's sampler, and passes on whatever it does not change."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, states = sampler, sampler.sampling_states
        self._records, self._has_min_p = np.zeros((2, states.max_num_reqs), bool)
        """By a request's slot."""
        self._pending: PendingMasks | None = None
        self._draw, sampler._sample_random = sampler._sample_random, self._truncate_and_draw
        # vLLM applies it before top-p, which then keeps fewer tokens than in transformers and on the torch engine.
        self._apply_min_p, states.apply_min_p = states.apply_min_p, lambda *_: None
        sampler.return_sampling_mask = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def add_request(self, slot: int, parameters: SamplingParams) -> None:
        self._sampler.add_request(slot, parameters)
        self._records[slot], self._has_min_p[slot] = RECORD_MASKS in (parameters.extra_args or ()), parameters.min_p > 0

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        output = self._sampler(logits, batch)
        output.sampling_mask_tensors, self._pending = self._pending, None
        return output

    def _truncate_and_draw(
        self,
        logits: Tensor,
        row_slots: Tensor,
        slots: NDArray[np.int32],
        positions: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        has_top_p_alone: bool,
        use_fused_sampler: bool,
    ) -> tuple[Tensor, Tensor]:
        """A row for each request. vLLM's fused sampler would hide what it drops, but takes no request with a seed."""
        if self._has_min_p[slots].any():
            logits, top_k, top_p = apply_top_k_top_p(logits, top_k, top_p, has_top_p_alone), None, None
            self._apply_min_p(logits, row_slots, slots)
        tokens, logits = self._draw(
            logits, row_slots, slots, positions, top_k, top_p, has_top_p_alone, use_fused_sampler
        )
        if (records := self._records[slots]).any():
            self._pending = PendingMasks(drawable_bitmaps(logits), np.flatnonzero(records))
        return tokens, logits


@dataclass(frozen=True)
class PendingMasks:
    """In the place of vLLM's `SamplingMaskTensors`."""

    bitmaps: Tensor
    rows: NDArray[np.intp]
    """Those that are asked for."""

    def to_cpu_nonblocking(self) -> "PendingMasks":
        return PendingMasks(self.bitmaps.to("cpu", non_blocking=True), self.rows)

    def tolists(self, num_sampled_tokens: NDArray[np.int32]) -> "StepMasks":
        masks = sampling_masks.encode(self.bitmaps.numpy()[self.rows])
        return StepMasks(dict(zip(self.rows.tolist(), masks, strict=True)))


@dataclass(frozen=True)
class StepMasks:
    """In the place of a step's `SamplingMaskLists`, from which the scheduler takes each request's."""

    by_row: dict[int, bytes]

    def slice_request(self, row: int, tokens: int) -> SamplingMaskLists | None:
        """The mask is an array's one element, so that vLLM's `tolist` gives back its bytes."""
        mask = self.by_row.get(row)
        return None if mask is None else SamplingMaskLists(np.array([mask + _END]))


def masks_of(output: Any) -> list[bytes]:
    """From a `CompletionOutput`."""
    return [mask.removesuffix(_END) for [mask] in output.sampling_mask.token_ids] if output.sampling_mask else []
