"""Has a language model behind an OpenAI-compatible address mark each answer."""

import asyncio
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from rlgym.scoring.numbers import as_text
from rlgym.text.env import Message
from rltrain.config.schema.judge import JudgeConfig
from rltrain.errors import InputError, describe
from rltrain.rollout.reward_call import RewardCall
from rltrain.rollout.reward_worker import Outcome
from rltrain.trajectory import Failure

_TASK = "<task>\n{prompt}\n</task>\n\n<response>\n{response}\n</response>\n\n"
_WITH_ANSWER = _TASK + "<reference>\n{answer}\n</reference>\n\nGiven the reference, is the response correct?"
_WITHOUT_ANSWER = _TASK + "Is the response correct?"
_FORMAT = '\n\nEnd your reply with a line "Mark: N", where N is a number from 0 (worst) to {scale:g} (best).'
_FIELD = re.compile(r"\{(prompt|response|answer|transcript)\}")
# Only at the very end, so that a mark which the judge quotes from the response on its way does not count.
_MARK = re.compile(r"(?:\A|\bmark\s*:)\s*(\d+(?:\.\d+)?)(?:\s*/\s*(\d+(?:\.\d+)?))?\.?\Z", re.IGNORECASE)
_PAUSES_S = (0.5, 1.0, 2.0)
"""Before each further attempt."""


class _JudgeError(Exception):
    """What went wrong, and the server's own words about it."""


class Judge:
    """Its requests run on an event loop of its own, since the callers' loops come and go."""

    per_group = False

    def __init__(self, key: str, config: JudgeConfig, timeout_s: float, has_answers: bool) -> None:
        self._config, self._timeout_s = config, timeout_s
        self._question = _read_question(f"{key}.prompt", config.prompt, has_answers)
        self._secret = _read_secret(f"{key}.api_key_env", config.api_key_env)
        self._client = httpx.AsyncClient(
            base_url=config.base_url,
            headers={"Authorization": f"Bearer {self._secret}"} if self._secret else {},
            timeout=None,
            limits=httpx.Limits(max_connections=config.concurrency, max_keepalive_connections=config.concurrency),
            # A proxy that the environment names cannot reach this machine's loopback.
            trust_env=httpx.URL(config.base_url).host not in ("127.0.0.1", "localhost", "::1"),
        )
        self._slots, self._loop = asyncio.Semaphore(config.concurrency), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="reward-judge", daemon=True)
        self._thread.start()

    async def score(self, calls: Sequence[RewardCall]) -> list[Outcome]:
        [call] = calls
        return [await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._mark(call), self._loop))]

    async def _mark(self, call: RewardCall) -> Outcome:
        try:
            async with self._slots, asyncio.timeout(self._timeout_s):
                return Outcome(_read_mark(await self._ask(self._word(call)), self._config.scale))
        except TimeoutError:
            return Outcome(failure=Failure.TIMEOUT, detail=f"the judge gave no mark within {self._timeout_s:g} s")
        except _JudgeError as error:
            problem, words = error.args
            # A server that refuses a key may repeat it.
            words = " ".join((words.replace(self._secret, "***") if self._secret else words).split())
            shown = words if len(words) <= 200 else f"{words[:100]} ... {words[-100:]}"
            return Outcome(failure=Failure.ERROR, detail=f"{problem}: {shown}")

    def _word(self, call: RewardCall) -> str:
        task = call.task
        values = {
            "prompt": task.messages[0]["content"] if len(task.messages) == 1 else _spell(task.messages),
            "response": call.response,
            "answer": "" if task.answer is None else as_text(task.answer),
            "transcript": _spell(call.conversation),
        }
        question = self._question or (_WITHOUT_ANSWER if task.answer is None else _WITH_ANSWER)
        return _FIELD.sub(lambda field: values[field[1]], question) + _FORMAT.format(scale=self._config.scale)

    async def _ask(self, question: str) -> httpx.Response:
        body = {"temperature": 0, **self._config.args}
        body |= {"model": self._config.model, "messages": [{"role": "user", "content": question}]}
        body = {name: value for name, value in body.items() if value is not None}
        for pause_s in (*_PAUSES_S, None):
            asked_s = 0
            try:
                reply = await self._client.post("chat/completions", json=body)
            except (httpx.HTTPError, UnicodeError) as error:
                problem = _JudgeError("the judge could not be asked", describe(error))
            else:
                if reply.is_success:
                    return reply
                problem = _JudgeError(f"the judge answered with status {reply.status_code}", reply.text)
                if not (reply.is_server_error or reply.status_code in (408, 429)):
                    break
                asked_s = int(after) if (after := reply.headers.get("retry-after", "")).isdecimal() else 0
            if pause_s is not None:
                await asyncio.sleep(max(pause_s, asked_s))
        raise problem

    def close(self) -> None:
        async def end() -> None:
            asking = asyncio.all_tasks() - {asyncio.current_task()}
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
            await self._client.aclose()

        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(end(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


def _spell(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {message.get('content') or ''}" for message in messages)


def _read_mark(reply: httpx.Response, scale: float) -> float:
    try:
        choice: Any = reply.json()["choices"][0]
        text, cut = (choice["message"]["content"] or "").strip(), choice.get("finish_reason") == "length"
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _JudgeError("the judge's reply is not a chat completion", reply.text) from None
    if cut:
        raise _JudgeError("the judge's reply was cut off, so raise max_tokens in its args", text)
    mark = _MARK.search(re.sub(r"[*`]", "", text.rpartition("</think>")[2]).strip())
    if not mark or float(mark[1]) > scale or float(mark[2] or scale) != scale:
        raise _JudgeError(f"the judge's reply does not end in a mark from 0 to {scale:g}", text)
    return float(mark[1]) / scale


def _read_question(key: str, setting: str | None, has_answers: bool) -> str | None:
    if setting is None:
        return None
    try:
        question = Path(setting).read_text(encoding="utf-8") if os.path.isfile(setting) else setting
    except (OSError, UnicodeError) as error:
        raise InputError(f"{key}: cannot read {setting}. {describe(error)}") from None
    fields = set(_FIELD.findall(question))
    if not fields & {"response", "transcript"}:
        raise InputError(f"{key} should hold {{response}} or {{transcript}}, or name a file that does: {setting!r:.80}")
    if "answer" in fields and not has_answers:
        raise InputError(f"{key} holds {{answer}}, but the data has no answers. Set data.answer_key.")
    return question


def _read_secret(key: str, variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    if not secret and variable != JudgeConfig.model_fields["api_key_env"].default:
        # Without the name, which may be a key that was put there by mistake.
        raise InputError(f"{key} should name an environment variable that holds the key, but that one is not set.")
    if not re.fullmatch(r"[!-~]*", secret):
        raise InputError(f"{key}: {variable} has a space or a character that a key cannot have.")
    return secret
