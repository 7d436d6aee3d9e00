"""The process that a server runs in. It takes requests and gives answers in batches, to keep the messages few."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from rltrain.errors import LostError, RltrainError, describe

if TYPE_CHECKING:
    from rltrain.engines.server import Server
    from rltrain.types import Completion, Request

_POLL_S = 0.5


class RpcServer:
    def __init__(self, server: "Server") -> None:
        self._server = server
        self._running: dict[int, asyncio.Task[Completion]] = {}
        self._finished: dict[int, asyncio.Task[Completion]] = {}
        self._news = asyncio.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def submit(self, requests: "dict[int, Request]", aborted: list[int]) -> None:
        for number, request in requests.items():
            self._running[number] = asyncio.create_task(self._server.generate(request))
            self._running[number].add_done_callback(partial(self._finish, number))
        for number in aborted:
            if task := self._running.get(number):
                task.cancel()
        await asyncio.sleep(0)  # Lets them begin, so that a later `pause` covers them.

    async def poll(self) -> "dict[int, Completion]":
        """What has finished since the last call. It returns soon in any case, as a sign of life."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), _POLL_S)
        await self._server.check()
        self._news.clear()
        finished, self._finished = self._finished, {}
        return {number: task.result() for number, task in finished.items()}

    def _finish(self, number: int, task: "asyncio.Task[Completion]") -> None:
        del self._running[number]
        if not task.cancelled():
            task.exception()  # Else asyncio would print each one that `poll` does not get to.
            self._finished[number] = task
            self._news.set()


async def _serve(connection: Connection) -> None:
    loop, make_server = asyncio.get_running_loop(), connection.recv_bytes()
    host: RpcServer | None = None

    async def answer(number: int, message: bytes) -> None:
        nonlocal host
        try:
            host = host or RpcServer(pickle.loads(make_server)())
            method, args = pickle.loads(message)
            reply = pickle.dumps((None, await getattr(host, method)(*args)))
        except (RltrainError, LostError) as error:
            reply = pickle.dumps((error, None))
        except Exception as error:
            traceback.print_exc()
            reply = pickle.dumps((LostError(describe(error).rstrip(".")), None))
        connection.send((number, reply))

    def read() -> None:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*connection.recv()), loop)
        finally:
            os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    await asyncio.Event().wait()


def main() -> None:
    # Standard input closes when the parent dies, however it dies. The shell then ends this whole process group.
    subprocess.Popen(["/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; read _; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    asyncio.run(_serve(Connection(int(sys.argv[1]))))
