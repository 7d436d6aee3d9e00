"""The vLLM engine. Importing this package loads no vLLM: its entry point runs in every process that uses vLLM."""

import os

CPU_SWITCH = "RLTRAIN_VLLM_CPU"
"""Set to 1 before vLLM is imported, to run it on rltrain's CPU platform."""


def platform_plugin() -> str | None:
    """The `vllm.platform_plugins` entry point. Other users of vLLM in the same environment are left alone."""
    return "rltrain.engines.vllm.cpu.platform.TorchCpuPlatform" if os.environ.get(CPU_SWITCH) == "1" else None
