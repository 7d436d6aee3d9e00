"""Keeps the last step fit to be saved while the next one's updates are applied."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from rltrain.backends.protocol import CHECKPOINT_BYTES, Backend
from rltrain.distributed.hardware import host_memory
from rltrain.errors import RunStoppedError
from rltrain.runs import atomic

log = logging.getLogger(__name__)

_SMALL_BYTES = 2**28


class Rollback:
    """An update that fails changes nothing, so a step of one update needs no copy.

    In a longer step, a model is copied if any update follows its first. The copy goes to host memory if it is small,
    or if the model is on GPUs whose hosts have plenty. Otherwise it goes to `scratch`, on the checkpoints' disk.
    """

    def __init__(self, models: Mapping[str, Backend], scratch: Path, gpus: int) -> None:
        """`gpus` is how many the models are divided over."""
        self._models, self._scratch, self._gpus = models, scratch, gpus
        self._counts = {role: model.trained_parameters() for role, model in models.items()}
        self.trained_parameters = sum(self._counts.values())
        self._updates = Counter[str]()
        self._has_spilled = False
        self.release()

    def disk_bytes(self, updates: Sequence[str]) -> int:
        """What a step of these updates would put on the disk."""
        size = CHECKPOINT_BYTES * sum(self._counts[role] for role in set(updates[:-1]))
        return 0 if size <= _SMALL_BYTES or (self._gpus and self._fits_the_hosts(size)) else size

    def prepare(self, updates: Sequence[str], unsaved: bool) -> dict[str, Callable[[Path], None]]:
        """For each model, what saves it as it is now. `updates` are the roles that the step will update, in order."""
        savers: dict[str, Callable[[Path], None]] = {
            role: partial(_save_unless_updated, model, self._updates[role]) for role, model in self._models.items()
        }
        self._updates.update(updates)
        if unsaved:
            copy = self._spill if self.disk_bytes(updates) else lambda role: self._models[role].snapshot()
            savers |= {role: copy(role) for role in dict.fromkeys(updates[:-1])}
        return savers

    def release(self) -> None:
        atomic.erase(self._scratch)

    def _spill(self, role: str) -> Callable[[Path], None]:
        if not self._has_spilled:
            self._has_spilled = True
            log.info(f"Before each step's several updates, the weights and moments are copied to {self._scratch}.")
        try:
            with atomic.naming(self._scratch):
                self._models[role].save(self._scratch / role)
        except BaseException:
            self.release()  # The last save may need the room.
            raise

        def move(folder: Path) -> None:
            (self._scratch / role).rename(folder)

        return move

    def _fits_the_hosts(self, size: int) -> bool:
        """This node stands for the others."""
        here = min(1.0, (torch.cuda.device_count() or self._gpus) / self._gpus)
        return size * here <= host_memory().free / 2


def _save_unless_updated(model: Backend, updates: int, folder: Path) -> None:
    if model.halt() != updates:
        raise RunStoppedError("The next step had already begun to change the weights.")
    model.save(folder)
