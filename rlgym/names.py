"""Finds the object that `file.py:name` or `module:name` refers to."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rlgym import pinning

FILE_MODULE_PREFIX = "_user_"


class UnknownNameError(LookupError):
    """A name refers to nothing."""


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise UnknownNameError(f'"{reference}" should be file.py:name or module:name.')
    module = _load_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise UnknownNameError(f'{source} has no "{name}". It defines: {", ".join(defined) or "nothing"}.')
    return getattr(module, name)


def _load_file(path: Path) -> ModuleType:
    if (code := pinning.sources.get(str(path.resolve()))) is None:
        if not path.is_file():
            raise UnknownNameError(f"{path} does not exist.")
        code = path.read_bytes()
    path = path.resolve()
    # Named for its path and content, so it shadows no real module and an edited file is read again.
    name = f"{FILE_MODULE_PREFIX}{path.stem}_{hashlib.sha256(bytes(path) + code).hexdigest()[:8]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # The file may import its neighbours.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(code, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def pinned() -> dict[str, bytes]:
    """The user's source files, by path, that this process loads from memory. A worker is handed them for `pin`."""
    return dict(pinning.sources)


def pin(sources: Mapping[str, bytes]) -> None:
    """From now on, these files load as they are given here, whatever becomes of them on disk."""
    if pinning.hold(sources):
        for name in [name for name in sys.modules if name.startswith(FILE_MODULE_PREFIX)]:
            del sys.modules[name]
