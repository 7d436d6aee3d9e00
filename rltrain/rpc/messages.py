"""What travels between a client and a server.

A request is a pickled (method, arguments). A reply is a pickled (None, result) or (error, its traceback). On a pipe,
each goes in a pickled (call's number, `MessageKind`, bytes), so that one that cannot be read fails its own call alone.
"""

import pickle
import sys
import traceback
from enum import IntEnum, auto
from typing import Any

from rltrain.errors import AbandonedError, LostError, RltrainError, describe, printable
from rltrain.redaction import redact

STARTUP = 0
"""The number on the reply which says that the server could not be made."""


class MessageKind(IntEnum):
    """What a message between two processes is for."""

    CALL = auto()
    STREAM = auto()
    """A call whose method gets a function, as its first argument, with which to send events."""
    CANCEL = auto()
    EVENT = auto()
    REPLY = auto()


class DiedError(LostError):
    """The server's process is gone. What its peers report after that is only a consequence."""


class RemoteTracebackError(Exception):
    """The `__cause__` of an error from another process. Its message is the traceback there."""


def pack_error(error: BaseException) -> Exception:
    """Our own errors reach the caller as they are. Any other is a fault of the server: a `LostError`, and printed."""
    if isinstance(error, RltrainError | LostError | AbandonedError):
        return error
    print(_format(error), file=sys.stderr)
    return LostError(describe(error).rstrip("."))


def result_reply(result: object) -> bytes:
    return pickle.dumps((None, result))


def error_reply(error: Exception, raised: BaseException | None = None) -> bytes:
    """`raised` is the exception that `error` stands for."""
    return pickle.dumps((error, None if raised is None else _format(raised)))


def read_reply(reply: bytes) -> Any:
    """Returns the result, or raises the error."""
    error, value = pickle.loads(reply)
    if error is None:
        return value
    raise error from (RemoteTracebackError(printable(redact(f"\n{value}"))) if value else None)


def _format(error: BaseException) -> str:
    return redact("".join(traceback.format_exception(error)).rstrip())
