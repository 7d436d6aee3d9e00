"""Calls to a server in a real child process."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import cloudpickle
import psutil
import pytest

from rltrain import InputError
from rltrain.errors import LostError
from rltrain.rpc.client import ProcessClient
from rltrain.rpc.messages import DiedError
from rltrain.rpc.server import RpcServer

pytestmark = pytest.mark.cold


def start():
    class Server(RpcServer):  # Local, so that the child need not import this file.
        def __init__(self):
            self.log, self.gate = [], asyncio.Event()

        def plain(self, work):
            return work()

        async def wait(self, name):
            self.log.append(name)
            try:
                await self.gate.wait()
            except asyncio.CancelledError:
                self.log.append(f"{name} was cancelled")
                raise
            return name

        async def release(self):
            await asyncio.sleep(0.01)
            self.gate.set()
            return self.log

        async def count(self, emit, end):
            for number in range(end):
                emit(number)
            return "done"

    return closing(ProcessClient(cloudpickle.dumps(Server)))


@pytest.fixture(scope="module")
def client():
    with start() as client:
        yield client


def wait_for_end(pid):
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_async_calls_begin_in_order_overlap_and_can_be_cancelled(client):
    first, second, third = (client.call("wait", name) for name in "abc")
    client.call("plain", int).result(60)
    assert second.cancel()
    assert client.call("release").result(60) == ["a", "b", "c", "b was cancelled"]
    assert (first.result(60), third.result(60)) == ("a", "c")


def test_a_plain_method_has_the_main_thread_may_run_a_loop_and_may_print(client):
    def work():
        print("noise", flush=True)
        os.write(1, b"more noise\n")
        return threading.current_thread() is threading.main_thread(), asyncio.run(asyncio.sleep(0, 7)), sys.stdin.read()

    assert client.call("plain", work).result(60) == (True, 7, "")


def test_events_arrive_in_order_before_the_result(client):
    events = []
    assert (client.call("count", 100, on_event=events.append).result(60), events) == ("done", list(range(100)))


def test_an_error_fails_one_call_and_brings_its_traceback_without_secrets(client):
    def refuse():
        raise InputError("No.")

    def leak():
        os.environ["SOME_KEY"] = "-".join(["secret", "1234567"])
        raise ValueError(os.environ["SOME_KEY"])

    with pytest.raises(InputError, match=r"^No\.$") as refused:
        client.call("plain", refuse).result(60)
    with pytest.raises(LostError, match=r"^ValueError: env:SOME_KEY$") as leaked:
        client.call("plain", leak).result(60)
    assert "in refuse" in str(refused.value.__cause__) and "secret-1" not in str(leaked.value.__cause__)
    for method, work, cause in [("absent", int, "AttributeError"), ("plain", lambda: threading.Lock(), "pickle")]:
        with pytest.raises(LostError, match=cause):
            client.call(method, work).result(60)
    assert client.call("plain", int).result(60) == 0


@pytest.mark.posix
def test_a_fork_that_returns_from_the_method_too_does_not_disturb_the_server(client):
    wait_for_end(client.call("plain", os.fork).result(60))
    assert client.call("plain", int).result(60) == 0


def test_a_server_that_cannot_be_made_fails_every_call_with_the_cause():
    def make():
        raise InputError("Bad setting.")

    with closing(ProcessClient(cloudpickle.dumps(make))) as client:
        for _ in range(2):
            with pytest.raises(InputError, match="Bad setting"):
                client.call("anything").result(60)


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        (lambda: lambda: os._exit(3), "ended with status 3"),
        pytest.param(lambda: lambda: os.kill(os.getpid(), 9), "was killed by SIGKILL", marks=pytest.mark.posix),
    ],
)
def test_a_death_fails_the_calls_under_way_and_later_ones_with_its_cause(die, cause):
    with start() as client:
        errors = [call.exception(60) for call in [client.call("wait", "a"), client.call("plain", die())]]
        errors.append(client.call("plain", int).exception(60))
    assert [(type(error), str(error)) for error in errors] == [(DiedError, f"its process {cause}")] * 3


@pytest.mark.posix
def test_a_frozen_server_blocks_neither_a_large_call_nor_its_own_end():
    with start() as client:
        pid = client.call("plain", os.getpid).result(60)
        os.kill(pid, signal.SIGSTOP)
        call = client.call("plain", bytes(10_000_000))
    assert isinstance(call.exception(0), DiedError)
    wait_for_end(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")
def test_a_server_that_holds_the_gil_and_its_daemon_end_with_a_killed_parent():
    script = """
import cloudpickle, os, time
from rltrain.rpc.client import ProcessClient
from rltrain.rpc.server import RpcServer
class Server(RpcServer):
    def freeze(self, emit):
        emit(os.getpid(), int(os.popen("setsid sleep 60 >/dev/null & echo $!").read()))
        return 9**9**9**9
ProcessClient(cloudpickle.dumps(Server)).call("freeze", on_event=lambda *pids: print(*pids, flush=True)).result()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        server, daemon = map(int, parent.stdout.readline().split())
        parent.kill()
    wait_for_end(server)
    wait_for_end(daemon)
