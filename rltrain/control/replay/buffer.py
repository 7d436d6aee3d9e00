"""The uniform buffer."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlgym.trees import Tree, map_leaves, named_leaves
from rltrain.control.replay import episodes, saves
from rltrain.control.replay.arrays import fastest
from rltrain.control.replay.errors import ReplayError, check_count
from rltrain.control.replay.layout import Description, Layout, count_rows, describe
from rltrain.control.replay.ring import Ring
from rltrain.control.replay.storage import Storage

Folder = str | PathLike[str]
Device = str | torch.device

_EMPTY = "The replay buffer is empty. Extend it before sampling."


class ReplayBuffer:
    """Holds the newest `capacity` rows, and draws them with equal chances.

    Samples are on `device`, by default that of the first batch. The rows are there too or, given a `folder`, in
    memory-mapped files.
    """

    _KIND = "ReplayBuffer"

    def __init__(
        self, capacity: int, *, num_envs: int = 1, device: Device | None = None, folder: Folder | None = None
    ) -> None:
        check_count("capacity", capacity)
        check_count("num_envs", num_envs)
        self._capacity, self._num_envs = int(capacity), int(num_envs)
        self._device = None if device is None else torch.device(device)
        self._folder = None if folder is None else Path(folder).absolute()
        self._is_allocated = False

    @property
    def capacity(self) -> int:
        return self._capacity

    def __len__(self) -> int:
        return len(self._ring) if self._is_allocated else 0

    def extend(self, batch: Tree, *, valid: Tensor | None = None) -> None:
        """Copies in the rows along each tensor's first axis, but none where `valid` is false.

        Row i is from environment i % num_envs, and each environment's rows are in order of time.
        """
        compiling, start = is_dynamo_compiling(), None
        if compiling or not self._is_allocated:
            description = describe(batch)
            self._check_rows(count_rows(batch), valid)
            _allocate_once(self, description, next(named_leaves(batch))[1].device)
        elif valid is None or _is_all_true(valid):
            start = self._ring.run_start()
        storage, ring = self._storage, self._ring
        if start is not None and (rows := storage.copier.copy(batch, start, valid)):
            self._added(ring.take_run(start, rows))
            return

        leaves = storage.as_kept(storage.layout.flatten(batch))
        rows = leaves[0].shape[0]
        self._check_rows(rows, valid)
        if rows == 0:
            return
        if start is not None and rows <= self._capacity:
            storage.copier.expect(rows)
            room = self._capacity - start
            for run in [leaves] if rows <= room else zip(*[leaf.tensor_split([room]) for leaf in leaves], strict=True):
                slots = ring.take_run(start, len(run[0]))
                storage.write(slots, run)
                self._added(slots)
                start = 0
            return
        valid = torch.ones(rows, dtype=torch.bool, device=storage.home) if valid is None else valid.to(storage.home)
        scattered = ring.take(fastest(valid))
        storage.write(torch.as_tensor(scattered), leaves)
        self._added(scattered)

    def _check_rows(self, rows: int, valid: Tensor | None) -> None:
        if rows % self._num_envs:
            raise ReplayError(f"The batch has {rows} rows, which is not a multiple of num_envs={self._num_envs}.")
        if valid is not None and not (
            isinstance(valid, Tensor) and valid.dtype == torch.bool and valid.shape == (rows,)
        ):
            raise ReplayError(f"valid must be a bool tensor of shape [{rows}], with a flag for each row.")

    def _allocate(self, layout: Layout, device: torch.device) -> None:
        self._storage = Storage(layout, self._capacity + 1, device, self._folder)
        self._ring = Ring(self._capacity, self._num_envs, self._storage.home)

    def _added(self, slots: Any) -> None:
        """These slots, a slice or what `fastest` gives, have new rows."""

    def sample(self, n: int, *, n_step: int = 1, gamma: float | None = None, length: int | None = None) -> Tree:
        """`n` rows, drawn with replacement by PyTorch's generator.

        With `gamma`, each is a transition over up to `n_step` steps, and has a `discount`. With `length`, each is a
        slice of an episode, and has a `mask`.
        """
        self._check_sample(n, n_step, gamma, length)
        home = self._storage.home
        if is_dynamo_compiling():
            slots = torch.randint(2**62, (n,), device=home) % self._ring.written.clamp(1, self._capacity)
        else:
            slots = torch.randint(len(self._ring), (n,), device=home)
        return self._read(fastest(slots), n_step, gamma, length)

    def _check_sample(self, n: int, n_step: int, gamma: float | None, length: int | None) -> None:
        check_count("n", n)
        if gamma is not None or n_step != 1:
            check_count("n_step", n_step)
            if gamma is None or not 0 <= gamma <= 1:
                raise ReplayError(f"n_step needs a gamma from 0 to 1, but gamma is {gamma}.")
        if length is not None:
            check_count("length", length)
            if gamma is not None:
                raise ReplayError("Give length for slices or gamma for n-step returns, but not both.")
        if not self._is_allocated:
            raise ReplayError(_EMPTY)
        if is_dynamo_compiling():
            torch._assert_async(self._ring.written[0] > 0, _EMPTY)
        elif not len(self._ring):
            raise ReplayError(_EMPTY)

    def _read(self, slots: Any, n_step: int, gamma: float | None, length: int | None) -> Tree:
        if gamma is not None:
            return episodes.n_step_rows(self._storage, self._ring, torch.as_tensor(slots), n_step, gamma)
        if length is not None:
            return episodes.slices(self._storage, self._ring, torch.as_tensor(slots), length)
        return self._storage.read(slots, self._storage.layout.numbers)

    def rewinder(self, rows: int) -> Callable[[], None]:
        """A function that takes back the next `rows` rows or fewer. Rows after that start new episodes."""
        if not self._is_allocated:
            return lambda: setattr(self, "_is_allocated", False)
        written, columns = int(self._ring.written), self._columns(len(self))
        facts = {"written": written} | self._state()
        serials = torch.arange(written, written + min(rows, self._capacity), device=self._storage.home)
        slots = serials[serials >= self._capacity] % self._capacity
        slots = slots[slots < len(self)]
        # Any row's priority may change, but otherwise only the rows that are overwritten do.
        places = {name: slice(None) if name == "priorities" else slots for name in columns}
        kept = {name: column[places[name]].clone() for name, column in columns.items()}

        def rewind() -> None:
            for name, column in columns.items():
                column[places[name]] = kept[name]
            self._restored(facts)
            columns["gaps"].copy_(self._ring.closed_gaps())

        return rewind

    def save(self, folder: Folder) -> None:
        """Writes a copy that is complete or absent. It replaces an earlier save there, and nothing else."""
        facts = {"settings": self._settings(), "layout": None, "written": 0}
        columns = {}
        if self._is_allocated:
            facts |= {"layout": self._storage.layout.description, "written": int(self._ring.written)}
            columns = self._columns(len(self)) | {"gaps": self._ring.closed_gaps()}
        saves.write(Path(folder), facts | self._state(), columns)

    @classmethod
    def load(cls, path: Folder, /, *, device: Device | None = None, folder: Folder | None = None) -> Self:
        """A new buffer with the settings and rows that are saved at `path`. `device` is the CPU by default."""
        save = saves.Save(Path(path))
        cls._check_kind(save)
        buffer = cls(**save.facts["settings"], device=device, folder=folder)
        buffer.restore(path)
        return buffer

    def restore(self, folder: Folder) -> None:
        """Replaces the rows with saved ones. Rows that are added afterwards start new episodes."""
        save = saves.Save(Path(folder))
        self._check_kind(save)
        for name, ours in self._settings().items():
            if name in ("capacity", "alpha") and (theirs := save.facts["settings"][name]) != ours:
                raise ReplayError(f"{folder} was saved with {name} {theirs}, but this buffer has {ours}.")
        if save.facts["layout"] is None:
            self._is_allocated = False
            return
        save.check()
        _allocate_once(self, save.facts["layout"], torch.device("cpu"))
        layout, saved = self._storage.layout, Layout(save.facts["layout"])
        if difference := layout.difference(saved):
            raise ReplayError(f"The rows in {folder} do not fit the buffer: {difference}.")
        columns = self._columns(min(save.facts["written"], self._capacity))
        moved = {}  # A dict's keys may be in another order there.
        map_leaves(lambda i, j: moved.update({f"field_{i}": columns[f"field_{j}"]}), saved.numbers, layout.numbers)
        save.read(columns | moved)
        self._restored(save.facts)

    @classmethod
    def _check_kind(cls, save: saves.Save) -> None:
        kind = "PrioritizedReplayBuffer" if "alpha" in save.facts["settings"] else "ReplayBuffer"
        if kind != cls._KIND:
            raise ReplayError(f"{save.folder} holds a {kind}, which a {cls._KIND} cannot take.")

    def _settings(self) -> dict[str, Any]:
        return {"capacity": self._capacity, "num_envs": self._num_envs}

    def _state(self) -> dict[str, Any]:
        return {}

    def _columns(self, rows: int) -> dict[str, Tensor]:
        columns = {f"field_{i}": column for i, column in enumerate(self._storage.columns)} | {"gaps": self._ring.gaps}
        return {name: column[:rows] for name, column in columns.items()}

    def _restored(self, facts: dict[str, Any]) -> None:
        self._ring.resume(facts["written"])


def _is_all_true(valid: Tensor) -> bool:
    """Where that can be told without waiting for a device."""
    return isinstance(valid, Tensor) and valid.is_cpu and valid.dim() == 1 and all(valid.tolist())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allocate_once(buffer: ReplayBuffer, description: Description, device: torch.device) -> None:
    """The compiler runs this while it traces, so even the first batch's graph sees the buffer as later ones do."""
    if not buffer._is_allocated:
        with torch.inference_mode(False):  # Or the rows could only ever be written in that mode.
            buffer._allocate(Layout(description), buffer._device or device)
        buffer._is_allocated = True
