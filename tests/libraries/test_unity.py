"""The real mlagents_envs, with a stand-in for the game."""

import ipaddress
import shutil
import struct
import sys
from contextlib import closing

import fake_unity
import numpy as np
import psutil
import pytest
from env_contract import check_contract, play
from fake_unity import Agent, Game
from gymnasium import spaces
from mlagents_envs.environment import UnityEnvironment
from short_run import check_ppo_runs

from rlgym.control.adapters.unity import LocalEnvironment
from rlgym.control.registry import make

pytestmark = pytest.mark.library("unity")

GAME = f"unity:{shutil.which('true')}"


def crowd():
    return [
        Agent("Roll", life=3, respawns=True),
        Agent("Roll", life=7, interrupted=True, period=2),
        Agent("Pick", life=6),
        Agent("Mixed", life=5, period=3),
    ]


@pytest.fixture
def scene(monkeypatch):
    """Call it with what lists the agents. It returns the games as they get started."""

    def fill(agents):
        games = []

        def start(*_):
            games.append(Game(agents()))
            return games[-1]

        for environment in (UnityEnvironment, LocalEnvironment):
            monkeypatch.setattr(environment, "_get_communicator", start)
        return games

    return fill


@pytest.mark.parametrize("agents", [crowd, lambda: [Agent("Pick", life=4, period=2)]], ids=["crowd", "alone"])
def test_contract(scene, agents):
    games = scene(agents)
    check_contract(lambda copies: make(GAME, copies), steps=40)
    assert all(game.is_closed for game in games)
    assert "mlagents_envs.envs" not in sys.modules, "it downloads as it loads"


def test_steps_equal_those_of_the_library_stepped_directly(scene):
    scene(lambda: [Agent("Mixed", life=4, interrupted=True)])
    with closing(make(GAME)) as env:
        assert env.agents == () and env.action_space["discrete"] == spaces.MultiDiscrete([3, 2])
        played, actions = play(env, 4, seed=5)
    with closing(UnityEnvironment(shutil.which("true"), seed=5)) as direct:
        direct.reset()
        for before, action, after in zip(played, actions, played[1:], strict=False):
            deciding = direct.get_steps("Mixed")[0]
            assert np.array_equal(before.observation["sensor_0"], deciding.obs[0])
            assert np.array_equal(before.observation["action_mask"]["discrete"], ~np.hstack(deciding.action_mask))
            batch = direct.behavior_specs["Mixed"].action_spec.empty_action(1)
            batch.continuous[:], batch.discrete[:] = action["continuous"], action["discrete"]
            direct.set_actions("Mixed", batch)
            direct.step()
            deciding, ending = direct.get_steps("Mixed")
            told = ending or deciding
            assert after.reward == told.reward + 0.5 and after.truncated == bool(ending)
            assert np.array_equal(after.final_observation["sensor_0"], told.obs[0])
    assert played[-1].truncated.all()


def test_each_agent_ends_once_and_gets_its_own_actions(scene):
    games = scene(crowd)
    with closing(make(GAME)) as env:
        assert env.agents == ("Mixed/0", "Pick/0", "Roll/0", "Roll/1")
        played, actions = play(env, 7, seed=0)
    ends = [(t, env.agents[a]) for t, step in enumerate(played) for a in np.flatnonzero(step.terminated)]
    assert ends == [(3, "Roll/0"), (5, "Mixed/0"), (6, "Pick/0")]
    assert played[7].truncated.tolist() == [[False, False, False, True]] and played[7].active.all()
    assert played[7].final_observation["Roll/1"]["sensor_0"][0, 0] == 7
    early, slow = games[-1].agents[:2]
    assert early.actions == [action["Roll/0"][0].tolist() for action in actions[:3]] + [[0, 0]] * 4
    assert slow.actions == [action["Roll/1"][0].tolist() for action in actions[::2]]
    earned = sum(step.reward[0, 3] for step in played)
    assert earned == pytest.approx(np.sum(slow.actions) + 4 * 0.5, abs=1e-5)


def test_agents_that_join_later_need_their_number(scene):
    scene(lambda: [Agent("Pick", life=6), Agent("Pick", life=2, first_frame=2), Agent("Roll", life=3, first_frame=1)])
    with closing(make(GAME)) as env, pytest.raises(ValueError, match=r'env.args.agents=\{"Roll": 1\}'):
        play(env, 3, seed=0)
    check_contract(lambda copies: make(GAME, copies, args={"agents": {"Pick": 2, "Roll": 1}}), steps=20)


def test_time_scale_reaches_the_game(scene):
    games = scene(crowd)
    make(GAME, args={"time_scale": 3.5}).close()
    assert struct.pack("<if", 2, 3.5) in games[0].side_channel


def test_an_executable_is_started_played_over_loopback_and_ended(tmp_path):
    (game := tmp_path / "Game.x86_64").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{fake_unity.__file__}" "$@"\n')
    game.chmod(0o755)
    before = psutil.Process().children()
    with closing(make("unity:Game", 2)) as env:
        played, actions = play(env, 3, seed=4)
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert played[0].observation["sensor_0"][:, 1] == pytest.approx([np.random.default_rng(s).random() for s in (4, 5)])
    assert played[3].terminated.all() and played[3].reward == pytest.approx(actions[2].sum(1) + 0.5, abs=1e-6)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("unity:Missing", {}, 'no Unity executable at "Missing"'),
        (GAME, {"args": {"timescale": 2}}, "Did you mean time_scale"),
        (GAME, {"args": {"agents": 3}}, "agents is 3"),
        (GAME, {"args": {"agents": {"Rol": 2}}}, 'no behavior "Rol". Did you mean Roll'),
        (GAME, {"render": True}, "no image"),
    ],
)
def test_bad_input_is_named(scene, env_id, options, message):
    games = scene(lambda: [Agent("Roll", life=3)])
    with pytest.raises((ValueError, LookupError), match=message):
        make(env_id, **options)
    assert all(game.is_closed for game in games)


def test_ppo_trains(scene):
    scene(crowd)
    check_ppo_runs(GAME, "cpu", {})
