"""Runs a benchmark's variants, each in a process of its own, and compares rltrain's speed and memory with TRL's."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNED_ALLOCATOR = "rltrain's allocator setting"
"""Ends the name of a variant that gets it. No setting of TRL's, so it is compared apart.

It shows how much of the margin is glibc's page faults.
"""
COLUMNS = "| Variant | Tokens per second | Seconds per step | Range | Peak MiB |"

Steps = dict[str, list[Any]]
"""By name, a value for each step: its `seconds` and `tokens`, and whatever else a variant records."""


@dataclass(frozen=True)
class Result:
    """One variant's timed steps, and its peak memory."""

    steps: Steps
    peak_mib: float

    @property
    def tokens_per_second(self) -> float:
        return float(sum(self.steps["tokens"]) / sum(self.steps["seconds"]))

    def row(self, name: str) -> str:
        """Under `COLUMNS`."""
        times = self.steps["seconds"]
        seconds = f"{statistics.mean(times):.1f} | {min(times):.1f} to {max(times):.1f}"
        return f"| {name} | {self.tokens_per_second:.1f} | {seconds} | {self.peak_mib:,.0f} |"


def parser_for(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="GSM8K's train.jsonl; by default it comes from the Hub")
    parser.add_argument("--model", default=MODEL, help="a model that is shaped like Llama")
    parser.add_argument("--steps", type=int, default=steps, help="how many are timed")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    return parser


def read_gsm8k(path: str | None, count: int) -> list[dict[str, Any]]:
    from rltrain.data.rows import read_rows

    return [row.values for row in read_rows(path or "openai/gsm8k", "train", None if path else "main")[:count]]


def compile_kernels() -> None:
    """They are compiled once for a machine, which is no part of a run's peak."""
    from rltrain.models.kernels.cpu.library import kernels_load

    kernels_load()


def trl_clock() -> tuple[Any, Callable[[], list[float]]]:
    """A callback for a TRL trainer, and a function that gives each step's seconds afterwards."""
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    return Clock(), lambda: [end - start for start, end in pairwise(ends)]


def measure(name: str, rows: list[dict[str, Any]], threads: int) -> Result | None:
    """Runs this script again, with `--inside NAME FOLDER`. None if that fails, as when it runs out of memory.

    The folder has `rows` in `rows.jsonl`, and the variant leaves its `Steps` there with `hand_back`. The first step is
    a warm-up, and is dropped.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder, peaks = Path(temporary), dict[int, int]()
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, *sys.argv, "--inside", name, temporary]
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
        if name.endswith(TUNED_ALLOCATOR):
            environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            while process.poll() is None:
                _note_peaks(process.pid, peaks)
                time.sleep(0.5)
        if process.returncode:
            print(f"| {name} | failed with status {process.returncode} |", flush=True)
            print((folder / "log").read_text()[-2000:], file=sys.stderr)
            return None
        steps = {key: values[1:] for key, values in json.loads((folder / "result").read_text()).items()}
    return Result(steps, sum(peaks.values()) / 2**10)


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def hand_back(folder: Path, steps: Steps) -> None:
    (folder / "result").write_text(json.dumps(steps))


def print_ratios(results: Mapping[str, Result]) -> None:
    """Of the variant `rltrain` to those whose names begin with `TRL`."""
    ours, peers = results.get("rltrain"), {name: result for name, result in results.items() if name.startswith("TRL")}
    if not (ours and peers):
        return
    labels = {name: name for name in peers if name.endswith(TUNED_ALLOCATOR)}
    if own := [name for name in peers if name not in labels]:
        fastest = max(own, key=lambda name: peers[name].tokens_per_second)
        leanest = min(own, key=lambda name: peers[name].peak_mib)
        labels = {f"TRL's fastest ({fastest})": fastest, f"TRL's leanest ({leanest})": leanest, **labels}
    print()
    for label, name in labels.items():
        speed, memory = ours.tokens_per_second / peers[name].tokens_per_second, ours.peak_mib / peers[name].peak_mib
        print(f"Against {label}: {speed:.2f} times the speed, in {memory:.0%} of the memory.")


def exit_on_failures(names: Collection[str], results: Mapping[str, Result]) -> None:
    if failed := [name for name in names if name not in results]:
        sys.exit(f"These failed: {'; '.join(failed)}.")


def _note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """The kernel's high-water mark of resident memory, in KiB, for a process and for each of its descendants."""
    with suppress(OSError):
        if mark := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peaks[pid] = int(mark[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                _note_peaks(int(child), peaks)
