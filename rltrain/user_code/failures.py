"""Whose fault an exception in the user's code is. A response is trained against only for what it may have caused."""

import errno
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from rlgym import OutageError, ToolError
from rlgym.text.sandbox import SandboxError
from rltrain.user_code import sources

NETWORK_CLIENTS = frozenset(
    {"aiohttp", "anthropic", "botocore", "grpc", "http", "httpcore", "httpcore2", "httpx", "httpx2", "litellm"}
    | {"openai", "redis", "requests", "ssl", "urllib", "urllib3", "websockets", "xmlrpc"}
)
"""The top-level packages of clients that talk to a server."""
_CONNECTION_WORDS = ("Connect", "NetworkError", "RemoteProtocolError")
BAD_REQUESTS = (400, 413, 422)
"""The statuses by which a server that works refuses what it was sent."""
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EAGAIN, errno.EIO}
_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL}


class TooLongError(ValueError):
    """A reward model cannot read the whole conversation."""


def is_tool_outage(error: BaseException) -> bool:
    """Whether a connection, a server, the sandbox or the machine failed. An unknown host may be the policy's doing."""
    causes = [*_chain(error)]
    if isinstance(error, ToolError) or any(isinstance(cause, socket.gaierror) for cause in causes):
        return False
    return any(map(_is_outage, causes))


def is_excused(error: BaseException) -> bool:
    """Whether it says nothing about the response: an outage, a client's error, or a name that the code lacks."""
    # Code that catches an ImportError has another way, and what goes wrong on that is judged by itself.
    lacks_name = any(map(_is_missing_name, _chain(error, caught=False)))
    return lacks_name or any(_is_outage(cause) or _is_clients(cause) for cause in _chain(error))


def _is_clients(error: BaseException) -> bool:
    """A timeout that the user's code sets on its own work is not, nor is a server's refusal of what it was sent."""
    if isinstance(error, TimeoutError) and not _client_classes(error):
        modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
        return any(module.partition(".")[0] in {"socket", *NETWORK_CLIENTS} for module in modules)
    return bool(_client_classes(error)) and _status(error) not in BAD_REQUESTS


def _chain(error: BaseException, caught: bool = True) -> Iterator[BaseException]:
    """The error and those behind it, since libraries wrap each other's. Without `caught`, only what it came `from`."""
    waiting, seen = [error], set()
    while waiting:
        if id(error := waiting.pop()) not in seen:
            seen.add(id(error))
            yield error
            behind = error.__cause__ if error.__suppress_context__ or not caught else error.__context__
            waiting += [] if behind is None else [behind]
            waiting += error.exceptions if isinstance(error, BaseExceptionGroup) else []


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, OutageError | SandboxError | socket.gaierror):
        return True
    if classes := _client_classes(error):
        status = _status(error)
        return status >= 500 or status in (408, 429) or any(w in name for name in classes for w in _CONNECTION_WORDS)
    if isinstance(error, ConnectionError):
        return True
    return isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES | _UNREACHABLE


def _client_classes(error: BaseException) -> list[str]:
    return [base.__name__ for base in type(error).__mro__ if base.__module__.partition(".")[0] in NETWORK_CLIENTS]


def _status(error: BaseException) -> int:
    holders = (error, getattr(error, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int)), 0)


def _is_missing_name(error: BaseException) -> bool:
    """A typo or a missing package in a source file. In a response's own code, it is the response's."""
    if not isinstance(error, NameError | ImportError) or isinstance(error, UnboundLocalError):
        return False
    return not any(_runs_text(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _runs_text(frame: FrameType) -> bool:
    """Whether its code is of no module of the user's or a library's, as a response's is under `exec` or `runpy`."""
    file = frame.f_code.co_filename
    if file == "<string>" or (frame.f_code.co_name == "<module>" and not os.path.isfile(file)):
        return True
    # A module whose import has failed is not among those that are loaded.
    is_source = sources.is_known(file) or "site-packages" in file
    return not is_source and frame.f_globals.get("__name__") not in sys.modules
