"""Times synchronous against asynchronous training, where the environment's waiting equals sampling plus update.

    uv run python benchmarks/async_speedup.py [key=value ...]

A first run, with no waiting, measures sampling plus update. The reward then sleeps so that a batch waits that long, in
a synchronous run and in one with rollout.max_staleness=1. All three use the same processes: a worker and an engine on
Ray, each on a device of its own. A run's first two steps fill the pipeline, and are not counted.
"""

import json
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

PROMPTS, GROUP, STEPS, WARM_UP = 2, 4, 12, 2
SETTINGS = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.lora.rank": 16,
    "env.id": "compare",
    "reward": {"function": f"{__file__}:reward", "workers": 1, "timeout_s": 600},
    "rollout": {"engine": "vllm", "prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": 4},
    "trainer.steps": STEPS,
    "cluster.share_devices": False,
}


def reward(response: str, wait_s: float) -> float:
    """A tied group would skip its update, so the score is noise."""
    time.sleep(wait_s)
    return zlib.crc32(f"{response}{time.time()}".encode()) / 2**32


def measure(wait_s: float, staleness: int) -> dict[str, float]:
    """Mean seconds per step. The one reward worker takes a batch's answers in turn, so its waits add up."""
    import rltrain
    from rltrain.config.load import load_config

    with tempfile.TemporaryDirectory() as folder:
        run = {"reward.args": {"wait_s": wait_s / (PROMPTS * GROUP)}, "rollout.max_staleness": staleness}
        config = load_config({**SETTINGS, **run, "run.dir": Path(folder, "run")}, sys.argv[1:])
        lines = (rltrain.train(config) / "metrics.jsonl").read_text().splitlines()
    # The last step of an asynchronous run has no later batch to share the machine with.
    rows = [json.loads(line) for line in lines][WARM_UP:-1]
    assert all(row["grad_norm"] > 0 for row in rows)
    return {
        key: statistics.fmean(row[f"time/{key}"] for row in rows) for key in ("step", "rollout", "train", "publish")
    }


def main() -> None:
    work = measure(wait_s=0, staleness=0)
    results = {
        "No waiting, synchronous": work,
        "Waiting, synchronous": measure(work["step"], staleness=0),
        "Waiting, `rollout.max_staleness=1`": measure(work["step"], staleness=1),
    }
    print("\n| Run | Seconds per step | Waiting for samples | Update | Weight sync |\n|---|---|---|---|---|")
    for name, times in results.items():
        print(f"| {name} | {' | '.join(f'{seconds:.2f}' for seconds in times.values())} |")
    _, synchronous, asynchronous = (times["step"] for times in results.values())
    print(f"\nAsynchronous training is {synchronous / asynchronous:.2f} times as fast.")


if __name__ == "__main__":
    main()
