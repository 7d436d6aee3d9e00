"""A run's `checkpoints` folder. What is inside a checkpoint is the backends' matter; its manifest is ours."""

import json
import logging
import re
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rltrain.errors import InputError, check_version, describe_file_error
from rltrain.runs import atomic

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedError(Exception):
    """A checkpoint is incomplete or has changed. The message says how."""


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's `manifest.json`."""

    step: int
    data: str | None = None
    """The fingerprint of the training prompts."""
    scores: dict[str, float] = field(default_factory=dict)
    """The step's rewards, by metric, for choosing the best checkpoint."""
    health: dict[str, float] = field(default_factory=dict)
    """What the loop and its checks remember from earlier steps."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """Each file's size and CRC-32."""
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, with its manifest."""

    path: Path
    manifest: Manifest


def read_manifest(path: Path) -> Manifest:
    try:
        values = json.loads((path / MANIFEST).read_bytes())
        check_version(path, values["format_version"], FORMAT_VERSION)
        if values.pop("crc32") != manifest_crc(values):
            raise DamagedError(f"its {MANIFEST} has changed")
        return Manifest(**values)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise DamagedError(f"its {MANIFEST} is missing or unreadable") from None
    except OSError as error:
        raise InputError(describe_file_error(error, "read", path)) from None


def open_checkpoint(path: Path) -> Checkpoint:
    """One that the system will not read may well be whole, so that is an `InputError` and not a `DamagedError`."""
    manifest = read_manifest(path)
    for name, expected in manifest.files.items():
        try:
            if size_and_crc(path / name) != expected:
                raise DamagedError(f"{name} is cut short or has changed")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedError(f"{name} is missing") from None
        except OSError as error:
            raise InputError(describe_file_error(error, "read", path / name)) from None
    return Checkpoint(path, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """It records the files that are in `folder` now."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    values = {**asdict(manifest), "files": {path.relative_to(folder).as_posix(): size_and_crc(path) for path in files}}
    (folder / MANIFEST).write_text(json.dumps({**values, "crc32": manifest_crc(values)}, indent=1))


def manifest_crc(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


def size_and_crc(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
        return [file.tell(), crc]


class Checkpoints:
    """The checkpoints of one run, by step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_for(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_([1-9]\d*)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def damaged_after(self, step: int) -> list[Path]:
        """The folders that `latest` has made, each around one damaged checkpoint."""
        paths = self.folder.glob("damaged/*/step_*")
        return [path.parent for path in paths if path.name[5:].isdigit() and int(path.name[5:]) > step]

    def save(self, manifest: Manifest, write: Callable[[Path], None]) -> None:
        with atomic.staged(self.path_for(manifest.step)) as partial:
            partial.mkdir()
            write(partial)
            write_manifest(partial, manifest)

    def latest(self) -> Checkpoint | None:
        """The last complete checkpoint. Damaged ones after it are moved to `damaged/`, so that none is overwritten."""
        for leftover in self.folder.glob(f".step_*{atomic.PARTIAL}"):
            log.warning(f"Saving {leftover.stem[1:]} was cut short, so that checkpoint is not used.")
            atomic.erase(leftover)
        for leftover in self.folder.glob(f".step_*{atomic.TRASH}"):
            atomic.erase(leftover)
        for path in map(self.path_for, reversed(self.steps())):
            try:
                return open_checkpoint(path)
            except DamagedError as error:
                (self.folder / "damaged").mkdir(exist_ok=True)
                aside = path.rename(Path(tempfile.mkdtemp(dir=self.folder / "damaged")) / path.name)
                log.warning(f"Checkpoint {path.name} is incomplete: {error}. It is skipped, and now at {aside}.")
        return None
