"""One response to each prompt, with no environment and no reward: what `Session.sample` does."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from rlgym.text.env import Message
from rltrain.config.schema.rollout import RolloutConfig
from rltrain.data.order import derive_seed
from rltrain.data.prompts import MAX_PROMPT_CHARACTERS
from rltrain.data.source import DataRow
from rltrain.data.tasks import to_tasks
from rltrain.engines.protocol import Engine
from rltrain.errors import InputError, describe
from rltrain.models.chat import Chat
from rltrain.rollout.event_loop import run_all
from rltrain.truncation import Truncation
from rltrain.types import Request, Sampling, Trajectory, is_list_like


def sampling_of(
    config: RolloutConfig,
    chat: Chat,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    stop: Sequence[str] | str | None = None,
    **filters: float | None,
) -> Sampling:
    """The settings, but for what is given. `filters` are the fields of a `Truncation`."""
    tokens = config.max_new_tokens if max_new_tokens is None else _count("max_new_tokens", max_new_tokens)
    temperature = config.temperature if temperature is None else temperature
    if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
        raise InputError(f"sample: temperature should be a number of at least 0, not {temperature!r:.40}.")
    stops = config.stop if stop is None else [stop] if isinstance(stop, str) else stop
    if not (isinstance(stops, Sequence) and all(isinstance(text, str) and text for text in stops)):
        raise InputError(f"sample: stop should be a list of texts that are not empty, not {stop!r:.40}.")
    given = {name: _filter(name, value) for name, value in filters.items() if value is not None}
    if not temperature and Truncation(**given):
        raise InputError(f"sample: {' and '.join(given)} would have no effect at temperature 0.")
    sampling = Sampling(tokens, float(temperature), chat.stop_ids, tuple(stops), config.routing_replay)
    return replace(sampling, truncation=replace(config.truncation, **given), record_masks=True)


def _filter(name: str, value: Any) -> Any:
    if isinstance(value, Real) and not isinstance(value, bool):
        if name == "top_k" and isinstance(value, Integral) and int(value) >= -1:
            return max(0, int(value))
        if name != "top_k" and (0 < float(value) <= 1 or (name == "min_p" and value == 0)):
            return float(value)
    wanted = {"top_k": "a whole number, or 0 for all", "top_p": "above 0 and at most 1", "min_p": "from 0 to 1"}
    raise InputError(f"sample: {name} should be {wanted[name]}, not {value!r:.40}.")


def requests_of(prompts: Any, chat: Chat, sampling: Sampling, max_image_side: int | None) -> list[Request]:
    """One for each prompt, with that prompt's index as its group."""
    if isinstance(prompts, str) or not is_list_like(prompts):
        raise InputError("sample: prompts should be a list, or one column of a table. For one prompt, write [prompt].")
    requests = []
    for index, prompt in enumerate(prompts):
        messages = _messages(f"prompts[{index}]", prompt, max_image_side)
        try:
            if (size := sum(len(message.get("content") or "") for message in messages)) > MAX_PROMPT_CHARACTERS:
                raise ValueError(f"its {size:,} characters are over the limit of {MAX_PROMPT_CHARACTERS:,}")
            images = chat.render(messages).images if any(message.get("images") for message in messages) else ()
            requests.append(Request(chat.encode(messages), sampling, index, seed=0, images=images))
        except Exception as error:
            raise InputError(f"prompts[{index}] cannot be rendered: {describe(error)}") from None
    return requests


def _messages(place: str, prompt: Any, max_image_side: int | None) -> list[Message]:
    if isinstance(prompt, Mapping):
        advice = "A conversation is one prompt: write [messages]." if "role" in prompt else "Give its prompt's column."
        raise InputError(f"{place} should be a text or a list of messages, not a dict. {advice}")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    [task] = to_tasks([DataRow(place, {"prompt": chat})], "prompt", None, max_image_side=max_image_side)
    return task.messages


def sample_groups(
    engine: Engine, chat: Chat, requests: Sequence[Request], n: int, seed: int, session: str, tick: Callable[[], None]
) -> list[list[Trajectory]]:
    """`n` trajectories for each request. `tick` is called again and again during the wait."""

    async def sample(request: Request, number: int) -> Trajectory:
        sampling, group = request.sampling, request.group
        with_turn_end = replace(sampling, stop_strings=(*sampling.stop_strings, *chat.stop_strings))
        done = await engine.generate(replace(request, sampling=with_turn_end, seed=derive_seed(seed, group, number)))
        assert done.stop_reason
        segment = done.segment(request.token_ids, request.images)
        text = chat.response_text(done.token_ids, sampling.stop_strings, request.token_ids)
        trajectory = Trajectory([segment], None, done.stop_reason, group, group, response=text)
        return replace(trajectory, temperature=sampling.temperature, session_id=session)

    n = _count("n", n)
    sampled = run_all([sample(request, number) for request in requests for number in range(n)], tick)
    return [sampled[start : start + n] for start in range(0, len(sampled), n)]


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"sample: {name} should be a whole number of at least 1, not {value!r:.40}.")
    return int(value)
