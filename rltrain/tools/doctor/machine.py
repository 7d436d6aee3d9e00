"""The machine's limits, and the folders that runs write to."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rltrain.tools.doctor.finding import Finding

SHARED_MEMORY = Path("/dev/shm")
_GB = 2**30
_RAY_SOCKET = "/ray/session_2026-01-01_00-00-00_000000_1234567/sockets/plasma_store"
"""Ray 2.61's longest socket, below its temporary folder."""


def memory() -> Iterator[Finding]:
    import psutil

    total = psutil.virtual_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    if total < 4 * _GB:
        fix = "Raise the container's or the job's limit."
        yield Finding("warning", f"{_size(total)}: a run with a language model may be killed.", fix)
    else:
        yield Finding("ok", _size(total))


def shared_memory() -> Iterator[Finding]:
    if sys.platform != "linux":
        return
    free = shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0
    if free < 2 * _GB:
        text = f"{SHARED_MEMORY} has {_size(free)} free. NCCL, Ray and vLLM need more for several workers or GPUs."
        yield Finding("warning", text, "Start the container with --shm-size=16g or --ipc=host.")
    else:
        yield Finding("ok", f"{_size(free)} free")


def open_files() -> Iterator[Finding]:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4096:
        fix = "Raise the hard limit: in limits.conf, or with docker run --ulimit nofile=65536."
        text = f"A process may open {soft}. Ray, and many tool calls at once, can need more."
        yield Finding("warning", text, fix if 0 <= hard < 8192 else "ulimit -n 8192")
    else:
        yield Finding("ok", f"{soft} for each process" if soft >= 0 else "No limit")


def working_folder() -> Iterator[Finding]:
    yield _folder(Path.cwd() / "runs", "checkpoints", "Free some space, work elsewhere, or set run.dir.", False)


def temporary_folder() -> Iterator[Finding]:
    fix = "Set TMPDIR to a folder with room."
    try:
        yield _folder(Path(tempfile.gettempdir()), "Ray's logs, and for rltrain eval to unpack a checkpoint", fix, True)
    except FileNotFoundError:
        yield Finding("problem", "No temporary folder can be written.", fix)


def model_cache() -> Iterator[Finding]:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE)
    yield _folder(cache, "downloads", "Set HF_HOME to a folder with room.", False)
    if constants.HF_HUB_OFFLINE and not any(cache.glob("models--*")):
        fix = "Unset it, or give model.path a folder."
        yield Finding("warning", "HF_HUB_OFFLINE is set and no model is cached, so no Hub name will load.", fix)
    for repository in sorted({path.parents[1] for path in cache.glob("*/blobs/*.incomplete")}):
        name = repository.name.partition("--")[2].replace("--", "/")
        fix = f"Run it again while online. If it is not needed, delete {repository / 'blobs' / '*.incomplete'}"
        yield Finding("warning", f"A download of {name} was cut short, or is under way.", fix)


def ray_settings() -> Iterator[Finding]:
    if sys.platform == "win32":
        return
    address = os.environ.get("RAY_ADDRESS", "")
    if address not in ("", "local") and not address.startswith("http"):
        text = f"RAY_ADDRESS is set, so every language run joins {address}, and fails if that is gone."
        yield Finding("warning", text, "Unset it to train on this machine.")
    folder = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    if len(os.fsencode(folder + _RAY_SOCKET)) > (107 if sys.platform == "linux" else 103):
        text = f"{folder} is too long a path for Ray's sockets, so runs with several workers or engines cannot start."
        yield Finding("warning", text, "export RAY_TMPDIR=/tmp")


def _folder(path: Path, use: str, fix: str, needed: bool) -> Finding:
    """`needed` is false where a run can be told to write elsewhere, or can do without."""
    nearest = next(filter(os.path.exists, [path, *path.absolute().parents]))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        return Finding("problem" if needed else "warning", f"{path} cannot be written: {error.strerror}.", fix)
    if (free := shutil.disk_usage(nearest).free) < 5 * _GB:
        return Finding("warning", f"{path} has only {_size(free)} free for {use}.", fix)
    return Finding("ok", f"{path}, {_size(free)} free")


def _size(size: int) -> str:
    return f"{size / _GB:.1f} GB" if size >= _GB else f"{size / 2**20:.0f} MB"
