"""Keeps two runs out of one folder, without letting a dead host keep out the run that replaces it.

On one host, the system's file lock decides. Across hosts it cannot: a network file system may keep a dead host's lock
for ever, or never share locks at all. So the holder also names itself in a file, and touches that file as it goes.
"""

import logging
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import filelock

from rltrain.errors import InputError, RunStoppedError
from rltrain.runs import atomic

log = logging.getLogger(__name__)

BEAT_S, EXPIRY_S = 10.0, 90.0
_WAIT = "Wait for it to end, or choose another folder."


class RunLock:
    """The lock on a run's folder, with the heartbeat that other hosts watch."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / ".owner"
        self._lock = filelock.FileLock(folder / ".lock", timeout=0)
        self._name = f"{socket.gethostname()} {uuid.uuid4().hex}"
        self._released = threading.Event()

    def acquire(self) -> None:
        host = self._owner().rpartition(" ")[0]
        if host and host != socket.gethostname():
            self._outwait(host)
            Path(self._lock.lock_file).unlink(missing_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"run.dir: another process is training in {self._folder}. {_WAIT}") from None
        try:
            atomic.write_text(self._file, self._name)
        except OSError:
            self._lock.release()
            raise
        threading.Thread(target=self._beat, daemon=True, name="run-lock").start()

    def confirm(self) -> None:
        """Before a write: a host that was frozen or cut off may come back to find that it has been replaced."""
        if (owner := self._owner()) not in ("", self._name):
            raise RunStoppedError(f"A run on {owner.rpartition(' ')[0]} has taken over {self._folder}.")

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            if self._owner() == self._name:
                self._file.unlink()
        self._lock.release()

    def _owner(self) -> str:
        try:
            return self._file.read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""

    def _beat(self) -> None:
        while not self._released.wait(BEAT_S):
            with suppress(OSError):
                if self._owner() == self._name:
                    self._file.touch()

    def _outwait(self, host: str) -> None:
        """Returns once that host has let go, or has been silent for `EXPIRY_S`."""
        with suppress(FileNotFoundError):
            last = self._last_beat()
            # By the file system's own clock, since hosts' clocks differ.
            (now := self._folder / f".now-{uuid.uuid4().hex}").touch()
            silent_s = max(0.0, now.stat().st_mtime - last)
            now.unlink()
            if silent_s < EXPIRY_S:
                log.info(f"{host} holds {self._folder}. Waiting up to {EXPIRY_S - silent_s:.0f} s for a sign of life.")
            deadline = time.monotonic() + EXPIRY_S - silent_s
            while time.monotonic() < deadline:
                time.sleep(BEAT_S / 10)
                if self._last_beat() != last:
                    raise InputError(f"run.dir: a process on {host} is training in {self._folder}. {_WAIT}")
            log.warning(f"{host} held {self._folder} but has stopped, so this run takes over.")

    def _last_beat(self) -> float:
        self._file.read_bytes()  # NFS refreshes a file's attributes when it is opened.
        return self._file.stat().st_mtime
