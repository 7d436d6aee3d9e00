"""What the calling script defines works in the processes that run it."""

import sys
from contextlib import closing
from pathlib import Path
from types import ModuleType

import pytest
import tiny

import rlgym
from rltrain.rollout.filters import FilterProcess, ScoredGroup
from rltrain.types import StopReason, Trajectory
from rltrain.user_code.env_instances import EnvInstances, EnvSpec

SCRIPT = """
from __future__ import annotations

import dataclasses, enum, functools
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from rlgym import TextEnv, ToolCall

LARGEST = 5

class Unit(enum.Enum):
    FEET = "feet"

@dataclasses.dataclass
class Length:
    unit: Unit

class Options(BaseModel):
    unit: Unit

@functools.cache
def factor():
    return 3

def convert(length: Length, way: Literal["up", "down"], options: Options | None = None) -> int:
    return factor()

def parse(text):
    return [ToolCall("convert", {"length": {"unit": "feet"}, "way": "up"}), ToolCall("add", {"amount": "4"})]

class Sum(TextEnv):
    total = 0

    def tools(self, task):
        def add(amount: Annotated[int, Field(le=LARGEST)]) -> str:
            self.total += amount
            return "a"

        return [add]

    def score(self, response, task):
        return self.total

def bonus(response):
    return factor() / 10

def keep(rewards):
    return rewards[0] < LARGEST

class Counter(TextEnv):
    replies = 0

    def reply(self, transcript, task):
        self.replies += 1

    def score(self, response, task):
        return self.replies

counter = Counter()

def the_counter():
    return counter
"""


@pytest.fixture(autouse=True)
def script(monkeypatch):
    (file := Path("script.py").resolve()).write_text(SCRIPT)
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    exec(compile(SCRIPT, file, "exec"), vars(main))
    return main


@pytest.fixture
def play(train):
    """The metrics of one step, in which every token ends a response."""
    given = {"trainer.steps": 1, "reward.function": None, "rollout.stop": tiny.TOKENS}
    return lambda **settings: tiny.read_metrics(train(**given | settings))[-1]


def test_tools_with_postponed_annotations_and_a_cached_function(play):
    agent = {"tools": ["__main__:convert"], "call_format": "__main__:parse", "max_turns": 2}
    terms = [{"name": "sum"}, {"name": "bonus", "function": "__main__:bonus"}]
    metrics = play(**{"env.id": "__main__:Sum", "agent": agent, "reward.terms": terms})
    assert (metrics["tools/calls"], metrics["tools/errors"]) == (2, 0)
    assert metrics["reward/mean"] == pytest.approx(4.3)


def test_a_factorys_one_object_is_refused_once_episodes_change_a_part_that_its_copies_share(script):
    script.counter.board, task = bytearray(2**21), rlgym.Task([])
    instances = EnvInstances(EnvSpec(script.the_counter, {}))
    instance = instances.make(task, seed=0)
    instance.env.board[0] = 1
    assert instances.was_disturbed(instance)
    with pytest.raises(rlgym.OutageError, match="same object each time"):
        instances.make(task, seed=1)


@pytest.mark.posix
def test_the_filter_of_an_asynchronous_run():
    groups = [ScoredGroup(rlgym.Task([]), [Trajectory([], reward, StopReason.STOP, 0, row=0)]) for reward in (4, 6)]
    with closing(FilterProcess("__main__:keep", timeout_s=60)) as keeps:
        assert [keeps(group) for group in groups] == [True, False]
