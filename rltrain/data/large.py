"""Training data with too many rows to check at the start. A sample is, and the rest as their steps come."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

from rltrain.data.order import LARGE, derive_seed
from rltrain.data.prompts import Prompt, TokenizedPrompt, fingerprint
from rltrain.data.source import DataRow, RowSource
from rltrain.errors import InputError, RunStoppedError

log = logging.getLogger(__name__)

_SAMPLE, _SAMPLE_PER_SOURCE = 2000, 100
DRAWS = 1000
FEWEST_USABLE = 0.02
"""The share of rows at which those draws are still sure to find one."""


def is_large(sources: Sequence[RowSource]) -> bool:
    return sum(map(len, sources)) > LARGE


def rows_to_check(sources: Sequence[RowSource]) -> list[list[DataRow]]:
    """Of each source."""
    return [[rows[index] for index in own] for rows, own in zip(sources, indices_to_check(sources), strict=True)]


def indices_to_check(sources: Sequence[RowSource]) -> list[list[int]]:
    """In each source. The same for every seed, so that a resumed run is refused nothing new."""
    if not is_large(sources):
        return [list(range(len(rows))) for rows in sources]
    total, chosen = sum(map(len, sources)), []
    for rows in sources:
        stride = max(1, len(rows) // max(_SAMPLE_PER_SOURCE, _SAMPLE * len(rows) // total))
        # Not evenly spaced, which would see only one kind of rows that take turns.
        spread = (min(start + derive_seed(start) % stride, len(rows) - 1) for start in range(0, len(rows), stride))
        chosen.append(sorted({0, len(rows) - 1, *spread, *rows.first_of_kind.values()}))
    return chosen


def with_stand_ins(index: int, size: int) -> Iterator[int]:
    """A row, and then those to try in its place. They depend on `index` alone."""
    return (derive_seed("stand-in", index, draw) % size if draw else index for draw in range(DRAWS))


@dataclass(frozen=True)
class LargeData:
    """The sources of training data that is too large to render at the start, numbered as one."""

    sources: Sequence[RowSource]
    renderers: Sequence[Callable[[DataRow], Prompt]]
    """One for each source."""

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def render(self, index: int) -> Prompt:
        """Raises InputError."""
        for rows, renderer in zip(self.sources, self.renderers, strict=True):
            if index < len(rows):
                return renderer(rows[index])
            index -= len(rows)
        raise IndexError(index)


class LazyPrompts(Sequence[TokenizedPrompt]):
    """The prompts of large data, each made when it is asked for.

    Where row i cannot be trained, item i is the prompt of another row, which depends on i alone. So batches stay full,
    and a resumed run gets the same ones. `admit` raises InputError for a row to warn of, and gives None for one that
    the user's own limit leaves out.
    """

    def __init__(
        self,
        data: LargeData,
        checked: Sequence[TokenizedPrompt],
        admit: Callable[[int, Prompt], TokenizedPrompt | None],
    ) -> None:
        self._data, self._checked, self._admit = data, checked, admit
        self._lock = threading.Lock()  # An environment's `prompt` and `check` never run twice at once.

    def __len__(self) -> int:
        return len(self._data)

    @overload
    def __getitem__(self, index: int) -> TokenizedPrompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenizedPrompt]: ...
    def __getitem__(self, index: int | slice) -> TokenizedPrompt | list[TokenizedPrompt]:
        chosen = range(len(self))[index]
        return self._usable(chosen) if isinstance(chosen, int) else list(map(self._usable, chosen))

    def _usable(self, index: int) -> TokenizedPrompt:
        cause = "It is over data.max_prompt_tokens."
        for draw, row in enumerate(with_stand_ins(index, len(self))):
            try:
                with self._lock:
                    if prompt := self._admit(row, self._data.render(row)):
                        return prompt
            except InputError as error:
                cause = str(error)
                if not draw:
                    log.warning(f"{cause.rstrip('.')}. Another row is trained in its place.")
        raise RunStoppedError(f"None of {DRAWS} rows drawn from data.train can be trained. One of them: {cause}")

    def fingerprint(self) -> str:
        """Changes when a file does, or the way that rows become tokens."""
        digests = [rows.digest() for rows in self._data.sources]
        return hashlib.sha256(b"".join([*digests, fingerprint(self._checked).encode()])).hexdigest()[:16]
