"""One episode's requests to the endpoint. A response becomes part of the episode only when its client receives it."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from rltrain.rollout.openai_format import ChatRequest
from rltrain.rollout.policy import DraftReply, EpisodePolicy
from rltrain.rollout.remote_policy import LimitError, Reply

_POLL_S = 0.5


class OtherModelError(Exception):
    """A request names a model that is not the policy."""


@dataclass(eq=False)
class _Request:
    body: ChatRequest
    sampling: list[asyncio.Task[DraftReply]]
    has_hung_up: Callable[[], bool]
    """Of the client that is to get the responses."""


class ClientRequests:
    """One episode's open requests.

    A request that its client gave up on is joined to the retry, and cancelled if another request comes instead.
    """

    def __init__(self, policy: EpisodePolicy, policy_names: Collection[str]) -> None:
        self.policy, self._names = policy, policy_names
        self._first_name: str | None = None
        self._open: list[_Request] = []
        self._last: tuple[ChatRequest, list[Reply]] | None = None
        self._is_closed = False

    async def respond(self, body: ChatRequest, has_hung_up: Callable[[], bool], is_retry: bool) -> list[Reply]:
        """Runs on the policy's loop. Returns nothing if the client has gone."""
        if self._is_closed:
            raise LimitError("The episode is over.")
        self._check_model(body.model)
        abandoned = [request for request in self._open if request.has_hung_up()]
        request = next((request for request in abandoned if request.body == body), None)
        if not request and is_retry and self._last and self._last[0] == body:
            return self._last[1]  # The client gave up just as it was being sent.
        if not request:
            await self._cancel(abandoned)
            self.policy.require_turns(body.n)
            turns = (self.policy.sample(body.messages, body.tools, body.max_tokens, body.stop) for _ in range(body.n))
            self._open.append(request := _Request(body, [*map(asyncio.create_task, turns)], has_hung_up))
        request.has_hung_up, done = has_hung_up, False
        while not done:
            done = not (await asyncio.wait(request.sampling, timeout=_POLL_S))[1]
            if has_hung_up():
                if request.has_hung_up is has_hung_up:
                    request.has_hung_up = lambda: True  # Its connection is about to be closed.
                return []
        try:
            drafts = [task.result() for task in request.sampling]
        except BaseException:
            await self._cancel([request])
            raise
        if self._is_closed:
            raise LimitError("The episode is over.")
        self._open.remove(request)
        self._last = body, [self.policy.accept(draft) for draft in drafts]
        return self._last[1]

    def close(self) -> None:
        self._is_closed = True
        for task in (task for request in self._open for task in request.sampling):
            if not task.cancel() and not task.cancelled():
                task.exception()  # Else asyncio would print it.

    def _check_model(self, name: str) -> None:
        self._first_name = self._first_name or name
        if name != self._first_name and name not in self._names:
            raise OtherModelError(
                f'A request for the model "{name}" was refused: this address serves only the policy, which the episode '
                f'first called "{self._first_name}". Give another model its own client, or list another name of the '
                "policy in agent.policy_names."
            )

    async def _cancel(self, requests: list[_Request]) -> None:
        """Gives their turns back."""
        self._open = [request for request in self._open if request not in requests]
        tasks = [task for request in requests for task in request.sampling]
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, DraftReply):
                self.policy.discard(outcome)
