"""What a base in NF4 saves in memory and costs in speed, on the CPU of an otherwise idle Linux machine.

    uv run python benchmarks/qlora.py [--steps 2]

Each variant trains a LoRA adapter on SmolLM2-135M-Instruct, in a process of its own. A step samples 2 x 8 responses of
32 tokens and updates on them, in fp32. The first step is a warm-up. The peer is transformers and PEFT on bitsandbytes'
own layers. The bf16 base is only loaded and measured: most CPUs emulate that dtype.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Write a long story about a lighthouse keeper.", "Explain at length how a bicycle's gears work."]
GROUP, NEW_TOKENS, RANK = 8, 32, 16
ADVANTAGES = [(-1.0) ** index for index in range(len(PROMPTS) * GROUP)]
VARIANTS: dict[str, dict[str, str] | None] = {
    "rltrain, bf16 base": {"dtype": "bfloat16"},
    "rltrain, fp32 base": {"dtype": "float32"},
    "rltrain, nf4 base": {"dtype": "float32", "quantization": "nf4"},
    "transformers and PEFT, nf4 base": None,
}

Step = Callable[[], Iterator[int]]
"""Yields the number of tokens once it has sampled them, and again once it has trained on them."""


def load_rltrain(settings: dict[str, str]) -> tuple[Any, Step]:
    import rltrain

    model = {"path": MODEL, "lora": {"rank": RANK}, "gradient_checkpointing": False, **settings}
    session = rltrain.Session({"model": model, "optim.lr": 1e-5, "trainer.device": "cpu"})

    def step() -> Iterator[int]:
        trajectories = [t for group in session.sample(PROMPTS, GROUP, max_new_tokens=NEW_TOKENS) for t in group]
        yield (tokens := sum(trajectory.sampled_count for trajectory in trajectories))
        session.forward_backward(trajectories, ADVANTAGES)
        assert session.optim_step()["grad_norm"] > 0
        yield tokens

    return session.policy.network.model, step


def load_peer() -> tuple[Any, Step]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    from rltrain.models.bitsandbytes_import import import_bitsandbytes

    import_bitsandbytes()
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, quantization_config=nf4, device_map="cpu")
    # In evaluation mode, some processors would repack the weights for a kernel without gradients.
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS for _ in range(GROUP)]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    given = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def step() -> Iterator[int]:
        ids = model.generate(**given, do_sample=True, top_k=0, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        yield len(ids) * NEW_TOKENS
        masks = torch.nn.functional.pad(given["attention_mask"], (0, NEW_TOKENS), value=1)
        for rows, mask, advantages in zip(ids.split(4), masks.split(4), torch.tensor(ADVANTAGES).split(4), strict=True):
            logits = model(rows, attention_mask=mask, logits_to_keep=NEW_TOKENS + 1, use_cache=False).logits[:, :-1]
            losses = torch.nn.functional.cross_entropy(logits.mT, rows[:, -NEW_TOKENS:], reduction="none")
            (advantages[:, None] * losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield len(ids) * NEW_TOKENS

    return model, step


def linear_bytes(model: Any) -> int:
    """All the storage of the base's linear layers, with any scales. The head is the embedding, and is left out."""
    layers = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
    return sum(tensor.untyped_storage().nbytes() for layer in layers for tensor in layer.state_dict().values())


def measure(name: str, steps: int) -> dict[str, float]:
    settings = VARIANTS[name]
    model, step = load_rltrain(settings) if settings else load_peer()
    if settings and settings["dtype"] == "bfloat16":
        return {"linear": linear_bytes(model)}
    rates: list[list[float]] = []
    for _ in range(1 + steps):
        rates.append([])
        started = time.perf_counter()
        for tokens in step():
            rates[-1].append(tokens / (time.perf_counter() - started))
            started = time.perf_counter()
    sampling, training = map(statistics.harmonic_mean, zip(*rates[1:], strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    return {"linear": linear_bytes(model), "sampling": sampling, "training": training, "peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        print(json.dumps(measure(arguments.inside, arguments.steps)))
        return
    print("| Variant | Linear layers, MiB | Of bf16 | Sampling, tokens/s | Update, tokens/s | Peak MiB |")
    print("|---|---|---|---|---|---|")
    results = []
    for name in VARIANTS:
        command = [sys.executable, __file__, *sys.argv[1:], "--inside", name]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results.append(found := json.loads(output.splitlines()[-1]))
        cells = [name, f"{found['linear'] / 2**20:.1f}", f"{found['linear'] / results[0]['linear']:.1%}"]
        units = {"sampling": 1, "training": 1, "peak": 2**20}
        cells += [f"{found[key] / unit:,.0f}" if key in found else "" for key, unit in units.items()]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
