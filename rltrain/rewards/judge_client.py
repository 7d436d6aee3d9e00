"""Asks a judge through the `openai` client, and sends its server no secret but the one that is meant for it."""

import asyncio
import os
import re
from contextvars import ContextVar
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rltrain import redaction
from rltrain.config.schema.judge import JudgeConfig
from rltrain.errors import InputError, describe
from rltrain.user_code.failures import BAD_REQUESTS

_RETRIES = 3
_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent")
_deadline: ContextVar[asyncio.Timeout] = ContextVar("deadline")


class JudgeError(Exception):
    """A judge's failure: what went wrong, and the server's own words about it."""


class BadRequestError(JudgeError):
    """The server's refusal of a question, such as of one that is too long."""


class JudgeClient:
    """The `openai` client, which also does the retries, under one deadline and with only the judge's own key."""

    def __init__(self, key: str, config: JudgeConfig, timeout_s: float) -> None:
        import openai  # It takes a second to load, which a run without a judge need not wait for.

        self._config, self._timeout_s, self._is_openai = config, timeout_s, is_openai(config.base_url)
        self.secret = _read_secret(f"{key}.api_key_env", config.api_key_env, self._is_openai)
        url = urlsplit(config.base_url)
        self._query = dict(parse_qsl(url.query, keep_blank_values=True))
        self._client = openai.AsyncOpenAI(
            # The client would append its path to the query.
            base_url=f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/chat/completions')}",
            default_query=self._query,
            api_key=self.secret or "none",  # Without one, the client takes OPENAI_API_KEY.
            timeout=None,
            max_retries=_RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(
                event_hooks={"request": [self._before_request], "response": [self._after_response]},
                follow_redirects=False,
                # A proxy that the environment names cannot reach this machine's loopback.
                trust_env=url.hostname not in ("127.0.0.1", "localhost", "::1"),
            ),
        )

    async def ask(self, question: str) -> str:
        """The body of the reply. Raises JudgeError, or TimeoutError at the deadline."""
        import openai

        fields = {name: value for name, value in {"temperature": 0, **self._config.args}.items() if value is not None}
        body = {**fields, "model": self._config.model, "messages": [{"role": "user", "content": question}]}
        try:
            async with asyncio.timeout(self._timeout_s) as deadline:
                _deadline.set(deadline)
                return await self._client.post("/chat/completions", body=body, cast_to=str)
        except openai.APIStatusError as error:
            kind = BadRequestError if error.status_code in BAD_REQUESTS else JudgeError
            raise kind(f"the judge answered with status {error.status_code}", error.response.text) from None
        except (openai.APIError, UnicodeError) as error:
            raise JudgeError("the judge could not be asked", describe(error.__cause__ or error)) from None

    async def close(self) -> None:
        await self._client.close()

    async def _before_request(self, request: Any) -> None:
        if (deadline := _deadline.get()).when() is None:
            deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_s)
        if not self._is_openai:  # The client adds OpenAI's organization, project and more from the environment.
            for name in set(request.headers) - set(_HEADERS):
                del request.headers[name]
        if self.secret:
            request.headers["Authorization"] = f"Bearer {self.secret}"
            if "api-version" in self._query:  # Azure's deployments
                request.headers["api-key"] = self.secret

    async def _after_response(self, response: Any) -> None:
        """The wait that a rate limit asks for is no part of the judge's time. The client bounds it."""
        if response.status_code == 429:
            await response.aread()
            if not (deadline := _deadline.get()).expired():
                deadline.reschedule(None)


def is_openai(base_url: str) -> bool:
    """Whether it is OpenAI's own address, or that of one of its regions."""
    url = urlsplit(base_url)
    return url.scheme == "https" and bool(re.fullmatch(r"([a-z]+\.)?api\.openai\.com(:443)?", url.netloc.lower()))


def _read_secret(key: str, variable: str | None, is_for_openai: bool) -> str:
    if variable is None and not is_for_openai:
        return ""
    secret = os.environ.get(variable or "OPENAI_API_KEY", "").strip()
    if not secret and variable is None:
        raise InputError(f"{key}: OpenAI needs a key. Set OPENAI_API_KEY, or name another variable here.")
    if not secret:
        # Without the name, which may be a key that was put there by mistake.
        raise InputError(f"{key} should name an environment variable that holds the key, but that one is not set.")
    if not re.fullmatch(r"[!-~]*", secret):
        raise InputError(f"{key}: {variable or 'OPENAI_API_KEY'} has a space or a character that a key cannot have.")
    redaction.register(variable or "OPENAI_API_KEY", secret)
    return secret
