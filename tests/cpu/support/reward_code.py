"""Rewards that a user would write for sums, groups and overlapping calls, and a way to score one group with them."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import rlgym

TASK = rlgym.Task([{"role": "user", "content": "ab?"}], "42", {"level": 3})


def named(function):
    return f"{__file__}:{function.__name__}"


def make_rewards(envs=None, has_answers=True, **settings):
    from rltrain.config.schema.reward import RewardConfig
    from rltrain.rewards.scoring import RewardPlan, Rewards

    plan = RewardPlan(envs or {}, frozenset(TASK.row), has_answers)
    return closing(Rewards(plan, RewardConfig(**settings), max_new_tokens=20))


def play(rewards, *responses, task=TASK, env=None, tokens=None):
    from rltrain.rewards.call import RewardCall

    calls = [RewardCall(response, task, 0, env, tokens) for response in responses]

    async def score_group():
        return await rewards.finish(calls, await asyncio.gather(*map(rewards.score, calls)))

    return asyncio.run(score_group())


def item(response, index):
    """The response is a list, with what each term is to return."""
    return eval(response)[index]


def items(responses, index):
    return [eval(response)[index] for response in responses]


def whole_list(responses):
    return eval(responses[0])


def spoken(transcript):
    return {"score": len(transcript), "last": len(transcript[-1]["content"])}


async def votes(responses, transcripts, level):
    assert [transcript[-1]["content"] for transcript in transcripts] == responses
    return [level * responses.count(response) for response in responses]


def both(response, responses):
    return 0


ARRIVED = []


async def meets(response, count):
    """Ends only once `count` calls are inside it."""
    ARRIVED.append(response)
    while len(ARRIVED) < count:
        await asyncio.sleep(0.05)
    return {"score": int(response), "pid": os.getpid()}


async def acts(response):
    await asyncio.sleep(0.05)
    if response == "wait":
        Path("child").write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid))
        await asyncio.sleep(100)
    elif response == "forever":
        Path("waiting").touch()
        await asyncio.sleep(100)
    elif response == "dawdle":
        time.sleep(0.4)
    else:
        exec(response, {"asyncio": asyncio, "os": os, "sys": sys})
    await asyncio.sleep(0.05)
    return os.getpid()


class Worth(rlgym.TextEnv):
    def __init__(self, worth):
        self.worth = worth

    def score(self, response, task):
        return self.worth
