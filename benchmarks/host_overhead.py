"""Measures the host's time and memory between a step's last sample and its first forward pass. Needs Linux.

    uv run python benchmarks/host_overhead.py [--tokens 8000000] [--response 1500]

The driver is a real run of GRPO that is handed a synthetic batch. It is timed through the summary metrics, the
advantages, the run's records and the plan of micro-batches, until it has written every worker's message. A real worker
is then timed from reading the largest message until its model's first layer is called. Files in shared memory stand in
for Ray's object store, so time on a network is not counted. Memory is the rise of a process's peak resident size.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from long_run import TOKENS, make_model

import rltrain
from rltrain.backends.fsdp import FsdpBackend
from rltrain.backends.fsdp.shard_group import ShardGroup
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.backends.shares import Share
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.distributed.worker import Worker
from rltrain.distributed.workers import RemoteModel, share_messages
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory

GROUP_SIZE = 8
MICRO_BATCH_TOKENS = 8192
"""The default on a GPU."""
TARGET_US = 0.2


def make_batch(tokens: int, response: int) -> list[Trajectory]:
    """Responses have up to twice the mean length, and prompts a third of it. No group is tied, so all of it trains."""
    draw, trajectories = np.random.default_rng(0), list[Trajectory]()
    while tokens > 0:
        prompt, group = draw.integers(len(TOKENS), size=response // 3 + 1), len(trajectories) // GROUP_SIZE
        for length in draw.integers(1, 2 * response, GROUP_SIZE):
            ids = draw.integers(len(TOKENS), size=length)
            segment = Segment.from_turn(prompt, ids, -draw.random(length), np.zeros(length))
            trajectories.append(Trajectory([segment], draw.random(), StopReason.STOP, group, row=group))
            tokens -= len(segment.token_ids)
    return trajectories


class Meter:
    """Measures a forked process from `start` to `finish`, which reports to its parent and ends it."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def start(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        self._mib, self._began = peak_mib(), time.perf_counter()

    def finish(self) -> NoReturn:
        self._parent.send((time.perf_counter() - self._began, peak_mib() - self._mib))
        os._exit(0)


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(work: Callable[..., None], *args: Any) -> tuple[float, float]:
    """Seconds and MiB. A fork has the imports already, and none of the memory that an earlier measurement freed."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work, args=(Meter(theirs), *args))
    process.start()
    process.join()
    if not ours.poll():
        sys.exit(f"{work.__name__} did not reach a forward pass.")
    seconds, mib = ours.recv()
    return seconds, mib


def run_driver(meter: Meter, model: Path, batch: list[Trajectory], workers: int, folder: Path) -> None:
    def read(*_: object) -> list[Trajectory]:
        meter.start()
        return batch

    def run_shares(role: str, call: str, shares: list[Share]) -> NoReturn:
        assert sum(len(each.rows) for share in shares for each in share.micro_batches) == len(batch)
        for rank, message in enumerate(share_messages(role, call, shares)):
            (folder / f"{rank}.message").write_bytes(message)
        meter.finish()

    def forward_backward(local: FsdpBackend, *args: Any) -> None:
        specs = [replace(local.input_spec(), data_rank=rank, data_size=workers) for rank in range(workers)]
        stand_in: Any = SimpleNamespace(run_shares=run_shares)
        RemoteModel(stand_in, "policy", specs).forward_backward(*args)

    logging.disable(logging.INFO)
    rollout_files.write(rollout_files.path_for(folder, 1), batch[:GROUP_SIZE], None, 1.0)
    trainer = {"device": "cpu", "micro_batch_tokens": MICRO_BATCH_TOKENS}
    with patch.object(rollout_files, "read", read), patch.object(FsdpBackend, "forward_backward", forward_backward):
        rltrain.train({"model.path": model, "rollout.load": folder, "trainer": trainer, "run.dir": folder / "run"})


def run_worker(meter: Meter, model: Path, message: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    compute, worker = Compute(torch.device("cpu"), torch.float32), Worker()
    worker._models = ModelSpecs(ModelConfig(path=str(model)), OptimConfig(), compute, seed=0).build(ShardGroup())
    worker._models["policy"].network.model.get_input_embeddings().register_forward_pre_hook(lambda *_: meter.finish())
    meter.start()
    worker.handle(message.read_bytes())


def measure_step(model: Path, batch: list[Trajectory], workers: int) -> tuple[float, ...]:
    """The driver's seconds and MiB, and then a worker's."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        driver = measure(run_driver, model, batch, workers, Path(folder))
        largest = max(Path(folder).glob("*.message"), key=lambda path: path.stat().st_size)
        return *driver, *measure(run_worker, model, largest)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokens", default=8_000_000, type=int, help="in the batch, prompts included")
    parser.add_argument("--response", default=1500, type=int, help="the mean length of a response")
    parser.add_argument("--workers", default=[1, 2, 4, 8], type=int, nargs="+")
    parser.add_argument("--repeats", default=3, type=int, help="each figure is the median of so many")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.response, arguments.repeats, *arguments.workers) < 1:
        parser.error("every number should be at least 1")
    torch.set_num_threads(1)  # Its thread pool would not survive a fork.
    batch = make_batch(arguments.tokens, arguments.response)
    tokens = sum(len(trajectory.segments[0].token_ids) for trajectory in batch)
    with tempfile.TemporaryDirectory() as temporary:
        make_model(model := Path(temporary, "model"))
        gc.collect()  # The imports have made a full collection due, and every fork would pay for it.
        print(f"{tokens:,} tokens in {len(batch):,} trajectories. The target is {TARGET_US} µs a token.\n")
        print("| Workers | Driver, s | Driver, MiB | A worker, s | A worker, MiB | Both, µs a token |")
        print("|---" * 6 + "|")
        for workers in arguments.workers:
            runs = [measure_step(model, batch, workers) for _ in range(arguments.repeats)]
            driver_s, driver_mib, worker_s, worker_mib = map(statistics.median, zip(*runs, strict=True))
            figures = f"{driver_s:.2f} | {driver_mib:.0f} | {worker_s:.3f} | {worker_mib:.0f}"
            print(f"| {workers} | {figures} | {(driver_s + worker_s) / tokens * 1e6:.3f} |", flush=True)


if __name__ == "__main__":
    main()
