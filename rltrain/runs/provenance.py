"""The code, models and data that a run reads from outside its folder, each by name and version."""

import hashlib
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.redaction import without_secrets
from rltrain.runs import atomic
from rltrain.user_code.objects import PythonObject

log = logging.getLogger(__name__)

_EDGE_BYTES = 2**20


def of_evaluation_set(name: str) -> str:
    """Its key among the versions."""
    return f"The evaluation set {name}"


class Change(NamedTuple):
    """Something that differs from when the run last started."""

    what: str
    """A setting's key, a file's path, or a name on the Hub."""
    before: Any
    after: Any


@dataclass
class Provenance:
    """What a run reads from outside its folder, with a copy of the code among it."""

    versions: dict[str, str] = field(default_factory=dict)
    """A revision on the Hub, or a hash of what is on disk."""
    code: dict[str, bytes] = field(default_factory=dict)
    """By a file's absolute path, or by the key of a setting that holds a Python object."""

    def add_code(self, files: Mapping[str, bytes]) -> None:
        self.code |= files
        self.versions |= {path: hashlib.sha256(content).hexdigest()[:16] for path, content in files.items()}

    def add_objects(self, objects: Mapping[str, PythonObject]) -> None:
        self.code |= {key: source.encode() for key, named in objects.items() if (source := named.source())}
        self.versions |= {key: named.fingerprint.digest for key, named in objects.items()}

    def add_model(self, name: str) -> None:
        """A model on the Hub must have had its config read."""
        if found := _hash_of_model(Path(name)) if os.path.isdir(name) else cached_revision(name):
            self.versions[name] = found

    def changes(self, recorded: Mapping[str, str]) -> list[Change]:
        """Since the run last started. They are also named in a warning."""
        changes = [
            Change(name, recorded[name], now) for name, now in self.versions.items() if recorded.get(name, now) != now
        ]
        for name, before, after in changes:
            kept = " The run's code folder has both versions." if name in self.code else ""
            log.warning(f"{name} has changed since the run last started, from {before:.8} to {after:.8}.{kept}")
        return changes

    def keep_code(self, folder: Path, step: int, recorded: Mapping[str, str]) -> None:
        """Copies the user's files to `step_N`, for the steps after N, unless the last copy is the same."""
        if all(recorded.get(path) == self.versions[path] for path in self.code):
            return
        root = os.path.commonpath([os.path.dirname(path) for path in self.code if os.path.isabs(path)] or [os.sep])
        target, number = folder / f"step_{step}", 1
        if not recorded:
            atomic.erase(target)
        while target.exists():  # It was edited twice, with no checkpoint between.
            target = folder / f"step_{step}-{(number := number + 1)}"
        with atomic.staged(target) as partial:
            for path, content in self.code.items():
                name = os.path.relpath(path, root) if os.path.isabs(path) else f"{path}.py"
                (copy := partial / name).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(without_secrets(content))


def package_versions() -> dict[str, str]:
    """Of those that decide what training computes, as far as they are installed."""
    versions = {}
    for name in ("rltrain", "torch", "transformers", "peft", "bitsandbytes"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def cached_revision(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "config.json")
    return Path(found).parent.name if isinstance(found, str) else None


def _hash_of_model(folder: Path) -> str:
    """Of the start, middle and end of each file that decides what it computes. Reading all would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja", ".model", ".py") and path.is_file():
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in (0, size // 2, max(size - _EDGE_BYTES, 0)):
                    file.seek(start)
                    digest.update(file.read(_EDGE_BYTES))
    return digest.hexdigest()[:16]
