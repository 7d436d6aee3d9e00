"""Tries a reward on right and wrong responses. A random model never gives a right one, so training would not."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from statistics import fmean

from rlgym.scoring.numbers import as_text
from rltrain.config.schema.reward import RewardConfig
from rltrain.data.prompts import Prompt
from rltrain.errors import InputError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.scoring import Rewards
from rltrain.types import Failure

_ROWS = 8
_WRONG = "I am not sure."


def try_reward(rewards: Rewards, config: RewardConfig, sets: Sequence[Sequence[Prompt]]) -> str:
    """Returns a sentence about the scores."""
    rows = [row for prompts in sets for row in _sample(prompts)]
    scored: dict[str, list[float]] = {}

    async def score_all() -> None:
        for row in rows:
            trials = {} if row.task.answer is None else {"their reference answers": as_text(row.task.answer)}
            trials[f'"{_WRONG}"'] = _WRONG
            # As one group, so that a function that compares responses has something to compare.
            calls = [_call(row, response) for response in trials.values()]
            outcomes = await rewards.finish(calls, await asyncio.gather(*map(rewards.score, calls)))
            for (name, response), outcome in zip(trials.items(), outcomes, strict=True):
                _refuse_failure(outcome, config, f"{row.place}, given the response {response!r:.80}")
                scored.setdefault(name, []).extend([] if outcome.score is None else [outcome.score])

    asyncio.run(score_all())
    means = (f"{f'{fmean(scores):.3g}' if scores else 'no score'} for {name}" for name, scores in scored.items())
    return f"On {len(rows)} rows, the reward's mean is {' and '.join(means)}."


def unhandled_failures(config: RewardConfig) -> dict[Failure, str]:
    """The kinds that have no fixed score, and the setting that would give them one."""
    settings = {Failure.ERROR: "on_error", Failure.TIMEOUT: "on_timeout"}
    return {failure: f"reward.{key}" for failure, key in settings.items() if isinstance(getattr(config, key), str)}


def _call(row: Prompt, response: str) -> RewardCall:
    transcript = [*row.messages, {"role": "assistant", "content": response}]
    return RewardCall(response, replace(row.task, transcript=transcript), seed=0, env=row.env)


def _refuse_failure(outcome: RewardOutcome, config: RewardConfig, where: str) -> None:
    culprit = config.function or ("that term" if config.terms else "the environment")
    failed = f"The reward failed on {where}: {outcome.detail.rstrip('.')}."
    if outcome.excused:
        raise InputError(f"{failed} A run would leave such responses out. Mend {culprit}.")
    if outcome.failure and (setting := unhandled_failures(config).get(outcome.failure)):
        raise InputError(
            f"{failed} A run would give such responses no credit. "
            f"Mend {culprit} or, if that is expected, set {setting} to a score."
        )


def _sample(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Rows from all over, and the first of each layout: a fault often lies in one source's rows alone."""
    layouts: dict[object, int] = {}
    for index, item in enumerate(prompts):
        row = item.task.row
        layouts.setdefault((item.env, str(row.get("data_source")), *((name, type(row[name])) for name in row)), index)
    spread = range(0, len(prompts), max(1, ceil(len(prompts) / _ROWS)))
    return [prompts[index] for index in sorted({*spread, *list(layouts.values())[:_ROWS]})]
