"""What an environment's wrappers learn as it runs, such as running statistics, which outlasts its episodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

_NUMBERS = int, float, np.number, np.ndarray
_STATISTICS = "mean", "var", "count"
"""Of a `RunningMeanStd`, as Gymnasium, Gym and Stable-Baselines3 all have it."""
_TRANSFORMS = "observation", "observations", "reward", "rewards"
_LIBRARIES = "gym", "gymnasium", "pettingzoo", "supersuit"


class WrapperState:
    """The state of a stack of wrappers. Each one's is what its `state_dict` gives or else its running statistics and,
    for a user's own observation or reward wrapper, the numbers and arrays among its attributes.

    Those that are still as they were built are left out, so that changed arguments take effect.
    """

    def __init__(self, wrappers: Sequence[Any], freezes: bool) -> None:
        """With `freezes`, statistics that are written then stand still, in the wrappers that can be told to."""
        self._freezes = freezes
        self._wrappers: dict[str, Any] = {}
        seen = Counter[str]()
        for wrapper in reversed(wrappers):
            seen[name := type(wrapper).__name__] += 1
            self._wrappers[name if seen[name] == 1 else f"{name}_{seen[name]}"] = wrapper
        self._built = {name: deepcopy(dict(_attributes(wrapper))) for name, wrapper in self._wrappers.items()}

    def read(self) -> dict[str, Any]:
        """By the wrapper's class."""
        states = {}
        for name, wrapper in self._wrappers.items():
            if hasattr(type(wrapper), "state_dict"):
                states[name] = wrapper.state_dict()
                continue
            built, values = self._built[name], _attributes(wrapper)
            if changed := {key: value for key, value in values if not np.array_equal(value, built.get(key, np.nan))}:
                states[name] = changed
        return states

    def write(self, states: dict[str, Any]) -> None:
        for name in self._wrappers.keys() & states:
            wrapper, state = self._wrappers[name], deepcopy(states[name])
            if self._freezes and hasattr(type(wrapper), "update_running_mean"):
                wrapper.update_running_mean = False
            if hasattr(type(wrapper), "state_dict"):
                wrapper.load_state_dict(state)
                continue
            for key, value in state.items():
                holder, _, attribute = key.rpartition(".")
                if (target := vars(wrapper).get(holder) if holder else wrapper) is not None:
                    setattr(target, attribute, value)


def _attributes(wrapper: Any) -> Iterator[tuple[str, Any]]:
    """With dotted names for those of an object that it holds."""
    kind = type(wrapper)
    is_own = kind.__module__.partition(".")[0] not in _LIBRARIES and any(hasattr(kind, name) for name in _TRANSFORMS)
    for name, value in vars(wrapper).items():
        parts = getattr(value, "__dict__", {})
        is_environment = hasattr(type(value), "step")
        if _is_numeric(value) and is_own:
            yield name, value
        elif not is_environment and (is_own or all(key in parts for key in _STATISTICS)):
            yield from ((f"{name}.{key}", part) for key, part in parts.items() if _is_numeric(part))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and np.asarray(value).dtype.kind in "iuf"
