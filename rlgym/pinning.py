"""Holds a process to one version of the user's source files, whatever becomes of them on disk."""

import ast
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

FILE_MODULE_PREFIX = "_user_"
"""Of the name of a module that was loaded as `file.py:name`."""
_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent, Path(__file__).parents[1] / "rltrain")

sources: dict[str, bytes] = {}
"""By resolved path. Where two runs of this process hold the same file, the later one's version."""
_held: dict[object, dict[str, bytes]] = {}
"""The files of each run that is alive in this process."""
_lock = threading.Lock()
_imported: dict[str, tuple[str, bytes]] = {}
"""The modules that were imported from those, each with its path and its source."""


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        path = str(Path(self.path).resolve())
        _imported[fullname] = path, sources[path] if path in sources else self.get_data(path)
        return compile(_imported[fullname][1], self.path, "exec", dont_inherit=True)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        last = name.rpartition(".")[2]
        if not any(last in (Path(file).stem, Path(file).parent.name) for file in sources):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and str(Path(spec.origin).resolve()) in sources):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


_FINDER = _Finder()


def hold(files: Mapping[str, bytes]) -> None:
    """For a worker, which is handed its run's `sources`. It replaces those of the call before."""
    _update(None, files)


@contextmanager
def holding(files: Mapping[str, bytes]) -> Iterator[None]:
    """For one run. Its start and its end leave other runs' files held."""
    _update(run := object(), files)
    try:
        yield
    finally:
        _update(run, {})


def _update(holder: object, files: Mapping[str, bytes]) -> None:
    global sources
    with _lock:
        _held.pop(holder, None)
        _held.update({holder: dict(files)} if files else {})
        sources = {path: source for held in _held.values() for path, source in held.items()}
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)
        if any(files.get(path, source) != source for path, source in _imported.values()):
            # One that an earlier run imported has been edited, and any of the others may hold a part of it.
            for name in [*_imported, *(name for name in list(sys.modules) if name.startswith(FILE_MODULE_PREFIX))]:
                sys.modules.pop(name, None)
            _imported.clear()


def is_library(path: Path) -> bool:
    """Whether it belongs to Python, to an installed package or to this project, and so not to the user."""
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _LIBRARIES))


def read_sources(references: Iterable[str]) -> dict[str, bytes]:
    """The files behind each `file.py:name` or `module:name`, and those that they import, but no installed library's."""
    found: dict[str, bytes] = {}
    waiting: list[tuple[Path, list[str]]] = []
    for source in (reference.rpartition(":")[0] for reference in references):
        if source.endswith(".py"):
            waiting.append((Path(source), [*sys.path, str(Path(source).resolve().parent)]))
        elif source:
            waiting += [(file, sys.path) for file in _files_of(source, sys.path)]
    while waiting:
        file, search = waiting.pop()
        if (path := str(file.resolve())) not in found and file.is_file():
            found[path] = file.read_bytes()
            for level, module in _imports(found[path]):
                folders = [str(parent) for parent in file.resolve().parents[level - 1 : level]] if level else search
                waiting += [(other, search) for other in _files_of(module, folders)]
    return found


def _imports(source: bytes) -> Iterator[tuple[int, str]]:
    """Each module that it may import, with the number of dots before its name."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Loading it will say so.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def _files_of(module: str, search: Sequence[str]) -> Iterator[Path]:
    """Of the module and the packages above it, without importing any."""
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, search)):
            return
        search = list(spec.submodule_search_locations or ())
        if any(is_library(Path(place)) for place in ([spec.origin] if spec.origin else search)):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin)
