"""Behaviour cloning from files of NumPy arrays. Composite data, which Minari writes, is in tests/libraries."""

import math
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from demonstrations import COUNTED, PLACES, record
from gymnasium import spaces
from off_policy_code import build, settings

import rltrain
from rlgym.offline.episode import Episode
from rltrain import InputError
from rltrain.control import export, recorded_spaces


def test_a_clone_repeats_the_recorded_actions_in_the_environment_s_spaces():
    changes = {"data.train": record("data", COUNTED, COUNTED), "data.epochs": 40, "optim.lr": 0.05, "eval.episodes": 1}
    run = rltrain.train(settings("bc", "Counter", changes))
    policy, description = export.load(run / "model")
    assert policy(torch.tensor(PLACES[:3])).tolist() == [5, 7, 6]
    assert (description["action_space"]["start"], description["action_space"]["n"]) == (5, 3)
    rows = tiny.read_metrics(run)
    assert rows[0]["loss/policy"] == pytest.approx(math.log(3), abs=0.02)
    assert (len(rows), rows[-1]["eval/return"], rows[-1]["data/return"]) == (40, 60, 3)


def test_pictures_are_cloned_without_an_environment():
    actions = np.arange(24) % 3
    pictures = np.zeros((25, 8, 8, 3), np.uint8)
    pictures[np.arange(24), :, :, actions] = 255
    Path("data").mkdir()
    np.savez("data/0.npz", observations=pictures, actions=actions[:, None], rewards=np.ones(24), dones=np.zeros(24))
    bc = build("bc", None, **{"data.train": "gen_dgrl:data", "optim.lr": 0.003})
    assert (bc.observation_space, bc.action_space) == (spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(3))
    for _ in range(10):
        bc.step()
    assert bc.policy(torch.tensor(pictures[:24])).tolist() == actions.tolist()


def test_an_epoch_shows_each_step_of_each_source_once_and_statistics_count_it_once(monkeypatch):
    episodes = [(PLACES + 10 * i, [5, 6, 7]) for i in range(4)]
    changes = {"data.max_episodes": 3, "algorithm.minibatch_size": 4}
    bc = build("bc", **{"data.train": [record("a", *episodes[:2]), record("b", *episodes[2:])]}, **changes)
    log_prob, batches = bc.policy.log_prob, []
    monkeypatch.setattr(bc.policy, "log_prob", lambda *pair: batches.append(pair) or log_prob(*pair))
    bc.step()
    shown = [(seen.item(), action.item()) for batch in batches for seen, action in zip(*batch, strict=True)]
    assert len(batches) == 3 and shown != sorted(shown)
    assert sorted(shown) == [(10 * i + t, 5 + t) for i in range(3) for t in range(3)]
    moments = bc.policy.encoder.vectors[0].moments
    assert (moments.count, moments.mean.item()) == (9, pytest.approx(11))


def test_the_loss_is_the_mean_negative_log_likelihood():
    bc = build("bc", **{"data.train": record("data", COUNTED), "optim.lr": 0.1, "model.normalize_observations": False})
    bc.step()
    chances = bc.policy.heads[0](bc.policy.trunk(torch.tensor(PLACES))).softmax(1).tolist()
    wanted = -sum(math.log(chances[t][action - 5]) for t, action in enumerate(COUNTED[1])) / 3
    assert bc.step()["loss/policy"] == pytest.approx(wanted, rel=1e-5)


def test_data_on_disk_trains_as_it_does_in_memory():
    def loss(on_disk):
        bc = build("bc", **{"data.train": record("data", COUNTED), "buffer.on_disk": on_disk})
        assert Path("scratch").exists() == on_disk
        return [bc.step() for _ in range(3)]

    assert loss(False) == loss(True)


def test_a_resumed_run_equals_one_that_never_stopped_and_refuses_changed_data():
    base = settings("bc", None, {"data.train": record("data", COUNTED), "algorithm.minibatch_size": 2})
    whole = rltrain.train(base | {"data.epochs": 3, "run.dir": "whole"})
    rltrain.train(base | {"data.epochs": 1, "run.dir": "parts"})
    assert tiny.read_metrics(rltrain.train(base | {"data.epochs": 3, "run.dir": "parts"})) == tiny.read_metrics(whole)
    record("data", (PLACES, [5, 7, 7]))
    with pytest.raises(InputError, match=r"episodes of data\.train have changed"):
        rltrain.train(base | {"data.epochs": 4, "run.dir": "parts"})


def test_spaces_are_inferred_part_by_part_and_text_is_left_out():
    actions = {
        "move": np.float32([[0, -2], [1, 3]]),
        "grip": np.array([True, False]),
        "more": (np.array([[0, 1], [2, 1]]), np.array([-1, 1]), np.ones((2, 3), bool), np.array([0, 5000])),
    }
    more = spaces.MultiDiscrete([3, 2]), spaces.Discrete(3, start=-1), spaces.MultiBinary((3,))
    assert recorded_spaces.of_actions(actions) == spaces.Dict(
        move=spaces.Box(np.float32([0, -2]), np.float32([1, 3])),
        grip=spaces.Discrete(2),
        more=spaces.Tuple([*more, spaces.Box(0, 5000, (), np.int64)]),
    )
    episode = Episode({"state": np.zeros((3, 2)), "task": np.array(["lift"] * 3)}, actions, np.zeros(2), False)
    observation_space = recorded_spaces.without_text(recorded_spaces.of_episode(episode)[0])
    assert observation_space == spaces.Dict(state=spaces.Box(-np.inf, np.inf, (2,)))


def test_actions_beyond_their_bounds_are_clipped_with_a_warning(caplog):
    source = record("data", (PLACES[:2], np.float32([[[0.9, -4]]])))
    bc = build("bc", **{"data.train": source, "env.args.action": "box"})
    assert "50.0% of the values of action are clipped" in caplog.text
    assert torch.equal(bc._shown[torch.tensor([0])][1], torch.tensor([[[0.3, -4]]]))


@pytest.mark.parametrize(
    ("env", "episode", "message"),
    [
        ("Counter", (np.zeros((4, 2)), [5, 5, 5]), r"observation has shape \[2\], but the environment has \[1\]"),
        ("Counter", (PLACES, [5, 8, 5]), r"action is 8 in step 1. That is outside of the environment's Discrete\(3"),
        ("Counter", (PLACES, [5, 5, 4]), "action is 4 in step 2"),
        ("Counter", (PLACES, [5.5, 5, 5]), "action is 5.5 in step 0"),
        ("Counter", (PLACES * [[1], [np.nan], [1], [1]], [5, 5, 5]), "observation is nan in step 1"),
        (
            "Counter",
            (PLACES.astype(np.uint8), [5, 5, 5]),
            "observation is of type uint8, but the environment has float",
        ),
        (None, (np.zeros((4, 2)), [5, 5, 5]), r"observation has shape \[2\], but the first episode has \[1\]"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_episode_and_part(env, episode, message):
    with pytest.raises(InputError, match=f"data.train: episode 1 of vd4rl:.*data: {message}"):
        build("bc", env, **{"data.train": record("data", COUNTED, episode)})


def test_a_missing_part_or_source_is_refused_by_name():
    source = record("data", COUNTED)
    with pytest.raises(InputError, match=r"the environment has observation\.picture, but this episode has observation"):
        build("bc", "Lamp", **{"data.train": source})
    with pytest.raises(InputError, match=r"data\.train: elsewhere does not exist"):
        build("bc", **{"data.train": [source, "vd4rl:elsewhere"]})
    with pytest.raises(InputError, match="should be format:path"):
        build("bc", **{"data.train": "data"})


def test_data_without_masks_fits_an_environment_whose_masks_come_in_info():
    bc = build("bc", "gymnasium:Taxi-v4", **{"data.train": record("data", (np.array([7, 8, 9]), [0, 5]))})
    assert bc.step()["loss/policy"] == pytest.approx(math.log(6), abs=0.02)
