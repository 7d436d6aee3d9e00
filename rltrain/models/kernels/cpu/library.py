"""The kernels' machine code: compiled once for a processor, kept on disk, and run on PyTorch's own threads.

Numba's cache would cost every process Numba's import and 60 MiB more, and would miss a change in a helper's file. Its
threads would be a second pool, which competes with PyTorch's for the cores, and does not survive a fork.
"""

import ctypes
import hashlib
import logging
import os
import struct
import sys
import threading
import uuid
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from rltrain.errors import describe

log = logging.getLogger(__name__)

_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_LOADING = threading.Lock()


class Kernel:
    """A compiled function. Calling it divides `tasks` among `torch.get_num_threads()` threads, without the GIL."""

    def __init__(self, engine: Any, name: str) -> None:
        self._engine = engine  # It owns the code.
        self._address = engine.get_function_address(f"rltrain_{name}")
        self._pack = struct.Struct(ctypes.string_at(engine.get_global_value_address(f"rltrain_{name}_format"))).pack
        # A part of PyTorch's stable C interface.
        self._parallel_for = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / _TORCH_LIBRARY)).torch_parallel_for
        self._parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]

    def __call__(self, tasks: int, grain: int, *arguments: float) -> None:
        """No thread gets fewer tasks than `grain`."""
        if self._parallel_for(0, tasks, grain, self._address, self._pack(*arguments)):
            raise RuntimeError("PyTorch could not run a kernel on its threads.")


@cache
def kernel(name: str) -> Kernel:
    with _LOADING:
        return Kernel(_engine(), name)


@cache
def kernels_load() -> bool:
    """Loads them, after compiling if need be. Where that fails, PyTorch's operators serve."""
    try:
        kernel("linear")
    except Exception as error:
        log.warning("Sampling is slower, since the CPU's kernels did not load: %s", describe(error))
        return False
    return True


@cache
def _engine() -> Any:
    from llvmlite import binding as llvm

    from rltrain.models.kernels.cpu.target import host_target

    target = host_target()
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    key = hashlib.sha256(repr((target, version("numba"), version("llvmlite"), sources)).encode()).hexdigest()
    path = _cache_folder() / f"cpu-kernels-{key[:32]}"
    try:
        code = zlib.decompress(path.read_bytes())  # Which also finds a damaged file.
    except (OSError, zlib.error):
        log.info("Compiling the kernels for this CPU. They are kept in %s.", path.parent)
        from rltrain.models.kernels.cpu.source.build import object_code

        code = object_code(target)
        _keep(path, zlib.compress(code))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _cache_folder() -> Path:
    base = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base) / "rltrain"


def _keep(path: Path, content: bytes) -> None:
    """Other processes may be writing the same. Where nothing can be written, each process compiles for itself."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(content)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
