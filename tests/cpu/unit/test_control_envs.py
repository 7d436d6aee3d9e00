import re
import subprocess
import sys
from contextlib import closing
from copy import deepcopy
from importlib.metadata import EntryPoint
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from env_contract import assert_like_plain_loop, assert_same, check_contract, check_render, play
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlgym
from rlgym import registry
from rlgym.control.install_steps import STEPS
from rlgym.control.registry import MissingLibraryError, make
from rlgym.names import UnknownNameError
from rlgym.trees import map_leaves

PAGE = Path(__file__).parents[3] / "docs/control-environments.md"


@pytest.fixture
def own(monkeypatch):
    """Builds copies of a factory, by way of a registered id."""
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))

    def build(factory, num_envs=3, **settings):
        registry._REGISTRY.pop("own", None)
        rlgym.register("own", factory)
        return rlgym.make("own", num_envs=num_envs, **settings)

    return build


class Careless(gymnasium.Env):
    """Reuses a float64 buffer, changes its action, ends both ways at once, and gives nested masks in `info`."""

    observation_space = spaces.Dict(place=spaces.Box(-np.inf, np.inf, (2,)), clock=spaces.Tuple([spaces.Discrete(9)]))
    action_space = spaces.Dict(
        push=spaces.Box(-1, 1, (2,)), tools=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3])])
    )

    def __init__(self):
        self.place = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:], self.time = self.np_random.normal(size=2), 0
        return self._seen(), self._info()

    def step(self, action):
        action["push"] *= 2
        self.place += action["push"]
        self.time += 1
        reward = np.array([action["tools"][0] + action["tools"][1].sum()])
        return self._seen(), reward, self.place[0] > 1, self.time == 3, self._info()

    def _seen(self):
        return {"place": self.place, "clock": (self.time,)}

    def _info(self):
        first = np.roll(np.array([0, 1, 1], np.int8), self.time)
        return {"action_mask": {"tools": (first, (np.array([0, 1], np.int8), first[::-1])), "push": None}}


def careless_seen(observation, info):
    first, (left, right) = info["action_mask"]["tools"]
    mask = {"tools": {"0": first, "1": np.concatenate([left, right])}}
    return {"place": observation["place"].astype(np.float32), "clock": observation["clock"], "action_mask": mask}


def taxi_seen(observation, info):
    return {"observation": observation, "action_mask": info["action_mask"]}


TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
SINGLES = {
    "CartPole": (lambda: gymnasium.make("CartPole-v1", max_episode_steps=18), None),
    "Blackjack": (lambda: gymnasium.make("Blackjack-v1"), None),
    "Taxi": (lambda: gymnasium.make(TAXI, max_episode_steps=7), taxi_seen),
    "Careless": (Careless, careless_seen),
}


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {"max_episode_steps": 9}),
        ("Blackjack-v1", {}),
        (TAXI, {"max_episode_steps": 9}),
        ("CartPole-v1", {"vectorize": "native"}),
    ],
)
def test_gymnasium_keeps_the_contract(name, args):
    check_contract(lambda n: rlgym.make(f"gymnasium:{name}", num_envs=n, **args), steps=60)


@pytest.mark.filterwarnings("ignore:Conversion of an array")
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("name", SINGLES)
def test_c2_every_autoreset_mode_gives_the_transitions_of_a_plain_loop(own, name, mode):
    single, seen = SINGLES[name]

    def vector(num_envs):
        def copying():  # In same-step mode, Gymnasium itself loses a last observation that is in a reused array.
            return gymnasium.wrappers.TransformObservation(single(), deepcopy, None)

        return SyncVectorEnv([copying] * num_envs, copy=False, autoreset_mode=mode)

    with closing(own(vector if mode else single)) as env:
        played = assert_like_plain_loop(env, single, steps=60, seen=seen)
    ended = np.array([step.terminated | step.truncated for step in played])
    idle = ~np.array([step.active for step in played])
    assert ended.sum() > 6 and np.array_equal(idle, ended & (mode is AutoresetMode.NEXT_STEP))
    if name in ("CartPole", "Careless"):
        assert any(step.terminated.any() for step in played) and any(step.truncated.any() for step in played)
    check_contract(lambda n: own(vector if mode else single, n), steps=25)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork", "ignore:Conversion of an array")
def test_copies_in_processes_match_a_plain_loop_and_end_when_closed(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Careless-v0", EnvSpec("Careless-v0", Careless))
    with closing(rlgym.make("gymnasium:Careless-v0", num_envs=2, vectorize="async")) as env:
        assert_like_plain_loop(env, Careless, steps=20, seen=careless_seen)
    assert [process.is_alive() for process in env.env.processes] == [False, False]


def test_a_mask_in_info_can_be_ignored():
    assert rlgym.make(f"gymnasium:{TAXI}", info_mask=False).observation_space == spaces.Discrete(500)


def test_wrappers_apply_in_order_with_their_arguments(tmp_path):
    (tmp_path / "wrap.py").write_text(
        "import gymnasium\ndef scaled(env, by): return gymnasium.wrappers.TransformReward(env, lambda r: r * by)"
    )
    wrappers = [{"FrameStackObservation": {"stack_size": 2}}, "FlattenObservation"]
    wrappers += [{"ReshapeObservation": {"shape": [3, 2]}}, {f"{tmp_path}/wrap.py:scaled": {"by": 3}}]

    def single():
        w = gymnasium.wrappers
        env = w.FlattenObservation(w.FrameStackObservation(gymnasium.make("Pendulum-v1", g=2, max_episode_steps=4), 2))
        return w.TransformReward(w.ReshapeObservation(env, (3, 2)), lambda reward: 3 * reward)

    env = rlgym.make("gymnasium:Pendulum-v1", num_envs=2, g=2, max_episode_steps=4, wrappers=wrappers)
    assert_like_plain_loop(env, single, steps=10)


@pytest.mark.parametrize("vectorize", ["sync", "native"])
def test_the_first_copy_is_drawn_only_on_request(monkeypatch, vectorize):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = rlgym.make("gymnasium:CartPole-v1", num_envs=2, render=True, vectorize=vectorize)
    assert env.frames_per_second == 50
    check_render(env)
    assert rlgym.make("gymnasium:CartPole-v1", vectorize=vectorize).render() is None


def test_the_code_in_the_docs_runs_and_is_found_by_file_module_id_and_entry_point(tmp_path, monkeypatch, own):
    corridor, loop = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    exec(loop, {})
    (tmp_path / "corridor.py").write_text(corridor)
    monkeypatch.syspath_prepend(tmp_path)
    point = EntryPoint("offered", "corridor:Corridor", "rlgym.envs")
    monkeypatch.setattr(registry, "entry_points", lambda group: [point])
    rlgym.register("corridor", "corridor:Corridor")
    check_contract(lambda n: make("corridor", n, args={"length": 4}), steps=50)
    for name in f"{tmp_path}/corridor.py:Corridor", "corridor:Corridor", "corridor", "offered":
        for copies, settings in (1, {}), (2, {"num_envs": 2}):
            env = rlgym.make(name, length=2, **settings)
            env.reset(0)
            rewards = [env.step(np.ones(copies, int)).reward for _ in range(2)]
            assert isinstance(env, rlgym.BatchedEnv) and np.allclose(rewards, [[-0.1] * copies, [1] * copies])


def test_an_id_can_stand_for_a_library_s_environment(own):
    assert own("gymnasium:Pendulum-v1").reset(0).observation.shape == (3, 3)


class Counter(rlgym.BatchedEnv):
    """Ends every third step. `fault` breaks one promise."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, device="unset", render="unset", fault=None):
        self.num_envs, self.given, self.fault = num_envs, (device, render), fault
        self.buffer = np.zeros((num_envs, 1), np.float32)

    def reset(self, seed=None):
        self.time = 0
        self.start = np.random.default_rng(None if self.fault == "unseeded" else seed).random((self.num_envs, 1))
        return rlgym.Step.first(self._seen(), np.ones(self.num_envs, bool))

    def step(self, action):
        self.time += 1
        final, end = self._seen(), np.full(self.num_envs, self.time == 3 and self.fault != "endless")
        self.time %= 3
        reward = action.astype(np.float64 if self.fault == "float64" else np.float32)
        truncated, active = end & (self.fault == "both"), np.full(self.num_envs, self.fault != "asleep")
        return rlgym.Step(self._seen(), reward, end, truncated, final + (self.fault == "final"), active)

    def _seen(self):
        self.buffer[:] = self.start + self.time
        return self.buffer if self.fault == "reuse" else self.buffer.copy()


def test_a_batched_class_is_given_the_settings_that_it_names(own):
    assert own(Counter, 5, device="cuda:1", render=True).given == ("cuda:1", True)
    check_contract(lambda n: own(Counter, n), steps=10)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("unseeded", "they differ"),
        ("endless", "final observation differs"),
        ("float64", "reward"),
        ("both", "both terminated and truncated"),
        ("asleep", "nobody is active"),
        ("final", "final observation differs"),
        ("reuse", "overwrote"),
    ],
)
def test_the_contract_catches_a_broken_promise(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_contract(lambda n: Counter(n, fault=fault), steps=10)


def test_the_contract_takes_a_simulator_s_own_arrays():
    import torch

    class OnDevice(Counter):
        device = "cpu"

        def reset(self, seed=None):
            return rlgym.Step(*map_leaves(torch.from_numpy, super().reset(seed)))

        def step(self, action):
            return rlgym.Step(*map_leaves(torch.from_numpy, super().step(action.numpy())))

    check_contract(OnDevice, steps=10)
    assert_same(play(OnDevice(2), 10, seed=0)[0], play(Counter(2), 10, seed=0)[0])


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("gymnasium:cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("gymnasium:Pendulum", {}, "Did you mean Pendulum-v1"),
        ("CartPole-v1", {}, "Did you mean gymnasium:CartPole-v1"),
        ("gymnasim:CartPole-v1", {}, "Did you mean gymnasium:CartPole-v1"),
        ("json:Parse-v0", {}, "Did you mean gymnasium:json:Parse-v0"),
        ("zzz:Pong", {}, "The libraries are brax, envpool"),
        ("absent.py:Env", {}, "absent.py does not exist"),
        ("gsm8k", {}, "gives a Gsm8k, which is not a control environment"),
        ("gymnasium:CartPole-v1", {"num_envs": 0}, "num_envs is 0"),
        ("gymnasium:CartPole-v1", {"max_episode_step": 5}, 'no argument "max_episode_step". Did you mean max_episode_'),
        ("gymnasium:Pendulum-v1", {"mass": 5}, 'no argument "mass". It has g, '),
        ("gymnasium:CartPole-v1", {"wrappers": ["FlatenObservation"]}, "Did you mean FlattenObservation"),
        ("gymnasium:CartPole-v1", {"wrappers": [{"TimeLimit": 5}]}, "should be a name, or {name:"),
        ("gymnasium:CartPole-v1", {"vectorize": "threads"}, "should be sync, async or native"),
        ("gymnasium:Pendulum-v1", {"vectorize": "native"}, "needs a batched version of Pendulum-v1"),
    ],
)
def test_a_wrong_name_or_argument_gets_a_short_error(env_id, settings, message):
    with pytest.raises((UnknownNameError, ValueError, TypeError), match=re.escape(message)) as caught:
        rlgym.make(env_id, **{"num_envs": 2} | settings)
    assert len(str(caught.value)) < 250


def altered(**attributes):
    return type("Altered", (Careless,), attributes)


SHARED = Careless()


@pytest.mark.parametrize(
    ("factory", "settings", "message"),
    [
        (lambda: SHARED, {}, "the same object each time"),
        (lambda: Counter(2), {}, "gives 2 copies where 3 are needed"),
        (lambda length=1: Careless(), {"lenght": 2}, "Did you mean length?"),
        (Careless, {"render": True}, "own cannot be drawn"),
        (altered(reset=lambda self, seed=None: np.zeros(2)), {}, "should return (observation, info)"),
        (altered(observation_space=spaces.Text(5)), {}, "Text cannot be batched"),
        (altered(_seen=lambda self: {"place": np.zeros(3), "clock": (0,)}), {}, "place has shape (3,), but its space"),
        (altered(_seen=lambda self: {"place": np.zeros(2)}), {}, "does not have the parts of its space"),
        (altered(_info=lambda self: {"action_mask": {"tools": ([1, 1], None)}}), {}, "has 2 entries, but"),
        (altered(_info=lambda self: {"action_mask": {"tool": [1, 1]}}), {}, "should be a dict by the action's parts"),
        (altered(_info=lambda self: {"action_mask": np.ones(8)}), {}, "should be a dict by the action's parts"),
    ],
)
def test_a_mistake_in_a_user_s_environment_is_named(own, factory, settings, message):
    with pytest.raises((ValueError, UnknownNameError), match=re.escape(message)):
        own(factory, **settings).reset(0)


def test_the_copies_built_so_far_are_closed_when_one_fails(own):
    built, closed = [], []

    def factory():
        if len(built) == 2:
            raise OSError("no more ports")
        built.append(altered(close=lambda self: closed.append(self))())
        return built[-1]

    with pytest.raises(OSError, match="no more ports"):
        own(factory)
    assert closed == built[::-1]


@pytest.mark.parametrize(
    ("library", "module", "advice"),
    [("openspiel", "pyspiel", "uv sync --extra openspiel"), ("unity", "mlagents_envs", STEPS["unity"])],
)
def test_a_missing_library_says_how_to_install_it(monkeypatch, library, module, advice):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"rlgym.control.adapters.{library}", raising=False)
    with pytest.raises(MissingLibraryError, match=f"needs {module}.*{re.escape(advice)}"):
        make(f"{library}:anything")


def test_a_language_run_is_told_when_its_environment_is_for_control():
    with pytest.raises(TypeError, match="set kind=control"):
        registry.build(Careless, {})


def test_importing_rlgym_loads_no_numpy_and_a_control_environment_no_torch():
    code = "import sys, rlgym; assert not {'numpy', 'gymnasium'} & set(sys.modules); from rlgym import Step\n"
    code += "assert isinstance(rlgym.make('gymnasium:CartPole-v1').reset(0), Step) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
