"""A user's functions, any of which can be made to fail in a run's third step.

`arrange` writes the order to a file beside the run's folder, and this file's copy there, so any process can read it.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

ORDER = Path(__file__).with_name("order.json")
CALLS = Counter()


def arrange(folder, who=None, how=None, call=1):
    """In `folder`/run, the function `who` fails at that call of the step, on worker 0. Returns the file to name."""
    (folder / ORDER.name).write_text(json.dumps({"who": who, "how": how, "call": call}))
    return shutil.copy(__file__, folder)


def failing_loss(folder, how, call=1):
    """The settings of such a run, which saves no step of its own accord."""
    return {"algorithm.loss": f"{arrange(folder, 'loss', how, call)}:loss", "run": {"dir": folder / "run"}}


def _spoil(who, value):
    order, metrics = json.loads(ORDER.read_text()), ORDER.with_name("run") / "metrics.jsonl"
    if order["who"] != who or not metrics.exists() or len(metrics.read_text().splitlines()) != 2:
        return value
    CALLS[who] += 1
    group = sys.modules.get("torch.distributed")
    is_due = CALLS[who] == order["call"] or order["how"] == "memory"  # That is retried, so it has to last.
    if not is_due or (group and group.is_initialized() and group.get_rank()):
        return value
    match order["how"]:
        case "raise":
            raise KeyError("no such thing")
        case "exit":
            sys.exit(3)
        case "memory" | "memory once":
            if order["how"] == "memory once":
                ORDER.write_text(json.dumps(order | {"who": None}))
            sys.modules["torch"].empty(2**60, dtype=sys.modules["torch"].uint8)
        case "nan gradient":
            return value + (value - value.detach()).sqrt()
        case "backtrack":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            ORDER.with_name("child").write_text(str(child.pid))
            re.match("(a+)+$", "a" * 60 + "b")
        case "sleep":
            time.sleep(3600)
        case "hang up":
            os.kill(os.getpid(), signal.SIGHUP)
            return value
        case "terminate and spin":
            os.kill(os.getpid(), signal.SIGTERM)
            while True:
                pass
    return value * 0 + order["how"]


def reward(response):
    return _spoil("reward", sum(map(str.isdigit, response)) / 4)


def keep(rewards):
    return _spoil("keep", random.random() < 0.8)


def advantage(rewards):
    import numpy as np

    return _spoil("advantage", rewards.sum(1) - random.random() * np.random.rand())


def loss(logprobs, advantages):
    return _spoil("loss", -advantages * logprobs)
