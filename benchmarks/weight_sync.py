"""Times a sync of all weights from a trainer to an engine in another process, beside a bare copy of the same bytes.

    uv run python benchmarks/weight_sync.py [--model NAME] [--engine vllm|torch]

What is timed is a sync without its probe: pause, pack, send, load, compare checksums, and resume. It runs on
a GPU where there is one. Both sides have one thread, and each figure is the median of several, after a warm-up.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import cloudpickle
import torch

from rltrain.backends.fsdp import Compute, FsdpBackend
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.engines.launch import make_server
from rltrain.engines.pool import EnginePool
from rltrain.engines.server import ServerSpec
from rltrain.models.loading import choose_device, choose_dtype
from rltrain.rpc.client import ProcessClient
from rltrain.types import Request, Sampling
from rltrain.weight_sync.transfer import PoolTransfer

REPEATS = 7


def median_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def sync_s(backend: FsdpBackend, spec: ServerSpec, through_cpu: bool) -> float:
    launch = partial(ProcessClient, cloudpickle.dumps(partial(make_server, spec)), {"OMP_NUM_THREADS": "1"})
    probe = Request([3], Sampling(1), group=0, seed=0)
    with closing(EnginePool({"main/0": launch}, 600, 0, synced=True)) as pool:
        transfer = PoolTransfer(backend.send_weights, pool, through_cpu=through_cpu)
        whole = median_s(lambda: transfer(0, probe))
        return whole - median_s(lambda: asyncio.run(pool.generate(probe)))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="vllm", choices=["vllm", "torch"])
    given = parser.parse_args()
    torch.set_num_threads(1)
    device = choose_device("auto")
    config, dtype = ModelConfig(path=given.model), choose_dtype("auto", device)
    backend = FsdpBackend("policy", given.model, config, OptimConfig(), Compute(device, dtype), seed=0)
    arguments = {"gpu_memory_utilization": 0.3} if (given.engine, device.type) == ("vllm", "cuda") else {}
    spec = ServerSpec(given.engine, config, device.type, str(dtype).removeprefix("torch."), 64, arguments=arguments)

    size = sum(parameter.nbytes for parameter in backend.network.model.parameters())
    source, target = (torch.ones(size, dtype=torch.uint8, device=device) for _ in range(2))
    results = {
        "A bare copy": median_s(lambda: target.copy_(source)),
        "A sync through shared memory": sync_s(backend, spec, through_cpu=False),
        "A sync through gloo": sync_s(backend, spec, through_cpu=True),
    }
    print(f"\n{size / 2**20:.0f} MiB, to {given.engine}\n\n| | Seconds | GiB/s | Bare copies |\n|---|---|---|---|")
    for name, seconds in results.items():
        print(f"| {name} | {seconds:.3f} | {size / 2**30 / seconds:.1f} | {seconds / results['A bare copy']:.1f} |")


if __name__ == "__main__":
    main()
