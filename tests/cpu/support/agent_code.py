"""A user's tools, environments and agents, for the character tokenizer of tiny.py."""

import asyncio
import json
import time
from pathlib import Path

from rlgym import TextEnv
from rlgym.text.tools.calls import CallFormat, ToolCall


def _format(parse):
    return CallFormat(lambda text: (text, parse(text)), lambda schemas: "", lambda call: "", lambda result: result)


LETTERS = _format(lambda text: [ToolCall("peek", {})] if text[:1].isalpha() else [])
"""An answer that begins with a letter calls `peek`."""
ALWAYS = _format(lambda text: [ToolCall("peek", {})])


class Vault(TextEnv):
    """Every prompt is the same. Only the tool tells the digit, and a guess without it earns nothing."""

    def tasks(self, split):
        return [{"prompt": "?", "answer": digit} for digit in "3917"]

    def tools(self, task):
        def peek() -> str:
            return task.answer

        return [peek]

    def score(self, response, task):
        return float(response[:1] in [message["content"] for message in task.transcript if message["role"] == "tool"])


def vault_agent(base_url, messages, answer):
    """Knows nothing of rltrain."""
    from openai import OpenAI

    tools = [{"type": "function", "function": {"name": "peek", "parameters": {"type": "object", "properties": {}}}}]
    with OpenAI(base_url=base_url, api_key="none", http_client=_http()) as client:
        while True:
            message = client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
            if not message.tool_calls:
                return message.content
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": answer}]


def _http():
    import openai

    return openai.DefaultHttpxClient(verify=False, trust_env=False)  # Reading the certificates takes 20 ms.


class Chatty(TextEnv):
    def __init__(self, turns=3, wait_s=0.0, fail_on=None):
        self.turns, self.wait_s, self.fail_on = turns, wait_s, fail_on

    async def reply(self, transcript, task):
        if task.row.get("level", "") == self.fail_on:
            raise KeyError("the simulator broke")
        await asyncio.sleep(self.wait_s)
        said = sum(message["role"] == "assistant" for message in transcript)
        return None if said >= self.turns else f"and {said}?"

    def score(self, response, task):
        return len(response) % 5 / 4


class Constant(TextEnv):
    def __init__(self, value=0.0):
        self.value = value

    def prompt(self, task):
        return [{"role": "user", "content": f"{self.value:g}"}]

    def score(self, response, task):
        return self.value


class Journal:
    """Writes down what happens to it."""

    def __init__(self, path, wait_s=0.0):
        self._path, self._wait_s, self._calls = Path(path), wait_s, 0

    def _note(self, event):
        with self._path.open("a") as file:
            file.write(json.dumps([event, id(self), self._calls]) + "\n")

    def open(self):
        self._note("open")

    def peek(self) -> int:
        self._calls += 1
        self._note("begin")
        time.sleep(self._wait_s)
        self._note("end")
        return self._calls

    async def close(self):
        self._note("close")


async def forgetful(policy, messages):
    """Drops its first answer from the context, and gives the reward itself."""
    first = await policy.chat(messages)
    second = await policy.chat([{"role": "user", "content": f"{len(first.text)}"}])
    return {"score": len(second.text) / 10, "first": len(first.text)}


async def flaky(policy, messages, level):
    if level == 0:
        raise ConnectionError("no database")
    await policy.chat(messages)


async def never_asks(messages):
    return 1.0


async def misspelt(policy, mesages):
    return 1.0


def blocking(policy):
    return 1.0
