"""What every batched environment must do, whichever library is behind it."""

from contextlib import closing

import numpy as np
from gymnasium import spaces

from rlgym.control.env import MASK, BatchedEnv, Step
from rlgym.control.spaces import leaf_spaces
from rlgym.trees import map_leaves, named_leaves, row


def check_contract(make, *, steps=200, seeded=True, ends=True):
    """`make(num_envs)` builds one. `seeded`: a seed repeats it. `ends`: random play ends an episode within `steps`."""
    few = min(steps, 10)
    with closing(make(3)) as env:
        assert isinstance(env, BatchedEnv) and env.num_envs == 3
        played = play(env, steps, seed=7)[0]
        _check_episodes(env, played, ends)
        if seeded:
            # Evaluation seeds a used environment again. The actions that should be ignored are others this time.
            assert_same(play(env, steps, seed=7, idle_seed=1)[0], played)
        _check_episodes(env, play(env, few, seed=2**31 - 1)[0], ends=False)
    if seeded:
        with closing(make(3)) as env:
            assert_same(play(env, few, seed=7)[0], played[: few + 1])
    with closing(make(1)) as env:
        assert env.num_envs == 1
        _check_episodes(env, play(env, few, seed=None)[0], ends=False)


def check_render(env):
    """For an environment that was made with `render=True`. Closes it."""
    with closing(env):
        env.reset(0)
        first = env.render()
        kept = first.copy()
        play(env, 5, seed=1)
        for frame in first, env.render():
            assert isinstance(frame, np.ndarray) and frame.dtype == np.uint8
            assert frame.ndim == 3 and frame.shape == (*first.shape[:2], 3)
            assert frame.min() < frame.max(), "the picture is blank"
        assert np.array_equal(first, kept), "a later frame overwrote an earlier one"
        assert env.frames_per_second > 0


def assert_like_plain_loop(env, single, steps, seen=None, seed=3):
    """Replays each copy's actions in `single()`, a Gymnasium-like environment. Returns what `env` returned.

    `seen(observation, info)` is what the batched environment should make of an observation.
    """
    seen = seen or (lambda observation, info: observation)
    played, actions = play(env, steps, seed)
    for i in range(env.num_envs):
        plain = single()
        observation = seen(*plain.reset(seed=seed + i))
        for before, action, after in zip(played, actions, played[1:], strict=False):
            if not before.active[i]:
                continue
            assert_same(row(before.observation, i), observation)
            observation, reward, terminated, truncated, info = plain.step(row(to_numpy(action), i))
            observation = seen(observation, info)
            assert_same(row(after.final_observation, i), observation)
            assert after.reward[i] == np.float32(reward)
            assert (after.terminated[i], after.truncated[i]) == (terminated, truncated and not terminated)
            if terminated or truncated:
                observation = seen(*plain.reset())
        plain.close()
    return played


def play(env, steps, seed, idle_seed=0):
    """Plays allowed actions at random. Returns the `steps + 1` Steps and the actions between them, in NumPy."""
    rng, idle = np.random.default_rng(0), np.random.default_rng(1 + idle_seed)
    returned, actions = [env.reset(seed)], []
    played = [_checked(env, returned[0])]
    for _ in range(steps):
        actions.append(sample_actions(env, played[-1], rng, idle))
        given = map_leaves(lambda leaf: _to_device(leaf.copy(), env.device), actions[-1])
        returned.append(env.step(given))
        played.append(_checked(env, returned[-1]))
        assert_same(to_numpy(given), actions[-1], "the step changed its action")
    assert_same([to_numpy(step) for step in returned], played, "a later step overwrote what an earlier one returned")
    return played, actions


def to_numpy(tree):
    """A copy."""

    def convert(leaf):
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        import torch

        return torch.from_dlpack(leaf).cpu().numpy().copy()

    converted = map_leaves(convert, tree)
    return Step(*converted) if isinstance(tree, Step) else converted


def assert_same(got, expected, why="they differ"):
    got, expected = (dict(named_leaves(_named(tree))) for tree in (got, expected))
    assert got.keys() == expected.keys(), why
    for name, leaf in got.items():
        assert np.array_equal(leaf, expected[name]), f"{why}, at {name}: {leaf} is not {expected[name]}"


def _named(tree):
    if isinstance(tree, list):
        return tuple(_named(part) for part in tree)
    return tree._asdict() if isinstance(tree, Step) else tree


def sample_actions(env, step, rng, idle=None):
    """Those who are not active draw from `idle`, and heed no mask."""

    def one(space, observation, active):
        mask = observation.get(MASK) if active and isinstance(observation, dict) else None
        return _sample(space, mask, rng if active else idle or rng)

    def copy(i):
        observation, active = row(step.observation, i), step.active[i]
        if not env.agents:
            return one(env.action_space, observation, active)
        return {name: one(env.action_space[name], observation[name], active[a]) for a, name in enumerate(env.agents)}

    return stack([copy(i) for i in range(env.num_envs)])


def _sample(space, mask, rng):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        assert mask is None or (isinstance(mask, dict) and set(mask) <= set(map(str, keys))), "a mask has odd keys"
        parts = {key: _sample(space[key], (mask or {}).get(str(key)), rng) for key in keys}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        mask = np.ones(sizes.sum(), bool) if mask is None else mask
        assert mask.shape == (sizes.sum(),) and np.isin(mask, (0, 1)).all(), f"{mask} is no mask for {space}"
        allowed = [np.flatnonzero(part) for part in np.split(mask, sizes.cumsum()[:-1])]
        assert all(len(part) for part in allowed), "an active agent is allowed nothing"
        return (np.reshape([rng.choice(part) for part in allowed], space.shape) + space.start).astype(space.dtype)
    assert mask is None, f"{space} cannot have a mask"
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=space.shape).astype(space.dtype)
    low, high = space.low.astype(float), space.high.astype(float)
    low = np.where(low > -1e6, low, np.minimum(high, 1) - 2)
    return np.asarray(rng.uniform(low, np.where(high < 1e6, high, low + 2))).astype(space.dtype)


def _to_device(array, device):
    if device is None:
        return array
    import torch

    return torch.from_numpy(array).to(device)


def _checked(env, step):
    """The step in NumPy, if its types and shapes are right."""
    assert isinstance(step, Step)
    for name, leaf in named_leaves(step._asdict()):
        if env.device is None:
            # Both are needed to share its memory with a tensor.
            assert isinstance(leaf, np.ndarray), f"{name} is a {type(leaf)}"
            assert leaf.flags.writeable and min(leaf.strides) >= 0, f"{name} is read-only or reversed"
        else:
            import torch

            assert torch.from_dlpack(leaf).device == torch.empty(0, device=env.device).device, f"{name} is elsewhere"
    step = to_numpy(step)
    shape = (env.num_envs, len(env.agents)) if env.agents else (env.num_envs,)
    assert step.reward.shape == shape and step.reward.dtype == np.float32, "the reward has a wrong shape or type"
    assert np.isfinite(step.reward).all(), "the reward is not finite"
    for flags in step.terminated, step.truncated, step.active:
        assert flags.shape == shape and flags.dtype == bool
    assert not (step.terminated & step.truncated).any(), "an episode is both terminated and truncated"
    for observation in step.observation, step.final_observation:
        _check_observation(env, env.observation_space, observation, "observation")
    return step


def _check_observation(env, space, value, name):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_dict = isinstance(space, spaces.Dict)
        assert isinstance(value, dict if is_dict else tuple) and len(value) == len(space), f"{name} has other parts"
        for key in space.keys() if is_dict else range(len(space)):
            _check_observation(env, space[key], value[key], f"{name}.{key}")
        return
    assert value.shape == (env.num_envs, *space.shape), f"{name} has shape {value.shape} in {space}"
    # JAX has no 64-bit integers unless it is told to.
    narrowed = env.device is not None and (value.dtype, space.dtype) == (np.int32, np.int64)
    assert value.dtype == space.dtype or narrowed, f"{name} is {value.dtype} in {space}"
    assert np.isfinite(value).all(), f"{name} is not finite"
    # Many simulators overstep a Box's bounds, which does no harm. A choice out of range breaks a one-hot encoding.
    if not isinstance(space, spaces.Box):
        assert all(space.contains(own.astype(space.dtype)) for own in value), f"{name} is outside {space}"


def _check_episodes(env, played, ends):
    leaf_spaces(env.action_space)
    if env.agents:
        assert isinstance(env.agents, tuple) and all(isinstance(agent, str) for agent in env.agents)
        for space in env.observation_space, env.action_space:
            assert isinstance(space, spaces.Dict) and sorted(space.keys()) == sorted(env.agents)
    first = played[0]
    assert not (first.reward.any() or first.terminated.any() or first.truncated.any()), "a reset ends or rewards"
    assert first.active.reshape(env.num_envs, -1).any(1).all(), "nobody is active after a reset"
    assert_same(first.final_observation, first.observation)

    episodes = 0
    for i in range(env.num_envs):
        out, was_idle = np.zeros(len(env.agents) or 1, bool), False
        for t, step in enumerate(played[1:], 1):
            where = f"in copy {i} at step {t}"
            ended, active = np.ravel(step.terminated[i] | step.truncated[i]), np.ravel(step.active[i])
            if was_idle:
                assert not (ended.any() or step.reward[i].any()), f"a step that only resets ends or rewards {where}"
            assert not (ended & out).any(), f"an agent ends twice {where}"
            assert not np.ravel(step.reward[i])[out].any(), f"an agent is rewarded after its end {where}"
            out |= ended
            if out.all():
                episodes, out = episodes + 1, np.zeros_like(out)
            else:
                assert active.any(), f"nobody is active, but not every agent has ended {where}"
                assert not (active & out).any(), f"an agent is active after its end {where}"
                final, observation = row(step.final_observation, i), row(step.observation, i)
                for a in np.flatnonzero(~ended):
                    own = [tree[env.agents[a]] if env.agents else tree for tree in (final, observation)]
                    assert_same(*own, f"the final observation differs though nothing ended {where}")
            was_idle = not active.any()
    assert episodes or not ends, "no episode ended"


def stack(trees):
    """Of NumPy arrays, along a new first axis."""
    return map_leaves(lambda *leaves: np.array(leaves), *trees)
