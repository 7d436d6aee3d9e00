from contextlib import closing

import envpool
import numpy as np
import pytest
from env_contract import assert_same, check_contract, check_render, play

import rlgym
from rlgym.trees import row

pytestmark = pytest.mark.library("envpool")

GAMES = {
    "CartPole-v1": {"max_episode_steps": 18},
    "Pendulum-v1": {"max_episode_steps": 9},
    "Taxi-v3": {"max_episode_steps": 9},
    "Pong-v5": {"max_episode_steps": 9},
    "MiniGrid-Empty-5x5-v0": {"max_episode_steps": 9},
    "CoinrunEasy-v0": {},
}


@pytest.mark.parametrize(("name", "args"), GAMES.items(), ids=GAMES)
def test_it_keeps_the_contract(name, args):
    check_contract(lambda n: rlgym.make(f"envpool:{name}", num_envs=n, **args), steps=40, ends=bool(args))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Taxi-v3"])
def test_each_copy_matches_a_pool_of_one_stepped_directly(name):
    def seen(observation, info):
        return {"observation": observation, "action_mask": info["action_mask"]} if name == "Taxi-v3" else observation

    with closing(rlgym.make(f"envpool:{name}", num_envs=3, num_threads=2, **GAMES[name])) as env:
        played, actions = play(env, 60, seed=5)
    for i in range(3):
        pool, was_over = envpool.make_gymnasium(name, seed=5 + i, **GAMES[name]), False
        assert_same(row(played[0].observation, i), row(seen(*pool.reset()), 0))
        for before, action, after in zip(played, actions, played[1:], strict=False):
            assert before.active[i] != was_over
            observation, (reward,), (terminated,), (truncated,), info = pool.step(action[i : i + 1])
            assert_same(row(after.final_observation, i), row(seen(observation, info), 0))
            assert after.reward[i] == reward
            assert (after.terminated[i], after.truncated[i]) == (terminated, truncated and not terminated)
            was_over = terminated or truncated
    assert np.sum([~step.active for step in played]) > 6


def test_it_is_drawn():
    check_render(rlgym.make("envpool:CartPole-v1", num_envs=2, render=True))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Pong-v4", {}, "Did you mean Pong-v5"),
        ("Pong-v5", {"episodic_live": True}, "Did you mean episodic_life"),
        ("CartPole-v1", {"batch_size": 1}, "All copies step together"),
        ("CartPole-v1", {"seed": 1}, "The run's seed decides"),
        ("TicTacToe-v1", {}, "has 2 players"),
    ],
)
def test_what_cannot_work_is_refused(name, args, message):
    with pytest.raises((LookupError, ValueError), match=message):
        rlgym.make(f"envpool:{name}", num_envs=2, **args)


def test_an_atari_game_s_own_score_is_kept_under_clipping_and_episodic_life():
    env = rlgym.make("envpool:SpaceInvaders-v5", num_envs=1, reward_clip=True, episodic_life=True)
    env.reset(0)
    given, own, episodes = [], [], 0
    while not (own and env.score.game_over[0]):
        step = env.step(np.array([1]))
        given.append(step.reward[0])
        own.append(env.score.reward[0])
        episodes += step.terminated[0]
    # An invader is worth a multiple of 5.
    assert episodes == 3 and max(given) == 1 and sum(own) >= 5 * sum(given) and sum(own) % 5 == 0
