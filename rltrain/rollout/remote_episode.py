"""One attempt at an episode, as the driver sees it: calls into its worker process, each under a deadline."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from rlgym import Task
from rlgym.text.env import Message
from rlgym.text.tools.calls import ToolCall
from rltrain.config.schema.episodes import AgentConfig
from rltrain.errors import AbandonedError, InputError, LostError
from rltrain.rollout.episode_process import EpisodeProcess, RemoteCall
from rltrain.rollout.episode_state import EpisodeSetup
from rltrain.rollout.episode_worker import HEARTBEAT_S, Emit, EpisodeCodeError
from rltrain.rollout.slots import Slots
from rltrain.rollout.toolbox import observation, show_error
from rltrain.user_code.deadlines import OverdueError

log = logging.getLogger(__name__)

_numbers = itertools.count()
_SURVIVED = ("call_tool", "parse")
"""An episode goes on after one of these has failed."""
CallSignature = tuple[str, str]
"""A call, as another attempt at the episode would know it: its method, and what sets it apart from the others."""


class CrashError(Exception):
    """A call ended its process."""


class WorkerLostError(Exception):
    """The episode's state is gone, so it has to begin again."""


@dataclass
class AttemptHistory:
    """What earlier attempts at an episode have shown."""

    losses: int = 0
    alone: bool = False
    """Whether it may have cost a worker its life, and so gets one to itself."""
    fatal: dict[CallSignature, Exception] = field(default_factory=dict)
    """The calls that are known to have done so. They fail without being run again."""


class RemoteEpisode:
    """One attempt at an episode, in one worker process."""

    def __init__(self, worker: EpisodeProcess, history: AttemptHistory, config: AgentConfig, tool_slots: Slots) -> None:
        self.worker, self._history, self._config, self._tool_slots = worker, history, config, tool_slots
        self._number, self._is_alone = next(_numbers), history.alone
        self._to_close: list[int] = []
        self.setup = EpisodeSetup([], [], {}, False)
        self.calls = self.errors = 0
        self.outage: EpisodeCodeError | None = None
        """Of a tool. It counts even if a rollout function swallows it."""
        self.lost: WorkerLostError | None = None

    async def make(self, env: str | None, task: Task, seed: int) -> None:
        self.setup = await self.call("make", (env, task, seed), self._config.idle_limit_s)

    async def open_tools(self) -> None:
        for place in sorted({*self.setup.opened, *self.setup.closed}):
            self._to_close += [place] * (place in self.setup.closed)  # One that fails halfway may hold something too.
            if place in self.setup.opened:
                async with self._tool_slots:
                    await self.call("open_or_close", (place, "open"), self._config.tool_timeout_s)

    async def close(self) -> None:
        """Finishes even if the episode is cancelled meanwhile."""
        if not self._to_close:
            self.worker.client.call("forget", self._number)
            return
        closing = asyncio.create_task(self._close_tools())
        try:
            await asyncio.shield(closing)
        finally:
            await closing

    async def _close_tools(self) -> None:
        self.lost = None  # A live worker may have disturbed a call.
        while self._to_close and not self.worker.end:
            place = self._to_close.pop()
            try:
                await self.call("open_or_close", (place, "close"), self._config.tool_timeout_s)
            except (OverdueError, CrashError, EpisodeCodeError, WorkerLostError) as error:
                log.warning(f"The tool {self.setup.closed[place]} could not be closed: {error}")
        self.worker.client.call("forget", self._number)

    async def call_tool(self, call: ToolCall) -> Message:
        """The tool message for the call. A fault of the call or of the tool is such a message too."""
        self.calls += 1
        label = f"{self.calls} {call!r}"
        try:
            async with self._tool_slots:
                shown, failed = await self.call("call_tool", (call,), self._config.tool_timeout_s, label)
        except (OverdueError, CrashError) as error:
            shown, failed = show_error(str(error)), True
        except EpisodeCodeError as error:
            self.outage = error
            raise
        self.errors += failed
        return observation(call, shown, self._config.max_observation_chars)

    async def parse(self, written: str) -> tuple[str, list[ToolCall]]:
        """By the user's own call format."""
        try:
            parsed: tuple[str, list[ToolCall]] = await self.call(
                "parse", (written,), self._config.tool_timeout_s, written
            )
        except (OverdueError, CrashError) as error:
            return written, [ToolCall("", {}, f"The call was not read: {error}")]
        return parsed

    async def call(
        self,
        method: str,
        arguments: tuple[Any, ...],
        timeout_s: float,
        label: str = "",
        on_event: Emit = lambda event, value: None,
        waited_until: Callable[[], float] = lambda: 0.0,
    ) -> Any:
        """The deadline counts from when the user's code begins, or from `waited_until` if that is later."""
        signature = method, label
        if signature in self._history.fatal:
            raise self._history.fatal[signature]
        if self.lost:
            raise self.lost

        def working_since() -> float:
            return monotonic() if call.began_at is None else max(call.began_at, waited_until())

        with self.worker.calling(self._number, method, arguments, on_event) as (call, reply):
            try:
                while not reply.done() and (left_s := working_since() + timeout_s - monotonic()) > 0:
                    await asyncio.wait([reply], timeout=left_s)
                if not reply.done():
                    overdue = OverdueError(f"it took longer than {timeout_s:g} s")
                    had_its_time = self._is_alone or not self.worker.is_held_up(call)
                    stopped = await self.worker.stop(call)
                    raise overdue if stopped and had_its_time else self._lose(call, signature, overdue, working_since())
            except asyncio.CancelledError:
                if not await self.worker.stop(call) and not self._is_alone:
                    self._lose(call, signature, CrashError(self.worker.end), working_since())
                raise
            if isinstance(error := reply.exception(), LostError | AbandonedError):
                raise self._lose(call, signature, CrashError(str(error)), working_since())
            return reply.result()

    def _lose(self, call: RemoteCall, signature: CallSignature, error: Exception, working_since: float) -> Exception:
        """Works out whether the call may be to blame for the worker's end, or is."""
        worker = self.worker
        if worker.refusal:
            return InputError(worker.refusal)
        is_overdue = isinstance(error, OverdueError)
        # A rollout function that was still waiting for the policy when the worker fell silent did not silence it.
        was_working = working_since <= (worker.heard_at or 0) + 2 * HEARTBEAT_S
        if worker.end and call.is_running and (was_working or is_overdue or self._is_alone):
            self._history.alone, is_only_call = True, worker.running_at_end == 1
            if self._is_alone or (is_overdue and is_only_call):
                if signature[0] in _SURVIVED:
                    self._history.fatal[signature] = error
                elif is_only_call:
                    return error
        self.lost = self.lost or WorkerLostError(worker.end or str(error))
        return self.lost
