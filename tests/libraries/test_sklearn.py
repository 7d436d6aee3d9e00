import json

import numpy as np
import pytest
from env_contract import check_contract, play
from sklearn import datasets
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import rlgym
import rltrain
from rlgym.control.adapters.sklearn import Bandit

pytestmark = pytest.mark.library("sklearn")

CLASSES, NUMBERS = ["breast_cancer", "digits", "iris", "wine"], ["diabetes", "linnerud"]


@pytest.mark.parametrize("name", CLASSES + NUMBERS)
def test_it_keeps_the_contract(name):
    check_contract(lambda n: rlgym.make(f"sklearn:{name}", num_envs=n), steps=20)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("name", CLASSES + NUMBERS)
def test_a_guess_is_scored_against_the_target_of_the_row_that_was_shown(name, standardize):
    features, targets = getattr(datasets, f"load_{name}")(return_X_y=True)
    features = StandardScaler().fit_transform(features) if standardize else features
    scaled = MinMaxScaler((-1, 1)).fit_transform(targets.reshape(len(targets), -1))
    played, actions = play(rlgym.make(f"sklearn:{name}", num_envs=4, standardize=standardize, split="all"), 30, seed=11)
    for before, action, after in zip(played, actions, played[1:], strict=False):
        rows = np.abs(before.observation[:, None] - features).max(2).argmin(1)
        assert np.allclose(before.observation, features[rows], atol=1e-5) and after.terminated.all()
        expected = action == targets[rows] if name in CLASSES else -((action - scaled[rows]) ** 2).mean(1)
        assert np.allclose(after.reward, expected)
    assert len({reward for step in played[1:] for reward in step.reward}) > 1


def rows(name, **args):
    shown = rlgym.make(f"sklearn:{name}", num_envs=6000, **args).reset(0).observation
    return np.unique(shown, axis=0)


def test_every_row_is_in_one_split_and_only_the_training_rows_give_the_scale():
    train, test = rows("wine"), rows("wine", split="test")
    assert (len(train), len(test), len(np.unique(np.r_[train, test], axis=0))) == (142, 36, 178)
    np.testing.assert_allclose([train.mean(0), train.std(0) - 1], 0, atol=1e-4)


def test_a_run_is_evaluated_on_rows_that_it_never_trained_on(monkeypatch):
    shown, step = {}, Bandit.step

    def watched(self, action):
        result = step(self, action)
        shown.setdefault(self, set()).update(row.tobytes() for row in result.observation)
        return result

    monkeypatch.setattr(Bandit, "step", watched)
    run = rltrain.train({"env.id": "sklearn:iris", "trainer.total_env_steps": 4096, "eval.episodes": 200})
    trained, evaluated = shown.values()
    assert len(trained) > 100 and len(evaluated) > 20 and not trained & evaluated
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval/return"] > 0.6


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("digit", {}, "Did you mean digits"),
        ("covtype", {}, "no bundled data set.*It has breast_cancer"),
        ("iris", {"standardise": False}, "Did you mean standardize"),
        ("iris", {"standardize": "no"}, "should be true or false"),
        ("iris", {"split": "val"}, "should be train, test or all"),
        ("iris", {"render": True}, "cannot be drawn"),
    ],
)
def test_what_cannot_work_is_refused(name, args, message):
    with pytest.raises((LookupError, ValueError), match=message):
        rlgym.make(f"sklearn:{name}", **args)
