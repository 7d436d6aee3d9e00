"""Finds an action mask wherever an environment keeps it, and moves it to the top of the observation."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space, spaces, wrappers
from gymnasium.vector import VectorEnv

from rlgym.control.env import MASK, ContractError
from rlgym.control.layers import Tap
from rlgym.control.spaces import leaf_spaces
from rlgym.trees import Tree, map_leaves

CURRENT_MASK = "rlgym_action_mask"
"""The key in `info` of what `find_mask` finds. It goes before any other mask."""

_METHOD = "action_masks"
"""As sb3-contrib names it."""
_SHOW_THE_PAST = wrappers.DelayObservation, wrappers.FrameStackObservation


def find_mask(stack: Sequence[Any]) -> Callable[[], Any] | None:
    """A function for the mask of an `action_masks` method, or of an observation that a wrapper has since changed.

    `stack` has the outermost layer first. None if there is no such mask.
    """
    prefix = "single_" if isinstance(stack[0], VectorEnv) else ""
    action = str(getattr(stack[0], f"{prefix}action_space"))
    source = None
    for layer in reversed(stack):
        space = getattr(layer, f"{prefix}observation_space", None)
        has_mask = MASK in getattr(space, "spaces", ()) and str(getattr(layer, f"{prefix}action_space", "")) == action
        if source is not None and isinstance(layer, _SHOW_THE_PAST):
            break
        source = layer if has_mask else source
    if source is not None:
        tap = None if source is stack[0] else Tap(source)
        return None if tap is None else lambda: deepcopy(tap.observation[MASK])
    owner = next((layer for layer in stack if hasattr(layer, _METHOD)), None)
    return None if owner is None else lambda: deepcopy(mask() if callable(mask := getattr(owner, _METHOD)) else mask)


class InfoMask:
    """Moves a mask from `info` into the observation, which becomes `{observation, action_mask}` if no Dict."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        info: Mapping[str, Any],
        expects_none: bool = False,
    ) -> None:
        """`info` is that of a reset. If it has no mask, observations stay as they are.

        With `expects_none`, a mask that turns up only later is refused.
        """
        self.space = observation_space
        self._is_dict = isinstance(observation_space, spaces.Dict)
        may_hide = may_be_in_info(observation_space, action_space)
        self._key = CURRENT_MASK if info.get(CURRENT_MASK) is not None else MASK
        self.found = self._key == CURRENT_MASK or (may_hide and info.get(MASK) is not None)
        self._late = [CURRENT_MASK, *[MASK] * may_hide] if expects_none else []
        if self.found:
            mask_space = _space(action_space, info[self._key])
            parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else None
            self.space = spaces.Dict({**(parts or {"observation": observation_space}), MASK: mask_space})
            self._all = map_leaves(lambda leaf: np.ones(leaf.shape, np.int8), leaf_spaces(mask_space))

    def add(self, observation: Tree, info: Mapping[str, Any]) -> Tree:
        """A step that gives no mask, as an episode's last may, allows everything."""
        if not self.found:
            for key in self._late:
                if info.get(key) is not None:
                    raise ContractError(f"A step gave an {MASK}, but the reset did not. Give one at each reset too.")
            return observation
        return self.attach(observation, _flat(self._all, info.get(self._key)))

    def attach(self, observation: Tree, mask: Tree) -> Tree:
        return {**observation, MASK: mask} if self._is_dict else {"observation": observation, MASK: mask}


def may_be_in_info(observation_space: Space[Any], action_space: Space[Any]) -> bool:
    has_mask = isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces
    return not has_mask and not isinstance(action_space, spaces.Box | spaces.MultiBinary)


def _space(action: Space[Any], mask: Any) -> Space[Any]:
    if isinstance(action, spaces.Dict | spaces.Tuple):
        parts = _by_key(action.spaces)
        if not isinstance(mask, Mapping | tuple | list) or _by_key(mask).keys() - parts.keys():
            raise ContractError(f"The action mask should be a dict by the action's parts: {', '.join(parts)}.")
        return spaces.Dict({key: _space(parts[key], part) for key, part in _by_key(mask).items() if part is not None})
    if not isinstance(action, spaces.Discrete | spaces.MultiDiscrete):
        raise ContractError(f"The action mask masks a {type(action).__name__}. Only Discrete and MultiDiscrete can be.")
    choices = int(action.n if isinstance(action, spaces.Discrete) else action.nvec.sum())
    if (size := _joined(mask).size) != choices:
        raise ContractError(f"The action mask has {size} entries, but the action {action} has {choices} choices.")
    return spaces.MultiBinary(choices)


def _flat(everything: Tree, mask: Any) -> Tree:
    if mask is None:
        return everything
    if isinstance(everything, dict):
        parts = _by_key(mask)
        return {key: _flat(part, parts.get(key)) for key, part in everything.items()}
    return _joined(mask)


def _by_key(parts: Any) -> dict[str, Any]:
    return {str(key): part for key, part in (parts.items() if isinstance(parts, Mapping) else enumerate(parts))}


def _joined(mask: Any) -> Any:
    """Gymnasium gives a MultiDiscrete's mask as a tuple of arrays."""
    return np.hstack([_joined(part) for part in mask]) if isinstance(mask, tuple | list) else np.ravel(mask)
