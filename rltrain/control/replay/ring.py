"""Which slot each row takes, and which row follows it in its environment.

Only real rows take a slot, so environments drift out of step. Each slot therefore holds a gap: how many rows later its
environment's next row came, or 0 for none. A row's successor is newer than the row, so it is never overwritten first.

All state is in tensors, which lets compiled code run unchanged as the ring fills and wraps. Its shapes must not depend
on the data either, so rows that are not kept go to a spare slot after the last.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.control.replay.arrays import Viewing, library, view, zeros

_NEVER = 2**62


class Ring(Viewing):
    """The slots of a ring buffer that several environments write to."""

    def __init__(self, capacity: int, num_envs: int, device: torch.device) -> None:
        self.capacity, self.num_envs = capacity, num_envs
        self.gaps = zeros((capacity + 1,), torch.int64, device)
        self.written = torch.zeros(1, dtype=torch.int64, device=device)
        """Rows so far, the overwritten ones included."""
        self._ages = torch.full((num_envs,), capacity + 1, device=device)
        """How many rows ago each environment's last one came. Above the capacity, it has none to continue."""
        self._in_step = torch.zeros(1, dtype=torch.bool, device=device)
        """The newest rows are one from each environment, and their gaps already expect another such round."""
        self._views = self._view()

    def _state(self) -> tuple[Any, ...]:
        return self.gaps, self.written, self._ages, self._in_step

    def _view(self) -> tuple[Any, ...]:
        """`_state`, and then the count and the flag again, in the form in which one number is quickest to reach."""
        single = [tensor.numpy().data if tensor.is_cpu else tensor for tensor in (self.written, self._in_step)]
        return *map(view, self._state()), *single

    def __len__(self) -> int:
        return min(int(self._views[4][0]), self.capacity)

    def size(self) -> Tensor | int:
        """Its length, which compiled code must not read as a number."""
        return self.written.clamp(max=self.capacity) if torch.compiler.is_dynamo_compiling() else len(self)

    def run_start(self) -> int | None:
        """The next slot, if rows that are all real can simply fill the slots from there on: the quick, common case."""
        _, _, _, _, written, in_step = self._views
        return int(written[0]) % self.capacity if in_step[0] else None

    def take_run(self, start: int, rows: int) -> slice:
        gaps, _, _, _, written, _ = self._views
        run = slice(start, start + rows)
        gaps[run] = self.num_envs
        written[0] += rows
        return run

    def take(self, valid: Any) -> Any:
        """A slot for each row, where `valid` says which are real. Both are as `fastest` gives them."""
        xp, capacity, envs = library(valid), self.capacity, self.num_envs
        gaps, written, ages, in_step = self._state() if xp is torch else self._views[:4]
        serials = written + valid.cumsum(0) - 1
        total = serials[-1:] + 1

        # [steps + 1, envs], from each environment's last row before this batch.
        serials = xp.concatenate([written - ages, serials]).reshape(-1, envs)
        kept = xp.concatenate([ages <= capacity, valid]).reshape(-1, envs) & (serials >= total - capacity)
        slots = xp.where(kept, serials % capacity, capacity).flatten()

        backwards = xp.flip(xp.where(kept, serials, _NEVER), (0,))
        upcoming = xp.flip(backwards.cummin(0).values if xp is torch else np.minimum.accumulate(backwards), (0,))
        following = xp.concatenate([upcoming[1:], xp.full_like(upcoming[:1], _NEVER)])
        whole = valid[-envs:].all()
        gaps[slots] = xp.where(following < _NEVER, following - serials, whole * envs).flatten()
        ages[:] = total - xp.amax(xp.where(kept, serials, total - capacity - 1), 0)
        in_step[:], written[:] = whole, total
        return slots[envs:]

    def follow(self, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The slots of `length` successive rows from each start, and which of those rows exist: both [n, length]."""
        offsets = [torch.zeros_like(starts)]
        for _ in range(length - 1):
            offsets.append(offsets[-1] + self.gaps[(starts + offsets[-1]) % self.capacity])
        ahead = torch.stack(offsets, 1)
        exists = (ahead > torch.cat([ahead[:, :1] - 1, ahead[:, :-1]], 1)) & (ahead <= self._newer(starts)[:, None])
        return (starts[:, None] + ahead) % self.capacity, exists

    def _newer(self, slots: Tensor) -> Tensor:
        return (self.written - 1 - slots) % self.capacity

    def closed_gaps(self) -> Tensor:
        """Of the filled slots, with 0 where the next row has yet to come."""
        gaps = self.gaps[: len(self)]
        return gaps * (gaps <= self._newer(torch.arange(len(gaps), device=gaps.device)))

    def resume(self, written: int) -> None:
        """Goes on from `closed_gaps` that were put into `gaps`. No new row continues an old one."""
        self.written.fill_(written)
        self._ages.fill_(self.capacity + 1)
        self._in_step.fill_(False)
