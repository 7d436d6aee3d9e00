"""Whether each library loads, and whether torch can use the GPUs. A library may crash or hang, so a child tries."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rltrain.tools.doctor.finding import REINSTALL, Finding
from rltrain.tools.doctor.packages import version
from rltrain.tools.doctor.probe import PROBES

TIMEOUT_S = 300.0
"""For each library. A first import from a network file system takes minutes."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
_OPTIONAL = {
    "ray": "several workers or engines, on Linux or macOS: pip install ray",
    "torchvision": "vision-language models: the vision extra",
    "bitsandbytes": "model.quantization=nf4: the bitsandbytes extra",
    "vllm": "fast sampling on a GPU, on Linux: the vllm extra",
    "fla-core": "Qwen3.5 and Qwen3-Next on a GPU: the linear-attention extra",
    "flash-attn": "faster attention on a GPU: the flash-attn extra",
    "transformer-engine": "Megatron's fused layers and FP8 on a GPU: the flash-attn extra",
    "megatron-core": "trainer.backend=megatron, on Linux with Python 3.12: the megatron extra",
}
_COMPILED = ("flash-attn", "transformer-engine")
_WITHOUT_TORCH = ("datasets", "gymnasium", "math-verify", "ray", "Sandbox")
_GB = 2**30

Reply = dict[str, Any]


class _Child:
    """The process that tries the libraries. It is replaced after a failure, which leaves half a module behind."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def ask(self, name: str) -> Reply:
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", "rltrain.tools.doctor.probe"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_OFFLINE, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            text=True,
        )
        assert process.stdin and process.stdout
        timer = threading.Timer(TIMEOUT_S, process.kill)
        timer.daemon = True
        timer.start()
        with suppress(OSError):
            print(name, file=process.stdin, flush=True)
        line = process.stdout.readline()
        timer.cancel()
        crashed = f"It crashed, or took over {TIMEOUT_S:g} s"
        reply: Reply = json.loads(line) if line else {"error": f"{crashed} (exit status {process.wait()})"}
        if "error" in reply:
            self.close()
        return reply

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def libraries() -> Iterator[Finding]:
    replies: dict[str, Reply] = {}
    with closing(_Child()) as child:
        for name in PROBES:
            if name in _OPTIONAL and not version(name):
                yield Finding("absent", f"Only for {_OPTIONAL[name]}", topic=name)
            elif "error" in replies.get("torch", {}) and name not in _WITHOUT_TORCH:
                continue
            elif name in _COMPILED and not replies["GPUs"].get("gpus"):
                yield Finding("warning", f"{version(name)} was not tried.", "Check again where there is a GPU.", name)
            else:
                replies[name] = child.ask(name)
                yield from (finding._replace(topic=name) for finding in _judge(name, replies))


def _judge(name: str, replies: dict[str, Reply]) -> Iterator[Finding]:
    error = replies[name].get("error")
    if name == "GPUs":
        yield from devices(replies["torch"]["cuda"], replies[name], _driver())
    elif name == "Sandbox" and error:
        yield Finding("warning", "The python tool and the code environment cannot run.", error)
    elif name == "Sandbox":
        yield Finding("ok", f"{shutil.which('bwrap')} contains programs")
    elif error:
        yield Finding("problem", f"{version(name) or 'It'} does not load. {error}", _repair(name))
    else:
        yield Finding("ok", version(name) or "loads")
    if name == "torch" and not error:
        yield from _threads(replies[name]["threads"])
    if name == "vllm" and replies["GPUs"].get("gpus"):
        yield from _compiler()


def _repair(name: str) -> str:
    if name in _COMPILED:
        return "Build it again against this torch, as docs/install.md describes, or uninstall it."
    if name == "rltrain":
        return f"Mend any library above first, or the package that the error names. {REINSTALL}"
    return f"pip install --force-reinstall --no-deps {name}{f'=={v}' if (v := version(name)) else ''}. {REINSTALL}"


def _threads(threads: int) -> Iterator[Finding]:
    """torch counts the host's cores, and does not see a container's quota."""
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        if threads > 2 * (cores := max(1, quota // period)):
            text = f"It starts {threads} threads on a quota of {cores} cores, which slows work on the CPU."
            yield Finding("warning", text, f"export OMP_NUM_THREADS={cores}")


def _compiler() -> Iterator[Finding]:
    """Triton builds a C extension when its first kernel runs."""
    use = "It cannot start on a GPU without"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield Finding("problem", f"{use} a C compiler.", "apt-get install gcc")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        yield Finding("problem", f"{use} Python's headers.", "apt-get install python3-dev, or use a Python from uv.")


def _driver() -> str | None:
    """What nvidia-smi prints, even if it fails. None where there is no NVIDIA driver."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        done = subprocess.run([program], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stdout + done.stderr


def devices(cuda: str | None, reply: Reply, driver: str | None) -> Iterator[Finding]:
    """`cuda` is the version that torch was built for."""
    if error := reply.get("error"):
        yield Finding("problem", f"CUDA does not start. {error}", "Check the driver with nvidia-smi.")
    elif not reply["gpus"]:
        yield _why_no_gpu(cuda, driver)
    for index, gpu in enumerate(reply.get("gpus", ())):
        major, minor = gpu["capability"]
        name = f"{index}: {gpu['name']}, compute capability {major}.{minor}, {gpu['total'] / _GB:.0f} GB"
        if "error" in gpu:
            fix = "If it is full or taken, choose others with CUDA_VISIBLE_DEVICES. Else install a torch built for it."
            yield Finding("problem", f"{name}, cannot compute. {gpu['error']}", fix)
        elif gpu["total"] - gpu["free"] > max(0.1 * gpu["total"], 1.5 * _GB):
            fix = "End what nvidia-smi lists on it, or choose others with CUDA_VISIBLE_DEVICES."
            yield Finding("warning", f"{name}, has only {gpu['free'] / _GB:.0f} GB free. vLLM may not start.", fix)
        elif major < 8:
            fix = "Use a GPU of compute capability 8.0 or later for large models."
            yield Finding("warning", f"{name}, lacks bfloat16 and flash-attn, so models run in float32.", fix)
        else:
            yield Finding("ok", name)


def _why_no_gpu(cuda: str | None, driver: str | None) -> Finding:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    if driver is None:
        return Finding("absent", "No NVIDIA driver, so runs use the CPU")
    if hidden in ("", "-1"):
        return Finding("warning", "CUDA_VISIBLE_DEVICES hides them all, so runs use the CPU.", "Unset it to use them.")
    if not (supported := re.search(r"CUDA(?: UMD)? Version: *((\d+)\.\d+)", driver)):
        said = driver.strip().partition("\n")[0][:200]
        fix = "On a machine with a GPU, reboot or reinstall the driver. Start a container with --gpus all."
        return Finding("warning", f"The driver finds no GPU, so runs use the CPU. nvidia-smi says: {said}", fix)
    fix = f"Install a torch built for CUDA {supported[2]}"
    if cuda is None:
        return Finding("problem", "This torch has no CUDA, so runs would leave the GPUs idle.", f"{fix}.")
    if int(cuda.partition(".")[0]) > int(supported[2]):
        text = f"torch needs CUDA {cuda}, and the driver goes up to {supported[1]}, so runs would leave the GPUs idle."
        return Finding("problem", text, f"{fix}, or upgrade the driver.")
    fix = f"Check CUDA_VISIBLE_DEVICES={hidden}." if hidden else "Check the permissions of /dev/nvidia*, or reboot."
    return Finding("problem", "nvidia-smi sees a GPU and torch does not, so runs would use the CPU.", fix)
