"""The run's side of a reward's worker process."""

import itertools
import pickle
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from rltrain.errors import InputError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.worker import OVERLAP, Outcome, Traits, failed
from rltrain.rpc import processes
from rltrain.types import Failure

_STATUS_S = 2.0
"""How long a supervisor has to pass its worker's exit status on."""


class _NoReplyError(Exception):
    def __init__(self, failure: Failure, detail: str) -> None:
        super().__init__(detail)
        self.failure = failure


class Worker:
    """Takes one call at a time. It is killed when a call overruns, and starts again for the next."""

    def __init__(self, source: bytes, start_timeout_s: float, closed: threading.Event) -> None:
        self._source, self._start_timeout_s, self._closed = source, start_timeout_s, closed
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> Traits:
        self.process = processes.start("rltrain.rewards.worker")
        try:
            reply = self._exchange(self._source, self._start_timeout_s)
        except _NoReplyError as error:
            reply = f"The reward did not load: {error}."
        if not isinstance(reply, Traits):
            self.reap()
            raise InputError(reply)
        return reply

    def call(self, calls: Sequence[RewardCall], timeout_s: float) -> list[Outcome]:
        try:
            if self.process is None:
                self.start()
            outcomes: list[Outcome] = self._exchange(pickle.dumps((calls, timeout_s)), timeout_s)
        except _NoReplyError as error:
            return failed(calls, error.failure, str(error), excused=error.failure is not Failure.TIMEOUT)
        except InputError as error:
            return failed(calls, Failure.ERROR, str(error), excused=True)
        return outcomes

    def _exchange(self, message: bytes, timeout_s: float) -> Any:
        process, expired = self.process, threading.Event()
        assert process and process.stdin and process.stdout

        def expire() -> None:
            expired.set()
            self.kill()

        timer = threading.Timer(0 if self._closed.is_set() else timeout_s, expire)
        timer.start()
        reply, replied = None, False
        try:
            process.stdin.write(message)
            process.stdin.flush()
            reply, replied = pickle.load(process.stdout), True
        except (OSError, EOFError, pickle.UnpicklingError):
            pass
        finally:
            timer.cancel()
            timer.join()
        if replied and not expired.is_set():
            return reply
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STATUS_S)
        self.reap()
        if expired.is_set():
            raise _NoReplyError(Failure.TIMEOUT, f"it was killed after {timeout_s:g} s")
        raise _NoReplyError(Failure.ERROR, f"its process ended with status {process.returncode}")

    def kill(self) -> None:
        """With whatever the reward has started."""
        if (process := self.process) is not None:
            processes.kill(process)

    def reap(self) -> None:
        self.kill()
        process, self.process = self.process, None
        if process is not None:
            with suppress(OSError), process:
                pass


class SharedWorker:
    """A started worker in which the calls of an async reward overlap. The process keeps their deadlines.

    After a call overruns, it takes no more, and is killed once the rest have ended, with what the call left behind.
    """

    def __init__(self, worker: Worker, timeout_s: float) -> None:
        assert worker.process and worker.process.stdin and worker.process.stdout
        self.worker, self._requests, self._replies = worker, worker.process.stdin, worker.process.stdout
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[list[Outcome] | None]] = {}
        self._retired = False
        self._write(pickle.dumps((OVERLAP, timeout_s)))
        self.reader = threading.Thread(target=self._read, name="reward-replies", daemon=True)
        self.reader.start()

    def send(self, calls: Sequence[RewardCall]) -> Future[list[Outcome] | None] | None:
        """None if it takes no more. The result is None if the calls were lost, perhaps through another's fault."""
        message = pickle.dumps((number := next(self._numbers), calls))
        future: Future[list[Outcome] | None] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._retired:
                return None
            self._waiting[number] = future
        self._write(message)
        return future

    def _write(self, message: bytes) -> None:
        with suppress(OSError, ValueError):  # The process has ended, which the reader sees too.
            self._requests.write(message)
            self._requests.flush()

    def _read(self) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            while self._waiting or not self._retired:
                number, outcomes = pickle.load(self._replies)
                with self._lock:
                    self._retired |= outcomes is None or outcomes[0].failure is Failure.TIMEOUT
                    future = self._waiting.pop(number)
                future.set_result(outcomes)
        with self._lock:
            self._retired = True
        self.worker.reap()
        for future in self._waiting.values():
            future.set_result(None)
