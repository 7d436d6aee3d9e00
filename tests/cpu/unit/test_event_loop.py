import asyncio
import os
import signal

import pytest

from rltrain.rollout.event_loop import run_all


def plainly(work):
    return work()


def in_a_notebook(work):
    """A cell runs inside its kernel's loop, with Python's own handler for Ctrl-C."""

    async def cell():
        return work()

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(cell())
    finally:
        loop.close()


everywhere = pytest.mark.parametrize("call", [plainly, in_a_notebook])


async def endless(ended):
    try:
        await asyncio.sleep(30)
    except asyncio.CancelledError:
        await asyncio.sleep(0.01)
        ended.append("torn down")
        raise


@everywhere
def test_coroutines_run_at_once_and_give_their_results_in_order(call):
    ready = asyncio.Event()

    async def second():
        ready.set()
        return "second"

    assert call(lambda: run_all([asyncio.wait_for(ready.wait(), 30), second()])) == [True, "second"]
    assert call(lambda: run_all([])) == []


@everywhere
@pytest.mark.parametrize("cause", ["coroutine", "tick", "interrupt"])
def test_an_error_or_ctrl_c_is_raised_once_the_rest_have_been_torn_down(call, cause):
    ended, ticks = [], []

    async def failing():
        if cause == "coroutine":
            raise LookupError
        if cause == "interrupt":
            await asyncio.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

    def tick():
        ticks.append(None)
        if cause == "tick" and len(ticks) == 2:
            raise LookupError

    with pytest.raises(KeyboardInterrupt if cause == "interrupt" else LookupError):
        call(lambda: run_all([endless(ended), endless(ended), failing()], tick))
    assert ended == ["torn down"] * 2
