"""A run's reward: which scorers a response goes to, and how their scores add up. Loads no torch."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rltrain.config.schema.reward import LENGTH_PENALTY, RewardConfig, RewardTermConfig
from rltrain.errors import InputError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.judge import Judge
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.pool import WorkerPool
from rltrain.rewards.sources import EnvSource, FunctionSource, ModelSource, RewardSource
from rltrain.types import Failure
from rltrain.user_code.env_instances import EnvSpec


@dataclass(frozen=True)
class RewardPlan:
    """What a run's data and environments offer to its reward."""

    envs: dict[str, EnvSpec]
    """By the key that a `RewardCall` gives."""
    columns: frozenset[str]
    """Those that every row has."""
    has_answers: bool
    scored_in_episodes: frozenset[str] = frozenset()
    """The environments that score where the episode ran, and so need no workers here."""


@dataclass(frozen=True)
class _Term:
    """One addend of the reward."""

    scorer: WorkerPool | Judge | None
    """None: the environment of each call."""
    name: str | None = None
    """None for a reward that is not a sum."""
    weight: float = 1.0

    @property
    def per_group(self) -> bool:
        return self.scorer is not None and self.scorer.per_group

    @property
    def is_model(self) -> bool:
        """A judge or a reward model, whose failure is the response's fault only if it has refused the response."""
        return isinstance(self.scorer, Judge) or (self.scorer is not None and self.scorer.is_model)

    async def score_group(self, calls: Sequence[RewardCall]) -> list[RewardOutcome]:
        """One response can make a function raise for its whole group. Trying each alone shows which did."""
        assert self.scorer
        outcomes = await self.scorer.score(calls)
        if self.is_model or len(calls) == 1 or not all(o.failure is Failure.ERROR and not o.excused for o in outcomes):
            return outcomes
        alone = [outcome for [outcome] in await asyncio.gather(*(self.scorer.score([call]) for call in calls))]
        sound = [call for call, outcome in zip(calls, alone, strict=True) if not outcome.failure]
        if not 0 < len(sound) < len(calls):
            return outcomes
        again = iter(await self.scorer.score(sound))
        return [outcome if outcome.failure else next(again) for outcome in alone]


class Rewards:
    """A run's reward: its terms, their workers and the length penalty. Making one refuses what cannot load.

    Any thread's event loop may call `score` and `finish`.
    """

    def __init__(self, plan: RewardPlan, config: RewardConfig, max_new_tokens: int) -> None:
        self._plan, self._config = plan, config
        self._full_tokens = config.length_penalty.full_tokens or max_new_tokens
        self._slots = threading.Semaphore(config.workers)
        self._pools: list[tuple[RewardSource, WorkerPool]] = []
        self._judges: list[Judge] = []
        try:
            self._terms = [_Term(self._scorer(term), term.name, term.weight) for term in config.terms]
            if not config.terms:
                function = self._function("reward", config.function, config.args) if config.function else None
                self._terms = [_Term(function)]
            envs_score = any(term.scorer is None for term in self._terms)
            self._envs = {
                key: self._pool(EnvSource(replace(env, alone=False)))
                for key, env in plan.envs.items()
                if (envs_score or env.alone) and key not in plan.scored_in_episodes
            }
            for started in [pool.start() for _, pool in self._pools]:
                started.result()
        except BaseException:
            self.close()
            raise

    def _scorer(self, term: RewardTermConfig) -> WorkerPool | Judge | None:
        key = term.key
        if term.function:
            return self._function(key, term.function, term.args)
        if term.model:
            return self._pool(ModelSource(key, term.model, term.device))
        if term.judge:
            self._judges.append(Judge(f"{key}.judge", term.judge, self._config.timeout_s, self._plan.has_answers))
            return self._judges[-1]
        if all(env.alone for env in self._plan.envs.values()):
            raise InputError(
                f"{key} stands for the environment's score, but the run has no environment. "
                "Set env.id, or give the term a function, a model or a judge."
            )
        return None

    def _function(self, key: str, name: str, args: dict[str, Any]) -> WorkerPool:
        return self._pool(FunctionSource(key, name, args, self._plan.columns, self._plan.has_answers))

    def _pool(self, source: RewardSource) -> WorkerPool:
        for known, pool in self._pools:
            if known == source:
                return pool
        if isinstance(source, ModelSource):
            pool = WorkerPool(source, self._config.timeout_s, 1, threading.Semaphore())
        else:
            pool = WorkerPool(source, self._config.timeout_s, self._config.workers, self._slots)
        self._pools.append((source, pool))
        return pool

    def _alone(self, call: RewardCall) -> bool:
        return call.env is not None and self._plan.envs[call.env].alone

    async def score(self, call: RewardCall, env_score: RewardOutcome | None = None) -> RewardOutcome:
        """The sum of the terms that need only this response. `finish` adds the rest.

        `env_score` is given for an environment that has scored in the episode's own worker.
        """

        async def score_term(term: _Term) -> RewardOutcome:
            scorer = term.scorer or self._envs.get(call.env or "")
            if scorer is None:
                return env_score or RewardOutcome(None if term.name or call.env else 0.0)
            return (await scorer.score([call]))[0]

        terms = [_Term(None)] if self._alone(call) else [term for term in self._terms if not term.per_group]
        total = RewardOutcome()
        for term, outcome in zip(terms, await asyncio.gather(*map(score_term, terms)), strict=True):
            total = _add(total, term, outcome)
        return total

    async def finish(self, calls: Sequence[RewardCall], outcomes: Sequence[RewardOutcome]) -> list[RewardOutcome]:
        """Adds the terms that take a whole group, and the length penalty, to the outcomes of one group."""
        totals, terms = list(outcomes), [term for term in self._terms if term.per_group]
        places = [i for i, total in enumerate(totals) if not (total.final or total.failure or self._alone(calls[i]))]
        if places:
            group = [calls[i] for i in places]
            scored = await asyncio.gather(*(term.score_group(group) for term in terms))
            for term, results in zip(terms, scored, strict=True):
                for i, outcome in zip(places, results, strict=True):
                    totals[i] = _add(totals[i], term, outcome)
        return [self._penalise(total, call.tokens) for call, total in zip(calls, totals, strict=True)]

    def _penalise(self, outcome: RewardOutcome, tokens: int | None) -> RewardOutcome:
        """DAPO's soft overlong punishment (Yu et al., 2025): 0 up to `free_tokens`, then a line down to -coef."""
        free, coef = self._config.length_penalty.free_tokens, self._config.length_penalty.coef
        if free is None or tokens is None or outcome.score is None:
            return outcome
        share = min(free - tokens, 0) / (self._full_tokens - free)
        penalty = coef * max(share, -1.0)
        parts = {f"own_{name}" if name == LENGTH_PENALTY else name: value for name, value in outcome.parts.items()}
        return replace(outcome, score=outcome.score + penalty, parts={**parts, LENGTH_PENALTY: penalty})

    def close(self) -> None:
        for _, pool in self._pools:
            pool.stop()
        for _, pool in self._pools:
            pool.close()
        for judge in self._judges:
            judge.close()


def _add(total: RewardOutcome, term: _Term, outcome: RewardOutcome) -> RewardOutcome:
    if term.name is None:
        return outcome
    detail = f'the term "{term.name}": {outcome.detail}'
    excused = outcome.excused or (term.is_model and not outcome.refused)
    if outcome.failure and not term.weight:  # It only logs.
        return replace(total, detail=total.detail or detail)
    # One term's outage does not excuse what the response did to another.
    if outcome.failure and (not total.failure or (total.excused and not excused)):
        return RewardOutcome(failure=outcome.failure, detail=detail, excused=excused)
    if total.failure:
        return total
    # A term's name has no slash, so no two parts can meet.
    parts = {**total.parts, **{f"{term.name}/{name}": value for name, value in outcome.parts.items()}}
    if outcome.score is None:
        return replace(total, parts=parts)
    score = (total.score or 0.0) + term.weight * outcome.score
    return replace(total, score=score, parts={**parts, term.name: outcome.score})
