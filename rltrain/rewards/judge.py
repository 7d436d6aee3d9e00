"""Has a language model behind an OpenAI-compatible address mark each response."""

import asyncio
import json
import os
import re
import threading
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from rlgym.scoring.numbers import as_text
from rlgym.scoring.reasoning import after_reasoning
from rlgym.text.env import Message
from rltrain.config.encoding import open_text
from rltrain.config.schema.judge import JudgeConfig
from rltrain.errors import InputError, describe
from rltrain.rewards.call import RewardCall
from rltrain.rewards.judge_client import BadRequestError, JudgeClient, JudgeError
from rltrain.rewards.outcome import RewardOutcome
from rltrain.types import Failure

_TASK = "<task>\n{prompt}\n</task>\n\n<response>\n{response}\n</response>\n\n"
_WITH_ANSWER = _TASK + "<reference>\n{answer}\n</reference>\n\nGiven the reference, is the response correct?"
_WITHOUT_ANSWER = _TASK + "Is the response correct?"
_FORMAT = '\n\nEnd your reply with a line "Mark: N", where N is a number from 0 (worst) to {scale:g} (best).'
_FIELD = re.compile(r"\{(prompt|response|answer|transcript)\}")
# Only at the very end, so that a mark which the judge quotes from the response on its way does not count.
_MARK = re.compile(r"(?:\A|\bmark\s*:)\s*(\d+(?:\.\d+)?)(?:\s*/\s*(\d+(?:\.\d+)?))?\.?\Z", re.IGNORECASE)
_TAG = re.compile(r"<(/?(?:task|response|reference))>")


class Judge:
    """A reward that asks a language model. It has an event loop of its own, since the callers' loops come and go."""

    per_group = False

    def __init__(self, key: str, config: JudgeConfig, timeout_s: float, has_answers: bool) -> None:
        self._config, self._timeout_s = config, timeout_s
        self._question = _read_question(f"{key}.prompt", config.prompt, has_answers)
        self._client = JudgeClient(key, config, timeout_s)
        self._slots, self._loop = asyncio.Semaphore(config.concurrency), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="reward-judge", daemon=True)
        self._thread.start()

    async def score(self, calls: Sequence[RewardCall]) -> list[RewardOutcome]:
        [call] = calls
        return [await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._mark(call), self._loop))]

    async def _mark(self, call: RewardCall) -> RewardOutcome:
        try:
            async with self._slots:
                reply = await self._client.ask(self._render_question(call))
            return RewardOutcome(_read_mark(reply, self._config.scale))
        except TimeoutError:
            return RewardOutcome(failure=Failure.TIMEOUT, detail=f"the judge gave no mark within {self._timeout_s:g} s")
        except JudgeError as error:
            problem, words = error.args
            # A server that refuses a key may repeat it.
            secret = self._client.secret
            words = " ".join((words.replace(secret, "***") if secret else words).split())
            shown = words if len(words) <= 200 else f"{words[:100]} ... {words[-100:]}"
            refused = isinstance(error, BadRequestError)
            return RewardOutcome(failure=Failure.ERROR, detail=f"{problem}: {shown}", refused=refused)

    def _render_question(self, call: RewardCall) -> str:
        task = call.task
        values = {
            "prompt": task.messages[0]["content"] if len(task.messages) == 1 else _transcript(task.messages),
            "response": after_reasoning(call.response),
            "answer": "" if task.answer is None else as_text(task.answer),
            "transcript": _transcript(call.conversation),
        }
        question = self._question or _with_unused_tags(_WITHOUT_ANSWER if task.answer is None else _WITH_ANSWER, values)
        return _FIELD.sub(lambda field: values[field[1]], question) + _FORMAT.format(scale=self._config.scale)

    def close(self) -> None:
        async def end() -> None:
            asking = asyncio.all_tasks() - {asyncio.current_task()}
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
            await self._client.close()

        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(end(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


def _with_unused_tags(question: str, values: dict[str, str]) -> str:
    """The question in tags that no value holds, so that a response cannot close its part and write a reference."""
    text = "".join(values.values()).lower()
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    unused = (end for end in suffixes if not re.search(rf"<\s*/?\s*(?:task|response|reference){end}\s*>", text))
    return _TAG.sub(rf"<\1{next(unused)}>", question)


def _transcript(messages: Sequence[Message]) -> str:
    def render(message: Message) -> str:
        calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        return "\n".join([f"{message['role']}: {message.get('content') or ''}", *calls])

    return "\n\n".join(map(render, messages))


def _read_mark(reply: str, scale: float) -> float:
    try:
        choice: Any = json.loads(reply)["choices"][0]
        text, cut = (choice["message"]["content"] or "").strip(), choice.get("finish_reason") == "length"
    except (ValueError, LookupError, TypeError, AttributeError):
        raise JudgeError("the judge's reply is not a chat completion", reply) from None
    if cut:
        raise JudgeError("the judge's reply was cut off, so raise max_tokens in its args", text)
    mark = _MARK.search(re.sub(r"[*`]", "", after_reasoning(text)).strip())
    if not mark or float(mark[1]) > scale or float(mark[2] or scale) != scale:
        raise JudgeError(f"the judge's reply does not end in a mark from 0 to {scale:g}", text)
    return float(mark[1]) / scale


def _read_question(key: str, setting: str | None, has_answers: bool) -> str | None:
    if setting is None:
        return None
    question = setting
    try:
        if os.path.isfile(setting):
            with open_text(Path(setting)) as file:
                question = file.read()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{key}: cannot read {setting}. {describe(error)}") from None
    fields = set(_FIELD.findall(question))
    if not fields & {"response", "transcript"}:
        raise InputError(f"{key} should hold {{response}} or {{transcript}}, or name a file that does: {setting!r:.80}")
    if "answer" in fields and not has_answers:
        raise InputError(f"{key} holds {{answer}}, but the data has no answers. Set data.answer_key.")
    return question
