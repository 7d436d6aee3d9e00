"""Python imports this as it starts. It hands the commands in `SERVERS` to `fork_server`, where one is running.

This process then stands in for the forked one. It passes signals on, and each ends when the other does.
"""

import marshal
import os
import sys

VARIABLE = "RLTRAIN_TEST_FORK_SERVERS"
SERVERS = {
    "# rltrain-engine": "vllm",
    "-m vllm.model_executor.models.registry": "vllm",
    "# rltrain-": "plain",
    "default_worker.py": "megatron",
    "-m rltrain.main_ppo": "torch",
    "# preloaded: torch": "torch",
    "# preloaded: vllm": "vllm",
}
"""The first text that a command line holds names its server."""


def _run_in(address, arguments):
    import signal
    import socket

    descriptors = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    request = marshal.dumps((os.getpid(), arguments, dict(os.environ), os.getcwd(), sys.path, descriptors))
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    socket.send_fds(connection, [request], descriptors)
    child = int(connection.recv(32))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.kill(child, number))
    for descriptor in descriptors:  # A pipe must close when the child closes it.
        os.close(descriptor)
    status = int(connection.recv(32) or 1)
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if folder := os.environ.get(VARIABLE):
    _arguments = sys.orig_argv[1:]
    _server = next((name for text, name in SERVERS.items() if text in " ".join(_arguments)), None)
    _has_options = _arguments and _arguments[0].startswith("-") and _arguments[0] not in ("-c", "-m")
    if _server and not _has_options and not _arguments[0].endswith("setup_worker.py"):
        _run_in(os.path.join(folder, _server), _arguments)
