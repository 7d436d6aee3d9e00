"""Checks the GPU's kernels against eager transformers, then times training and decoding beside plain transformers.

    python benchmarks/gpu_throughput.py            # Qwen3-1.7B's shape in bfloat16, on one GPU of 80 GB
    python benchmarks/gpu_throughput.py --small    # a tiny model on the CPU, which also checks the count of FLOPs

It needs only torch, transformers and peft. Weights and tokens are random, so nothing is downloaded.
"""

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from gpu_parity import FAMILIES, check_parity
from gpu_policy import PolicyGradient, load_backend, padded_logprobs, sample, save_random_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen3Config

from rltrain.backends.fsdp import Compute
from rltrain.engines.torch import TorchEngine
from rltrain.models.attention import varied_shapes
from rltrain.types import Segment, StopReason, Trajectory

SHAPES = {"Qwen3-1.7B": (28, 2048, 6144, 128, 151936), "Qwen3-0.6B": (28, 1024, 3072, 128, 151936)}
"""Layers, and the widths of a hidden state, the MLP, a head and the vocabulary."""
_TINY = (2, 64, 128, 8, 512)
# From NVIDIA's data sheets: dense bfloat16 TFLOP/s, and TB/s. The first whose words are all in a device's name counts.
PEAKS = {
    "H100 PCIe": (756, 2.0),
    "H100 NVL": (835, 3.9),
    "H200 NVL": (835, 4.8),
    "H100": (989, 3.35),
    "H200": (989, 4.8),
    "A100 SXM4 80GB": (312, 2.039),
}
SIZES = {"length": (4096, 96), "prompt_tokens": (512, 48), "group_size": (8, 4), "rows": (64, 8), "steps": (3, 1)}
"""By default, and with --small."""
_TRAINED_GROUPS, _LR = 4, 1e-6


@dataclass(frozen=True)
class Workload:
    """A Qwen3 model and the lengths of a step, with the work that they need at the least."""

    config: Any
    folder: Path
    compute: Compute
    given: argparse.Namespace

    def prompts(self, count: int) -> list[list[int]]:
        draw = random.Random(count)
        return [draw.choices(range(self.config.vocab_size), k=self.given.prompt_tokens) for _ in range(count)]

    def trajectories(self) -> list[Trajectory]:
        """In each group, the sequences' lengths are spread evenly from 7/8 to 9/8 of `length`."""
        draw, given, made = random.Random(0), self.given, []
        for group, prompt in enumerate(self.prompts(_TRAINED_GROUPS)):
            for number, length in enumerate(np.linspace(7 / 8, 9 / 8, given.group_size) * given.length):
                response = [number, *draw.choices(range(self.config.vocab_size), k=round(length) - len(prompt) - 1)]
                segment = Segment.from_turn(prompt, response, [0.0] * len(response), [0] * len(response))
                made.append(Trajectory([segment], draw.gauss(0, 1), StopReason.LENGTH, group, group))
        return made

    def matrices(self) -> tuple[int, int]:
        """The parameters of the layers' matrices, and of the head."""
        config = self.config
        attention = 2 * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
        per_layer = config.hidden_size * (attention + 3 * config.intermediate_size)
        return config.num_hidden_layers * per_layer, config.hidden_size * config.vocab_size

    def training_flops(self, trajectories: list[Trajectory]) -> tuple[int, int]:
        """Of the matrices, and of attention. A prompt counts once for its group, and nothing that is recomputed."""
        config, prompt, (layers, head) = self.config, self.given.prompt_tokens, self.matrices()
        read = [len(trajectory.segments[0].context) for trajectory in trajectories]
        tokens = _TRAINED_GROUPS * prompt + sum(length - prompt for length in read)
        in_prompt = prompt * (prompt + 1) // 2
        pairs = _TRAINED_GROUPS * in_prompt + sum(length * (length + 1) // 2 - in_prompt for length in read)
        sampled = sum(length + 1 - prompt for length in read)
        per_pair = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
        return 6 * (layers * tokens + head * sampled), 6 * per_pair * pairs

    def bytes_per_step(self) -> float:
        """What decoding reads for a token of every row, on average: weights, and a prompt's cache once a group."""
        config, given = self.config, self.given
        tokens = given.rows * (given.prompt_tokens / given.group_size + (given.length - given.prompt_tokens) / 2)
        cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return (sum(self.matrices()) + tokens * cached) * self.compute.dtype.itemsize


def timed(work: Callable[[], object], repeats: int = 1, warm_up: bool = False) -> list[float]:
    wait, times = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None, []
    for _ in range(warm_up + repeats):
        wait()
        started = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - started)
    return times[warm_up:]


def take_peak() -> str:
    """PyTorch's peak since the last call, in GiB. It also frees what is no longer used."""
    gc.collect()
    if not torch.cuda.is_initialized():
        return "-"
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / 2**30:.1f}"


def measured_limits(compute: Compute) -> tuple[float, float]:
    """FLOPs a second in a large product, and bytes a second, read and written, in a large copy."""
    size = 8192 if compute.device.type == "cuda" else 256
    a, b, out = torch.randn(3, size, size, device=compute.device, dtype=compute.dtype)
    source, copy = a.repeat(8, 1), a.new_empty(8 * size, size)
    product = statistics.median(timed(lambda: [torch.mm(a, b, out=out) for _ in range(20)], 5, warm_up=True))
    copying = statistics.median(timed(lambda: [copy.copy_(source) for _ in range(20)], 5, warm_up=True))
    return 20 * 2 * size**3 / product, 20 * 2 * source.nbytes / copying


def check_count(step: Callable[[], None], expected: int) -> None:
    """Against PyTorch's count of the matrix products that ran."""
    aten, onednn = torch.ops.aten, getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    formulas = {aten.addmm_: lambda _, a, b, **unused: 2 * a[0] * a[1] * b[1]}
    formulas |= {onednn: lambda a, b, *rest, **unused: 2 * a[0] * a[1] * b[0]} if onednn else {}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    counted = sum(counter.get_flop_counts()["Global"].get(kind, 0) for kind in (aten.mm, aten.addmm, *formulas))
    if counted != expected:
        sys.exit(f"The formula gives {expected} FLOPs in matrices, but PyTorch counts {counted}.")


def train_rltrain(work: Workload, trajectories: list[Trajectory]) -> list[float]:
    backend = load_backend(work.folder, work.compute, work.given.recomputation)
    loss = PolicyGradient([float(trajectory.reward or 0) for trajectory in trajectories])

    def step() -> None:
        backend.forward_backward(trajectories, loss)
        assert backend.optim_step(_LR)["grad_norm"]

    if work.given.small and not work.given.recomputation:
        check_count(step, work.training_flops(trajectories)[0])
    return timed(step, work.given.steps, warm_up=True)


def train_transformers(work: Workload, trajectories: list[Trajectory]) -> list[float]:
    """All in the compute type, with no fp32 master weights: that is its fastest way, though it loses small updates."""
    model = AutoModelForCausalLM.from_pretrained(work.folder, dtype=work.compute.dtype).to(work.compute.device)
    optimizer, size = torch.optim.AdamW(model.parameters(), _LR, fused=True), work.given.padded_batch
    by_length = sorted(trajectories, key=lambda trajectory: len(trajectory.segments[0].token_ids))

    def step() -> None:
        for start in range(0, len(by_length), size):
            batch = by_length[start : start + size]
            weights = torch.tensor([trajectory.reward for trajectory in batch], device=model.device)
            (padded_logprobs(model, batch).sum(1) @ weights).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return timed(step, min(2, work.given.steps), warm_up=True)


def decode_rltrain(work: Workload) -> float:
    """Seconds for a token of every row: the whole generation over its tokens, with reading the prompts."""
    given, network = work.given, load_backend(work.folder, work.compute).network
    engine = TorchEngine(network, str, cache_tokens=given.rows * given.length)
    prompts, new_tokens = work.prompts(given.rows // given.group_size), given.length - given.prompt_tokens
    sample(engine, [prompt[::-1] for prompt in prompts], given.group_size, 8)
    return timed(lambda: sample(engine, prompts, given.group_size, new_tokens))[0] / new_tokens


@torch.no_grad()
def decode_transformers(work: Workload) -> float:
    """The same from `generate`. It would take minutes, so a few tokens are timed at the generation's mean length."""
    model = AutoModelForCausalLM.from_pretrained(work.folder, dtype=work.compute.dtype).to(work.compute.device)
    given, ends = work.given, []
    ids = torch.randint(work.config.vocab_size, (given.rows, (given.length + given.prompt_tokens) // 2 - 16))

    def note_time(input_ids: Any, scores: Any) -> bool:
        timed(lambda: None)
        ends.append(time.perf_counter())
        return False

    with varied_shapes(model.lm_head.weight):  # Not cuDNN's attention, which would be planned anew for each length.
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 32, "stopping_criteria": [note_time]}
        model.generate(ids.to(model.device), attention_mask=torch.ones_like(ids).to(model.device), **sampling)
    return float(np.median(np.diff(ends)))


def report_training(work: Workload, limits: dict[str, float]) -> None:
    trajectories = work.trajectories()
    flops, sampled = sum(work.training_flops(trajectories)), sum(t.segments[0].loss_mask.sum() for t in trajectories)
    print(f"\n| Training | Seconds | Range | Tokens/s | TFLOP/s | Of {' | Of '.join(limits)} | Peak GiB |")
    print("|---" * (6 + len(limits)) + "|")
    for name, train in [("rltrain", train_rltrain), ("transformers", train_transformers)]:
        take_peak()
        seconds = statistics.mean(times := train(work, trajectories))
        cells = [name, f"{seconds:.2f}", f"{min(times):.2f} to {max(times):.2f}", f"{sampled / seconds:,.0f}"]
        cells += [f"{flops / seconds / 1e12:.3g}", *(f"{flops / seconds / most:.1%}" for most in limits.values())]
        print(f"| {' | '.join(cells)} | {take_peak()} |", flush=True)


def report_decoding(work: Workload, limits: dict[str, float]) -> None:
    print(f"\n| Decoding | ms a token | Tokens/s | TB/s | Of {' | Of '.join(limits)} |")
    print("|---" * (4 + len(limits)) + "|")
    for name, decode in [("rltrain", decode_rltrain), ("transformers", decode_transformers)]:
        take_peak()
        rate = work.bytes_per_step() / (seconds := decode(work))
        cells = [name, f"{seconds * 1e3:.2f}", f"{work.given.rows / seconds:,.0f}", f"{rate / 1e12:.3g}"]
        print(f"| {' | '.join(cells + [f'{rate / most:.1%}' for most in limits.values()])} |", flush=True)


def make_workload(given: argparse.Namespace, folder: Path) -> Workload:
    device = torch.device("cpu" if given.small else "cuda")
    compute = Compute(device, torch.float32 if given.small else torch.bfloat16, 1.0, given.micro_batch_tokens)
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "head_dim", "vocab_size"
    shape: dict[str, Any] = dict(zip(names, _TINY if given.small else SHAPES[given.model], strict=True))
    config = Qwen3Config(**shape, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
    save_random_model(config, folder, device)
    return Workload(config, folder, compute, given)


def run(given: argparse.Namespace, folder: Path) -> None:
    started, work = time.perf_counter(), make_workload(given, folder / "model")
    name, (matmul, copying) = "the CPU" if given.small else torch.cuda.get_device_name(), measured_limits(work.compute)
    print(
        f"{'A tiny model' if given.small else given.model} on {name}, with torch {torch.__version__} and transformers "
        f"{transformers.__version__}.\n"
        f"A matmul runs at {matmul / 1e12:.3g} TFLOP/s, and a copy at {copying / 1e12:.3g} TB/s.\n"
    )
    dtypes = [torch.float32] + [torch.bfloat16] * (not given.small)
    if "parity" in given.only and not check_parity(given.families, dtypes, work.compute.device, folder):
        sys.exit("The results differ from transformers', so nothing was timed.")
    words = set(name.replace("-", " ").split())
    peak = next((own for key, own in PEAKS.items() if set(key.split()) <= words), None)
    if "training" in given.only:
        report_training(work, ({"the peak": peak[0] * 1e12} if peak else {}) | {"a matmul": matmul})
    if "decoding" in given.only:
        report_decoding(work, ({"the peak": peak[1] * 1e12} if peak else {}) | {"a copy": copying})
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"should be at least 1, not {number}")
    return number


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["parity", "training", "decoding"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="for the parity check")
    parser.add_argument("--model", default="Qwen3-1.7B", choices=SHAPES, help="whose shape to time")
    parser.add_argument("--small", action="store_true", help="a tiny model and batch, on the CPU")
    for name, (default, _) in SIZES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, help=f"default: {default}")
    parser.add_argument("--micro-batch-tokens", type=positive, help="trainer.micro_batch_tokens")
    parser.add_argument("--recomputation", choices=["selective", "full"], default=False)
    parser.add_argument("--padded-batch", type=positive, default=2, help="transformers' micro-batch, in sequences")
    given = parser.parse_args(arguments)
    for name, defaults in SIZES.items():
        setattr(given, name, getattr(given, name) or defaults[given.small])
    given.recomputation = given.recomputation == "full" or given.recomputation
    if given.rows % given.group_size or given.prompt_tokens >= given.length * 7 // 8:
        parser.error("--rows must be whole groups, and --prompt-tokens under 7/8 of --length.")
    if not (given.small or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA GPU. --small runs a tiny model on the CPU.")
    return given


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        try:
            run(parse(sys.argv[1:]), Path(temporary))
        except torch.OutOfMemoryError:
            sys.exit("The GPU ran out of memory. Lower --micro-batch-tokens or --rows, or add --recomputation.")
