"""A Gymnasium VectorEnv, under any of its three ways to start the next episode."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from rlgym.control import normalizers
from rlgym.control.env import MASK, BatchedEnv, ContractError, Score, Step
from rlgym.control.layers import Tap, layers
from rlgym.control.masks import CURRENT_MASK, InfoMask, find_mask, may_be_in_info
from rlgym.control.monitor import GAME_GOES_ON, UNWRAPPED_REWARD
from rlgym.control.spaces import caster, stacker
from rlgym.control.usage import DEFAULT, Usage
from rlgym.control.wrapper_state import WrapperState
from rlgym.trees import Tree, map_leaves, named_leaves, row

_FINAL = "final_obs", "final_observation"
"""The second is its name before Gymnasium 1.0."""
_DECLARE = (
    'Set metadata["autoreset_mode"] to how it starts its next episode. '
    'If that is in the same step, give the last observation as info["final_obs"].'
)


class GymnasiumVector(BatchedEnv):
    """A Gymnasium `VectorEnv` as a `BatchedEnv`."""

    def __init__(
        self, env: VectorEnv[Any, Any, Any], info_mask: bool = True, usage: Usage = DEFAULT, monitored: bool = False
    ) -> None:
        """`monitored`: its copies are each in a `Monitor`."""
        self.env, self.num_envs, self.action_space = env, env.num_envs, env.single_action_space
        self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
        self._layers, self._checks = layers(env), not usage.is_original
        base = self._layers[-1]
        self._copies = base if monitored else None
        declared = vars(base).get("autoreset_mode") or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(declared) if declared else None if self._checks else AutoresetMode.NEXT_STEP
        self._unwrapped = Tap(base) if base is not env else None
        in_copies = monitored and any(base.get_attr("needs_normalization"))
        self.needs_normalization = usage.for_policy and (normalizers.hand_over(self._layers) or in_copies)
        self._state = WrapperState(self._layers[:-1], freezes=usage.evaluation)
        self._current_mask = find_mask(self._layers) if info_mask and self._checks else None
        space = env.single_observation_space
        may_hide_mask = self._current_mask or monitored or may_be_in_info(space, self.action_space)
        info = _own(self._with_mask(env.reset()[1]), 0) if info_mask and may_hide_mask else {}
        self._mask = InfoMask(space, self.action_space, info, expects_none=info_mask and self._checks)
        self.observation_space = self._mask.space
        self._cast, self._stack = caster(space, self._checks), stacker(self._mask.space, self._checks)
        self._resetting = np.zeros(self.num_envs, bool)

    def reset(self, seed: int | None = None) -> Step:
        if seed is not None:  # Copy i gets seed + i, which ALE needs to fit in 32 bits.
            seed = min(seed, 2**31 - self.num_envs)
        self._resetting = np.zeros(self.num_envs, bool)
        if self._unwrapped:
            self._unwrapped.take_rewards()
        return Step.first(self._observe(*self.env.reset(seed=seed)), ~self._resetting)

    def step(self, action: Tree) -> Step:
        seen, reward, terminated, truncated, info = self.env.step(map_leaves(np.array, action))
        observation = final = self._observe(seen, info)
        reward, terminated = np.array(reward, np.float32).reshape(self.num_envs), np.array(terminated, bool)
        truncated = np.array(truncated, bool) & ~terminated
        ended, active = terminated | truncated, np.ones(self.num_envs, bool)
        unwrapped = self._unwrapped_reward(reward, info)
        if self._resetting.any():
            self._check_only_reset(ended, reward if unwrapped is None else unwrapped)
            reward[self._resetting] = 0  # A wrapper may have shifted it.
        restarted = ended
        if ended.any():
            last = self._last_observations(ended, info)
            self._mode = self._mode_shown(last, observation)
            if self._mode is AutoresetMode.NEXT_STEP:
                active = ~ended
            elif self._mode is AutoresetMode.SAME_STEP:
                if any(i not in last for i in np.flatnonzero(truncated)):
                    raise ContractError(f"An episode was cut short, but its last observation is missing. {_DECLARE}")
                final = self._stack([last[i] if i in last else row(observation, i) for i in range(self.num_envs)])
            else:
                seen, info = self.env.reset(options={"reset_mask": ended.copy()})
                first = self._observe(seen, info)
                observation = self._stack([row(first if end else final, i) for i, end in enumerate(ended)])
        if self._mode is AutoresetMode.NEXT_STEP and self._copies is not None:
            restarted = self._resetting  # Only the reset shows whether the game goes on.
        self.score = None if unwrapped is None else Score(unwrapped, restarted & ~self._goes_on(info, terminated))
        self._resetting = ~active
        return Step(observation, reward, terminated, truncated, final, active)

    def _check_only_reset(self, ended: NDArray[np.bool_], reward: Any) -> None:
        if self._checks and (self._resetting & (ended | (reward != 0))).any():
            raise ContractError(f"The step after an episode's end should only reset, but it paid or ended. {_DECLARE}")

    def _last_observations(self, ended: NDArray[np.bool_], info: dict[str, Any]) -> dict[int, Tree]:
        """By copy, as far as `info` has them."""
        last = next((info[key] for key in _FINAL if key in info), None)
        if last is None:
            return {}
        final_info, is_batch = info.get("final_info", {}), isinstance(last, dict | tuple)
        own = {i: row(last, i) if is_batch else last[i] for i in np.flatnonzero(ended).tolist()}
        return {i: self._mask.add(seen, _own(final_info, i)) for i, seen in own.items() if seen is not None}

    def _mode_shown(self, last: dict[int, Tree], observation: Tree) -> AutoresetMode:
        """At an episode's end. What was returned decides, where it can."""
        if last and self._mode is None:
            return AutoresetMode.SAME_STEP
        if last and self._mode is AutoresetMode.NEXT_STEP and self._checks:
            given, returned = self._stack(list(last.values())), self._stack([row(observation, i) for i in last])
            if not all(same for _, same in named_leaves(map_leaves(np.array_equal, given, returned))):
                return AutoresetMode.SAME_STEP
        if self._mode is None:
            raise ContractError(f"An episode ended, but nothing says whether the observation is its last. {_DECLARE}")
        return self._mode

    def _unwrapped_reward(self, reward: Any, info: dict[str, Any]) -> Any:
        """None where there is no wrapper."""
        unwrapped = self._unwrapped.take_rewards() + np.zeros(self.num_envs) if self._unwrapped else None
        if self._copies is None:
            return unwrapped
        unwrapped = reward.astype(np.float64) if unwrapped is None else unwrapped
        for source in info, info.get("final_info", {}):
            if UNWRAPPED_REWARD in source:
                unwrapped = np.where(source[f"_{UNWRAPPED_REWARD}"], source[UNWRAPPED_REWARD], unwrapped)
        return unwrapped

    def _goes_on(self, info: dict[str, Any], terminated: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Where an episode's end was only a lost life."""
        return np.asarray(info.get(GAME_GOES_ON, False), bool)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, CURRENT_MASK: self._current_mask()} if self._current_mask else info

    def _observe(self, seen: Tree, info: dict[str, Any]) -> Tree:
        if not self._mask.found:
            return self._cast(self._mask.add(seen, info))
        info = self._with_mask(info)
        return self._stack([self._mask.add(row(seen, i), _own(info, i)) for i in range(self.num_envs)])

    def simulators(self) -> list[Any]:
        base = self._layers[-1]
        return [base, *(layers(one)[-1] for one in (getattr(self._copies, "envs", ())))]

    def state_dict(self) -> dict[str, Any]:
        own = self._state.read()
        copies = list(self._copies.get_attr("wrapper_state")) if self._copies is not None else []
        return {"vector": own, "copies": copies} if own or any(copies) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.write(state.get("vector", {}))
        if self._copies is not None and (copies := state.get("copies")):
            self._copies.set_attr("wrapper_state", [copies[i % len(copies)] for i in range(self.num_envs)])

    def render(self) -> NDArray[np.uint8] | None:
        frames = self.env.render() if self.env.render_mode == "rgb_array" else None
        return None if frames is None else np.array(frames[0], np.uint8)

    def close(self) -> None:
        self.env.close()


def _own(info: Any, i: int) -> dict[str, Any]:
    """One copy's masks. Beside each key of a batched `info`, `_key` says which copies gave it."""
    if not isinstance(info, dict):  # Before Gymnasium 1.0, `final_info` held a dict for each copy.
        return info[i] or {}

    def pick(batched: dict[str, Any], key: str) -> Any:
        if key not in batched or (f"_{key}" in batched and not batched[f"_{key}"][i]):
            return None
        value = batched[key]
        if isinstance(value, dict):
            return {part: pick(value, part) for part in value if not str(part).startswith("_")}
        return value[i]

    return {key: pick(info, key) for key in (MASK, CURRENT_MASK)}
