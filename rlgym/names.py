"""Finds the object that a name refers to: `file.py:name`, `module:name`, or one that carries its object."""

import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlgym import pinning

OBJECT_PREFIX = "python:"
_OBJECT_NAME = re.compile(rf"{OBJECT_PREFIX}\w+#[0-9a-f]+")


class UnknownNameError(LookupError):
    """A name refers to nothing."""


class NamedObject(str):
    """A name that carries its object, for one that no file or module offers. A copy of its text refers to nothing."""

    value: Any
    is_data = False
    """Whether it holds rows, which are sent to no other process."""


def is_object_name(name: object) -> bool:
    """Whether it is a `NamedObject`, or the text of one, as stored settings have it."""
    return isinstance(name, str) and bool(_OBJECT_NAME.fullmatch(name))


def load(reference: str) -> Any:
    if isinstance(reference, NamedObject):
        return reference.value
    if is_object_name(reference):
        raise UnknownNameError(
            f"{reference} was given as a Python object, which stored settings cannot repeat. Call rltrain.train with "
            "it as before, or put it in a file and name that here."
        )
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
    name = f"{pinning.FILE_MODULE_PREFIX}{path.stem}_{hashlib.sha256(bytes(path) + code).hexdigest()[:8]}"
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
