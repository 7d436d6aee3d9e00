"""A policy with random weights on the FSDP backend and the torch engine, built without rltrain's other dependencies."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that a bare checkout will do.

from rltrain.backends.fsdp import Compute, FsdpBackend
from rltrain.backends.protocol import Outputs
from rltrain.engines.torch import TorchEngine
from rltrain.models.upload import upload
from rltrain.types import Request, Sampling, Trajectory

# The settings' defaults. Their schema needs pydantic.
MODEL = {"flash_attn": "auto", "forward": "tuned", "freeze_embeddings": False, "trust_remote_code": False}
OPTIM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "max_grad_norm": 1.0}


def save_random_model(config: Any, folder: Path, device: torch.device) -> None:
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # A new linear attention forgets within a token, which would hide a fault.
                parameter.uniform_(-5, -1)
            elif parameter.ndim == 1:  # Norms of 1 would hide a mix-up between them.
                parameter.add_(torch.randn_like(parameter) / 10)
    model.save_pretrained(folder)


def load_backend(folder: Path, compute: Compute, recomputation: str | bool = False) -> FsdpBackend:
    lora = SimpleNamespace(rank=0, init=None, use_tokenizer=True)
    model: Any = SimpleNamespace(**MODEL, gradient_checkpointing=recomputation, quantization=None, lora=lora)
    optim: Any = SimpleNamespace(**OPTIM)
    return FsdpBackend("policy", str(folder), model, optim, compute, seed=0)


def sample(engine: TorchEngine, prompts: Sequence[list[int]], group_size: int, new_tokens: int) -> list[Trajectory]:
    async def respond(number: int) -> Trajectory:
        group = number // group_size
        done = await engine.generate(Request(prompts[group], Sampling(new_tokens), group, seed=number))
        return Trajectory([done.segment(prompts[group])], 0.0, done.stop_reason, group, group)

    async def respond_to_all() -> list[Trajectory]:
        return await asyncio.gather(*map(respond, range(len(prompts) * group_size)))

    return asyncio.run(respond_to_all())


@dataclass(frozen=True)
class PolicyGradient:
    """The loss: each trajectory's log-prob times its weight."""

    weights: list[float]
    needs_entropy: bool = False

    def take(self, rows: list[int]) -> "PolicyGradient":
        return replace(self, weights=[self.weights[row] for row in rows])

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        loss = (outputs.scores.sum(1) * upload(self.weights, outputs.scores.device)).sum()
        return loss, {"loss": loss}


def padded_logprobs(model: Any, trajectories: Sequence[Trajectory]) -> Tensor:
    """Plain transformers on a batch padded on the right: [trajectories, positions], and 0 where none was sampled."""
    ids, sampled = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(getattr(t.segments[0], name)) for t in trajectories], True)
        for name in ("token_ids", "loss_mask")
    )
    first = int(sampled.any(0).int().argmax())
    ids, sampled = ids.to(model.device, torch.long), sampled[:, first:].to(model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=sampled.shape[1]).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, first:].flatten(), reduction="none")
    return -losses.view_as(sampled).where(sampled, 0)
