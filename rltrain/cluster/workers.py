"""The driver's end of the training workers: it calls them all at once, and names the one that fails."""

import logging
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import ray
import torch

from rltrain.backends.proxy import Proxy
from rltrain.backends.roster import Roster
from rltrain.cluster.actors import ActorLink, DiedError
from rltrain.config.schema.trainer import TrainerConfig
from rltrain.engines.link import in_background, opened
from rltrain.errors import LostError, RunStoppedError, describe

log = logging.getLogger(__name__)

# A worker's peers often report a broken connection before Ray reports its death.
_GRACE_S = 3.0


class Workers:
    def __init__(self, links: Sequence[ActorLink], hosts: Sequence[str], on_gpus: bool, timeout_s: float) -> None:
        self._links, self._hosts, self._timeout_s = links, hosts, timeout_s
        self._broken: BaseException | None = None
        address = self._wait([links[0].call("listen", hosts[0])], "starting")
        meeting = len(links), address, on_gpus, timeout_s + 60  # The driver's deadline comes first, and says more.
        self._wait([link.call("join", rank, *meeting) for rank, link in enumerate(links)], "starting")

    def build(self, roster: Roster, config: TrainerConfig, loss: str) -> dict[str, Proxy]:
        roles, lines = self._all("loading", "build", roster, config, loss)
        for level, line in lines:
            log.log(level, line)
        return {role: Proxy(partial(self._run, role)) for role in roles}

    def _run(self, role: str, method: str, *args: Any) -> Any:
        result = self._all(f"the {role}'s {method}", "run", role, method, args, torch.initial_seed())
        return partial(self._write_snapshot, role) if method == "snapshot" else result

    def _write_snapshot(self, role: str, folder: Path) -> None:
        calls = [replace(link, entry="exchange_aside").call("write_snapshot", role, folder) for link in self._links]
        self._wait(calls, f"the {role}'s save")

    def _all(self, doing: str, method: str, *args: Any) -> Any:
        if self._broken:  # The others may be stuck in a collective.
            raise self._broken
        try:
            stored = in_background(partial(ray.put, cloudpickle.dumps((method, args))))
            if not wait([stored], self._timeout_s).done:
                raise RunStoppedError(f"Ray on the driver's node has not answered for {self._timeout_s:g} s.")
            if error := stored.exception():
                raise RunStoppedError(f"Ray on the driver's node has failed. {describe(error)}.")
            message = stored.result()
            return self._wait([opened(link.exchange(message)) for link in self._links], doing)
        except BaseException as error:
            self._broken = error
            raise

    def _wait(self, calls: list[Future[Any]], doing: str) -> Any:
        """Returns the first worker's result."""
        done, late = wait(calls, self._timeout_s, FIRST_EXCEPTION)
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
        names = ", ".join(f"{rank} on {self._hosts[rank]}" for rank in (silent or late)[:8])
        advice = "It answers nothing at all." if silent else "If that can take longer, raise cluster.timeout_s."
        return f"Worker {names} did not finish {doing} within {self._timeout_s:g} s. {advice}"
