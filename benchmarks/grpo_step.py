"""Times a GRPO step in rltrain and in TRL, one after the other, on the CPU of an otherwise idle Linux machine.

    uv run --group bench python benchmarks/grpo_step.py [--data gsm8k/train.jsonl]

Both train all weights of SmolLM2-135M-Instruct in fp32, on the same GSM8K prompts in the same order, with the same
reward. Each variant runs in a process of its own. Its first step is a warm-up, and is not counted.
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
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, LR = 2, 8, 1e-6
VARIANTS: dict[str, dict[str, Any]] = {
    "rltrain": {},
    "rltrain, checkpointing": {"model.gradient_checkpointing": True},
    "TRL, micro-batch 16": {"micro_batch": 16},
    "TRL, micro-batch 8": {"micro_batch": 8},
    "TRL, micro-batch 4": {"micro_batch": 4},
    "TRL, micro-batch 2": {"micro_batch": 2},
    "TRL, micro-batch 1, checkpointing": {"micro_batch": 1, "checkpointing": True},
}


def reward(response: str) -> float:
    """The model solves nothing in so few tokens, and rltrain would skip the tied groups. A hash never ties."""
    return zlib.crc32(response.encode()) / 2**32


def run_rltrain(folder: Path, steps: int, new_tokens: int, **settings: Any) -> tuple[list[float], list[float]]:
    import rltrain

    run = rltrain.train(
        {
            "model": {"path": MODEL, "dtype": "float32"},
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
    return [row["time/step"] for row in rows], [row["tokens/response"] for row in rows]


def run_trl(
    folder: Path, steps: int, new_tokens: int, micro_batch: int, checkpointing: bool = False
) -> tuple[list[float], list[float]]:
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

    config = GRPOConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=checkpointing,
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
    )
    data = Dataset.from_list([json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()])
    trainer = GRPOTrainer(MODEL, reward_funcs=rewards, args=config, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    rows = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert all(row["grad_norm"] > 0 for row in rows)
    return [end - start for start, end in pairwise(ends)], [row["completions/mean_length"] for row in rows]


def note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """The kernel's high-water mark of resident memory, in KiB, for a process and for each of its descendants."""
    with suppress(OSError):
        if mark := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peaks[pid] = int(mark[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), peaks)


def measure(name: str, prompts: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Seconds per step and peak GiB."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, peaks = Path(temporary), dict[int, int]()
        (folder / "prompts.jsonl").write_text(prompts)
        command = [sys.executable, __file__, *sys.argv[1:], "--inside", name, temporary]
        environment = {**os.environ, "OMP_NUM_THREADS": str(arguments.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            while process.poll() is None:
                note_peaks(process.pid, peaks)
                time.sleep(0.5)
        if process.returncode:
            sys.exit(f"{name} failed:\n{(folder / 'log').read_text()[-3000:]}")
        times, lengths = (values[1:] for values in json.loads((folder / "result").read_text()))
    seconds, peak = statistics.mean(times), sum(peaks.values()) / 2**20
    spread = f"{min(times):.1f} to {max(times):.1f}"
    print(f"| {name} | {seconds:.1f} | {spread} | {peak:.2f} | {statistics.mean(lengths):.1f} |", flush=True)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="GSM8K's train.jsonl; by default it comes from the Hub")
    parser.add_argument("--steps", type=int, default=4, help="how many are timed")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        name, folder = arguments.inside[0], Path(arguments.inside[1])
        run = run_trl if name.startswith("TRL") else run_rltrain
        result = run(folder, arguments.steps + 1, arguments.new_tokens, **VARIANTS[name])
        (folder / "result").write_text(json.dumps(result))
        return

    from rltrain.data.rows import read_rows

    rows = read_rows(arguments.data or "openai/gsm8k", "train", None if arguments.data else "main")
    questions = [row.values["question"] for row in rows[: PROMPTS * (arguments.steps + 1)]]
    prompts = "".join(json.dumps({"prompt": [{"role": "user", "content": text}]}) + "\n" for text in questions)
    print("| Variant | Seconds per step | Range | Peak GiB | Tokens per answer |\n|---|---|---|---|---|")
    results = {name: measure(name, prompts, arguments) for name in arguments.only}
    if "rltrain" in results and (peers := [name for name in results if name.startswith("TRL")]):
        seconds, peak = results["rltrain"]
        for label, column in [("fastest", 0), ("leanest", 1)]:
            name = min(peers, key=lambda name: results[name][column])
            speed, memory = results[name][0] / seconds, peak / results[name][1]
            print(f"Against TRL's {label} ({name}): {speed:.2f} times the speed, in {memory:.0%} of the memory.")


if __name__ == "__main__":
    main()
