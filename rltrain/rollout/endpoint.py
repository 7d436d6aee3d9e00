"""An OpenAI-compatible chat endpoint on loopback. Each episode has an address of its own, which leads to its policy."""

import asyncio
import json
import logging
import secrets
import socket
import sys
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import psutil

from rltrain.errors import describe
from rltrain.rollout import openai_format
from rltrain.rollout.client_requests import ClientRequests, OtherModelError
from rltrain.rollout.policy import EpisodePolicy
from rltrain.rollout.remote_policy import LimitError

log = logging.getLogger(__name__)

_MOST_FILES = 65536
_SPARE_FILES = 128
_FILES_PER_AGENT = 4
"""A connection, and an event loop of its own."""


def most_agents() -> int:
    """Raises the limit on open files as far as the system allows, and returns how many agents then fit."""
    if sys.platform == "win32":
        return _MOST_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < _MOST_FILES:
        with suppress(ValueError, OSError):
            wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
        return max(1, (soft - psutil.Process().num_fds() - _SPARE_FILES) // _FILES_PER_AGENT)
    return _MOST_FILES // _FILES_PER_AGENT


class Endpoint(ThreadingTCPServer):
    """The HTTP server for agents that take `base_url`."""

    daemon_threads = True
    request_queue_size = 4096  # A step's episodes all connect at once.

    def __init__(self, policy_names: Collection[str] = ()) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.episodes: dict[str, ClientRequests] = {}
        self._policy_names = policy_names
        self._warned: set[str] = set()
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True, name="endpoint").start()

    @contextmanager
    def serving(self, policy: EpisodePolicy) -> Iterator[str]:
        """The episode's base URL. Other users of the machine cannot guess it."""
        key = secrets.token_urlsafe(16)
        self.episodes[key] = ClientRequests(policy, self._policy_names)
        try:
            yield f"http://127.0.0.1:{self.server_address[1]}/{key}/v1"
        finally:
            self.episodes.pop(key).close()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


class _RequestHandler(BaseHTTPRequestHandler):
    server: Endpoint

    def do_GET(self) -> None:
        if self.path.endswith("/v1/models"):
            return self._send(200, json.dumps(openai_format.MODELS))
        self._refuse(404, "Only /chat/completions and /models are served.")

    def do_POST(self) -> None:
        key, _, route = self.path.removeprefix("/").partition("/")
        try:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (requests := self.server.episodes.get(key)) is None:
                return self._refuse(404, "No episode has this address. It may be over.")
            if route != "v1/chat/completions":
                return self._refuse(404, "Only /chat/completions and /models are served.")
            request = openai_format.read_request(json.loads(body))
            if request.unused:
                unused = ", ".join(request.unused)
                self.server.warn_once(f"The agent's requests set {unused}, to no effect: the run's settings decide.")
            is_retry = self.headers.get("x-stainless-retry-count", "0") != "0"
            self.connection.setblocking(False)
            try:
                responding = requests.respond(request, self._has_hung_up, is_retry)
                replies = asyncio.run_coroutine_threadsafe(responding, requests.policy.loop).result()
            finally:
                self.connection.setblocking(True)
        except (LimitError, CancelledError) as error:
            return self._refuse(400, str(error) or "The episode is over.", "context_length_exceeded")
        except OtherModelError as error:
            self.server.warn_once(str(error))
            return self._refuse(404, str(error), "model_not_found")
        except Exception as error:  # Never a 500, which clients retry.
            return self._refuse(400, describe(error))
        if replies and request.stream:
            self._send(200, openai_format.write_stream(request, replies), "text/event-stream")
        elif replies:
            self._send(200, json.dumps(openai_format.write_completion(request, replies)))

    def _has_hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _refuse(self, status: int, message: str, code: str | None = None) -> None:
        self._send(status, json.dumps({"error": {"message": message, "type": "invalid_request_error", "code": code}}))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would bury the run's own."""
