"""How a server that runs the user's code is made: with the user's files and objects as the run began with them."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rlgym import pinning
from rltrain.errors import InputError, describe
from rltrain.rpc.processes import exit_unless_renewed
from rltrain.rpc.server import RpcServer
from rltrain.user_code import pickling
from rltrain.user_code.errors import user_code_errors


def pack_startup(key: str, factory: Callable[..., RpcServer], *args: Any, timeout_s: float = 3600.0) -> bytes:
    """For a `ProcessClient`, whose child has `timeout_s` to call `factory(*args)`. Unpickling errors name `key`."""
    try:
        return pickle.dumps(partial(_start, key, timeout_s, pinning.sources, pickling.dumps((factory, args))))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            "An environment, a tool or a function of your script uses something that cannot be sent to its worker "
            f"process: {describe(error)}. Define it in a file of its own, and name it as file.py:name."
        ) from None


def _start(key: str, timeout_s: float, sources: Mapping[str, bytes], pickled: bytes) -> RpcServer:
    exit_unless_renewed(timeout_s)
    pinning.hold(sources)
    with user_code_errors(key):
        factory, args = pickling.loads(pickled)
    server: RpcServer = factory(*args)
    exit_unless_renewed(None)
    return server
