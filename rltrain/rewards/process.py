"""The driver's side of a `RewardWorker`."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from rltrain.errors import InputError, LostError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.worker import Traits, failed
from rltrain.rpc.client import ProcessClient, complete
from rltrain.types import Failure


class RewardProcess:
    """A worker that takes one call at a time. It is killed when a call overruns, and starts again for the next."""

    def __init__(self, startup: bytes, start_timeout_s: float, closed: threading.Event) -> None:
        self._startup, self._start_timeout_s, self._closed = startup, start_timeout_s, closed
        self.client: ProcessClient | None = None

    def start(self) -> Traits:
        self.client = ProcessClient(self._startup, name="reward")
        try:
            traits: Traits = self._call(self._start_timeout_s, "traits")
        except (TimeoutError, LostError) as error:
            raise InputError(f"The reward did not load: {error}.") from None
        return traits

    def score(self, calls: Sequence[RewardCall], timeout_s: float) -> list[RewardOutcome]:
        try:
            if self.client is None:
                self.start()
            outcomes: list[RewardOutcome] = self._call(timeout_s, "score", calls, timeout_s)
        except TimeoutError as error:
            return failed(calls, Failure.TIMEOUT, str(error))
        except (InputError, LostError) as error:
            return failed(calls, Failure.ERROR, str(error), excused=True)
        return outcomes

    def close(self) -> None:
        """With whatever the reward has started. A call under way fails."""
        if client := self.client:
            client.close()

    def _call(self, timeout_s: float, method: str, *args: Any) -> Any:
        assert self.client
        reply = self.client.call(method, *args)
        try:
            return reply.result(0 if self._closed.is_set() else timeout_s)
        except Exception as error:
            self.close()
            self.client = None
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"it was killed after {timeout_s:g} s") from None
            raise


class SharedRewardProcess:
    """A worker in which the calls of an async reward overlap. The worker keeps their deadlines.

    After a call overruns, it takes no more, and is killed once the rest have ended, with what the call left behind.
    """

    def __init__(self, client: ProcessClient, timeout_s: float) -> None:
        self.client, self._timeout_s, self._lock = client, timeout_s, threading.Lock()
        self._running, self._is_retired = 0, False
        self._watching = self.client.call("watch_loop", timeout_s)
        self._watching.add_done_callback(lambda _: self.client.kill())

    def send(self, calls: Sequence[RewardCall]) -> Future[list[RewardOutcome] | None] | None:
        """None if it takes no more. The result is None if the calls were lost, perhaps through another's fault."""
        with self._lock:
            if self._is_retired or self._watching.done():
                return None
            reply = self.client.call("score_async", calls, self._timeout_s)
            self._running += 1
        reply.add_done_callback(partial(self._finish, result := Future[Any]()))
        return result

    def _finish(self, result: Future[list[RewardOutcome] | None], reply: Future[list[RewardOutcome] | None]) -> None:
        outcomes = None if reply.exception() else reply.result()
        with self._lock:
            self._running -= 1
            self._is_retired |= outcomes is None or outcomes[0].failure is Failure.TIMEOUT
            is_spent = self._is_retired and not self._running
        if is_spent:
            self.client.kill()
        complete(result, lambda: outcomes)
