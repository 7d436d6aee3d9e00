"""A DPO run's `reference_logprobs.npz`: what the reference gave each pair, which a resumed run reads again."""

import logging
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from rltrain.runs import atomic

log = logging.getLogger(__name__)

_MODEL = "model"


class ReferenceLogprobs:
    """For each set of pairs, by its fingerprint, an array of [pairs, 2]. It is NaN where a pair is yet to be scored."""

    def __init__(self, path: Path, model: str) -> None:
        """`model` is a hash of the model that would score pairs now."""
        self._path, self._model = path, model
        self._sets = _read(path)
        self.is_of_another_model = str(self._sets.pop(_MODEL, model)) != model

    def of(self, fingerprint: str, pairs: int) -> NDArray[np.float64]:
        """The array itself, to be filled in."""
        if fingerprint not in self._sets:
            self._sets[fingerprint] = np.full((pairs, 2), np.nan)
        return self._sets[fingerprint]

    def clear(self) -> None:
        self._sets, self.is_of_another_model = {}, False

    def save(self) -> None:
        with atomic.staged(self._path) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **self._sets, **{_MODEL: self._model})


def _read(path: Path) -> dict[str, NDArray[np.float64]]:
    try:
        with path.open("rb") as file:
            return dict(np.load(file))
    except FileNotFoundError:
        return {}
    except (BadZipFile, ValueError, EOFError):
        log.warning(f"{path} is damaged, so the reference's log-probs are computed again.")
        return {}
