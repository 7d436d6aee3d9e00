"""Copies of an environment that is slow to build. Its large parts, and those that cannot be copied, are shared."""

import hashlib
import io
import pickle
import random
import sqlite3
import sys
import sysconfig
from collections import deque
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LARGE_BYTES = 2**20
_FEW_ITEMS = 64
_WATCHED_BYTES = 2**26
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _TooLargeError(Exception):
    pass


class _Digest:
    """A file that only hashes what is written to it, up to a limit."""

    def __init__(self, limit: int) -> None:
        self.hash, self._room = hashlib.sha1(usedforsecurity=False), limit

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._room -= view.nbytes
        if self._room < 0:
            raise _TooLargeError
        self.hash.update(view)


class _Pickler(pickle.Pickler):
    """Leaves out what `place` gives a number. A closure is copied with its cells, since they may hold the original."""

    def __init__(self, file: Any, place: Callable[[Any], int | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._place = place

    def persistent_id(self, value: Any) -> int | None:
        return self._place(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType, (value.__func__, value.__self__)
        if isinstance(value, CellType):
            return CellType, (), (value.cell_contents,), None, None, _fill_cell
        if _is_closure(value):
            return _with_cells, (_Original(value), value.__closure__)
        return NotImplemented


class _Original:
    def __init__(self, function: FunctionType) -> None:
        self.function = function


def _with_cells(original: _Original, cells: tuple[CellType, ...]) -> FunctionType:
    old = original.function
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__dict__"):
        setattr(new, name, getattr(old, name))
    return new


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    [cell.cell_contents] = contents


class Copier:
    """Makes copies of one environment.

    The user's own objects and short containers are copied part by part. Anything else is copied or shared whole.
    """

    def __init__(self, env: object) -> None:
        self._kept: list[Any] = []
        self._shared: list[Any] = []
        self._places: dict[int, int] = {}
        self._entered: dict[int, Any] = {id(env): env}
        _Pickler(file := io.BytesIO(), self._place).dump(env)
        self._pickled = file.getvalue()
        self._watched = [(part, state) for part in self._shared if (state := _fingerprint(part)) is not None]

    def copy(self, seed: int) -> Any:
        """Its random generators get seeds of their own, or all episodes would draw the same numbers."""
        parts = {place: _reseeded(part, seed + place) for place, part in enumerate(self._kept) if _is_generator(part)}

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(lambda place: parts.get(place, kept[place]))

        kept = self._kept
        return Unpickler(io.BytesIO(self._pickled)).load()

    @property
    def shares_state(self) -> bool:
        """Whether `changed_part` could ever find one."""
        return bool(self._watched)

    def changed_part(self) -> str | None:
        """The type of a shared part that is no longer as it was built."""
        return next((type(part).__name__ for part, state in self._watched if _fingerprint(part) != state), None)

    def _place(self, value: Any) -> int | None:
        if isinstance(value, int | float | None) or id(value) in self._entered:
            return None
        if id(value) not in self._places:
            if not (isinstance(value, str | bytes) or _is_code(value) or _is_generator(value)):
                if self._is_entered(value):
                    self._entered[id(value)] = value
                    return None
                if self._fits(value):
                    return None
                self._shared.append(value)
            self._places[id(value)] = len(self._kept)
            self._kept.append(value)
        return self._places[id(value)]

    def _is_entered(self, value: Any) -> bool:
        if isinstance(value, _CONTAINERS):
            attributes = (getattr(owner, "__dict__", None) for owner in self._entered.values())
            return len(value) <= _FEW_ITEMS or (type(value) is dict and any(known is value for known in attributes))
        if isinstance(value, MethodType | CellType | FunctionType):
            return True
        module = type(value).__module__
        is_library = str(getattr(sys.modules.get(module), "__file__", "")).startswith(_LIBRARIES)
        return not is_library and module.partition(".")[0] not in sys.stdlib_module_names

    def _fits(self, value: Any) -> bool:
        def place(part: Any) -> int | None:
            return 0 if id(part) in self._entered or _is_code(part) else None

        try:
            _Pickler(_Digest(_LARGE_BYTES), place).dump(value)
        except Exception:
            return False
        return True


def state_of(env: object) -> dict[str, object]:
    """For each attribute, what differs once it has been changed. Drawing from a random generator changes nothing."""

    def place(part: Any) -> int | None:
        return 0 if part is env or _is_code(part) or _is_generator(part) else None

    def digest(value: Any) -> object:
        try:
            _Pickler(file := _Digest(_WATCHED_BYTES), place).dump(value)
        except Exception:
            return id(value)
        return file.hash.digest()

    return {name: digest(value) for name, value in vars(env).items()}


def _is_closure(value: Any) -> bool:
    return isinstance(value, FunctionType) and bool(value.__closure__)


def _is_code(value: Any) -> bool:
    is_plain_function = isinstance(value, FunctionType) and not _is_closure(value)
    return is_plain_function or isinstance(value, (type, ModuleType, CodeType, _Original))


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    return type(value) is random.Random or (numpy is not None and type(value) in (numpy.Generator, numpy.RandomState))


def _reseeded(generator: Any, seed: int) -> Any:
    if hasattr(generator, "bit_generator"):
        return type(generator)(type(generator.bit_generator)(seed))
    return type(generator)(seed % 2**32)


def _fingerprint(part: Any) -> object:
    """None for what cannot be looked into, such as a lock, or not in a moment, such as a model."""
    try:
        if isinstance(part, sqlite3.Connection):
            return part.total_changes
        pickle.dump(part, digest := _Digest(_WATCHED_BYTES), pickle.HIGHEST_PROTOCOL)
    except Exception:
        return None
    return digest.hash.digest()
