"""Servers that import the libraries once, and fork to run a Python command. Importing is most of a tiny run.

`sitecustomize` sends them the commands. A server is forked from its parent when it is first needed. Linux only.
"""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import types
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

VARIABLE = "RLTRAIN_TEST_FORK_SERVERS"
PARENTS = {"plain": None, "torch": "plain", "vllm": "torch", "megatron": "torch"}
MODULES = {
    "plain": ["rltrain.rpc.server", "rltrain.rewards.worker", "rltrain.rollout.episode_worker", "openai"],
    "torch": [
        "rltrain.launch.language",
        "rltrain.launch.supervised",
        "rltrain.distributed.worker",
        "rltrain.engines.torch_server",
        "rltrain.launch.train",
        "chardet",
        "pandas",
        "peft",
        "transformers.models.llama.modeling_llama",
    ],
    "vllm": [
        "rltrain.engines.vllm.server",
        "rltrain.engines.vllm.worker",
        "rltrain.engines.vllm.cpu.worker",
        "vllm.v1.engine.core",
    ],
    "megatron": ["rltrain.backends.megatron.backend", "rltrain.backends.megatron.parallel_dims"],
}
# vLLM reads these as it is imported. They are what `engines.vllm.arguments.environment` gives on a CPU.
_VLLM_VARIABLES = {
    "RLTRAIN_VLLM_CPU": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TQDM_DISABLE": "1",
}


@contextmanager
def running():
    """Within this, the commands that this process and its descendants start are forked, and can import `support`."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    with tempfile.TemporaryDirectory(prefix="forks") as folder, patch.dict(os.environ, PYTHONPATH=path):
        if sys.platform != "linux":
            yield
            return
        command = [sys.executable, "-P", "-c", "import fork_server; fork_server.main()", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as server:
            assert server.stdout.readline(), "The fork server did not start."
            os.environ[VARIABLE] = folder
            yield


def python(code, preloaded="torch"):
    """The command `python -c code`, which then starts with that library and rltrain imported."""
    return [sys.executable, "-c", f"{code}\n# preloaded: {preloaded}"]


def forked(folder):
    """The processes that were forked for commands in that working folder, and those that they have started there."""
    if VARIABLE not in os.environ:
        return set()
    server, found = psutil.Process(int(Path(os.environ[VARIABLE], "pid").read_text())), set()
    for process in server.children(recursive=True):
        with suppress(psutil.Error):
            found |= {process} if process.cwd() == str(folder) else set()
    return found


def main():
    listeners = {}
    for name in PARENTS:
        listeners[name] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listeners[name].bind(name)
        listeners[name].listen(128)
    Path("pid").write_text(str(os.getpid()))
    print(flush=True)
    gc.disable()
    before, name, request = dict(os.environ), "plain", None
    while request is None:
        _preload(name)
        name, listeners, request = _serve(name, listeners)
    gc.enable()
    _run(*request, set_by_imports=dict(os.environ.items() - before.items()))


def _preload(name):
    if name == "torch":
        # gloo's thread spins if it preempts the one that holds its lock. Threads of this policy preempt none.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    elif name == "vllm":
        os.environ.update(_VLLM_VARIABLES)
    elif name == "megatron":
        with suppress(Exception):
            _import_megatron()
    for module in MODULES[name]:
        with suppress(Exception):  # The command will import it again, and report the error.
            importlib.import_module(module)
    gc.freeze()  # Else each child's collector would walk, and so copy, all of it.


def _import_megatron():
    import torch

    from rltrain.backends.megatron import prepare

    prepare(torch.device("meta"), torch.float32)  # For the CPU it would also change torch, which FSDP's workers share.


def _line(name):
    """The server and those that it comes from."""
    return [name, *_line(PARENTS[name])] if name else []


def _serve(name, listeners):
    """Returns only in a child: as a new server with its listeners, or with a request to run."""
    children = {}  # By pid: the connection to its stand-in, and a descriptor that is readable once it has ended.

    def fork(keep):
        if not (pid := os.fork()):
            for connection, ended in children.values():
                connection.close()
                os.close(ended)
            for other in listeners.keys() - keep.keys():
                listeners[other].close()
        return pid

    while True:
        watched = [0, *listeners.values(), *(end for ends in children.values() for end in ends)]
        ready = select.select(watched, [], [])[0]
        for pid, (connection, ended) in list(children.items()):
            if ended in ready or connection in ready or 0 in ready:
                _end(pid, connection, kill=ended not in ready)
                os.close(children.pop(pid)[1])
        if 0 in ready:  # The session is over.
            os._exit(0)
        wanted = next((key for key, listener in listeners.items() if listener in ready), None)
        if wanted == name:
            connection = listeners[name].accept()[0]
            request, descriptors, *_ = socket.recv_fds(connection, 2**18, 64)
            if not request:
                connection.close()
                continue
            if not (pid := fork({})):
                connection.close()
                return name, {}, (descriptors, *marshal.loads(request))
            for descriptor in descriptors:
                os.close(descriptor)
            children[pid] = connection, os.pidfd_open(pid)
            with suppress(OSError):
                connection.send(b"%d" % pid)
        elif wanted:
            heir = next(key for key in _line(wanted) if PARENTS[key] == name)
            inherited = {key: listener for key, listener in listeners.items() if heir in _line(key)}
            if not fork(inherited):
                return heir, inherited, None
            for key in inherited:
                listeners.pop(key).close()


def _end(pid, connection, kill):
    """Tells the stand-in the child's status. `kill` is for a stand-in that is gone."""
    if kill:
        child = psutil.Process(pid)
        for process in [child, *child.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status < 0:  # The signal may have been meant for the stand-in's whole process group.
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    with connection, suppress(OSError):
        connection.send(b"%d" % status)


def _run(received, stand_in, arguments, variables, folder, path, descriptors, set_by_imports):
    """Becomes what `python *arguments` would have been in the stand-in's place."""
    import fcntl
    import resource

    os.setsid()
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(descriptors) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for source, target in zip(moved, descriptors, strict=True):
        os.dup2(source, target)
        os.close(source)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.prlimit(stand_in, resource.RLIMIT_NOFILE))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(set_by_imports | variables)
    tempfile.tempdir = None
    sys.stdout.reconfigure(line_buffering=os.isatty(1) or "PYTHONUNBUFFERED" in variables)
    sys.path_importer_cache.clear()
    first, *rest = arguments
    if first == "-c":
        sys.argv, sys.path[:] = ["-c", *rest[1:]], ["", *path]
        sys.modules["__main__"] = module = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(module))
    elif first == "-m":
        sys.argv, sys.path[:] = rest, [folder, *path]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:] = arguments, [os.path.dirname(os.path.abspath(first)), *path]
        runpy.run_path(first, run_name="__main__")
