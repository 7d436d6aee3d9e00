"""Atari and MuJoCo."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from env_contract import assert_like_plain_loop, check_contract, check_render
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import rlgym

pytestmark = pytest.mark.library("gymnasium")

PONG, SHORT = "gymnasium:ALE/Pong-v5", {"max_num_frames_per_episode": 80}


@pytest.mark.parametrize("vectorize", ["sync", "native"])
def test_atari_keeps_the_contract(vectorize):
    check_contract(lambda n: rlgym.make(PONG, num_envs=n, vectorize=vectorize, **SHORT), steps=30)


@pytest.mark.parametrize("vectorize", ["sync", "async"])
def test_atari_comes_with_the_usual_preprocessing(vectorize):
    def single():
        return FrameStackObservation(AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1, **SHORT)), 4)

    with closing(rlgym.make(PONG, num_envs=2, vectorize=vectorize, **SHORT)) as env:
        assert env.observation_space == gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        assert any(step.truncated.any() for step in assert_like_plain_loop(env, single, steps=30))


@pytest.mark.parametrize(
    ("args", "shape", "frames"),
    [
        ({"preprocess": False}, (210, 160, 3), 4),
        ({"obs_type": "ram"}, (128,), 4),
        ({"frameskip": 2}, (4, 84, 84), 2),
        ({"preprocess": {"screen_size": 64, "frame_stack": 2, "frame_skip": 3}}, (2, 64, 64), 3),
    ],
)
def test_atari_s_preprocessing_can_be_changed(args, shape, frames):
    env = rlgym.make(PONG, **args)
    assert env.reset(0).observation.shape == (1, *shape)
    emulator = env._instances[0].env.unwrapped.ale
    before = emulator.getEpisodeFrameNumber()
    env.step(np.array([0]))
    assert emulator.getEpisodeFrameNumber() - before == frames


def test_atari_is_drawn_in_colour_and_at_the_game_s_speed():
    env = rlgym.make(PONG, render=True)
    env.reset(0)
    assert (env.render().shape, env.frames_per_second) == ((210, 160, 3), 15)
    check_render(env)


INVADERS = "gymnasium:ALE/SpaceInvaders-v5"


def whole_game(env):
    """Fires on the spot. Returns the rewards that training gets, the game's own, and the number of episodes."""
    with closing(env):
        env.reset(0)
        given, own, episodes = [], [], 0
        for _ in range(2000):
            step = env.step(np.array([1]))
            given.append(step.reward[0])
            own.append(env.score.reward[0])
            episodes += step.terminated[0]
            if env.score.game_over[0]:
                return given, own, episodes
    raise AssertionError("the game did not end")


def plain_rewards(env):
    with closing(env):
        env.reset(0)
        rewards = []
        while True:
            step = env.step(np.array([1]))
            rewards.append(step.reward[0])
            if step.terminated[0]:
                return rewards


def test_native_atari_does_not_clip_unless_asked_to():
    assert max(plain_rewards(rlgym.make(INVADERS, vectorize="native"))) >= 5


@pytest.mark.parametrize(
    ("plain", "args"),
    [
        ({"vectorize": "native"}, {"reward_clipping": True, "episodic_life": True}),
        (
            {},
            {"preprocess": {"terminal_on_life_loss": True}, "wrappers": [{"ClipReward": {"max_reward": 1}}]},
        ),
    ],
)
def test_a_game_goes_on_after_a_lost_life_and_keeps_its_own_score(plain, args):
    rewards = plain_rewards(rlgym.make(INVADERS, **plain))
    given, own, episodes = whole_game(rlgym.make(INVADERS, **plain, **args))
    assert own == rewards and given == np.minimum(rewards, 1).tolist() and episodes == 3


def test_a_misspelt_game_gets_a_suggestion():
    with pytest.raises(LookupError, match="Did you mean ALE/Breakout-v5"):
        rlgym.make("gymnasium:ALE/Brakeout-v5")


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Hopper-v5"])
def test_mujoco_keeps_the_contract_and_matches_a_plain_loop(name):
    args = {"max_episode_steps": 20, "ctrl_cost_weight": 0.5}
    check_contract(lambda n: rlgym.make(f"gymnasium:{name}", num_envs=n, **args), steps=50)
    assert_like_plain_loop(
        rlgym.make(f"gymnasium:{name}", num_envs=2, **args), lambda: gymnasium.make(name, **args), 50
    )
