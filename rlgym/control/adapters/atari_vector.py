"""The Arcade Learning Environment's own batched version, as `vectorize=native` gives it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlgym.control.adapters.gymnasium_vector import GymnasiumVector
from rlgym.control.env import Score, Step
from rlgym.control.usage import Usage
from rlgym.trees import Tree


class AtariVector(GymnasiumVector):
    """ALE's vector environment. Clipping and lost lives are done here: ALE 0.12 hides the score, and restarts."""

    def __init__(self, spec: EnvSpec, num_envs: int, args: dict[str, Any], usage: Usage) -> None:
        self._clips, self._counts_lives = args.get("reward_clipping", False), args.get("episodic_life", False)
        args = args | {"reward_clipping": False, "episodic_life": False}
        super().__init__(gymnasium.make_vec(spec, num_envs, "vector_entry_point", **args), False, usage)

    def _observe(self, seen: Tree, info: dict[str, Any]) -> Tree:
        self._lives = np.array(info["lives"])
        return super()._observe(seen, info)

    def step(self, action: Tree) -> Step:
        before, was_resetting = self._lives, self._resetting
        step = super().step(action)
        over = step.terminated | step.truncated
        self.score = Score(step.reward, over)
        if self._counts_lives:
            lost = (self._lives > 0) & (self._lives < before) & ~over & ~was_resetting
            step = step._replace(terminated=step.terminated | lost)
        return step._replace(reward=step.reward.clip(-1, 1)) if self._clips else step
