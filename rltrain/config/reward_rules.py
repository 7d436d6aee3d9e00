"""Refuses settings of the reward that contradict each other or would have no effect."""

import os
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from rltrain.config import secrets
from rltrain.config.schema.judge import JudgeConfig
from rltrain.config.schema.reward import LengthPenaltyConfig, RewardConfig, RewardTermConfig
from rltrain.errors import InputError

LENGTH_PENALTY = "length_penalty"
"""The name under which it is logged."""


def term_key(term: RewardTermConfig) -> str:
    return f"reward.terms[{term.name}]"


def check_reward(config: RewardConfig, max_new_tokens: int) -> None:
    for problem in (*_term_problems(config), *_penalty_problems(config.length_penalty, max_new_tokens)):
        raise InputError(problem)


def _term_problems(config: RewardConfig) -> Iterator[str]:
    if config.function and config.terms:
        yield "reward.function and reward.terms each replace the environment's score. Make the function a term."
    names = [term.name for term in config.terms]
    for term in config.terms:
        key, kinds = term_key(term), [kind for kind in ("function", "model", "judge") if getattr(term, kind)]
        if names.count(term.name) > 1:
            yield f'reward.terms has more than one term named "{term.name}". Give each its own name.'
        if term.name == LENGTH_PENALTY and config.length_penalty.free_tokens is not None:
            yield f"{key}: reward.length_penalty is logged under that name. Choose another."
        if len(kinds) > 1:
            yield f"{key} has {' and '.join(f'a {kind}' for kind in kinds)}. Make a term of each."
        if term.args and not term.function:
            yield f"{key}.args has no effect without a function."
        if term.device != RewardTermConfig.model_fields["device"].default and not term.model:
            yield f"{key}.device has no effect without a model."
        if term.judge:
            yield from _judge_problems(f"{key}.judge", term.judge)
    if len(bare := [term.name for term in config.terms if not (term.function or term.model or term.judge)]) > 1:
        yield (
            f'reward.terms: "{bare[0]}" and "{bare[1]}" both stand for the environment\'s score. '
            "Give one a function, a model or a judge."
        )


def _judge_problems(key: str, judge: JudgeConfig) -> Iterator[str]:
    try:
        url = urlsplit(judge.base_url)
        usable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and not url.fragment
    except ValueError:
        usable = False
    if not usable or not judge.base_url.isprintable():
        yield f"{key}.base_url should be an address such as http://127.0.0.1:8000/v1."
    elif url.username or url.password:
        yield f"{key}.base_url holds a password, which would be saved with the run. Use api_key_env."
    elif secrets.has_key_in_query(judge.base_url) or any(secrets.is_secret("", part) for part in url.path.split("/")):
        yield f"{key}.base_url holds a key, which would be saved with the run. Use api_key_env."
    if judge.api_key_env and not _names_a_variable(judge.api_key_env):
        yield f"{key}.api_key_env should name an environment variable that holds the key, and not be the key."
    for name in ("model", "messages", "stream", "n"):
        if name in judge.args:
            yield f"{key}.args.{name} cannot be set: each request asks {key}.model for one whole reply."


def _names_a_variable(text: str) -> bool:
    """It need not be set, since a command that only reads a run asks no judge."""
    looks_like_a_key = secrets.is_secret("key", text) and not (text.isupper() and "_" in text)
    return text in os.environ or (bool(re.fullmatch(r"[A-Za-z_]\w*", text)) and not looks_like_a_key)


def _penalty_problems(penalty: LengthPenaltyConfig, max_new_tokens: int) -> Iterator[str]:
    key = "reward.length_penalty"
    if penalty.free_tokens is None:
        for name, field in LengthPenaltyConfig.model_fields.items():
            if getattr(penalty, name) != field.default:
                yield f"{key}.{name} has no effect without {key}.free_tokens."
    elif (full := penalty.full_tokens or max_new_tokens) <= penalty.free_tokens:
        setting = f"{key}.full_tokens" if penalty.full_tokens else "rollout.max_new_tokens"
        yield f"{key}.free_tokens={penalty.free_tokens} must be less than {setting}={full}, where the penalty is full."
