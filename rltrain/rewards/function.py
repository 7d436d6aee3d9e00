"""Calls a user's reward function with the arguments that it names, and reads what it returns."""

import inspect
import math
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rltrain.compat.rewards import Logged, TrainerState, completion, completion_messages, extra_info, sample
from rltrain.errors import InputError, suggest
from rltrain.redaction import excerpt
from rltrain.rewards.call import RewardCall

Getters = dict[str, Callable[[RewardCall], Any]]

_OF_TASK: Getters = {
    "answer": lambda call: call.task.answer,
    "prompt": lambda call: call.task.row.get("prompt", call.task.messages[-1]["content"]),
    "messages": lambda call: call.task.messages,
    "row": lambda call: call.task.row,
    # verl's names, with solution_str.
    "ground_truth": lambda call: call.task.answer,
    "data_source": lambda call: call.task.row.get("data_source"),
    "extra_info": lambda call: call.task.row.get("extra_info") or {},
    "step": lambda call: call.task.row.get("step", call.step),
}
_OF_ANSWER: Getters = {
    "response": lambda call: call.response,
    "transcript": lambda call: call.conversation,
    "solution_str": lambda call: call.response,
}
_OF_GROUP: Getters = {"responses": _OF_ANSWER["response"], "transcripts": _OF_ANSWER["transcript"]}
_OF_VERL_BATCH: Getters = {
    "solution_strs": _OF_ANSWER["response"],
    **{f"{name}s": _OF_TASK[name] for name in ("ground_truth", "data_source")},
    "extra_infos": extra_info,
}
_OF_TRL: Getters = {
    "prompts": _OF_TASK["prompt"],
    "completions": completion,
    "completion_ids": lambda call: call.response_ids,
}
_OF_TRL_CHAT: Getters = {**_OF_TRL, "prompts": lambda call: call.task.messages, "completions": completion_messages}
_TRL_EXTRAS = ("log_metric", "log_extra", "trainer_state")


class RewardFunction:
    """Arguments go by name: those above, the row's columns, and `args`. `**kwargs` receives them all."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        if _is_factory(function):
            function, args = function(**args), {}
        self._function, self._args = function, args
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        lists = () if self._named.keys() & {"response", "solution_str"} else (_OF_GROUP, _OF_TRL, _OF_VERL_BATCH)
        self._lists = next((names for names in lists if self._named.keys() & names.keys() - {"transcripts"}), {})
        self._is_trl = self._lists is _OF_TRL
        types = (str(self._named[name].annotation) for name in ("prompts", "completions") if name in self._named)
        if self._is_trl and any(re.match(r"(?i)[\w.]+\[(?:typing\.)?list\b", kind) for kind in types):
            self._lists = _OF_TRL_CHAT  # Declared as `list[list[dict]]`, so text would be of no use to it.
        self.per_group = bool(self._lists)
        self.is_async = _is_async(function)

    def check(self, key: str, columns: Collection[str], has_answers: bool) -> None:
        """`key` is the section that has `function` and `args`."""
        for name in self._args:
            if name not in self._named and not self._takes_all:
                raise InputError(f"{key}.args.{name}: the function has no such argument.{suggest(name, self._named)}")
        offered = [*(self._lists or _OF_ANSWER), *(_TRL_EXTRAS if self._is_trl else _OF_TASK)]
        known = [*offered, *sorted(set(self._as_named(dict.fromkeys(columns))) - set(offered)), *self._args]
        for name in (name for name, parameter in self._named.items() if parameter.default is parameter.empty):
            if name not in known:
                raise InputError(
                    f'{key}.function: nothing supplies its argument "{name}".{suggest(name, known)} '
                    f"Arguments go by name: {', '.join(known)}."
                )
            needs_answers = name in ("answer", "ground_truth") and name in offered and "solution_str" not in self._named
            if needs_answers and not has_answers:
                raise InputError(f'{key}.function takes "{name}", but the data has no answers. Set data.answer_key.')

    def __call__(self, calls: Sequence[RewardCall]) -> Any:
        first, lists = calls[0], {name: list(map(get, calls)) for name, get in self._lists.items()}
        row = self._as_named(first.task.row)
        if not self._is_trl:
            single = _OF_TASK if self.per_group else _OF_TASK | _OF_ANSWER
            if "solution_str" in self._named:
                single = single | {"extra_info": extra_info}
            return self._call(row | {name: get(first) for name, get in single.items()} | lists)
        logged = Logged(len(calls))
        columns = {name: [value] * len(calls) for name, value in row.items() if name != "prompt"}
        state = TrainerState(max(call.step for call in calls), first.total_steps or 1)
        extras = dict(zip(_TRL_EXTRAS, (logged.log_metric, logged.log_extra, state), strict=True))
        result = self._call(columns | lists | extras)
        return _then(result, lambda scores: logged.added_to(read_list(scores, len(calls))))

    def _as_named(self, row: dict[str, Any]) -> dict[str, Any]:
        """A spreadsheet's "Level" also fills the argument `level`."""
        return {name.lower(): value for name, value in row.items() if str(name).lower() in self._named} | row

    def _call(self, offered: dict[str, Any]) -> Any:
        given = {**offered, **self._args}
        leading = [given.pop(name, p.default) for name, p in self._named.items() if p.kind is p.POSITIONAL_ONLY]
        return self._function(*leading, **{k: v for k, v in given.items() if self._takes_all or k in self._named})


class SlimeFunction:
    """`f(args, sample)` or `f(args, samples)`. `args.reward_key` picks the score out of a dict, as in slime."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self._function, self._args = function, Namespace(**{"reward_key": None, **args})
        self.per_group, self.is_async = "samples" in inspect.signature(function).parameters, _is_async(function)

    @staticmethod
    def fits(function: Callable[..., Any]) -> bool:
        return list(inspect.signature(function).parameters)[:2] in (["args", "sample"], ["args", "samples"])

    def __call__(self, calls: Sequence[RewardCall]) -> Any:
        samples = [sample(call, _OF_TASK["prompt"](call)) for call in calls]
        if self.per_group:
            return _then(
                self._function(self._args, samples), lambda all: [*map(self._pick, read_list(all, len(calls)))]
            )
        return _then(self._function(self._args, samples[0]), self._pick)

    def _pick(self, result: Any) -> Any:
        return {**result, "score": result[self._args.reward_key]} if self._args.reward_key else result


def _is_factory(function: Callable[..., Any]) -> bool:
    """Whether it makes the reward from its arguments, as a class or TRL's `get_soft_overlong_punishment` does."""
    return inspect.isclass(function) or "Callable" in str(inspect.signature(function).return_annotation)


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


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
