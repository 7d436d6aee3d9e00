"""The driver's end of the training workers: it calls them all at once, and names the one that fails."""

import logging
import weakref
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

import cloudpickle
import ray
import torch

from rlgym import names
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.proxy import Proxy
from rltrain.config.schema.trainer import TrainerConfig
from rltrain.distributed.actors import ActorClient
from rltrain.errors import LostError, RunStoppedError, describe
from rltrain.rpc.client import in_background, opened
from rltrain.rpc.messages import DiedError
from rltrain.user_code import deadlines

log = logging.getLogger(__name__)

# A worker's peers often report a broken connection before Ray reports its death.
_GRACE_S = 3.0
_PING_S = 30.0
_TICK_S = 0.5


class Workers:
    def __init__(self, links: Sequence[ActorClient], hosts: Sequence[str], on_gpus: bool, timeout_s: float) -> None:
        self._links, self._hosts, self._timeout_s = links, hosts, timeout_s
        self._broken = False
        self._numbers, self._unwanted = count(), list[int]()
        """The numbers of the workers' snapshots, and those that nothing will write any more."""
        address = self._wait([links[0].call("listen", hosts[0])], "starting")
        meeting = len(links), address, on_gpus, timeout_s + 60  # The driver's deadline comes first, and says more.
        self._wait([link.call("join", rank, *meeting) for rank, link in enumerate(links)], "starting")

    def build(self, roster: ModelSpecs, config: TrainerConfig, loss: str) -> dict[str, Proxy]:
        roles, lines = self._all("loading", "build", roster, config, loss, names.pinned())
        for level, line in lines:
            log.log(level, line)
        return {role: Proxy(partial(self._run, role)) for role in roles}

    def _run(self, role: str, method: str, *args: Any) -> Any:
        doing = f"the {role}'s {method}"
        if method == "halt":
            return max(self._aside(doing, "halt", role))
        if method == "save" and self._broken:
            return self._aside(doing, "rescue", role, *args)[0]
        if dropped := [self._unwanted.pop() for _ in range(len(self._unwanted))]:
            self._all(doing, "drop_snapshots", dropped)
        if method != "snapshot":
            return self._all(doing, "run", role, method, args, torch.initial_seed())
        self._all(doing, "snapshot", role, number := next(self._numbers))

        def write(folder: Path) -> None:
            self._aside(f"the {role}'s save", "write_snapshot", number, folder)

        weakref.finalize(write, self._unwanted.append, number)
        return write

    def _aside(self, doing: str, method: str, *args: Any) -> list[Any]:
        """In each worker's second thread, which answers even while the first is stuck."""
        if self._broken and not self._all_answer():
            raise RunStoppedError("A worker that holds part of it no longer answers.")
        calls = self._call_aside(method, *args)
        self._wait(calls, doing)
        return [call.result() for call in calls]

    def _call_aside(self, method: str, *args: Any) -> list[Future[Any]]:
        return [replace(link, entry="exchange_aside").call(method, *args) for link in self._links]

    def _all_answer(self) -> bool:
        done, late = wait(self._call_aside("ping"), min(self._timeout_s, _PING_S), FIRST_EXCEPTION)
        return not late and not any(ping.exception() for ping in done)

    def _all(self, doing: str, method: str, *args: Any) -> Any:
        if self._broken:  # The others may be stuck in a collective.
            raise RunStoppedError("The workers cannot go on after a failure.")
        try:
            stored = in_background(partial(ray.put, cloudpickle.dumps((method, args))))
            if not wait([stored], self._timeout_s).done:
                raise RunStoppedError(f"Ray on the driver's node has not answered for {self._timeout_s:g} s.")
            if error := stored.exception():
                raise RunStoppedError(f"Ray on the driver's node has failed. {describe(error)}.")
            message = stored.result()
            return self._wait([opened(link.exchange(message)) for link in self._links], doing)
        except BaseException:
            self._broken = True
            raise

    def _wait(self, calls: list[Future[Any]], doing: str) -> Any:
        """Returns the first worker's result."""
        deadline, told = monotonic() + self._timeout_s, False
        while True:
            done, late = wait(calls, _TICK_S, FIRST_EXCEPTION)
            if not late or any(call.exception() for call in done) or monotonic() > deadline:
                break
            if not told and deadlines.is_stopping():  # So that they do not wait for a loss that hangs.
                told = bool(self._call_aside("note_stop"))
        if any(call.exception() for call in done):
            wait(calls, _GRACE_S)
            errors = [(rank, error) for rank, call in enumerate(calls) if call.done() and (error := call.exception())]
            rank, error = min(errors, key=lambda e: (not isinstance(e[1], DiedError), isinstance(e[1], LostError)))
            if not isinstance(error, LostError):
                raise error
            raise RunStoppedError(f"Worker {rank} on {self._hosts[rank]} failed during {doing}: {error}.")
        if late:
            raise RunStoppedError(self._explain_delay([rank for rank, call in enumerate(calls) if call in late], doing))
        return calls[0].result()

    def _explain_delay(self, late: list[int], doing: str) -> str:
        """One stuck worker keeps all the others waiting in a collective, but those still answer a second call."""
        pings = {rank: replace(self._links[rank], entry="exchange_aside").call("ping") for rank in late}
        wait(pings.values(), _GRACE_S)
        silent = [rank for rank, ping in pings.items() if not ping.done()]
        who = ", ".join(f"{rank} on {self._hosts[rank]}" for rank in (silent or late)[:8])
        advice = "It answers nothing at all." if silent else "If that can take longer, raise cluster.timeout_s."
        return f"Worker {who} did not finish {doing} within {self._timeout_s:g} s. {advice}"
