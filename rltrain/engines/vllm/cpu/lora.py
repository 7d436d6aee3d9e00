"""LoRA as two matrix products per adapter. vLLM's own CPU code copies the adapter's weights for every token."""

from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class TorchLora(PunicaWrapperCPU):
    """vLLM's LoRA kernels, in plain torch."""

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        slots = self.token_lora_indices
        self._tokens_by_slot = {slot: (slots == slot)[:, None] for slot in slots.unique().tolist() if slot >= 0}

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: Any,
    ) -> None:
        x, y = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        for slot, tokens in self._tokens_by_slot.items():
            for part, a, b in zip(y.split(list(output_slices), 1), lora_a_stacked, lora_b_stacked, strict=True):
                low = (x.to(a.dtype) @ a[slot, 0].T).where(tokens, 0)
                part.addmm_(low.to(y.dtype), b[slot, 0].T.to(y.dtype), alpha=scale)
