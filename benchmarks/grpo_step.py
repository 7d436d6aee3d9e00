"""Times a GRPO step in rltrain and in TRL, one after the other, on the CPU of an otherwise idle Linux machine.

    uv run --group bench python benchmarks/grpo_step.py [--data gsm8k/train.jsonl] [--new-tokens 256]

Both train all weights of SmolLM2-135M-Instruct in fp32, on the same GSM8K prompts in the same order, with the same
reward. Each variant runs in a process of its own. Its first step is a warm-up, and is not counted. Speed is
sampled tokens per second of the whole step. rltrain's phases are then set against their floors on this machine.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, LR = 2, 8, 1e-6
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    # Left alone, its cache takes half of the machine's memory.
    "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 768, "max_batch_tokens": 256},
}
TUNED_ALLOCATOR = "TRL, micro-batch 4, rltrain's allocator setting"
"""No setting of TRL's, so it is compared apart. It shows how much of the margin is glibc's page faults."""
VARIANTS: dict[str, dict[str, Any]] = {
    "rltrain": {},
    "rltrain, checkpointing": {"model.gradient_checkpointing": True},
    "rltrain, 1,024 tokens a pass": {"trainer.micro_batch_tokens": 1024},
    "TRL, micro-batch 8": {"micro_batch": 8},
    "TRL, micro-batch 4": {"micro_batch": 4},
    "TRL, micro-batch 2": {"micro_batch": 2},
    "TRL, micro-batch 1": {"micro_batch": 1},
    "TRL, micro-batch 4, static cache": {"micro_batch": 4, "cache_implementation": "static"},
    "TRL, micro-batch 2, static cache": {"micro_batch": 2, "cache_implementation": "static"},
    "TRL, micro-batch 4, continuous batching": {"micro_batch": 4, **CONTINUOUS_BATCHING},
    "TRL, micro-batch 1, checkpointing": {"micro_batch": 1, "activation_checkpointing": True},
    TUNED_ALLOCATOR: {"micro_batch": 4},
}

Steps = dict[str, list[Any]]
"""By name, a value for each step: its `seconds` and sampled `tokens` and, for rltrain, its phases and `responses`."""


@dataclass(frozen=True)
class Result:
    """One variant's timed steps, and its peak memory."""

    steps: Steps
    peak_mib: float

    @property
    def tokens_per_second(self) -> float:
        return float(sum(self.steps["tokens"]) / sum(self.steps["seconds"]))


def reward(response: str) -> float:
    """The model solves nothing in so few tokens, and rltrain would skip the tied groups. A hash never ties."""
    return zlib.crc32(response.encode()) / 2**32


def run_rltrain(model: str, folder: Path, steps: int, new_tokens: int, **settings: Any) -> Steps:
    import rltrain

    found: Steps = defaultdict(list)

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(session: Any, *args: Any) -> Any:
            started, result = time.perf_counter(), method(session, *args)
            found[method.__name__].append(time.perf_counter() - started)
            if method.__name__ == "forward_backward":
                parts = [(s.token_ids, s.loss_mask) for t in args[0].trajectories for s in t.segments]
                found["responses"].append([(ids[~sampled].tolist(), ids[sampled].tolist()) for ids, sampled in parts])
            return result

        return call

    for name in ("forward_backward", "optim_step"):
        setattr(rltrain.Session, name, timed(getattr(rltrain.Session, name)))
    run = rltrain.train(
        {
            "model": {"path": model, "dtype": "float32"},
            "data": {"train": folder / "prompts.jsonl", "shuffle": False},
            "reward.function": f"{__file__}:reward",
            "rollout": {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": new_tokens},
            "optim.lr": LR,
            "trainer": {"steps": steps, "device": "cpu"},
            "run.dir": folder / "run",
            **settings,
        }
    )
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert all(row["grad_norm"] > 0 and row["reward/tied_groups"] == 0 for row in rows)
    return found | {
        "seconds": [row["time/step"] for row in rows],
        "tokens": [row["tokens/response"] * PROMPTS * GROUP for row in rows],
        "sampling": [row["time/rollout"] for row in rows],
    }


def run_trl(model: str, folder: Path, steps: int, new_tokens: int, micro_batch: int, **settings: Any) -> Steps:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    def rewards(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
        return [reward(completion[0]["content"]) for completion in completions]

    settings = {"activation_checkpointing": False, **settings}  # On by default, and slower.
    config = GRPOConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=new_tokens,
        shuffle_dataset=False,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    data = Dataset.from_list([json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()])
    trainer = GRPOTrainer(model, reward_funcs=rewards, args=config, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    rows = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert all(row["grad_norm"] > 0 for row in rows)
    return {
        "seconds": [end - start for start, end in pairwise(ends)],
        "tokens": [row["completions/mean_length"] * PROMPTS * GROUP for row in rows],
    }


def note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """The kernel's high-water mark of resident memory, in KiB, for a process and for each of its descendants."""
    with suppress(OSError):
        if mark := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peaks[pid] = int(mark[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), peaks)


def measure(name: str, prompts: str, arguments: argparse.Namespace) -> Result | None:
    """Runs a variant and prints its row. None if it fails, as when it runs out of memory."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, peaks = Path(temporary), dict[int, int]()
        (folder / "prompts.jsonl").write_text(prompts)
        command = [sys.executable, __file__, *sys.argv[1:], "--inside", name, temporary]
        environment = {**os.environ, "OMP_NUM_THREADS": str(arguments.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
        if name == TUNED_ALLOCATOR:
            environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            while process.poll() is None:
                note_peaks(process.pid, peaks)
                time.sleep(0.5)
        if process.returncode:
            print(f"| {name} | failed with status {process.returncode} | | | | |", flush=True)
            print((folder / "log").read_text()[-2000:], file=sys.stderr)
            return None
        steps = {key: values[1:] for key, values in json.loads((folder / "result").read_text()).items()}
    result, times = Result(steps, sum(peaks.values()) / 2**10), steps["seconds"]
    seconds = f"{statistics.mean(times):.1f} | {min(times):.1f} to {max(times):.1f}"
    length = statistics.mean(steps["tokens"]) / (PROMPTS * GROUP)
    print(
        f"| {name} | {result.tokens_per_second:.1f} | {seconds} | {result.peak_mib:,.0f} | {length:.1f} |", flush=True
    )
    return result


def print_ratios(ours: Result, peers: dict[str, Result]) -> None:
    labels = {TUNED_ALLOCATOR: TUNED_ALLOCATOR} if TUNED_ALLOCATOR in peers else {}
    if own := [name for name in peers if name != TUNED_ALLOCATOR]:
        fastest = max(own, key=lambda name: peers[name].tokens_per_second)
        leanest = min(own, key=lambda name: peers[name].peak_mib)
        labels = {f"TRL's fastest ({fastest})": fastest, f"TRL's leanest ({leanest})": leanest, **labels}
    for label, name in labels.items():
        speed, memory = ours.tokens_per_second / peers[name].tokens_per_second, ours.peak_mib / peers[name].peak_mib
        print(f"Against {label}: {speed:.2f} times the speed, in {memory:.0%} of the memory.")


def print_phases(steps: Steps, model: str, threads: int) -> None:
    import torch
    from step_floors import Floors, Machine
    from transformers import AutoConfig

    torch.set_num_threads(threads)
    machine = Machine.measure()
    floors, mean = Floors(AutoConfig.from_pretrained(model), machine), statistics.mean
    phases = {
        "Sampling and scoring": (mean(steps["sampling"]), mean(map(floors.sampling, steps["responses"]))),
        "Forward and backward": (
            mean(steps["forward_backward"]),
            mean(map(floors.forward_backward, steps["responses"])),
        ),
        "Optimizer": (mean(steps["optim_step"]), floors.optimizer()),
    }
    in_phases, least = map(sum, zip(*phases.values(), strict=True))
    phases |= {"The rest": (mean(steps["seconds"]) - in_phases, 0), "The step": (mean(steps["seconds"]), least)}
    print(
        f"\nOn {threads} threads, this machine multiplies matrices at {machine.flops / 1e9:.0f} GFLOP/s, reads memory "
        f"at {machine.read_bytes / 1e9:.1f} GB/s, and reads and writes it at {machine.updated_bytes / 1e9:.1f} GB/s."
    )
    print("\n| rltrain's phase | Seconds | Floor | Times the floor |\n|---|---|---|---|")
    for name, (seconds, floor) in phases.items():
        print(f"| {name} | {seconds:.2f} | {floor:.2f} | {f'{seconds / floor:.1f}' if floor else ''} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="GSM8K's train.jsonl; by default it comes from the Hub")
    parser.add_argument("--model", default=MODEL, help="a model that is shaped like Llama")
    parser.add_argument("--steps", type=int, default=4, help="how many are timed")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        name, folder = arguments.inside[0], Path(arguments.inside[1])
        run = run_trl if name.startswith("TRL") else run_rltrain
        result = run(arguments.model, folder, arguments.steps + 1, arguments.new_tokens, **VARIANTS[name])
        (folder / "result").write_text(json.dumps(result))
        return

    from rltrain.data.rows import read_rows
    from rltrain.models.kernels.cpu.library import kernels_load

    kernels_load()  # Compiled once for a machine, which is no part of a run's peak.
    rows = read_rows(arguments.data or "openai/gsm8k", "train", None if arguments.data else "main")
    questions = [row.values["question"] for row in rows[: PROMPTS * (arguments.steps + 1)]]
    prompts = "".join(json.dumps({"prompt": [{"role": "user", "content": text}]}) + "\n" for text in questions)
    print("| Variant | Tokens per second | Seconds per step | Range | Peak MiB | Tokens per response |")
    print("|---|---|---|---|---|---|")
    results = {name: result for name in arguments.only if (result := measure(name, prompts, arguments))}
    if ours := results.get("rltrain"):
        if peers := {name: result for name, result in results.items() if name.startswith("TRL")}:
            print()
            print_ratios(ours, peers)
        print_phases(ours.steps, arguments.model, arguments.threads)
    if failed := [name for name in arguments.only if name not in results]:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
