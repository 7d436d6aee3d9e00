"""Runs in a child process: loads each library that it is asked for as a run would, and answers in JSON."""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from rltrain.errors import describe


def _torch() -> dict[str, Any]:
    import torch

    torch.ones(2, 2).mm(torch.ones(2, 2)).numpy()
    return {"cuda": torch.version.cuda, "threads": torch.get_num_threads()}


def _gpus() -> dict[str, Any]:
    """A GPU can be listed and still lack kernels in this build of torch, so each computes something."""
    import torch

    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        known = torch.cuda.get_device_properties(index)
        gpu = {"name": known.name, "capability": [known.major, known.minor], "total": known.total_memory}
        try:
            square = torch.ones(8, 8, device=f"cuda:{index}")
            square.mm(square).sum().item()
            gpu["free"] = torch.cuda.mem_get_info(index)[0]
        except RuntimeError as error:
            gpu["error"] = describe(error)
        gpus.append(gpu)
    return {"gpus": gpus}


def _vllm() -> None:
    import torch

    from rltrain.engines.vllm import CPU_SWITCH

    os.environ[CPU_SWITCH] = str(int(not torch.cuda.is_available()))
    import_module("rltrain.engines.vllm.server")  # On a GPU, this loads vLLM's compiled kernels.


def _megatron() -> None:
    import torch

    from rltrain.backends.megatron import prepare

    on_gpu = torch.cuda.is_available()
    prepare(torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16 if on_gpu else torch.float32)


def _bitsandbytes() -> None:
    """It loads even where it has no library for the GPU, and fails at the first call."""
    import torch

    from rltrain.models.nf4.weights import linear, quantize

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    weight = quantize(torch.eye(64), device)
    weight = weight._replace(codes=weight.codes.to(device), absmax=weight.absmax.to(device))
    if not linear(x := torch.ones(2, 64, device=device), weight, None).equal(x):
        raise ArithmeticError(f"Its kernels give wrong results on {device}.")


def _sandbox() -> None:
    from rlgym.text.sandbox import Sandbox

    Sandbox()  # Runs a program, and raises unless it was contained.


def _importing(*modules: str) -> Callable[[], None]:
    def load() -> None:
        for module in modules:
            import_module(module)

    return load


PROBES: dict[str, Callable[[], dict[str, Any] | None]] = {
    "torch": _torch,
    "GPUs": _gpus,
    "transformers": _importing("transformers.modeling_utils", "transformers.processing_utils"),
    "peft": _importing("peft"),
    "datasets": _importing("pyarrow.parquet", "datasets"),
    "gymnasium": _importing("gymnasium"),
    "math-verify": _importing("math_verify"),
    "rltrain": _importing(*(f"rltrain.launch.{name}" for name in ("train", "language", "supervised", "control"))),
    "ray": _importing("ray"),
    "torchvision": _importing("torchvision"),
    "bitsandbytes": _bitsandbytes,
    "vllm": _vllm,
    "fla-core": _importing("fla.ops.gated_delta_rule"),
    "flash-attn": _importing("flash_attn"),
    "transformer-engine": _importing("transformer_engine.pytorch"),
    "megatron-core": _megatron,  # It changes torch for good, so nothing that uses torch follows.
    "Sandbox": _sandbox,
}
"""By distribution, where there is one."""


def main() -> None:
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # Libraries print as they load.
        for name in sys.stdin:
            try:
                reply = PROBES[name.strip()]() or {}
            except BaseException as error:  # Some call sys.exit.
                reply = {"error": _cause(error)}
            print(json.dumps(reply), file=replies, flush=True)


def _cause(error: BaseException) -> str:
    """transformers and others wrap the real failure of an import in a message of their own."""
    if type(error).__name__ == "SandboxError":
        return str(error).partition("unavailable: ")[2].partition(" To run that code")[0] or str(error)
    while error.__cause__:
        error = error.__cause__
    return describe(error)


if __name__ == "__main__":
    main()
