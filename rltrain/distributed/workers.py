"""The driver's end of the training workers: it calls them all at once, and names the one that fails."""

import logging
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

import cloudpickle
import ray
import torch
from torch import Tensor

from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Loss, PassResult
from rltrain.backends.shares import InputSpec, Share, ShareResult, run_pass
from rltrain.config.schema.model import Recomputation
from rltrain.config.schema.trainer import TrainerConfig
from rltrain.distributed.actors import ActorClient
from rltrain.errors import LostError, RltrainError, RunStoppedError, describe
from rltrain.rpc.client import in_background, opened
from rltrain.rpc.messages import DiedError
from rltrain.types import Trajectory
from rltrain.user_code import deadlines

log = logging.getLogger(__name__)

# A worker's peers often report a broken connection before Ray reports its death.
_GRACE_S = 3.0
_PING_S = 30.0
_TICK_S = 0.5
_FAIL_TOGETHER = ("optim_step", "load")
"""Where all workers refuse one of these calls, none has changed its model or is left in a collective."""


class Workers:
    """The training workers, as one process group. After most failures they can only save."""

    def __init__(self, clients: Sequence[ActorClient], hosts: Sequence[str], on_gpus: bool, timeout_s: float) -> None:
        self.clients, self._hosts, self._timeout_s = clients, hosts, timeout_s
        self.broken = False
        self._numbers, self._unwanted = count(), list[int]()
        """The numbers of the workers' snapshots, and those that nothing will write any more."""
        [address] = self._wait([clients[0].call("listen", hosts[0])], "starting")
        patience_s = timeout_s + 60  # The driver's deadline comes first, and says more.
        group = len(clients), address, on_gpus, patience_s
        self._wait([client.call("join", rank, *group) for rank, client in enumerate(clients)], "starting")

    def build(self, specs: ModelSpecs, config: TrainerConfig) -> dict[str, "RemoteModel"]:
        """The models, by role."""
        inputs, logs = zip(*self._all("loading", "build", specs, config), strict=True)
        for level, line in logs[0]:
            log.log(level, line)
        return {role: RemoteModel(self, role, [own[role] for own in inputs]) for role in inputs[0]}

    def input_specs(self, role: str) -> list[InputSpec]:
        return self._all(f"the {role}'s refit", "input_spec", role)

    def run(self, role: str, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls that method of the model on every worker, and returns the first one's result."""
        message = cloudpickle.dumps(("run", (role, method, args, kwargs, torch.initial_seed())))
        return self._send(f"the {role}'s {method}", [message] * len(self.clients), method in _FAIL_TOGETHER)[0]

    def run_shares(self, role: str, call: str, shares: list[Share]) -> list[ShareResult]:
        """`call` is `score` or `forward_backward`."""
        return self._send(f"the {role}'s {call}", share_messages(role, call, shares))

    def snapshot(self, role: str) -> Callable[[Path], None]:
        self._all(f"the {role}'s snapshot", "snapshot", role, number := next(self._numbers))

        def write(folder: Path) -> None:
            self.run_aside(f"the {role}'s save", "write_snapshot", number, folder)

        weakref.finalize(write, self._unwanted.append, number)
        return write

    def run_aside(self, doing: str, method: str, *args: Any) -> list[Any]:
        """In each worker's second thread, which answers even while the first is stuck."""
        if self.broken and not self._all_respond():
            raise RunStoppedError("A worker that holds part of it no longer answers.")
        return self._wait(self._call_aside(method, *args), doing)

    def _call_aside(self, method: str, *args: Any) -> list[Future[Any]]:
        return [replace(client, entry="exchange_aside").call(method, *args) for client in self.clients]

    def _all_respond(self) -> bool:
        done, late = wait(self._call_aside("ping"), min(self._timeout_s, _PING_S), FIRST_EXCEPTION)
        return not late and not any(ping.exception() for ping in done)

    def _all(self, doing: str, method: str, *args: Any) -> list[Any]:
        return self._send(doing, [cloudpickle.dumps((method, args))] * len(self.clients))

    def _send(self, doing: str, messages: list[bytes], may_refuse: bool = False) -> list[Any]:
        """`messages` are by rank. With `may_refuse`, an error that every worker raises leaves them fit to go on."""
        if self.broken:  # The others may be stuck in a collective.
            raise RunStoppedError("The workers cannot go on after a failure.")
        if dropped := [self._unwanted.pop() for _ in range(len(self._unwanted))]:
            self._all(doing, "drop_snapshots", dropped)
        calls: list[Future[Any]] = []
        try:
            stored = self._store(messages)
            calls = [opened(client.exchange(message)) for client, message in zip(self.clients, stored, strict=True)]
            return self._wait(calls, doing)
        except BaseException:
            refusals = sum(call.done() and isinstance(call.exception(), RltrainError) for call in calls)
            self.broken = not (may_refuse and refusals == len(self.clients))
            raise

    def _store(self, messages: list[bytes]) -> list[Any]:
        """References to them in Ray's object store. A message for several workers is stored once."""
        distinct = {id(message): message for message in messages}
        storing = in_background(lambda: {key: ray.put(message) for key, message in distinct.items()})
        if not wait([storing], self._timeout_s).done:
            raise RunStoppedError(f"Ray on the driver's node has not answered for {self._timeout_s:g} s.")
        if error := storing.exception():
            raise RunStoppedError(f"Ray on the driver's node has failed. {describe(error)}.")
        return [storing.result()[id(message)] for message in messages]

    def _wait(self, calls: list[Future[Any]], doing: str) -> list[Any]:
        """Returns the results, by rank."""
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
        return [call.result() for call in calls]

    def _explain_delay(self, late: list[int], doing: str) -> str:
        """One stuck worker keeps all the others waiting in a collective, but those still answer a second call."""
        pings = {rank: replace(self.clients[rank], entry="exchange_aside").call("ping") for rank in late}
        wait(pings.values(), _GRACE_S)
        silent = [rank for rank, ping in pings.items() if not ping.done()]
        who = ", ".join(f"{rank} on {self._hosts[rank]}" for rank in (silent or late)[:8])
        advice = "It answers nothing at all." if silent else "If that can take longer, raise cluster.timeout_s."
        return f"Worker {who} did not finish {doing} within {self._timeout_s:g} s. {advice}"


def share_messages(role: str, call: str, shares: list[Share]) -> list[bytes]:
    """The pickled call for each worker. Workers that have the same share get the same message."""
    distinct, seed = {id(share): share for share in shares}, torch.initial_seed()
    messages = {key: cloudpickle.dumps(("run_share", (role, call, share, seed))) for key, share in distinct.items()}
    return [messages[id(share)] for share in shares]


@dataclass(frozen=True)
class RemoteModel:
    """A `Backend` or a `Scorer`. In a pass each worker gets its own share; any other call goes to all as it is."""

    workers: Workers
    role: str
    specs: list[InputSpec]
    """By rank."""

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        return run_pass(self.specs, partial(self.workers.run_shares, self.role, "score"), trajectories).scores

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss, weight: float = 1.0) -> PassResult:
        run = partial(self.workers.run_shares, self.role, "forward_backward")
        try:
            return run_pass(self.specs, run, trajectories, loss, weight)
        except BaseException:
            with suppress(RunStoppedError):  # Workers that have failed apply no gradient any more.
                self.zero_grad()
            raise

    def refit(self, micro_batch_tokens: int, recomputation: Recomputation) -> None:
        self.workers.run(self.role, "refit", micro_batch_tokens, recomputation)
        self.specs[:] = self.workers.input_specs(self.role)

    def halt(self) -> int:
        return int(max(self.workers.run_aside(f"the {self.role}'s halt", "halt", self.role)))

    def save(self, folder: Path) -> None:
        if self.workers.broken:
            self.workers.run_aside(f"the {self.role}'s save", "rescue", self.role, folder)
        else:
            self.workers.run(self.role, "save", folder)

    def snapshot(self) -> Callable[[Path], None]:
        return self.workers.snapshot(self.role)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self.workers.run, self.role, method)
