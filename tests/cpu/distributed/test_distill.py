"""On-policy distillation, against loops over transformers."""

import statistics
from contextlib import ExitStack
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import tiny
import tiny_vision
import torch
import warm
from parity import EXACT, assert_same_training, save_rollouts, stored
from torch_engine import make_engine
from transformers import AutoTokenizer

import rltrain
from rltrain import InputError
from rltrain.backends.fsdp.shard_group import ShardGroup
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.config.load import load_config
from rltrain.distributed.deployment import Deployment
from rltrain.distributed.teacher import ServedTeacher
from rltrain.learning.estimator import Estimator
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory

# Another family, depth and width than the policy's, and with padded embeddings.
LARGER = {"num_hidden_layers": 4, "hidden_size": 48, "vocab_size": len(tiny.TOKENS) + 6, "initializer_range": 0.15}


@pytest.fixture(scope="module")
def teacher(models):
    return models("qwen3", **LARGER)


@torch.no_grad()
def log_ratios(teacher, policy, trajectories, temperature=1.0):
    teacher, policy = tiny.load_oracle(teacher), tiny.load_oracle(policy)
    return [
        tiny.oracle_scores(teacher, t, temperature)[0] - tiny.oracle_scores(policy, t, temperature)[0]
        for t in trajectories
    ]


def grpo(trajectory, trajectories):
    group = [t.reward for t in trajectories if t.group == trajectory.group and t.reward is not None]
    return (trajectory.reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)


@pytest.mark.parametrize("only", [False, True])
@pytest.mark.parametrize(("family", "shape"), [("qwen3", LARGER), ("gpt2", {})])
def test_advantages_are_those_of_a_plain_loop(base, models, tmp_path, family, shape, only):
    """The teacher may lack the layers that the policy adapts, and the sampler's log-probs here are random."""
    teacher, lora = models(family, **shape), {"rank": 2, "target_modules": ["q_proj"]}
    config = load_config({**base, "model.lora": lora, "distill": {"teacher": teacher, "coef": 0.3, "only": only}})
    built = ModelSpecs.of(config, Compute(torch.device("cpu"), torch.float32, temperature=0.7)).build(ShardGroup())
    trajectories = tiny.make_trajectories(0, agents=True)
    trajectories[1] = replace(trajectories[1], reward=None)
    estimator = Estimator(config.algorithm, built["policy"], None, None, built["teacher"], config.distill)
    batch = estimator.estimate(trajectories)

    assert batch.trajectories == [t for t in trajectories if only or t.reward is not None]
    ratios = log_ratios(teacher, models(), batch.trajectories, 0.7)
    expected = [
        0.3 * ratio + (0 if only else grpo(t, trajectories))
        for t, ratio in zip(batch.trajectories, ratios, strict=True)
    ]
    padded = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True)
    torch.testing.assert_close(batch.targets.advantages, padded, atol=1e-5, rtol=0)

    rollout_files.write(tmp_path / "step.parquet", trajectories, batch.mean_advantages, 0.7)
    saved = {row["trajectory"]: row["advantage"] for row in pq.read_table(tmp_path / "step.parquet").to_pylist()}
    for trajectory, advantages in zip(batch.trajectories, expected, strict=True):
        if trajectory.reward is not None:
            assert saved[trajectories.index(trajectory)] == pytest.approx(float(advantages.mean()), abs=1e-5)


@pytest.mark.parametrize("only", [False, True])
def test_a_run_takes_the_gradient_of_a_plain_loop_and_logs_the_divergence(train, models, teacher, only):
    changes = {"distill": {"teacher": teacher, "coef": 0.3, "only": only}, "trainer.steps": 1, "rollout.save": True}
    folder = train(**changes, **{"optim.max_grad_norm": None, "reward.noise": 0.1})
    trajectories, policy = rollout_files.read(folder / "rollouts/step_1.parquet"), tiny.load_oracle(models())
    ratios = log_ratios(teacher, models(), trajectories)
    gains = [
        (0.3 * ratio + (0 if only else grpo(t, trajectories))) * tiny.oracle_scores(policy, t)[0]
        for t, ratio in zip(trajectories, ratios, strict=True)
    ]
    (-torch.cat(gains).mean()).backward()
    state = stored(folder / "checkpoints/step_1/policy", "optimizer")
    gradients = {name.removesuffix("/exp_avg"): 10 * t for name, t in state.items() if name.endswith("/exp_avg")}
    tiny.assert_same_tensors(gradients, {name: parameter.grad for name, parameter in policy.named_parameters()})
    assert tiny.read_metrics(folder)[-1]["distill/kl"] == pytest.approx(-float(torch.cat(ratios).mean()), abs=1e-5)
    assert [path.name for path in folder.glob("checkpoints/step_1/*/")] == ["policy"]


def test_either_kind_of_teacher_sees_each_segments_pictures(base, tmp_path):
    path = tiny_vision.make_model(tmp_path / "sees")
    oracle = tiny_vision.Oracle(path)
    pictures = [(tiny_vision.picture(1),), (tiny_vision.picture(2),)]
    segments = [Segment.from_turn(oracle.prompt("@a", p), [7, 8], [0.0] * 2, [0] * 2, images=p) for p in pictures]
    trajectories = [Trajectory(segments, 0.0, StopReason.STOP, group=0, row=0)]
    expected = oracle.scores(trajectories[0]).detach()
    assert (expected[:2] - expected[2:]).abs().max() > 1e-3
    config = load_config({**base, "model.path": path, "distill.teacher": path})
    held = ModelSpecs.of(config, Compute(torch.device("cpu"), torch.float32)).build(ShardGroup())["teacher"]
    for scorer in (held, ServedTeacher(make_engine(path)[0])):
        torch.testing.assert_close(scorer.score(trajectories)[0], expected, atol=1e-5, rtol=0)


@torch.no_grad()
def exact_kl(student, teacher, prompts, length):
    """KL(student || teacher) over the whole vocabulary, per token of answers that the student samples here."""
    tokenizer, student, teacher = AutoTokenizer.from_pretrained(student), *map(tiny.load_oracle, (student, teacher))
    texts = [f"<s><user>{prompt}<end><assistant>" for prompt in prompts] * 64
    ids = tokenizer(texts, add_special_tokens=False, return_tensors="pt").input_ids
    generator, going, divergences = torch.Generator().manual_seed(0), torch.ones(len(ids), dtype=torch.bool), []
    for _ in range(length):
        own, taught = (model(ids).logits[:, -1].log_softmax(-1) for model in (student, teacher))
        divergences.append((own.exp() * (own - taught[:, : own.shape[1]])).sum(1)[going])
        ids = torch.cat([ids, torch.multinomial(own.exp(), 1, generator=generator)], 1)
        going &= ids[:, -1] != tiny.END
    return float(torch.cat(divergences).mean())


def test_distillation_without_a_reward_halves_the_students_divergence(models, teacher, tmp_path):
    prompts = [letter * 3 for letter in "abcd"]
    settings = {
        "model.path": models(),
        "data.train": tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts]),
        "distill": {"teacher": teacher, "only": True},
        "rollout": {"prompts_per_step": 4, "group_size": 16, "max_new_tokens": 3},
        "optim": {"lr": 5e-3, "schedule": "linear"},
        "trainer.steps": 50,
        "run.dir": tmp_path / "run",
    }
    folder = rltrain.train(settings)
    before, after = (exact_kl(student, teacher, prompts, 3) for student in (models(), folder / "model"))
    assert before > 0.3 and after < before / 2
    logged = [row["distill/kl"] for row in tiny.read_metrics(folder)]
    assert statistics.mean(logged[-10:]) == pytest.approx(after, abs=0.1)


@pytest.mark.parametrize("key", ["teacher", "engine_group"])
def test_a_teacher_that_lacks_some_of_the_policys_embeddings_is_refused(train, models, teacher, key):
    with pytest.raises(InputError, match=rf"distill\.{key}: .* has 29 embeddings, so it cannot score all 35 ids"):
        train(**{"model.path": teacher}, **({"distill.teacher": models()} if key == "teacher" else served(models())))


@pytest.mark.vllm
def test_an_evaluation_sets_own_temperature_must_be_one_that_vllm_samples_at(base):
    datasets = [{"name": "cold", "path": base["data.train"], "temperature": 1e-4}]
    config = load_config({**base, "rollout.engine": "vllm", "eval.datasets": datasets})
    with pytest.raises(InputError, match=r"the temperature of cold: vLLM samples at .*, not 0\.0001"):
        Deployment(config, ExitStack())


def served(teacher):
    groups = [{"name": "main"}, {"name": "large", "model": teacher, "frozen": True}]
    return {"rollout.engine_groups": groups, "distill.engine_group": "large"}


@pytest.fixture(scope="class")
def replay(models, teacher, tmp_path_factory):
    """`replay(**changes)` trains on saved rollouts, and compares with a teacher in this process."""
    saved = save_rollouts(tmp_path_factory.mktemp("rollouts"))

    def run(changes):
        folder = {"dir": tmp_path_factory.mktemp("run"), "save_every": 1}
        return rltrain.train({**EXACT, "model.path": models(), "rollout.load": saved, "run": folder, **changes})

    with warm.off_cluster():
        expected = run({"distill.teacher": teacher})
    return lambda **changes: assert_same_training(run(changes), expected)


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestThroughRay:
    def test_workers_that_share_the_teacher_train_the_same(self, replay, teacher):
        replay(**{"distill.teacher": teacher, "trainer.workers": 2})

    @pytest.mark.megatron
    @pytest.mark.parametrize(
        "layout",
        [
            {"parallel.tp": 2, "megatron.args.recompute_granularity": "full"},
            {"parallel.pp": 2, "megatron": {"stage_layers": [1, 1], "offload": True}},
        ],
    )
    def test_megatron_trains_the_same(self, replay, teacher, layout):
        replay(**{"distill.teacher": teacher, "trainer": {"backend": "megatron", "workers": 2, **layout}})

    def test_a_live_run_with_a_served_teacher_logs_the_divergence_of_a_plain_loop(self, replay, train, models, teacher):
        folder = train(**served(teacher), **{"trainer.steps": 1, "rollout.save": True})
        ratios = log_ratios(teacher, models(), rollout_files.read(folder / "rollouts/step_1.parquet"))
        assert tiny.read_metrics(folder)[-1]["distill/kl"] == pytest.approx(-float(torch.cat(ratios).mean()), abs=1e-5)

    @pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
    def test_a_served_teacher_trains_the_same(self, replay, teacher, engine):
        replay(**served(teacher), **{"rollout.engine": engine})
