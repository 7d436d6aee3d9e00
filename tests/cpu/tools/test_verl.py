import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
import yaml

from rltrain import cli
from rltrain.algorithms.batch import padded
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.registry import find_loss
from rltrain.backends.protocol import Outputs
from rltrain.compat.verl import Machine, is_verl, translate
from rltrain.compat.verl.hydra import parse_value
from rltrain.config.keys import flatten
from rltrain.config.load import load_config
from rltrain.errors import InputError
from rltrain.learning.correction import correction_weights
from rltrain.learning.estimator import Estimator
from rltrain.learning.objectives import PolicyLoss, ValueLoss
from rltrain.types import Segment, StopReason, Trajectory

# What verl's core_algos.py and rollout_corr_helper.py returned, at its commit b178a3c, for these inputs.
RECORDED = json.loads(Path(__file__).with_name("verl_results.json").read_text())
GPUS, LAPTOP = Machine(True, 64), Machine(False, 4)
LEAST = "A.model.path=m data.train_files=t.parquet trainer.logger=console"
GRPO = f"{LEAST} algorithm.adv_estimator=grpo A.rollout.n=5"
MEGATRON = f"--config-path=config --config-name ppo_megatron_trainer.yaml {GRPO}"


def words(text):
    return text.replace("A.", "actor_rollout_ref.").replace("C.", "algorithm.rollout_correction.").split()


def config_of(text, machine=GPUS):
    command = translate(words(text), machine)
    return load_config(command.settings, command.overrides)


def assert_settings(text, expected, machine=GPUS):
    settings = flatten(config_of(text, machine).model_dump())
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: " ".join(case["overrides"])[24:90])
def test_advantages_losses_and_gradients_equal_verls(case):
    config, inputs = config_of(" ".join([LEAST, *case["overrides"]])), RECORDED["inputs"]
    given = {name: padded(rows) for name, rows in inputs.items() if name != "rewards"}
    trajectories = []
    for index, (reward, logprobs) in enumerate(zip(inputs["rewards"], inputs["sampler"], strict=True)):
        count, group = len(logprobs), index // config.rollout.group_size
        segment = Segment([1] * (count + 1), [False] + [True] * count, [0.0, *logprobs], [-1] + [0] * count)
        trajectories.append(Trajectory([segment], reward, StopReason.STOP, group, group))
    policy, critic, reference = (
        SimpleNamespace(score=lambda _, name=name: given[name]) for name in ("old", "old_values", "reference")
    )
    algorithm = config.algorithm
    critic, reference = critic if "value_loss" in case else None, reference if algorithm.kl.coef else None
    targets = Estimator(algorithm, policy, critic, reference).estimate(trajectories).targets
    targets, mask = replace(targets, old_logprobs=given["old"]), targets.mask
    assert targets.advantages[mask].tolist() == pytest.approx(case["advantages"], abs=1e-5)

    aggregate, new = Aggregation(algorithm.aggregation, int(mask.sum()), 6, 4), given["new"].requires_grad_()
    policy_loss = PolicyLoss(algorithm, targets.ragged(), aggregate, find_loss(algorithm))
    loss, _ = policy_loss(Outputs(mask, new, given["entropy"], mask.long()))
    assert loss.item() == pytest.approx(case["loss"], abs=1e-5)
    assert torch.autograd.grad(loss, new)[0][mask].tolist() == pytest.approx(case["gradient"], abs=1e-5)
    if critic:
        value_loss = ValueLoss(config.critic.value_clip, targets.ragged(), aggregate)
        loss, _ = value_loss(Outputs(mask, given["values"], None, mask.long()))
        assert loss.item() == pytest.approx(case["value_loss"], abs=1e-5)


@pytest.mark.parametrize("case", RECORDED["corrections"], ids=lambda case: case["overrides"])
def test_rollout_correction_weights_and_rejects_the_tokens_that_verl_does(case):
    algorithm, inputs = config_of(f"{GRPO} {case['overrides']}").algorithm, RECORDED["inputs"]
    log_ratio = padded(inputs["old"]) - padded(inputs["sampler"])
    mask = padded([[True] * len(row) for row in inputs["old"]], torch.bool)
    weights, _ = correction_weights(algorithm, log_ratio, log_ratio, mask)
    assert weights[mask].tolist() == pytest.approx(case["weights"], abs=1e-5)


def test_what_is_left_out_has_verls_default():
    expected = {
        "algorithm.advantage": "gae",
        "algorithm.minibatch_size": 256,
        "rollout.prompts_per_step": 1024,
        "rollout.group_size": 1,
        "rollout.tp": 2,
        "optim.weight_decay": 0.01,
        "data.epochs": 30,
        "trainer.workers": 8,
        "model.gradient_checkpointing": True,
        "run.dir": "checkpoints/verl_examples/gsm8k",
        "run.save_every": 0,
    }
    assert_settings(LEAST, expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("A.actor.optim.lr=1e-5 ++A.actor.optim.lr=3e-6", {"optim.lr": 3e-6}),
        ("A.rollout.top_p=0.9 A.rollout.top_k=-1", {"rollout.top_p": 0.9, "rollout.top_k": 0}),
        ("A.rollout.top_p=1 A.rollout.top_k=50", {"rollout.top_p": 1.0, "rollout.top_k": 50}),
        ("A.model.lora_rank=8", {"model.lora.rank": 8, "model.lora.alpha": 16, "optim.lr": 1e-6}),
        ("trainer.nnodes=2 trainer.n_gpus_per_node=4", {"trainer.workers": 8, "cluster.address": "auto"}),
        ("A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=99", {"trainer.micro_batch_tokens": 99}),
        ("A.actor.ulysses_sequence_parallel_size=2", {"trainer.parallel.cp": 2}),
        ("A.actor.clip_ratio=0.1 A.actor.clip_ratio_low=null", {"algorithm.clip": 0.1, "algorithm.clip_high": 0.2}),
        ("algorithm.adv_estimator=gae trainer.critic_warmup=3", {"critic.warmup_steps": 2}),
        ("algorithm.gamma=0.5 A.actor.use_kl_loss=False A.actor.kl_loss_coef=1", {"algorithm.kl.coef": 0}),
        ("+A.rollout.engine_kwargs.vllm={block_size:32}", {"rollout.vllm.block_size": 32}),
        ("+data.apply_chat_template_kwargs.enable_thinking=False", {"chat.template_args.enable_thinking": False}),
        ("trainer.logger=[console,mlflow] trainer.project_name=p", {"log.mlflow": "p", "log.wandb": None}),
        ("rollout.engine=torch rollout.vllm=null seed=3", {"rollout.engine": "torch", "seed": 3}),
        (
            "reward_model.reward_manager=dapo +reward_model.reward_kwargs.overlong_buffer_cfg={enable:True,len:112}",
            {"reward.length_penalty.free_tokens": 400, "reward.length_penalty.full_tokens": 512},
        ),
    ],
)
def test_a_key_becomes_its_setting(given, expected):
    assert_settings(f"{GRPO} {given}", expected)


def test_each_validation_file_becomes_a_set_unless_verl_would_not_evaluate():
    files = f"{GRPO} data.val_files=[gsm8k/test.parquet,'aime.parquet']"
    sampled = "A.rollout.val_kwargs.do_sample=True A.rollout.val_kwargs.temperature=0.7 A.rollout.val_kwargs.n=4"
    given = config_of(f"{files} {sampled} A.rollout.val_kwargs.top_p=0.8 trainer.test_freq=5").eval
    assert [(one.name, one.samples) for one in given.datasets] == [("gsm8k", 4), ("aime", 4)]
    assert (given.every, given.temperature, given.top_p) == (5, 0.7, 0.8)
    assert config_of(f"{files} A.rollout.val_kwargs.temperature=0.7").eval.temperature == 0
    assert config_of(f"{files} trainer.val_before_train=False").eval.datasets == []


@pytest.mark.megatron
def test_without_gpus_their_count_becomes_as_many_workers_as_cores_or_the_layout_needs():
    assert_settings(GRPO, {"trainer.workers": 4, "rollout.engine": "auto", "rollout.tp": 1}, LAPTOP)
    assert_settings(f"{GRPO} trainer.n_gpus_per_node=2", {"trainer.workers": 2}, LAPTOP)
    layout = "A.actor.megatron.tensor_model_parallel_size=2 A.actor.megatron.pipeline_model_parallel_size=4"
    expected = {"trainer.backend": "megatron", "trainer.workers": 8, "trainer.parallel.pp": 4}
    assert_settings(f"{MEGATRON} {layout}", expected, LAPTOP)
    assert "8 GPUs become 4 CPU workers" in translate(words(GRPO), LAPTOP).describe({})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("A.actor.optim.lrr=1", "Did you mean actor_rollout_ref.actor.optim.lr?"),
        ("A.actor.optim.lr=fast", "lr=fast: it should be a number"),
        ("algorithm.adv_estimator=remax", "name it as algorithm.advantage"),
        ("A.actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "not both"),
        ("algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "use fixed"),
        ("algorithm.adv_estimator=gae critic.ppo_epochs=2", "the critic shares this setting"),
        ("+A.ref.model.path=other", "the reference is the starting model"),
        ("A.rollout.multi_turn.enable=True", "agent.tools"),
        ("C.rollout_rs='token_k1,seq_max_k2' C.rollout_rs_threshold='0.6_1.6,2.5'", "not k2 or k3"),
        ("C.rollout_rs=token_k1", "give one threshold"),
        ("C.rollout_rs=seq_mean_k1 C.rollout_rs_threshold=0.5", "on either side of 1"),
        ("C.rollout_is=token C.bypass_mode=true", "clips against the trainer's"),
        ("trainer.logger=[console,swanlab]", "there is no swanlab"),
        ("trainer.val_only=True", "rltrain eval"),
        ("--config-name=mine.yaml", "give its keys as overrides"),
        ("data.val_files=${data.train_files}", "interpolation"),
        ("data.val_files=[a,b", "not closed"),
        ("~trainer.logger", "cannot be deleted"),
    ],
)
def test_what_has_no_equivalent_is_refused_with_the_nearest(given, message):
    with pytest.raises(InputError, match="cannot be translated") as caught:
        config_of(f"{GRPO} {given}")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("1.", 1.0),
        ("1_000", 1000),
        ("no", "no"),
        ("'12'", "12"),
        ("TRUE", True),
        (""" ['a, b', "c" , d/e.f, [1], []] """, ["a, b", "c", "d/e.f", [1], []]),
        ("{a:1, b: {c: http://x:80}}", {"a": 1, "b": {"c": "http://x:80"}}),
    ],
)
def test_values_read_as_in_hydra(text, value):
    assert repr(parse_value(text)) == repr(value)


@pytest.mark.megatron
@pytest.mark.parametrize("start", [LEAST, GRPO, MEGATRON])
def test_any_value_of_any_key_is_accounted_for_or_refused_by_name(start):
    draw, keys = random.Random(0), sorted(translate(words(start), GPUS).known)
    values = ["0", "-1", "2", "0.5", "1e999", "True", "null", "x", "", "[]", "[1,a]", "{a:1}", "[{", "'", "[" * 99]
    accepted = 0
    for _ in range(450):
        given = [f"{key}={draw.choice(values)}" for key in draw.sample(keys, 2)]
        try:
            command = translate([*words(start), *given], draw.choice([GPUS, LAPTOP]))
            load_config(command.settings, command.overrides)
        except InputError:
            continue
        accepted += 1
        assert all(argument.partition("=")[0] in command.describe({}) for argument in given)
    assert accepted > 20


def test_one_stray_key_does_not_turn_our_command_into_verls():
    assert not is_verl(["model.path=m", "trainer.total_epochs=3"])


def test_a_script_trains_and_the_config_that_it_prints_repeats_the_run(models, tmp_path, capsys):
    rows = [
        {
            "data_source": "mine",
            "prompt": [{"role": "user", "content": f"ab {i}?"}],
            "reward_model": {"ground_truth": "1"},
        }
        for i in range(8)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    Path("mine.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    return {'score': sum(map(str.isdigit, solution_str)), 'bonus': bonus}\n"
    )
    script = words(
        "algorithm.adv_estimator=grpo data.train_files=train.parquet data.train_batch_size=4 "
        "data.max_response_length=4 "
        "A.actor.optim.lr=1e-3 A.actor.optim.lr_warmup_steps_ratio=0.5 A.actor.ppo_mini_batch_size=2 A.rollout.n=4 "
        "A.actor.use_kl_loss=True A.rollout.name=vllm A.actor.fsdp_config.param_offload=True trainer.logger=console "
        "custom_reward_function.path=mine.py +custom_reward_function.reward_kwargs.bonus=7 trainer.total_epochs=2 "
        "trainer.n_gpus_per_node=1 trainer.project_name=p trainer.experiment_name=e"
    )
    script.append(f"actor_rollout_ref.model.path={models()}")
    assert cli.main(["train", *script, "--cfg", "job"]) == 0
    printed = capsys.readouterr().out
    assert not Path("checkpoints").exists()
    assert "param_offload" in printed and yaml.safe_load(printed)["algorithm"]["kl"]["cap"] == 10

    assert cli.main(["train", *script]) == 0
    metrics = tiny.read_metrics(tmp_path / "checkpoints/p/e")
    assert [(row["lr"], row["reward/bonus"]) for row in metrics] == [(5e-4, 7), (1e-3, 7), (1e-3, 7), (1e-3, 7)]
    Path("native.yaml").write_text(printed)
    assert cli.main(["train", "native.yaml", "run.dir=again"]) == 0
    tiny.assert_same_run(tmp_path / "checkpoints/p/e", tmp_path / "again")
