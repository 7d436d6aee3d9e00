"""Measures tokens per second, model FLOP utilisation and peak memory of a GRPO step on one GPU.

    python benchmarks/gpu_throughput.py [--model Qwen/Qwen3-0.6B]
    python benchmarks/gpu_throughput.py --small        # a tiny model on the CPU, which also checks the count of FLOPs

The torch engine samples and the FSDP backend trains all weights, in this process. Weights, prompts and rewards are
random, and every answer runs to its limit, so nothing is downloaded. The first step is a warm-up, and is not counted.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that a bare checkout will do.

from rltrain import Session
from rltrain.config.load import load_config
from rltrain.config.schema import Config
from rltrain.errors import InputError
from rltrain.learning.estimator import Estimator
from rltrain.memory.estimate import estimate
from rltrain.memory.model_shape import ModelShape
from rltrain.tools.rehearsal.catalogue import MODELS, write_outline
from rltrain.tools.rehearsal.models import make_model
from rltrain.types import Request, Sampling, Trajectory

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first entry whose words are all in a device's name counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
}
SIZES = {"prompts": (32, 4), "group_size": (8, 4), "prompt_tokens": (256, 24), "new_tokens": (256, 16)}
"""By default, and with --small."""


@dataclass(frozen=True)
class Flops:
    """Of forward passes. A multiplication and an addition are two."""

    layers: int
    head: int
    attention: int

    @property
    def all(self) -> int:
        return self.layers + self.head + self.attention


@dataclass(frozen=True)
class Phase:
    seconds: float
    computed: int
    """The tokens that went through the layers."""
    forward: Flops
    peak_bytes: int


class Step:
    def __init__(self, config: Config, device: torch.device, prompt_tokens: int) -> None:
        self._config, self._device, self._prompt_tokens, self._draw = config, device, prompt_tokens, random.Random(0)
        self._session = session = Session(config)
        policy, self._engine = session.policy, session.parts.engine
        self.network, self._shape = policy.network, ModelShape.of(str(config.model.path), config.model)
        self._estimator = Estimator(config.algorithm, policy, None, None)
        self._positions: list[torch.Tensor] = []
        policy.network.model.base_model.register_forward_pre_hook(
            lambda module, args, kwargs: self._positions.append(kwargs["position_ids"][0]), with_kwargs=True
        )

    def sample(self) -> None:
        rollout, draw, ids = self._config.rollout, self._draw, range(self._shape.vocabulary)
        prompts = [draw.choices(ids, k=self._prompt_tokens) for _ in range(rollout.prompts_per_step)]

        async def answer(group: int) -> Trajectory:
            request = Request(prompts[group], Sampling(rollout.max_new_tokens), group, draw.getrandbits(32))
            done = await self._engine.generate(request)
            return Trajectory([done.segment(prompts[group])], draw.random(), done.stop_reason, group, group)

        async def answer_all() -> list[Trajectory]:
            return await asyncio.gather(*map(answer, [*range(len(prompts))] * rollout.group_size))

        self._trajectories = asyncio.run(answer_all())

    def train(self) -> None:
        self._session.forward_backward(self._estimator.estimate(self._trajectories))
        metrics = self._session.optim_step()
        assert metrics["grad_norm"]

    def measure(self, work: Callable[[], None]) -> Phase:
        """Counts from the positions of the tokens that the model was really given."""
        on_gpu, model = self._device.type == "cuda", self._shape
        self._positions.clear()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = timed(work, self._device)
        positions, (chosen, experts) = torch.cat(self._positions), model.experts
        matrices = [block for layer in model.layers for block in layer if len(block.shape) > 1]
        met = sum(block.size * chosen // experts if block.kind == "experts" else block.size for block in matrices)
        forward = Flops(
            layers=2 * met * len(positions),
            head=2 * model.head.size * int((positions >= self._prompt_tokens - 1).sum()),
            attention=2 * len(model.layers) * model.heads * sum(model.head_widths) * int((positions + 1).sum()),
        )
        return Phase(seconds, len(positions), forward, torch.cuda.max_memory_allocated() if on_gpu else 0)


def timed(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Per second, on square matrices."""
    size = 8192 if device.type == "cuda" else 512
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    times = [timed(lambda: [torch.mm(a, b, out=out) for _ in range(20)], device) for _ in range(6)]
    return 20 * 2 * size**3 / statistics.median(times[1:])


class AttentionFlops(TorchFunctionMode):
    """Of the pairs of a query and a key that the masks allow. FlopCounterMode knows no masks."""

    total = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            q, k, v, mask = args
            pairs = int(mask.expand(*q.shape[:3], k.shape[2]).isfinite().sum())
            self.total += 2 * pairs * (q.shape[3] + v.shape[3])
        return function(*args, **kwargs or {})


def check_count(step: Step) -> None:
    """Against PyTorch's count of the matrix products that ran."""
    aten = torch.ops.aten
    products = {aten.addmm_: lambda _, a, b, **unused: 2 * a[0] * a[1] * b[1]}
    for name, work in [("Sampling", step.sample), ("Training", step.train)]:
        with FlopCounterMode(display=False, custom_mapping=products) as counter, AttentionFlops() as attention:
            ours = step.measure(work).forward
        counts = counter.get_flop_counts()["Global"]
        theirs = sum(counts.get(operator, 0) for operator in (aten.mm, aten.addmm, aten.addmm_))
        # The backward pass makes the logits again, which utilisation does not count.
        expected = ours.layers + ours.head if name == "Sampling" else 3 * ours.layers + 4 * ours.head
        ratios = expected / theirs, ours.attention / attention.total
        print(f"{name}: the formula gives {ratios[0]:.4f} of FlopCounterMode's count, {ratios[1]:.4f} of the masks'.")
        if ratios != (1, 1):
            sys.exit("The formula does not count what ran.")


def report(runs: dict[str, list[Phase]], sampled: int, rates: dict[str, float], estimated: dict[str, float]) -> None:
    shares = "".join(f" Of {name} |" for name in rates)
    print(f"\n| | Seconds | Range | Sampled tokens/s | Computed tokens/s | TFLOP/s |{shares} Peak GiB | Estimated |")
    print("|---" * (8 + len(rates)) + "|")
    flops = {
        name: [phase.forward.all * (3 if name == "Training" else 1) for phase in phases]
        for name, phases in runs.items()
    }
    for title, names in [*((name, [name]) for name in runs), ("The step", list(runs))]:
        steps = list(zip(*(runs[name] for name in names), strict=True))
        times = [sum(phase.seconds for phase in phases) for phases in steps]
        rate = sum(sum(flops[name]) for name in names) / sum(times)
        computed = sum(phase.computed for phases in steps for phase in phases) / sum(times)
        peak, expected = max(p.peak_bytes for phases in steps for p in phases), max(estimated[name] for name in names)
        cells = [title, f"{statistics.mean(times):.2f}", f"{min(times):.2f} to {max(times):.2f}"]
        cells += [f"{sampled / statistics.mean(times):,.0f}", f"{computed:,.0f}", f"{rate / 1e12:.3g}"]
        cells += [f"{rate / most:.1%}" for most in rates.values()]
        cells += [f"{peak / 2**30:.1f}", f"{expected / 2**30:.1f}"] if peak else ["-", "-"]
        print(f"| {' | '.join(cells)} |")


def run(given: argparse.Namespace, folder: Path) -> None:
    device = torch.device("cpu" if given.small else "cuda")
    settings = {
        "model": {"dtype": "float32" if given.small else "bfloat16", "gradient_checkpointing": given.checkpointing},
        "rollout": {"engine": "torch", "prompts_per_step": given.prompts, "group_size": given.group_size},
        "rollout.max_new_tokens": given.new_tokens,
        "rollout.cache_tokens": given.cache_tokens,
        "trainer.micro_batch_tokens": given.micro_batch_tokens,
        "model.forward": "tuned",
        "trainer.device": device.type,
        "model.path": str(folder / "model"),
    }
    config = load_config(settings, needs_data=False)
    make_model(write_outline(given.model, folder / "outline"), folder / "model", tiny=given.small)
    name = "the CPU" if given.small else torch.cuda.get_device_name()
    words = set(name.replace("-", " ").split())
    peak = given.peak_tflops or next((most for key, most in PEAKS.items() if set(key.split()) <= words), None)
    rates = {"the peak": peak * 1e12} if peak else {}
    rates["a matmul"] = matmul_flops(device, getattr(torch, config.model.dtype))
    step = Step(config, device, given.prompt_tokens)
    print(
        f"{'A tiny ' * given.small}{given.model} in {config.model.dtype} on {name}, with torch {torch.__version__} and "
        f"{'flash-attn' if step.network.flash else 'its attention'}.\n{given.prompts} prompts of {given.prompt_tokens} "
        f"tokens, each with {given.group_size} answers of {given.new_tokens}. The mean of {given.steps} steps.\n"
        f"A large matmul runs at {rates['a matmul'] / 1e12:.3g} TFLOP/s. "
        + (f"The peak is {peak:g}." if peak else "The peak is not known: --peak-tflops gives it."),
        flush=True,
    )
    steps = [(step.measure(step.sample), step.measure(step.train)) for _ in range(given.steps + 1)][1:]
    runs = {"Sampling": [phases[0] for phases in steps], "Training": [phases[1] for phases in steps]}
    memory = estimate(config, given.prompt_tokens)
    estimated = {"Sampling": memory.engines["main"].bytes, "Training": memory.worker.bytes}
    report(runs, given.prompts * given.group_size * given.new_tokens, rates, estimated)
    print()
    if not given.small:
        print(memory.render())
    elif given.checkpointing or "num_experts_per_tok" in MODELS[given.model]:
        print("The count of FLOPs is checked only for a dense model without --checkpointing.")
    else:
        check_count(step)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"should be at least 1, not {number}")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", choices=MODELS, help="whose shape to take")
    parser.add_argument("--small", action="store_true", help="a tiny model and batch, on the CPU")
    parser.add_argument("--steps", type=positive, default=4, help="how many are timed")
    for name, (default, _) in SIZES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, help=f"default: {default}")
    parser.add_argument("--micro-batch-tokens", type=positive, help="trainer.micro_batch_tokens")
    parser.add_argument("--cache-tokens", type=positive, default=2**18, help="rollout.cache_tokens")
    parser.add_argument("--checkpointing", action="store_true", help="model.gradient_checkpointing")
    parser.add_argument("--peak-tflops", type=positive, help="the GPU's dense bfloat16 peak, if it is not known")
    given = parser.parse_args()
    for name, defaults in SIZES.items():
        setattr(given, name, getattr(given, name) or defaults[given.small])
    if not (given.small or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA GPU. --small runs a tiny model on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(given, Path(folder))
        except InputError as error:
            parser.error(str(error))
        except torch.OutOfMemoryError:
            sys.exit("The GPU ran out of memory. Lower --micro-batch-tokens or --cache-tokens, or add --checkpointing.")


if __name__ == "__main__":
    main()
