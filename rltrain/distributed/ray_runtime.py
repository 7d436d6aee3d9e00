"""Joins a Ray cluster, or starts a private one that listens on loopback and asks nothing of any other host."""

import ipaddress
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import psutil

from rltrain.distributed import watchdog
from rltrain.errors import InputError, describe
from rltrain.rpc.processes import descendants, kill_each
from rltrain.runs.signals import deferring_signals

log = logging.getLogger(__name__)

# Under `uv run`, Ray 2.61 would upload the working folder, and build a second environment for the workers.
_ALWAYS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_metrics_collection": "false"}
PROCESS_SLOT = "process"
"""A resource that a private Ray has plenty of. It stands in for cores, which any number of processes may share."""
_PROCESS_SLOTS = 4096
_OBJECT_STORE_BYTES = 2**31
_SHUTDOWN_S = 15.0

_lock, _connection = threading.RLock(), ExitStack()
_holders: list[str | None] = []
"""For each `hold` that is not over: the address that it gave."""


def named_address(setting: str | None) -> str | None:
    """The cluster to join, if any. `ray job submit` sets RAY_ADDRESS; a program may have called `ray.init` itself."""
    if not _holders and (current := _current_address()):
        if setting not in (None, "auto", current):
            raise InputError(f"cluster.address is {setting}, but this process has already joined {current}.")
        return current
    inherited = os.environ.get("RAY_ADDRESS", "")
    # An http address is for the `ray job` command.
    address = setting or (None if inherited.startswith("http") else inherited)
    return None if address in (None, "", "local") else address


def hold(stack: ExitStack, address: str | None, cpus: int = 0, gpus: int = 0) -> None:
    """Keeps this process on the cluster at `address`, or else on a private Ray, at least until `stack` closes.

    A process has one Ray. So the first holder starts it, with these resources, and the last to close ends it.
    """

    def release(*error: Any) -> None:
        with _lock:
            _holders.remove(address)
            if not _holders:
                _connection.__exit__(*error)

    with _lock:
        if not _holders and address and _current_address():
            return  # The program has called `ray.init`, and ends that itself.
        if not _holders:
            _connection.enter_context(_joined(address) if address else private(cpus, gpus))
        elif address not in ((_holders[0], _current_address(), "auto") if _holders[0] else (None,)):
            where = f"the cluster at {_holders[0]}" if _holders[0] else "a private Ray"
            raise InputError(
                f"cluster.address: another session of this process is on {where}, and a process can use only one Ray. "
                "Give both the same cluster.address, or close the other first."
            )
        _holders.append(address)
        stack.push(release)


def _current_address() -> str | None:
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


@contextmanager
def _joined(address: str) -> Iterator[None]:
    on_loopback = address != "auto" and _reach(address)
    with _imported(on_loopback) as ray:
        try:
            _init(ray, address=address)
        except Exception as error:
            ray.shutdown()
            raise InputError(f"cluster.address: cannot join {address}. {describe(error)}") from None
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def private(cpus: int, gpus: int) -> Iterator[None]:
    """Ray runs whatever it is sent, so this one does not listen beyond this machine."""
    before = set(psutil.Process().children())
    with _imported(on_loopback=True) as ray, _variables(_PRIVATE), ExitStack() as stack:
        # In their own sessions, so that a signal to the driver's process group leaves them up for its last save.
        launch = partial(ray._private.services.ConsolePopen, start_new_session=True)
        memory = min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 8)
        sizes = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": memory}
        with (
            deferring_signals(),
            patch("ray._private.services.ConsolePopen", launch),
            # Ray 2.61's API server asks cloud metadata addresses, even with the dashboard and usage statistics off.
            patch("ray._private.node.Node.start_api_server"),
            # As if ray[default] were missing: its agent takes seconds to load what only the dashboard uses.
            patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
        ):
            try:
                _init(ray, address="local", include_dashboard=False, resources={PROCESS_SLOT: _PROCESS_SLOTS}, **sizes)
            finally:
                roots = [child for child in psutil.Process().children() if child not in before]
                command = [sys.executable, "-P", watchdog.__file__, *(str(p.pid) for p in _families(roots))]
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
                stack.push(lambda kind, error, trace: _shut_down(ray, roots, error))
        yield


def _shut_down(ray: Any, roots: list[psutil.Process], error: BaseException | None) -> None:
    processes = _families(roots)

    def give_up() -> None:
        # Ray ends a driver whose node dies, so this may be the last word.
        log.warning(f"Ray is stuck, and is being killed. {error or ''}".rstrip())
        kill_each(processes)

    deadline = threading.Timer(_SHUTDOWN_S, give_up)
    deadline.start()
    try:
        ray.shutdown()
    finally:
        deadline.cancel()
        kill_each(processes)  # Its workers would take a few more seconds to notice that it has gone.


def _families(roots: list[psutil.Process]) -> list[psutil.Process]:
    return [*roots, *(process for root in roots if root.is_running() for process in descendants(root.pid))]


def _reach(address: str) -> bool:
    """Whether it is a loopback address. Ray would keep trying one where nothing listens for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit():
        raise InputError(
            f"cluster.address: {address} should be the head's host:port, as `ray start` prints it, or auto. "
            "From outside the cluster, use `ray job submit`."
        )
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except (OSError, OverflowError) as error:
        raise InputError(f"cluster.address: no Ray answers at {address}. {describe(error)}") from None


@contextmanager
def _imported(on_loopback: bool) -> Iterator[Any]:
    if not find_spec("ray"):
        raise InputError("Several workers or engines, and rollout.max_staleness, need Ray. It runs on Linux and macOS.")
    with ExitStack() as stack:
        import ray
        from ray._private import ray_constants

        # Ray's own processes read the variables. This one has read them on import.
        stack.enter_context(_variables(_ALWAYS | (_LOOPBACK if on_loopback else {})))
        # `ray.init` points this at Ray's debugger, for good.
        stack.enter_context(_variables({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}))
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if on_loopback:
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield ray


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, this leaves alone the environment variables that the program sets meanwhile."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _init(ray: Any, **settings: Any) -> None:
    with patch("ray._private.utils.set_sigterm_handler"):  # Ray's would exit with status 15, and save nothing.
        ray.init(logging_level=logging.ERROR, **settings)
