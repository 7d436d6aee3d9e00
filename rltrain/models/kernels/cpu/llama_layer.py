"""A whole decoder layer of Llama's kind as calls of the kernels, with no module or tensor in between.

For a small model, Python's way through a layer's modules takes a third of a step of decoding.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rltrain.models.attention import AttentionLayout, AttentionOptions, window_of
from rltrain.models.fusion import RmsNorm, as_gated_mlp, as_rms_norm
from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernel
from rltrain.models.kernels.cpu.operators import THREAD_VALUES, address
from rltrain.models.kernels.cpu.projection import Projection, has_hooks

# Named, since no trial on a few tokens would show a step that begins at some position, as Ministral 3 has.
_LAYERS = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}DecoderLayer"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_BYTES = 4


@dataclass(frozen=True, slots=True)
class _Norm:
    """An RMS norm on addresses."""

    parameters: dict[str, Any]
    width: int
    formula: RmsNorm

    @staticmethod
    def of(module: Any) -> "_Norm | None":
        formula = as_rms_norm(module)
        return formula and _Norm(module._parameters, len(module.weight), formula)

    def run(self, rows: int, x: int, output: int) -> None:
        weight = address(self.parameters["weight"], self.width)
        kernel("rms_norm")(rows, 4 * THREAD_VALUES // self.width, x, weight, output, self.width, *self.formula)


class LlamaLayer:
    """The `forward` of such a layer for a packed row, without gradients."""

    def __init__(self, attention: Any, norms: list[_Norm], projections: list[Projection], activation: str) -> None:
        self._attention, self._norms, self._projections = attention, norms, projections
        self._is_gelu = operators.IS_GELU[activation]
        q, k, v, _, gate, up, _ = projections
        self._width, self._dim = q.width, attention.head_dim
        widths = [self._width, *(part.outputs for part in (q, k, v, gate, up)), max(p.rank for p in projections)]
        *self._starts, self._scratch_width = accumulate(widths, initial=0)
        """Where each intermediate result begins, in values for each token."""

    @staticmethod
    def of(layer: Any) -> "LlamaLayer | None":
        if f"{type(layer).__module__}.{type(layer).__name__}" not in _LAYERS:
            return None
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        norms = [_Norm.of(norm) for norm in (layer.input_layernorm, layer.post_attention_layernorm, *head_norms)]
        linear = [getattr(attention, f"{name}_proj") for name in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        projections, activation = [Projection.of(module) for module in linear], as_gated_mlp(mlp)
        is_hooked = any(has_hooks(module) for module in layer.modules() if module is not layer)
        if is_hooked or not (activation and all(norms) and all(projections)):
            return None
        return LlamaLayer(attention, list(filter(None, norms)), list(filter(None, projections)), activation)

    def __call__(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], rltrain_layout: AttentionLayout, **_: Any
    ) -> Tensor:
        first_norm, second_norm, *head_norms = self._norms
        q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj = self._projections
        tokens, dim, attention = hidden.shape[1], self._dim, self._attention
        x, output = address(hidden, tokens * self._width), torch.empty_like(hidden)
        scratch = hidden.new_empty(tokens * self._scratch_width)
        first, result = scratch.data_ptr(), output.data_ptr()
        normed, q, k, v, gate, up, reduced = [first + start * tokens * _BYTES for start in self._starts]

        first_norm.run(tokens, x, normed)
        q_proj.run(tokens, normed, q, reduced)
        k_proj.run(tokens, normed, k, reduced)
        v_proj.run(tokens, normed, v, reduced)
        cos, sin = [address(angles, tokens * dim) for angles in position_embeddings]
        for index, (own, width) in enumerate([(q, q_proj.outputs), (k, k_proj.outputs)]):
            if head_norms:
                head_norms[index].run(tokens * width // dim, own, own)
            kernel("rotary")(tokens, 4 * THREAD_VALUES // width, own, width, dim, cos, sin, own, width // dim, dim, dim)
        by_head = [
            scratch.as_strided((1, width // dim, tokens, dim), (tokens * width, dim, width, 1), (own - first) // _BYTES)
            for own, width in [(q, q_proj.outputs), (k, k_proj.outputs), (v, v_proj.outputs)]
        ]
        options = AttentionOptions(attention.scaling, window_of(attention))
        attended = rltrain_layout.attend(attention, by_head[0], by_head[1], by_head[2], options).transpose(1, 2)
        attended = attended.contiguous()
        o_proj.run(tokens, address(attended, tokens * o_proj.width), result, reduced, addend=x)

        second_norm.run(tokens, result, normed)
        gate_proj.run(tokens, normed, gate, reduced)
        up_proj.run(tokens, normed, up, reduced)
        inner = gate_proj.outputs
        kernel("gated_activation")(tokens, THREAD_VALUES // inner, gate, up, gate, inner, self._is_gelu)
        down_proj.run(tokens, gate, result, reduced, addend=result)
        return output
