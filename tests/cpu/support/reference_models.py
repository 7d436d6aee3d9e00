"""Tiny checkpoints in which no two tensors are alike, and MiMo in plain torch, from the tensors in its file."""

import json
from pathlib import Path

import tiny
import torch
from parity import stored
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, silu


def make_checkpoint(folder, family, drafts=0, **changes):
    """A new model's norms are all 1 and its biases 0, which would hide a mix-up. `drafts` counts MTP layers."""
    tiny.make_model(folder, family, **changes, **({"num_nextn_predict_layers": drafts} if drafts else {}))
    config, file = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    tensors, depth, width = load_file(file), config["num_hidden_layers"], config["hidden_size"]
    last = {name.split(".", 3)[3]: t for name, t in tensors.items() if name.startswith(f"model.layers.{depth - 1}.")}
    for index in range(drafts):
        if family == "mimo":
            prefix, projection = f"model.mtp_layers.{index}", "input_proj"
            norms = ["token_layernorm", "hidden_layernorm", "final_layernorm"]
        else:
            prefix, projection = f"model.layers.{depth + index}", "eh_proj"
            norms = ["enorm", "hnorm", "shared_head.norm"]
            tensors[f"{prefix}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{prefix}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors |= {
            f"{prefix}.{name}": t.clone() if t.ndim == 1 else torch.randn_like(t) / 10 for name, t in last.items()
        }
        tensors |= {f"{prefix}.{norm}.weight": torch.ones(width) for norm in norms}
        tensors[f"{prefix}.{projection}.weight"] = torch.randn(width, 2 * width) / 10
    tensors = {name: t + torch.randn_like(t) / 5 if t.ndim == 1 else t for name, t in tensors.items()}
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def make_fine_routers(folder):
    """A DeepSeek-V3 whose routers' rows differ by less than bfloat16 can hold. Rounded, they all tie."""
    file = Path(tiny.make_model(folder, "deepseek_v3"), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in (name for name in tensors if name.endswith(".gate.weight")):
        tensors[name] = tensors[name][0].sign() * 0.1875 + (torch.rand_like(tensors[name]) - 0.5) / 2048
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def assert_every_expert_was_used(run):
    moments = stored(run / "checkpoints/step_1/policy", "optimizer")
    gradient = moments["model.layers.1.mlp.experts.down_proj/exp_avg"]
    assert gradient.flatten(1).any(1).tolist() == [True] * 8


class Mimo:
    def __init__(self, path):
        self.config = json.loads((Path(path) / "config.json").read_text())
        self.tensors = {name: t.requires_grad_() for name, t in load_file(Path(path) / "model.safetensors").items()}

    def _norm(self, name, x):
        return (
            x
            * (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
            * self.tensors[f"{name}.weight"]
        )

    def _linear(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _layer(self, name, x):
        size, normed = self.config["head_dim"], self._norm(f"{name}.input_layernorm", x)
        q, k, v = (self._linear(f"{name}.self_attn.{part}_proj", normed).view(len(x), -1, size) for part in "qkv")
        speeds = self.config["rope_parameters"]["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        turn = torch.polar(torch.ones(1), torch.arange(len(x))[:, None, None] * speeds)
        q, k = (torch.view_as_real(torch.complex(*y.chunk(2, -1)) * turn).flatten(2) for y in (q, k))
        k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))
        future = torch.full((len(x), len(x)), -torch.inf).triu(1)
        attention = (torch.einsum("ihd,jhd->hij", q, k) / size**0.5 + future).softmax(-1)
        x = x + self._linear(f"{name}.self_attn.o_proj", torch.einsum("hij,jhd->ihd", attention, v).flatten(1))
        normed = self._norm(f"{name}.post_attention_layernorm", x)
        gated = silu(self._linear(f"{name}.mlp.gate_proj", normed)) * self._linear(f"{name}.mlp.up_proj", normed)
        return x + self._linear(f"{name}.mlp.down_proj", gated)

    def logprobs(self, segment, temperature=1.0, draft=False):
        """Of the sampled tokens: from the policy, or from the first multi-token prediction layer."""
        ids, ahead, mtp = torch.tensor(segment.token_ids), 1 + draft, "model.mtp_layers.0"
        embedded = x = self.tensors["model.embed_tokens.weight"][ids]
        for layer in range(self.config["num_hidden_layers"]):
            x = self._layer(f"model.layers.{layer}", x)
        x = self._norm("model.norm", x)
        if draft:
            parts = [self._norm(f"{mtp}.hidden_layernorm", x[:-1]), self._norm(f"{mtp}.token_layernorm", embedded[1:])]
            x = self._layer(mtp, self._linear(f"{mtp}.input_proj", torch.cat(parts, 1)))
            x = self._norm(f"{mtp}.final_layernorm", x)
        distribution = (self._linear("lm_head", x[:-1]) / temperature).log_softmax(-1)
        return distribution.gather(1, ids[ahead:, None])[torch.tensor(segment.loss_mask[ahead:]), 0]
