"""Runs one episode to its end: by the built-in loop of calls and replies, or by the user's rollout function."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, nullcontext
from dataclasses import dataclass, field

from rltrain.config.schema.episodes import AgentConfig
from rltrain.data.order import derive_seed
from rltrain.data.prompts import TokenizedPrompt
from rltrain.errors import InputError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rollout.endpoint import Endpoint, most_agents
from rltrain.rollout.episode_pool import RECOVERY_WORKERS, EpisodePool
from rltrain.rollout.episode_spec import EpisodeSpec
from rltrain.rollout.episode_worker import EpisodeCodeError
from rltrain.rollout.function_requests import FunctionRequests
from rltrain.rollout.policy import EpisodePolicy
from rltrain.rollout.remote_episode import AttemptHistory, CrashError, RemoteEpisode, WorkerLostError
from rltrain.rollout.remote_policy import LimitError
from rltrain.rollout.slots import Slots
from rltrain.rollout.toolbox import names_of, with_row_tools
from rltrain.types import Failure, StopReason
from rltrain.user_code.deadlines import OverdueError
from rltrain.user_code.errors import locate

_SHARED_ATTEMPTS, _ATTEMPTS = 8, 40
_SILENCE_MARGIN_S = 10.0


@dataclass
class EpisodeResult:
    """How an episode ended, before its reward."""

    policy: EpisodePolicy
    """That of the last attempt."""
    returned: str | RewardOutcome | None = None
    """What the rollout function returned."""
    failure: RewardOutcome | None = None
    timed_out: bool = False
    counts: dict[str, float] = field(default_factory=dict)
    env_score: RewardOutcome | None = None
    """By the environment that the episode was run on."""


ToScore = Callable[[EpisodeResult], RewardCall | None]
"""What the environment is to score, if anything."""


class Agent:
    """The agent loop of a run's episodes: the policy's turns, the tools' calls and the environment's replies.

    The user's code runs in worker processes. An episode that has none to run before its reward needs no worker.
    """

    def __init__(self, spec: EpisodeSpec, config: AgentConfig) -> None:
        self.spec, self.config = spec, config
        self._tool_slots = Slots(config.tool_concurrency)
        self._endpoint = Endpoint(config.policy_names) if spec.function and spec.function.takes("base_url") else None
        self._agent_slots = Slots(most_agents()) if self._endpoint else None
        plan = spec.plan()
        silence_s = max(config.idle_limit_s, config.tool_timeout_s, spec.reward.timeout_s) + _SILENCE_MARGIN_S
        self._pool = EpisodePool(plan, silence_s) if plan else None
        self._width = plan.workers if plan else 0

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if self._endpoint:
            self._endpoint.close()

    async def run(self, policy: EpisodePolicy, prompt: TokenizedPrompt, seed: int, to_score: ToScore) -> EpisodeResult:
        """Raises only for a fault of the engine, or code that does not load. Any other costs this episode alone."""
        if not (self._pool and self.spec.needs_worker(prompt.env, prompt.task)):
            return await self._attempt(None, policy, prompt, seed)
        history = AttemptHistory()
        while True:
            async with AsyncExitStack() as stack:
                if self._agent_slots:
                    await stack.enter_async_context(self._agent_slots)
                width = max(self._width, RECOVERY_WORKERS) if history.losses else self._width
                lease = self._pool.alone() if history.alone else self._pool.shared(width)
                worker = await stack.enter_async_context(lease)
                episode = RemoteEpisode(worker, history, self.config, self._tool_slots)
                stack.push_async_callback(episode.close)
                try:
                    result = await self._attempt(episode, policy, prompt, seed)
                    await self._score(episode, result, to_score)
                    return result
                except WorkerLostError as error:
                    history.losses += 1
                    history.alone |= history.losses >= _SHARED_ATTEMPTS
                    if history.losses == _ATTEMPTS:
                        return EpisodeResult(policy, failure=_failure(error))
            policy = policy.again()

    async def _attempt(
        self, episode: RemoteEpisode | None, policy: EpisodePolicy, prompt: TokenizedPrompt, seed: int
    ) -> EpisodeResult:
        result, deadline = EpisodeResult(policy), None
        try:
            if episode:
                await episode.make(prompt.env, prompt.task, derive_seed(seed, "env"))
                policy.parse = episode.parse if self.spec.has_own_parser else policy.parse
            async with (deadline := asyncio.timeout(self.config.timeout_s)):
                if episode:
                    await episode.open_tools()
                if episode and self.spec.function:
                    result.returned = await self._call_function(episode, policy, prompt, seed)
                else:
                    await self._converse(episode, policy, prompt)
        except Exception as error:
            if isinstance(error, InputError) and not deadline:
                raise
            if deadline and deadline.expired():
                policy.cut, result.timed_out = StopReason.TIME, True
            elif policy.last is None or not self._is_limit(error, policy):
                result.failure = _failure(error)
        finally:
            policy.close()
        if policy.fault:
            raise policy.fault
        if episode:
            if episode.lost:
                raise episode.lost
            result.failure = _failure(episode.outage) if episode.outage else result.failure
            if episode.setup.schemas:
                result.counts = {"tools/calls": episode.calls, "tools/errors": episode.errors}
        return result

    def _is_limit(self, error: Exception, policy: EpisodePolicy) -> bool:
        if isinstance(error, EpisodeCodeError):  # A client has its own error for a refused request.
            return error.is_limit or bool(policy.cut and self._endpoint)
        return isinstance(error, LimitError)

    async def _converse(self, episode: RemoteEpisode | None, policy: EpisodePolicy, prompt: TokenizedPrompt) -> None:
        messages, runnable = list(prompt.messages), episode.setup.schemas if episode else []
        schemas, only_described = with_row_tools(runnable, prompt.task.tools), names_of(prompt.task.tools)
        only_described -= names_of(runnable)
        while True:
            reply = await policy.chat(messages, schemas)
            messages.append(reply.message)
            if reply.stop_reason.cut_off or not episode:
                return
            # Nothing can run a tool that only the row describes, so a call of it is the policy's response.
            if runnable and reply.calls and only_described.isdisjoint(call.name for call in reply.calls.values()):
                if not policy.has_turns_left():  # Nobody would read the results.
                    policy.cut = StopReason.TURNS
                    return
                messages += [await episode.call_tool(c) | {"tool_call_id": name} for name, c in reply.calls.items()]
            elif self.spec.replies(prompt.env):
                follow_up = await episode.call("reply", (messages,), self.config.idle_limit_s)
                if follow_up is None:
                    return
                messages.append(follow_up)
            else:
                return

    async def _call_function(
        self, episode: RemoteEpisode, policy: EpisodePolicy, prompt: TokenizedPrompt, seed: int
    ) -> str | RewardOutcome | None:
        async with aclosing(FunctionRequests(episode, policy)) as requests:
            with self._endpoint.serving(policy) if self._endpoint else nullcontext() as base_url:
                arguments, limit_s = (prompt.messages, seed, base_url), self.config.idle_limit_s
                returned: str | RewardOutcome | None = await episode.call(
                    "call_function", arguments, limit_s, on_event=requests.handle, waited_until=requests.waited_until
                )
                return returned

    async def _score(self, episode: RemoteEpisode, result: EpisodeResult, to_score: ToScore) -> None:
        """Before the tools are closed, since the score may look at what they hold."""
        call = to_score(result)
        if call and self.spec.scores_in_episode(call.env):
            try:
                if result.timed_out and episode.worker.end:
                    raise OverdueError("agent.timeout_s passed in a call that could not be stopped")
                arguments = call.response, call.task.transcript, call.seed
                result.env_score = await episode.call("score", arguments, self.spec.reward.timeout_s)
            except (OverdueError, CrashError, EpisodeCodeError) as error:
                result.env_score = _failure(error)
        is_checked = episode.setup.shares_state and not episode.worker.end
        if is_checked and await episode.call("was_disturbed", (), self.config.idle_limit_s):
            raise WorkerLostError("other episodes changed its environment")


def _failure(error: Exception) -> RewardOutcome:
    if isinstance(error, EpisodeCodeError):
        return RewardOutcome(failure=Failure.ERROR, detail=str(error), excused=error.excused)
    if isinstance(error, OverdueError):
        return RewardOutcome(failure=Failure.TIMEOUT, detail=str(error))
    if isinstance(error, CrashError | WorkerLostError):
        return RewardOutcome(failure=Failure.ERROR, detail=str(error), excused=True)
    return RewardOutcome(failure=Failure.ERROR, detail=locate(error))
