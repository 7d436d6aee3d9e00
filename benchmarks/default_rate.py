"""Held-out accuracy on a small task, by learning rate. The rate `default` leaves `optim.lr` unset.

python benchmarks/default_rate.py --tasks extract classify count --seeds 0 1
python benchmarks/default_rate.py --rates 1e-5 1e-4 default 1e-3 3e-3
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import small_tasks

REWARD = Path(__file__).parents[1] / "examples/own_data/reward.py"


def measure(task: str, rate: str, seed: int, settings: list[str]) -> str:
    """The README's command, in a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        small_tasks.write(task, folder := Path(scratch))
        command = [sys.executable, "-m", "rltrain.main_ppo", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"]
        command += [f"data.train={folder}/train.jsonl", f"data.test={folder}/test.jsonl"]
        command += [f"reward.function={REWARD}:score", "model.lora.rank=16", f"run.dir={folder}/run", f"seed={seed}"]
        command += ["rollout.max_new_tokens=16", *([] if rate == "default" else [f"optim.lr={rate}"])]
        started = time.monotonic()
        subprocess.run([*command, *settings], check=True, stdout=sys.stderr)
        seconds = time.monotonic() - started
        before, *steps = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    learnt = next((row["step"] for row in steps if row["reward/mean"] >= 0.8), "never")
    scores = (f"{row['eval/test/reward']:.0%}" for row in (before, steps[-1]))
    cells = [task, seed, f"{max(row['lr'] for row in steps):g}", len(steps), *scores, learnt, f"{seconds:.0f} s"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=["extract"], choices=small_tasks.TASKS)
    parser.add_argument("--rates", nargs="+", default=["default"])
    parser.add_argument("--seeds", nargs="+", default=[0], type=int)
    settings = [word for word in sys.argv[1:] if "=" in word and not word.startswith("-")]
    given = parser.parse_args([word for word in sys.argv[1:] if word not in settings])
    print(
        "| Task | Seed | Rate | Steps | Before | After | Training reward reaches 0.8 at | Time |\n" + "|---" * 8 + "|"
    )
    for task, rate, seed in product(given.tasks, given.rates, given.seeds):
        print(measure(task, rate, seed, settings), flush=True)


if __name__ == "__main__":
    main()
