"""Which functions a name stands for, which arguments they get, and which settings follow from their signatures."""

import subprocess
import sys

import pytest
import torch

import rltrain
from rltrain import InputError
from rltrain.algorithms.registry import ADVANTAGES, LOSSES, check_algorithm, find_loss, needs_critic, needs_reference
from rltrain.config.load import load_config
from rltrain.config.schema.algorithm import AlgorithmConfig

RUN = {"model.path": "model", "data.train": "rows.jsonl", "reward.function": "math:sqrt"}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for registry in (ADVANTAGES, LOSSES):
        monkeypatch.setattr(registry, "functions", dict(registry.functions))
    rltrain.register_loss("scaled")(lambda logprobs, beta, clip, clip_high=0.5: (beta, clip, clip_high))
    rltrain.register_loss("taught")(lambda logprobs, teacher_logprobs: None)
    rltrain.register_loss("corrected")(lambda logprobs, sampler_logprobs, reference_logprobs: None)
    rltrain.register_advantage("discounted")(lambda rewards, gamma, power=1: None)
    rltrain.register_advantage("baselined")(lambda rewards, values: None)


def checked(**settings):
    config = load_config(RUN | {key if "." in key else f"algorithm.{key}": value for key, value in settings.items()})
    check_algorithm(config)
    return config.algorithm


def test_a_name_stands_for_the_function_that_was_registered_last():
    for version in (1, 2):

        def loss(logprobs, version=version):
            return version

        assert rltrain.register_loss("mine")(loss) is loss
        assert find_loss(checked(loss="mine"))(logprobs=torch.zeros(1)) == version


def test_a_built_in_name_and_a_missing_one_are_refused():
    with pytest.raises(InputError, match='"ppo" is built in'):
        rltrain.register_loss("ppo")
    with pytest.raises(InputError, match='"gae" is built in'):
        rltrain.register_advantage("gae")
    for name in (lambda logprobs: None, "file.py:name", ""):
        with pytest.raises(InputError, match="register_loss takes a name"):
            rltrain.register_loss(name)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss_args": {"beta": 3}}, (3, 0.2, 0.5)),
        ({"loss_args": {"beta": None, "clip_high": 0.7}, "clip": 0.1}, (None, 0.1, 0.7)),
        ({"loss_args": {"beta": [1], "clip": 9}}, ([1], 9, 0.5)),
    ],
)
def test_an_argument_comes_from_loss_args_or_else_its_default_or_else_the_setting(settings, expected):
    assert find_loss(checked(loss="scaled", **settings))(logprobs=torch.zeros(1)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "scald"}, 'there is no "scald". Did you mean scaled'),
        ({"loss": "scaled"}, r'nothing supplies its argument "beta".*keys of algorithm.loss_args'),
        ({"loss": "scaled", "loss_args": {"betta": 1}}, 'loss_args.betta: .* no argument "betta". Did you mean beta'),
        ({"loss": "scaled", "loss_args": {"beta": 1, "logprobs": 1}}, 'the run supplies "logprobs" itself'),
        ({"loss": "scaled", "loss_args": {"beta": 1}, "dual_clip": 2}, 'dual_clip has no effect.*no argument "dual_c'),
        ({"loss": "scaled", "loss_args": {"beta": 1}, "clip_high": 2}, "set by algorithm.loss_args.clip_high"),
        ({"loss": "scaled", "loss_args": {"beta": 1, "clip": 1}, "clip": 2}, "set by algorithm.loss_args.clip"),
        ({"loss": "taught"}, "Set distill.teacher"),
        ({"loss_args": {"beta": 1}}, 'takes no argument "beta"'),
        ({"loss_args": {"clip": -1}}, "set algorithm.clip instead"),
        ({"loss": "cispo", "dual_clip": 2}, "algorithm.dual_clip has no effect with algorithm.loss=cispo"),
        ({"advantage": "reinforce_pp", "gae_lambda": 0.5}, "gae_lambda has no effect with algorithm.advantage=reinf"),
        ({"advantage": "discounted", "normalize": True}, "normalize has no effect with your own advantage"),
        ({"advantage": "discounted", "advantage_args": {"powr": 2}}, "Did you mean power"),
        ({"advantage": "discounted", "critic.lr": 0.1}, "critic.lr has no effect"),
        ({"advantage": "baselined", "distill.teacher": "t", "distill.only": True}, "distill.only"),
        ({"advantage": "rloo", "rollout.group_size": 1}, "at least 2: rloo compares"),
        ({"timeout_s": 5}, "no effect without your own"),
        ({"tis_cap": None, "rollout.max_staleness": 1}, "needs algorithm.tis_cap"),
    ],
)
def test_what_would_not_reach_a_function_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        checked(**settings)


def test_a_run_holds_the_models_that_its_functions_ask_for():
    plain = checked(advantage="discounted", gamma=0.5, timeout_s=5, **{"rollout.group_size": 1})
    assert not needs_critic(plain) and not needs_reference(plain)
    more = {"critic.lr": 0.1, "rollout.max_staleness": 1}
    asking = checked(advantage="baselined", loss="corrected", tis_cap=None, **more)
    assert needs_critic(asking) and needs_reference(asking)


def test_kwargs_get_the_basic_inputs_and_cost_no_model():
    rltrain.register_loss("all")(lambda teacher_logprobs="none", **given: (teacher_logprobs, sorted(given)))
    config = checked(loss="all", loss_args={"beta": 1})
    inputs = dict.fromkeys(LOSSES.offered.inputs, torch.zeros(1)) | {"teacher_logprobs": None}
    assert find_loss(config)(**inputs) == ("none", ["advantages", "beta", "logprobs", "mask", "old_logprobs"])
    assert not needs_reference(config)


def test_an_input_that_no_loaded_model_gives_is_named():
    with pytest.raises(InputError, match='it asks for "teacher_logprobs", and no model'):
        find_loss(AlgorithmConfig(), "taught")(logprobs=torch.zeros(1), teacher_logprobs=None)


def test_a_wrong_name_or_an_idle_setting_is_refused_without_loading_torch():
    code = f"""
import sys, rltrain
for wrong in ({{"algorithm.loss": "gsop"}}, {{"algorithm.gamma": 0.5}}):
    try:
        rltrain.train({RUN!r} | wrong)
    except rltrain.InputError as error:
        print(error, "torch" in sys.modules)
"""
    name, idle = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.splitlines()
    assert "Did you mean gspo?" in name and "gamma has no effect" in idle
    assert name.endswith("False") and idle.endswith("False")
