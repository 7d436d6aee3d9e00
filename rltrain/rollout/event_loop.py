"""Runs a batch of coroutines from synchronous code, which may be a notebook's cell."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from rltrain.errors import AbandonedError

T = TypeVar("T")

TICK_S = 0.1
Tick = Callable[[], None]
"""Called again and again during a wait. If it raises, the work is cancelled."""


def run_all(coroutines: Iterable[Coroutine[Any, Any, T]], tick: Tick = lambda: None) -> list[T]:
    """The coroutines' results, in order. They run at once, on a new event loop.

    An error in one of them, an error from `tick` or a KeyboardInterrupt cancels the rest, and is raised once they have
    ended. `tick` is called on that loop, so never at the same time as a coroutine.
    """
    if _has_running_loop():
        return _run_in_thread(coroutines, tick)
    return asyncio.run(gather(coroutines, tick))


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]], tick: Tick | None = None) -> list[T]:
    """Like `asyncio.gather`, but an error cancels the rest and waits for them, so that their tools are torn down."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        waiting = set(tasks)
        while waiting:
            if tick:
                tick()
            timeout = TICK_S if tick else None
            done, waiting = await asyncio.wait(waiting, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
            for task in tasks:
                if task in done:
                    task.result()
        return [task.result() for task in tasks]
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running)
        for task in tasks:
            if not task.cancelled():
                task.exception()  # Else asyncio would print every error but the one that was raised.


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_in_thread(coroutines: Iterable[Coroutine[Any, Any, T]], tick: Tick) -> list[T]:
    """A notebook's thread already runs a loop, and cannot start another."""
    abandoned = threading.Event()

    def tick_unless_abandoned() -> None:
        if abandoned.is_set():
            raise AbandonedError
        tick()

    def run() -> list[T]:
        return asyncio.run(gather(coroutines, tick_unless_abandoned))

    with ThreadPoolExecutor(1, thread_name_prefix="event-loop") as thread:
        try:
            return thread.submit(copy_context().run, run).result()
        finally:
            abandoned.set()  # A KeyboardInterrupt reaches only this thread.
