"""Calls a user's reward function with the arguments that it names, and reads what it returns."""

import inspect
import math
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rltrain.compat.rewards import TrlLog, completion_messages, extra_info, slime_sample
from rltrain.errors import InputError
from rltrain.redaction import excerpt
from rltrain.rewards.call import RewardCall
from rltrain.user_code.function import Parameters, is_async

Getters = dict[str, Callable[[RewardCall], Any]]
"""By the name of a reward's argument, how to get its value."""

_OF_TASK: Getters = {
    "answer": lambda call: call.task.answer,
    "prompt": lambda call: call.task.row.get("prompt", call.task.messages[-1]["content"]),
    "messages": lambda call: call.task.messages,
    "row": lambda call: call.task.row,
    # verl's names, with solution_str.
    "ground_truth": lambda call: call.task.answer,
    "data_source": lambda call: call.task.row.get("data_source"),
    "extra_info": lambda call: call.task.row.get("extra_info") or {},
    "step": lambda call: call.task.row.get("step", call.progress.step),
}
_OF_RESPONSE: Getters = {
    "response": lambda call: call.response,
    "transcript": lambda call: call.conversation,
    "solution_str": lambda call: call.response,
}
_OF_VERL: Getters = {"extra_info": lambda call: extra_info(call.task, call.conversation)}
# A function of a whole group gets a list of each of these.
_OF_GROUP: Getters = {"responses": _OF_RESPONSE["response"], "transcripts": _OF_RESPONSE["transcript"]}
_OF_VERL_BATCH: Getters = {
    "solution_strs": _OF_RESPONSE["response"],
    **{f"{name}s": _OF_TASK[name] for name in ("ground_truth", "data_source")},
    "extra_infos": _OF_VERL["extra_info"],
}
_OF_TRL_CHAT: Getters = {
    "prompts": _OF_TASK["messages"],
    "completions": lambda call: completion_messages(call.task, call.conversation),
    "completion_ids": lambda call: call.response_ids,
}
_OF_TRL: Getters = {
    **_OF_TRL_CHAT,
    "prompts": _OF_TASK["prompt"],
    # As in TRL, a prompt that is text has a completion that is text.
    "completions": lambda call: (
        call.response if isinstance(call.task.row.get("prompt"), str) else _OF_TRL_CHAT["completions"](call)
    ),
}
_TRL_EXTRAS = ("log_metric", "log_extra", "trainer_state", "step")
_LIST_OF_LISTS = re.compile(r"(?i)[\w.]+\[(?:typing\.)?list\b")


class RewardFunction:
    """A user's reward, in this library's form, TRL's or verl's. The names of its parameters tell which.

    Arguments go by name: those above, the row's columns, and `args`. `**kwargs` receives them all.
    """

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        if _is_factory(function):
            function, args = function(**args), {}
        self._function, self._args = function, args
        self._parameters = Parameters(function)
        self._named = self._parameters.named
        self._lists = _list_arguments(self._named)
        self._is_trl = "completions" in self._lists
        self.per_group = bool(self._lists)
        self.is_async = is_async(function)

    def check(self, key: str, columns: Collection[str], has_answers: bool) -> None:
        """`key` is the section that has `function` and `args`."""
        self._parameters.check_args(f"{key}.args", self._args)
        offered = [*(self._lists or _OF_RESPONSE), *(_TRL_EXTRAS if self._is_trl else _OF_TASK)]
        other_columns = self._as_named(dict.fromkeys(columns)).keys() - set(offered)
        self._parameters.check_supplied(f"{key}.function", [*offered, *sorted(other_columns), *self._args])
        for name in self._parameters.required:
            needs_answers = name in ("answer", "ground_truth") and name in offered and "solution_str" not in self._named
            if needs_answers and not has_answers:
                raise InputError(f'{key}.function takes "{name}", but the data has no answers. Set data.answer_key.')

    def __call__(self, calls: Sequence[RewardCall]) -> Any:
        first, lists = calls[0], {name: list(map(get, calls)) for name, get in self._lists.items()}
        row = self._as_named(first.task.row)
        if not self._is_trl:
            single = _OF_TASK if self.per_group else _OF_TASK | _OF_RESPONSE
            if "solution_str" in self._named:
                single = single | _OF_VERL
            return self._call(row | {name: get(first) for name, get in single.items()} | lists)
        log = TrlLog(len(calls))
        columns = {name: [value] * len(calls) for name, value in row.items() if name != "prompt"}
        # TRL has no such argument, and a function of its own may take all that it does not know for a column.
        step = {"step": first.progress.step} if "step" in self._named else {}
        extras = {"log_metric": log.log_metric, "log_extra": log.log_extra}
        result = self._call(step | columns | lists | extras | {"trainer_state": first.progress.trainer_state})
        return _then(result, lambda scores: log.added_to(read_list(scores, len(calls))))

    def _as_named(self, row: dict[str, Any]) -> dict[str, Any]:
        """A spreadsheet's "Level" also fills the argument `level`."""
        return {name.lower(): value for name, value in row.items() if str(name).lower() in self._named} | row

    def _call(self, offered: dict[str, Any]) -> Any:
        return self._parameters.bind(self._function, {**offered, **self._args})()


class SlimeFunction:
    """A reward in slime's form, `f(args, sample)` or `f(args, samples)`. `args.reward_key` picks a dict's score."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self._function, self._args = function, Namespace(**{"reward_key": None, **args})
        self.per_group, self.is_async = "samples" in inspect.signature(function).parameters, is_async(function)

    @staticmethod
    def fits(function: Callable[..., Any]) -> bool:
        return list(inspect.signature(function).parameters)[:2] in (["args", "sample"], ["args", "samples"])

    def __call__(self, calls: Sequence[RewardCall]) -> Any:
        samples = [_as_slime_sample(call) for call in calls]
        if not self.per_group:
            return _then(self._function(self._args, samples[0]), self._pick)
        results = self._function(self._args, samples)
        return _then(results, lambda scores: [self._pick(score) for score in read_list(scores, len(calls))])

    def _pick(self, result: Any) -> Any:
        return {**result, "score": result[self._args.reward_key]} if self._args.reward_key else result


def _as_slime_sample(call: RewardCall) -> Any:
    return slime_sample(
        call.truncated,
        prompt=_OF_TASK["prompt"](call),
        response=call.response,
        label=call.task.answer,
        metadata=dict(call.task.row.get("metadata") or {}),
        tokens=list(call.token_ids),
        response_length=len(call.response_ids),
    )


def _list_arguments(named: Mapping[str, inspect.Parameter]) -> Getters:
    """The arguments that hold one item for each response of a group. Empty for a function of one response."""
    if "response" in named or "solution_str" in named:
        return {}
    if "responses" in named:
        return _OF_GROUP
    if named.keys() & _OF_TRL.keys():
        # Text would be of no use to a function that is declared to take `list[list[dict]]`.
        annotations = [str(named[name].annotation) for name in ("prompts", "completions") if name in named]
        return _OF_TRL_CHAT if any(map(_LIST_OF_LISTS.match, annotations)) else _OF_TRL
    return _OF_VERL_BATCH if named.keys() & _OF_VERL_BATCH.keys() else {}


def _is_factory(function: Callable[..., Any]) -> bool:
    """Whether it makes the reward from its arguments, as a class or TRL's `get_soft_overlong_punishment` does."""
    return inspect.isclass(function) or "Callable" in str(inspect.signature(function).return_annotation)


def _then(result: Any, finish: Callable[[Any], Any]) -> Any:
    async def later() -> Any:
        return finish(await result)

    return later() if inspect.iscoroutine(result) else finish(result)


def read_list(result: Any, count: int) -> Sequence[Any]:
    """What a function of a whole group returned for each response."""
    items = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(items, list | tuple) or len(items) != count:
        raise ValueError(
            f"the reward returned {excerpt(result)}, not a list with a score for each of {count} responses"
        )
    return items


def read_score(result: Any) -> tuple[float | None, dict[str, float]]:
    """The score, and the other numbers to log. Raises ValueError for anything that is not a score."""
    parts = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            raise ValueError(f'the reward returned a dict without "score": {excerpt(result)}')
        numbers = {str(name): _number(value) for name, value in result.items() if name != "score"}
        parts, result = {name: value for name, value in numbers.items() if value is not None}, result["score"]
    if result is not None and _number(result) is None:
        raise ValueError(f"the reward returned {excerpt(result)}, not a finite number, a dict with a score, or None")
    return _number(result), parts


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None
