"""Trains under a real limit on memory, in the current folder.

It imports once, and forks for each run.
"""

import json
import math
import os
import resource
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil

import rltrain
from rltrain.distributed import cluster, hardware
from rltrain.distributed.deployment import Deployment
from rltrain.memory import planner
from rltrain.memory.fitter import Fitter


def train(name, settings, room=None, plans=True, retries=True):
    """Writes what it said to `name`.log. `room` is the bytes that it may add to its data once its input is read."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    planner._SMALL_ACTIVATIONS = math.inf  # So that only the limit is a reason to recompute.
    if not plans:
        cluster.process_memory = hardware.host_memory
    if not retries:
        Fitter.smaller = lambda *_, **__: None

    def reserve(*args, real=Deployment.reserve):
        if room:
            limit = psutil.Process().memory_info().data + room
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return real(*args)

    Deployment.reserve = reserve
    with open(f"{name}.log", "a") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            rltrain.train({**settings, "run.dir": name})
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
    os._exit(0)


def train_each(path):
    """The file has a list of `train`'s arguments."""
    for run in json.loads(Path(path).read_text()):
        train(**run)
