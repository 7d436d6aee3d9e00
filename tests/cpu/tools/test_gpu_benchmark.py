"""The GPU benchmark, at its small size on a CPU."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_gpu_benchmark_needs_only_torch_transformers_and_peft(tmp_path):
    """The other dependencies fail to import here, as they would on a machine that lacks them."""
    others = ["pydantic", "PIL", "pyarrow", "datasets", "chardet", "cloudpickle", "ray", "numba", "llvmlite", "openai"]
    script, arguments = ROOT / "benchmarks/gpu_throughput.py", ["--small", "--families", "qwen3"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({others})); sys.path.insert(0, {str(script.parent)!r})"
    code += f"; runpy.run_path({str(script)!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-P", "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| ok |" in done.stdout and done.stdout.count("| rltrain |") == done.stdout.count("| transformers |") == 2
