"""A tool that runs the policy's Python in the sandbox."""

import os
import threading

from rlgym.text.sandbox import Sandbox

# The time limit is on the clock, so programs that had to share a core with hundreds of others would all miss it.
_SLOTS = threading.Semaphore(max(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0))


class Python:
    """The `python` tool. Each call has a new sandbox, and the arguments are those of `Sandbox`."""

    def __init__(
        self,
        timeout_s: float = Sandbox.timeout_s,
        memory_mb: int = Sandbox.memory_mb,
        processes: int = Sandbox.processes,
        output_kb: int = Sandbox.output_kb,
        files_mb: int = Sandbox.files_mb,
        unsafe_no_sandbox: bool = False,
    ) -> None:
        self._sandbox = Sandbox(timeout_s, memory_mb, processes, output_kb, files_mb, unsafe_no_sandbox)

    def python(self, code: str) -> str:
        """Runs a Python script and returns what it prints. Nothing is kept between calls, and there is no network.

        Args:
            code: The whole script. Use print() to see a value.
        """
        with _SLOTS:
            result = self._sandbox.run(code)
        verb = "Stopped at" if result.exit_code is None else "Reached"
        notes = [f"[{verb} the {self._sandbox.describe(limit)}.]" for limit in result.limits]
        if result.exit_code and not notes:
            notes = [f"[Exit status {result.exit_code}.]"]
        parts = [result.stdout.rstrip(), result.stderr.rstrip(), *notes]
        return "\n".join(filter(None, parts)) or "[No output. Use print() to see a value.]"
