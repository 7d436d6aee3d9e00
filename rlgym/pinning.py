"""Holds a process to one version of the user's source files, whatever becomes of them on disk."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

sources: dict[str, bytes] = {}
"""By resolved path."""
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


def hold(files: Mapping[str, bytes]) -> bool:
    """Returns whether it dropped modules that an earlier run of this process imported, since one has been edited."""
    sources.clear()
    sources.update(files)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)
    if not any(files.get(path, source) != source for path, source in _imported.values()):
        return False
    for name in _imported:
        sys.modules.pop(name, None)
    _imported.clear()
    return True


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
    libraries = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent, Path(__file__).parents[1] / "rltrain"]
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, search)):
            return
        search = list(spec.submodule_search_locations or ())
        for place in map(Path, [spec.origin] if spec.origin else search):
            if {"site-packages", "dist-packages"} & set(place.parts) or any(map(place.is_relative_to, libraries)):
                return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin)
