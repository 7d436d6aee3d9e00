"""A user's environments, tools and agents that keep state, hang, crash or give up."""

import asyncio
import contextlib
import ctypes
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from rlgym import TextEnv, ToolCall, ToolError
from rlgym.text.sandbox import SandboxError


def note(name, value):
    with open(name, "a") as file:
        file.write(json.dumps(value) + "\n")


def always_act(text):
    return [ToolCall("act", {})]


class Board:
    def __init__(self):
        self.moves = []


class Game(TextEnv):
    """Ends after `level` + 1 moves, and scores what it has counted."""

    def __init__(self):
        self.count, self.board = 0, Board()

    def prompt(self, task):
        self.level = task.row["level"]
        return task.messages

    def reply(self, transcript, task):
        self.count += 1
        self.board.moves.append(transcript[-1]["content"])
        return "go" if self.count <= self.level else None

    def score(self, response, task):
        said = [message["content"] for message in task.transcript if message["role"] == "assistant"]
        return {"score": self.count, "own": self.board.moves == said}


class CostlyGame(Game):
    def __init__(self):
        super().__init__()
        note("builds", os.getpid())
        time.sleep(0.05)
        self.index, self.lock, self.rng = {n: str(n) for n in range(200_000)}, threading.Lock(), random.Random()
        self.read = lambda: self.count

    def score(self, response, task):
        note("draws", [self.rng.random(), os.getpid(), id(self.index)])
        return super().score(response, task) | {"score": self.read()}


class LargeGame(Game):
    """What it changes is too large to be copied."""

    def __init__(self):
        super().__init__()
        time.sleep(0.05)
        self.cells = [0.0] * 200_000

    def reply(self, transcript, task):
        self.cells[0] += 1
        return super().reply(transcript, task)

    def score(self, response, task):
        return super().score(response, task) | {"score": self.cells[0]}


class OneTurn(TextEnv):
    def __init__(self):
        self.seen = []

    def prompt(self, task):
        self.level = task.row["level"]
        return task.messages

    def score(self, response, task):
        self.seen.append(response)
        return {"score": self.level + len(self.seen), "own": 1}


class Riddle(TextEnv):
    def prompt(self, task):
        self.number = random.random()
        return [{"role": "user", "content": f"{self.number}?"}]

    def score(self, response, task):
        return response == str(self.number)


class RiddleOnABoard(Riddle):
    def __init__(self):
        self.board = Board()

    def prompt(self, task):
        self.board.moves[:] = [random.random()]
        return [{"role": "user", "content": f"{self.board.moves[0]}?"}]


class RiddleInTheRow(TextEnv):
    """Its prompt draws from what it loads on first use."""

    def prompt(self, task):
        if not hasattr(self, "numbers"):
            self.numbers, self.rng = range(10**9), random.Random()
        task.row["number"] = self.rng.choice(self.numbers)
        return [{"role": "user", "content": f"{task.row['number']}?"}]

    def score(self, response, task):
        return task.transcript[0]["content"] == f"{task.row['number']}?"


class Quiz(TextEnv):
    """Its prompt reads what `tasks` has kept."""

    def tasks(self, split):
        self.questions = ["a?", "ab?"]
        for level in range(2):
            yield {"prompt": "?", "level": level}

    def prompt(self, task):
        return [{"role": "user", "content": self.questions[task.row["level"]]}]

    def score(self, response, task):
        return len(task.transcript[0]["content"])


class QuizWithReplies(Quiz):
    def reply(self, transcript, task):
        return self.questions[0] if len(transcript) < 3 else None


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def start_family():
    """A child, its child, and a daemon that leaves both its parent and its process group."""
    shell = "(setsid sleep 600 & echo $! >> daemons); sleep 600 & echo $$ $! >> children; wait"
    subprocess.run(shell, shell=True, check=False)


def backtrack():
    return re.match("(a+)+$", "a" * 60 + "b")


def fail(error):
    raise error


DEEDS = {
    "work": lambda: 0.25,
    "backtrack": backtrack,
    "hold the GIL": lambda: [ctypes.PyDLL(None).sleep(600) for _ in range(9)],
    "crash": lambda: os._exit(3),
    "start children": start_family,
    "count children": lambda: sum(is_alive(int(pid)) for pid in Path("children").read_text().split()),
    "nap": lambda: time.sleep(0.3),
    "sleep": lambda: time.sleep(600),
    "divide": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "flood": lambda: "<" + "x" * 1000 + ">",
    "refuse": lambda: fail(ToolError("No.")),
    "lose the sandbox": lambda: fail(SandboxError("it did not start")),
    "lose a connection": lambda: fail(ConnectionResetError()),
}


class Workshop(TextEnv):
    """Its tool does the row's deeds, one for each call. It scores the number of calls that it saw return."""

    def __init__(self):
        self.begun = self.returned = 0

    def tools(self, task):
        def act() -> str:
            self.begun += 1
            result = DEEDS[task.row["deeds"][self.begun - 1]]()
            self.returned += 1
            return result

        return [act]

    def score(self, response, task):
        note("results", [task.row["deeds"], [m["content"] for m in task.transcript if m["role"] == "tool"]])
        return self.returned


class Stalling(TextEnv):
    """Does the row's first deed in `reply`, and its second in `score`."""

    def reply(self, transcript, task):
        DEEDS[task.row["deeds"][0]]()

    def score(self, response, task):
        DEEDS[task.row["deeds"][1]]()
        return 1


async def stalling_agent(policy, messages, deeds):
    await policy.chat(messages)
    await asyncio.to_thread(DEEDS[deeds[0]])
    return 1


async def careless_caller(policy, tools, messages):
    await policy.chat(messages, tools.schemas)
    calls = [ToolCall("calculator", {}), ToolCall("calculater", {}), ToolCall("", {}, "It is not JSON.")]
    calls += [ToolCall("calculator", {"expression": "6 * 7"})]
    note("results", [(await tools.call(call))["content"] for call in calls])
    return 1


async def impatient_function(policy, messages):
    reply = await policy.chat(messages)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(policy.chat([{"role": "user", "content": "b"}]), 0.1)
    await asyncio.sleep(1.5)
    note("received", reply.text)


def client_for(base_url, **settings):
    import openai

    http = openai.DefaultHttpxClient(verify=False)  # Reading the certificates takes 20 ms.
    return openai.OpenAI(base_url=base_url, api_key="none", http_client=http, **settings)


def impatient_client(base_url, messages):
    import openai

    with client_for(base_url, timeout=0.3, max_retries=50) as client:
        with contextlib.suppress(openai.APITimeoutError):
            other = [{"role": "user", "content": "b"}]
            client.with_options(max_retries=0).chat.completions.create(model="m", messages=other)
        note("received", client.chat.completions.create(model="m", messages=messages).choices[0].message.content)


def self_judging(base_url, messages):
    import openai

    with client_for(base_url) as client:
        for model in ("mine", "alias", "judge", "mine"):
            try:
                client.chat.completions.create(model=model, messages=messages)
            except openai.NotFoundError as error:
                note("refused", [model, error.message])


def one_request(base_url, messages):
    with client_for(base_url, max_retries=0) as client:
        client.chat.completions.create(model="m", messages=messages)
    return 1


class GivenBoard(TextEnv):
    """Its moves go onto the board that the settings give."""

    def __init__(self, board):
        self.moves = board["moves"]

    def reply(self, transcript, task):
        self.moves.append("move")

    def score(self, response, task):
        return len(self.moves)


_THE_BOARD = GivenBoard({"moves": []})


def the_board():
    return _THE_BOARD


class Notebook:
    def __init__(self, pages):
        self.pages = pages

    def act(self) -> int:
        self.pages.append("page")
        return len(self.pages)


async def note_taker(policy, messages, tools, history):
    history.append((await policy.chat(messages)).message)
    return 10 * len(history) + int((await tools.call(ToolCall("act", {})))["content"])
