"""Runs rewards in worker processes, each call under a deadline."""

import asyncio
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cloudpickle

from rltrain.errors import InputError
from rltrain.rollout.reward_worker import Outcome, RewardCall, RewardSpec
from rltrain.trajectory import Failure

# For a worker's imports, which do not count against a call's deadline.
_START_TIMEOUT_S = 300.0


class RewardPool:
    """Starts one worker at once, to refuse a reward that cannot load, and the others when they are needed."""

    def __init__(self, spec: RewardSpec, workers: int) -> None:
        self._closed = threading.Event()
        # cloudpickle, so that an environment class from a script or a notebook travels too.
        self._workers = [_Worker(cloudpickle.dumps(spec), spec.timeout_s, self._closed) for _ in range(workers)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="reward")
        try:
            self._workers[-1].start()
        except BaseException:
            self.close()
            raise

    async def score(self, call: RewardCall) -> Outcome:
        return await asyncio.wrap_future(self._threads.submit(self._call, call))

    def _call(self, call: RewardCall) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.call(call)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.reap()


class _NoReplyError(Exception):
    def __init__(self, failure: Failure, detail: str) -> None:
        super().__init__(detail)
        self.failure = failure


class _Worker:
    def __init__(self, spec: bytes, timeout_s: float, closed: threading.Event) -> None:
        self._spec, self._timeout_s, self._closed = spec, timeout_s, closed
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        # Not multiprocessing: a fork copies torch's threads' locks, and a spawn runs the user's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-c", "from rltrain.rollout.reward_worker import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        try:
            problem = self._exchange(self._spec, _START_TIMEOUT_S)
        except _NoReplyError as error:
            problem = f"The reward did not load: {error}."
        if problem:
            self.reap()
            raise InputError(problem)

    def call(self, call: RewardCall) -> Outcome:
        try:
            if self._process is None:
                self.start()
            outcome: Outcome = self._exchange(pickle.dumps(call), self._timeout_s)
        except _NoReplyError as error:
            return Outcome(failure=error.failure, detail=str(error))
        except InputError as error:
            return Outcome(failure=Failure.ERROR, detail=str(error))
        return outcome

    def _exchange(self, message: bytes, timeout_s: float) -> Any:
        process, expired = self._process, threading.Event()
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
        self.reap()
        if expired.is_set():
            raise _NoReplyError(Failure.TIMEOUT, f"it was killed after {timeout_s:g} s")
        raise _NoReplyError(Failure.ERROR, f"its process ended with status {process.returncode}")

    def kill(self) -> None:
        """With whatever the reward has started."""
        if (process := self._process) is not None:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                pass
