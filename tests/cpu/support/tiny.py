"""Tiny models built on the spot, and oracles that use transformers alone."""

import json
import random
import string
from pathlib import Path
from types import SimpleNamespace

import tiny_hybrids
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rltrain.backends.fsdp import Compute, FsdpBackend
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.types import Segment, StopReason, Trajectory

SUPPORT = Path(__file__).parent
REWARDS = SUPPORT / "user_code.py"
TOKENS = ["<s>", "<end>", "<user>", "<assistant>", "<system>", "<unk>", *string.digits, *"abcdefgh ?#.\n"]
END = 1
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}.{% endif %}{% endif %}"
)
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_MODERN = {**_SHAPE, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096}
_LATENT = {
    **_SHAPE,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "num_nextn_predict_layers": 0,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SLIDING = {**_MODERN, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# Its last two layers read the keys of the first two, and the heads of its full layers are twice as wide.
GEMMA4 = {
    **_SLIDING,
    "num_hidden_layers": 4,
    "layer_types": 2 * _SLIDING["layer_types"],
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 64,
    "final_logit_softcapping": 1.5,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 10000.0}
FAMILIES = {
    "llama": {**_MODERN, "attention_dropout": 0.5},
    "qwen2": {**_MODERN, "tie_word_embeddings": True},
    "qwen3": _MODERN,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "mistral": {**_MODERN, "sliding_window": 5},
    "qwen3_moe": {**_MODERN, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4": _MODERN,
    "deepseek_v3": {
        **_LATENT,
        "q_lora_rank": 20,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "moonlight": {**_LATENT, "q_lora_rank": None, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5},
    "mimo": _MODERN,
    "gemma2": {**_SLIDING, "query_pre_attn_scalar": 1, "attn_logit_softcapping": 0.8, "final_logit_softcapping": 1.5},
    "gemma4_text": GEMMA4,
    "granite": {**_MODERN, "logits_scaling": 3.0, "attention_multiplier": 0.7, "residual_multiplier": 0.5},
    "gpt_oss": {**_SLIDING, **_EXPERTS, "rope_parameters": YARN},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {**_MODERN, "layer_types": ["conv", "full_attention"]},
}
OTHERS = {
    "cohere2": {**_SLIDING, "logit_scale": 0.3},
    "phimoe": {**_MODERN, **_EXPERTS, "sliding_window": 5, "lm_head_bias": True},
    "qwen2_moe": {
        **FAMILIES["qwen3_moe"],
        **_SLIDING,
        "use_sliding_window": True,
        "shared_expert_intermediate_size": 16,
    },
    "ministral3": {
        **_MODERN,
        "rope_parameters": {
            **YARN,
            "original_max_position_embeddings": 8,
            "factor": 512.0,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "llama4_text": {
        **_MODERN,
        **_EXPERTS,
        "intermediate_size_mlp": 64,
        "attention_chunk_size": 5,
        "no_rope_layers": [1, 0],
        "floor_scale": 8,
        "attn_scale": 0.5,
    },
    "minicpm3": {**_LATENT, "q_lora_rank": 20, "dim_model_base": 8},
    "doge": _MODERN,
}
TUNED = ["llama", "qwen2", "qwen3", "gpt2", "mistral", "qwen3_moe", "glm4", "deepseek_v3", "moonlight", "mimo"]
TUNED += ["gemma2", "gemma4_text", "granite", "gpt_oss"]
PLAIN = ["bloom", "mamba", "lfm2"]


def make_tokenizer(template=TEMPLATE):
    """A token per character. Like Llama's, it adds a start token unless it is told not to."""
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(TOKENS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(TOKENS[:6])
    # The pad token is the end token, as in many real models: nothing may mask by it.
    special = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)


def make_model(folder, family="llama", template=TEMPLATE, **changes):
    if family in tiny_hybrids.FAMILIES:
        make_tokenizer(template).save_pretrained(folder)
        return tiny_hybrids.save_weights(folder, family, vocab_size=len(TOKENS), **changes)
    torch.manual_seed(0)
    settings = {"vocab_size": len(TOKENS), "bos_token_id": 0, "eos_token_id": END, "pad_token_id": None}
    kind = "deepseek_v3" if family == "moonlight" else family
    config = AutoConfig.for_model(
        kind, **{**settings, "initializer_range": 0.1, **(FAMILIES | OTHERS)[family], **changes}
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def make_backend(path, role="policy", temperature=1.0, tokens=None, dtype=torch.float32, optim=None, **model):
    config = ModelConfig(**model)
    config.lora.alpha = config.lora.alpha or 2 * config.lora.rank
    compute = Compute(torch.device("cpu"), dtype, temperature, tokens)
    return FsdpBackend(role, path, config, OptimConfig(**optim or {}), compute, seed=0)


def make_trajectories(seed, groups=3, size=4, longest=9, vocabulary=None, agents=False):
    """Ragged groups whose prompts and answers share beginnings. `agents` adds unsampled turns and second segments."""
    draw = random.Random(seed)

    def tokens(count):
        return [draw.randrange(vocabulary or len(TOKENS)) for _ in range(count)]

    def segment(prompt, response):
        made = Segment.from_turn(prompt, response, [-draw.random() for _ in response], [0] * len(response))
        for i in range(len(prompt) + 1, len(made.token_ids)):
            if agents and draw.random() < 0.3:
                made.loss_mask[i], made.logprobs[i], made.versions[i] = False, 0.0, -1
        return made

    common, trajectories = tokens(3), []
    for group in range(groups):
        prompt, opening = common + tokens(draw.randint(0, longest)), tokens(2)
        for _ in range(size):
            segments = [segment(prompt, opening[: draw.randint(0, 2)] + tokens(draw.randint(1, longest)))]
            if agents and draw.random() < 0.4:
                segments.append(segment(tokens(4), tokens(3)))
            trajectories.append(Trajectory(segments, draw.random(), StopReason.STOP, group, row=group))
    return trajectories


def load_oracle(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def oracle_scores(model, trajectory, temperature=1.0):
    """Log-probs and entropies at the sampled tokens, from one ordinary forward pass per segment."""
    logprobs, entropies = [], []
    for segment in trajectory.segments:
        ids, sampled = torch.tensor(segment.token_ids), torch.tensor(segment.loss_mask[1:])
        distribution = torch.distributions.Categorical(logits=model(ids[None]).logits[0, :-1] / temperature)
        logprobs.append(distribution.log_prob(ids[1:])[sampled])
        entropies.append(distribution.entropy()[sampled])
    return torch.cat(logprobs), torch.cat(entropies)


def step(backend, trajectories, loss, lr):
    """One pass and one optimizer step, with the results of both."""
    result, norms = backend.forward_backward(trajectories, loss), backend.optim_step(lr)
    return SimpleNamespace(scores=result.scores, metrics=result.metrics | norms, grad_norm=norms["grad_norm"])


def computed_tokens(backend, *segments):
    """How many tokens the model reads to score these segments as one trajectory."""
    counts, embedding = [], backend.network.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel())):
        backend.score([Trajectory(list(segments), 0.0, StopReason.STOP, 0, 0)])
    return sum(counts)


def take_gradients(backend, update, folder):
    """The gradient of `update()`, the backend's first step, as AdamW's first moment records it."""
    update()
    backend.save(folder)
    state = load_file(folder / "optimizer.safetensors")
    return {key.removesuffix("/exp_avg"): value * 10 for key, value in state.items() if key.endswith("/exp_avg")}


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Every tensor by relative error, once it is clear that there is something to compare."""
    assert actual.keys() == expected.keys()
    largest = max(float(tensor.norm()) for tensor in expected.values())
    assert largest > 0
    for name, tensor in expected.items():
        # A tensor whose true gradient is 0, such as a key's bias, holds only rounding.
        assert (actual[name] - tensor).norm() <= tolerance * max(float(tensor.norm()), 1e-2 * largest), name


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def digits_task(folder):
    """The settings of a task that no constant answer solves: each prompt has its own digit."""
    rows = [{"prompt": letter * 3, "answer": digit} for letter, digit in zip("abcd", "3917", strict=True)]
    data = write_jsonl(folder / "digits.jsonl", rows)
    return {
        "data.train": data,
        "reward.function": f"{REWARDS}:first_character",
        "eval.datasets": [{"name": "all", "path": data}],
        "rollout": {"prompts_per_step": 4, "group_size": 32, "max_new_tokens": 2},
    }


def once_learnt(**least):
    """A callback that ends a run once its reward has settled near 1, and other metrics have passed their `least`."""
    rewards = []

    def callback(metrics):
        rewards.append(metrics["reward/mean"])
        settled = len(rewards) >= 5 and sum(rewards[-5:]) / 5 > 0.8 and rewards[-1] > 0.9
        return settled and all(metrics[name] > value for name, value in least.items())

    return callback


def read_metrics(folder, times=False):
    rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if times or not key.startswith("time/")} for row in rows]


def read_weights(folder):
    return load_file(next((Path(folder) / "model").glob("*model.safetensors")))


def assert_same_run(folder, other):
    assert read_metrics(folder) == read_metrics(other)
    assert any(row.get("grad_norm") for row in read_metrics(folder))
    torch.testing.assert_close(read_weights(folder), read_weights(other), rtol=0, atol=0)
