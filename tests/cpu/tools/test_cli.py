import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

import rltrain
from rltrain import cli
from rltrain.config.load import load_config


def arguments(settings):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("optim.lrr=1", "optim.lrr is not a setting. Did you mean optim.lr?"),
        ("rolout.group_size=4", "Did you mean rollout.group_size?"),
        ("trainer.group_size=4", "Did you mean rollout.group_size?"),
        ("eval.datasets=[{name: a, pth: b}]", "Did you mean eval.datasets.path?"),
        ("eval.datasets=[{path: b}]", "eval.datasets.name: Field required"),
        ("eval.datasets=[{name: a}]", 'has no "test" tasks'),
        ("optim.lr=fast", "optim.lr: should be a valid number"),
        ("optim.lr=.nan", "optim.lr: should be a finite number"),
        ("optim=3", "optim: should hold settings"),
        ("rollout.group_size=true", "rollout.group_size: should not be true or false"),
        ("rollout.group_size=1", "at least 2"),
        ("rollout.temperature=0", "rollout.temperature: should be greater than 0"),
        ("rollout.top_k=1", "no choice, and so no gradient"),
        ("rollout.top_p=90", "rollout.top_p: should be less than or equal to 1"),
        ("rollout.min_p=0.1", "set eval.min_p"),
        ("rollout.stop=[a", "rollout.stop: cannot read"),
        ("reward.on_error=skip", "reward.on_error: should be 'worst' or 'drop', or should be a valid number"),
        ("algorithm.advantage=grop", "Did you mean grpo?"),
        ("algorithm.loss=missing.py:f", "algorithm.loss: missing.py does not exist"),
        ("algorithm.minibatch_size=4", "a step has only 3"),
        ("algorithm.kl.in=both", "algorithm.kl.in: should be 'loss' or 'reward'"),
        ("algorithm.kl.estimator=k2", "no effect without algorithm.kl.coef"),
        ("algorithm.gamma=0.9", "no effect with algorithm.advantage=grpo"),
        ("critic.lr=0.1", "no effect without algorithm.advantage=gae"),
        ("model.lora.alpha=8", "no effect without model.lora.rank"),
        ("trainer.parallel.cp=2", "should divide trainer.workers"),
        ("trainer.fsdp.reshard=false", "no effect with one worker"),
        ("rollout.tp=2", "no effect on the torch engine"),
        ("rollout.vllm.max_num_seqs=2", "no effect on the torch engine"),
        ("rollout.transport=cpu", "the trainer's own tensors"),
        pytest.param("rollout.engine=vllm rollout.fp8=true", "rollout.fp8 needs a GPU", marks=pytest.mark.vllm),
        pytest.param("rollout.engine=vllm rollout.temperature=3", "vLLM samples at", marks=pytest.mark.vllm),
        ("rollout.on_policy=true rollout.max_staleness=1", "rules out rollout.max_staleness"),
        ("rollout.max_staleness=1 cluster.share_devices=true", "take turns"),
        ("rollout.max_staleness=1 algorithm.tis_cap=null", "corrects the loss"),
        ("rollout.only=true rollout.load=somewhere", "Choose one"),
        ("rollout.engine_groups=[{name: a, frozen: true}]", "every group is frozen"),
        ("rollout.engine_groups=[{name: a}, {name: b, frozen: true}]", 'nothing uses the frozen group "b"'),
        ("rollout.engine_groups=[{name: a}] rollout.replicas=2", "no effect beside rollout.engine_groups"),
        ("eval.datasets=[{name: a, engine_group: b}]", 'no frozen group "b"'),
        ("model.lora.init=nowhere", "has no adapter_config.json"),
        ("cluster.address=ray://127.0.0.1:1", "use `ray job submit`"),
        ("trainer.parallel.tp=2", "needs trainer.backend=megatron"),
        ("kind=robot", "Use one of language, sft"),
        ("model.flash_attn=true", "needs a CUDA GPU"),
        ("trainer.device=cuda", "no CUDA GPU"),
        ("preset=quick_start", "Did you mean quickstart?"),
        ("--steps=3", "without dashes"),
        ("steps", "should be key=value"),
        ("model.path=null", "model.path is not set"),
        ("model.path=./nowhere", "Cannot load the model ./nowhere"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("data.train=no/where", "not on disk, and did not load from the Hub"),
        ("data.max_prompt_tokens=3", "every prompt is over"),
        ("rollout.max_new_tokens=4090", "reads 4096 in all"),
        ("env.id=gsm9k", "Did you mean gsm8k?"),
        ("reward.function=null", "Nothing scores the responses"),
        ("reward.function=broken.py:f", "reward.function: SyntaxError"),
        ("reward.function=no_such_module:f", "No module named 'no_such_module'"),
        ("chat.template={{ raise_exception('no') }}", "train.jsonl row 1: the prompt cannot be rendered"),
        ("data.split=nonsense", "is one file"),
        ("rollout.load=nowhere", "has no step_N.parquet"),
        ("run.resume=nowhere", "run.resume: nowhere does not exist"),
        ("run.dir=broken.py", "is a file"),
        ("run.dir=.", "is not a run's folder"),
    ],
)
def test_bad_input_is_refused_before_weights_load_and_leaves_nothing(base, capsys, monkeypatch, given, message):
    monkeypatch.setattr("rltrain.distributed.deployment.Deployment.start", None)
    Path("broken.py").write_text("def f(:")
    assert cli.main(["train", *arguments(base), *re.split(r" (?=[\w.]+=)", given)]) == 2
    error = capsys.readouterr().err
    assert message in error and len(error) < 500
    assert [path.name for path in Path().iterdir()] == ["broken.py"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: [", "not valid YAML"),
        ("- 1", "should hold settings"),
        ("seed: 1\nseed: 2", '"seed" is given twice (line 2)'),
    ],
)
def test_a_bad_config_file_is_refused(capsys, content, message):
    Path("a.yaml").write_text(content)
    assert cli.main(["train", "a.yaml"]) == 2
    assert message in capsys.readouterr().err


def test_overrides_beat_the_file_which_beats_the_preset():
    Path("a.yaml").write_text("preset: quickstart\nseed: 1\noptim: {lr: 1e-6, eps: }\ntrainer:\n  steps: 7\nrun:\n")
    config = load_config("a.yaml", ["seed=2", "chat.system_prompt=Say: yes # now", "rollout.stop=####", "run.dir=007"])
    assert (config.seed, config.optim.lr, config.trainer.steps, config.env.id) == (2, 1e-6, 7, "compare")
    assert (config.chat.system_prompt, config.rollout.stop, config.run.dir) == ("Say: yes # now", ["####"], "007")
    assert load_config("a.yaml", ['rollout.stop=["\\n", a]']).rollout.stop == ["\n", "a"]
    assert load_config("a.yaml", ["rollout.stop=[1.10, no]"]).rollout.stop == ["1.10", "no"]
    assert load_config("a.yaml", ["env.args.x=1e-3", "env.args={a.b: 1}"]).env.args == {"x": 0.001, "a.b": 1}


def test_no_arguments_means_the_quick_start(monkeypatch):
    given = []
    monkeypatch.setattr("rltrain.launch.train.run", given.append)
    assert cli.main(["train"]) == 0
    assert given == [load_config({"preset": "quickstart"})]


@pytest.mark.parametrize(("given", "status"), [("--help", 0), ("optim.lrr=1", 2), ("data.train=nowhere.csv", 2)])
def test_help_and_bad_input_load_no_torch(base, given, status):
    command = [sys.executable, "-X", "importtime", "-m", "rltrain.main_ppo", *arguments(base), given]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status and "Traceback" not in result.stderr
    assert "rltrain.cli" in result.stderr and " torch\n" not in result.stderr


def test_the_command_line_a_dict_an_object_and_the_saved_config_all_give_one_run(base, train, tmp_path, monkeypatch):
    Path("reward.py").write_text(tiny.REWARDS.read_text())
    settings = {**base, "reward.function": "reward.py:noisy", "algorithm.kl.coef": 0.1, "algorithm.kl.in": "reward"}
    subprocess.run([sys.executable, "-m", "rltrain.main_ppo", *arguments(settings)], check=True)
    [first] = (tmp_path / "runs").iterdir()
    stored = yaml.safe_load((first / "config.yaml").read_text())
    assert "dir" not in stored["run"] and stored["algorithm"]["kl"]["in"] == "reward"
    others = [train(**settings), rltrain.train(rltrain.Config(**stored)), rltrain.train(first / "config.yaml")]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    others.append(rltrain.train(first / "config.yaml"))
    assert len({first, *others}) == 5
    for other in others:
        tiny.assert_same_run(first, other)
    assert tiny.read_metrics(rltrain.train({**stored, "seed": 1})) != tiny.read_metrics(first)
