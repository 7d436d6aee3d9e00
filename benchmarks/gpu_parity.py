"""Compares packed attention and the decoder with eager transformers, on a small model of each kind."""

import random
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_policy import PolicyGradient, load_backend, padded_logprobs, sample, save_random_model
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rltrain.backends.fsdp import Compute
from rltrain.engines.torch import TorchEngine
from rltrain.types import Trajectory

_DENSE = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
_DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05, "pad_token_id": None}
_DENSE |= {"bos_token_id": 0, "eos_token_id": 1}
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": 2 * _WINDOWS["layer_types"], "num_kv_shared_layers": 2}
_PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": _WINDOWS | {"query_pre_attn_scalar": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.5},
    "gemma4_text": _WINDOWS | _SHARED_KEYS | _PER_LAYER_INPUTS | {"final_logit_softcapping": 1.5},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID | _EXPERTS | {"num_experts_per_tok": 2},
}
_FP32_LIMIT = 1e-3
"""In bfloat16, an error may be that much more than twice what transformers' own is in bfloat16."""


def check_parity(families: Sequence[str], dtypes: Sequence[torch.dtype], device: torch.device, folder: Path) -> bool:
    print("| Family | Type | Kernels | Sampler | Log-probs | Gradient | transformers' log-probs | Its gradient | |")
    print("|---" * 9 + "|")
    passed = []
    for family in families:
        save_random_model(AutoConfig.for_model(family, **_DENSE | FAMILIES[family]), folder / family, device)
        for dtype in dtypes:
            try:
                passed.append(_check(folder / family, Compute(device, dtype, micro_batch_tokens=256)))
            except Exception:
                print(f"{family} in {dtype} FAILED:\n{traceback.format_exc()}", flush=True)
                passed.append(False)
    return all(passed)


def _check(folder: Path, compute: Compute) -> bool:
    """A prompt is held across micro-batches, sequences pass the window, and two prompts begin alike."""
    backend, draw = load_backend(folder, compute), random.Random(0)
    network, opening = backend.network, draw.choices(range(1024), k=40)
    prompts = [opening + draw.choices(range(1024), k=length) for length in (400, 9)]
    trajectories = sample(TorchEngine(network, str), prompts, group_size=4, new_tokens=48)
    weights = [draw.gauss(0, 1) for _ in trajectories]
    scores = backend.forward_backward(trajectories, PolicyGradient(weights)).scores.flatten()
    norm = backend.optim_step(lr=0.0)["grad_norm"]
    backend.save(saved := folder / str(compute.dtype))
    # AdamW's first moment is a tenth of the clipped gradient.
    moments = load_file(saved / "optimizer.safetensors")
    gradients = {name.removesuffix("/exp_avg"): 10 * max(1, norm) * x for name, x in moments.items()}
    sampled = torch.from_numpy(np.concatenate([s.logprobs[s.loss_mask] for t in trajectories for s in t.segments]))

    exact, exact_gradients = _eager(folder, trajectories, weights, compute.device, torch.float32)
    theirs, their_gradients = _eager(folder, trajectories, weights, compute.device, compute.dtype)
    sampler, ours, their_gap = (float((own - exact).abs().mean()) for own in (sampled, scores, theirs))
    error, their_error = (_relative_error(own, exact_gradients) for own in (gradients, their_gradients))
    passed = all(a <= 2 * b + _FP32_LIMIT for a, b in [(sampler, their_gap), (ours, their_gap), (error, their_error)])
    kernels = ", ".join(["flash" if network.varlen or network.flash else "masks"] + ["fused"] * network.fused)
    cells = [folder.name, str(compute.dtype).removeprefix("torch."), kernels]
    cells += [f"{number:.1e}" for number in (sampler, ours, error, their_gap, their_error)]
    print(f"| {' | '.join(cells)} | {'ok' if passed else 'FAILED'} |", flush=True)
    return passed


def _eager(
    folder: Path, trajectories: list[Trajectory], weights: list[float], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, dict[str, Tensor]]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").to(device).eval()
    logprobs = torch.cat([padded_logprobs(model, [trajectory]) for trajectory in trajectories])
    (logprobs.sum(1) @ torch.tensor(weights, device=device)).backward()
    gradients = {name: p.grad.float().cpu() for name, p in model.named_parameters() if p.grad is not None}
    return logprobs.detach().flatten().cpu(), gradients


def _relative_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    errors = torch.stack([(found[name] - tensor).norm() for name, tensor in expected.items()])
    return float(errors.norm() / torch.stack([tensor.norm() for tensor in expected.values()]).norm())
