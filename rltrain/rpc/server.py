"""The process that a server runs in."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from rltrain.errors import LostError, RltrainError, describe


async def _serve(connection: Connection) -> None:
    loop, make_server = asyncio.get_running_loop(), connection.recv_bytes()
    host: Any = None

    async def answer(number: int, message: bytes) -> None:
        nonlocal host
        try:
            host = host or pickle.loads(make_server)()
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
