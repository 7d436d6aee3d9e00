import os
import re
import socket
import subprocess
from pathlib import Path
from statistics import fmean, stdev

import fork_server
import pyarrow.parquet
import pytest
import tiny
import tiny_vision
import torch
import yaml
from transformers import AutoConfig

from rltrain import cli
from rltrain.config.load import load_config
from rltrain.memory.terms import Workload
from rltrain.models.loading import skeleton
from rltrain.tools.rehearsal.catalogue import LISTED, write_outline
from rltrain.tools.rehearsal.full_size import check_layout, plan_memory
from rltrain.tools.rehearsal.models import make_model
from rltrain.tools.rehearsal.recipe import RehearsalRecipe
from rltrain.tools.rehearsal.shrink import shrink
from rltrain.tools.rehearsal.stand_ins import stand_in_for_data, stand_in_for_models

ROOT = Path(__file__).parents[3]
LARGE = str(ROOT / "examples/qwen3_30b_a3b.yaml")
RECIPES = sorted(ROOT.glob("examples/*.yaml")) + sorted(ROOT.glob("examples/slurm/*.yaml"))
REWARDS = """
def always(response):
    raise ValueError("no sandbox")

def when_right(response, answer):
    return 1 / (response != answer)

def for_one_source(response, row):
    return row["bonus"] * 0

def on_gibberish(response, answer):
    return {answer: 1, "I am not sure.": 0}[response]

def contains(response, answer):
    return answer in response

def never(response):
    return None

def keeps_none(rewards):
    return False

def no_advantage(rewards, mask, groups):
    return rewards * 0

def exact(response, answer):
    return response.strip() == answer
"""


@pytest.fixture
def rehearse(capsys, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)

    def call(*arguments):
        status = cli.main(["rehearse", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def own(tmp_path):
    """A user's recipe for one GPU, whose model is a folder with a 7B config, a tokenizer and no weights."""
    AutoConfig.for_model("llama", eos_token_id=tiny.END, max_position_embeddings=4096).save_pretrained("model")
    tiny.make_tokenizer().save_pretrained("model")
    rows = [{"prompt": f"abc {i}?", "answer": str(i), "bonus": None if i == 77 else 1} for i in range(100)]
    settings = {
        "model": {"path": "model", "lora": {"rank": 64}},
        "chat": {"template": "{% for m in messages %}hhh{{ m.content }}{% endfor %}"},
        "data": {"train": tiny.write_jsonl(tmp_path / "train.jsonl", rows)},
        "reward": {"function": f"{tiny.REWARDS}:first_character"},
        "rollout": {"engine": "torch", "prompts_per_step": 64},
        "run": {"dir": "real-run"},
        "log": {"wandb": "real-project", "mlflow": "real-experiment"},
    }
    Path("own.yaml").write_text(yaml.safe_dump(settings))
    return "own.yaml"


def test_a_recipe_trains_with_its_own_data_reward_and_template_and_leaves_nothing_behind(rehearse, own, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    status, said = rehearse(own)
    assert status == 0 and "The rehearsal passed" in said
    assert "| hhhabc 0?" in said and "step 3/3" in said
    assert "6.7" in said.partition("Memory per GPU")[2], "the estimate is not for the 6.7 B parameters"
    assert "Memory plan: trainer.micro_batch_tokens=" in said and "of 79.2 GiB on each GPU" in said
    assert all(f"log.{name}" in said.partition("Not exercised")[2] for name in ("wandb", "mlflow"))
    assert [path for path in sorted(tmp_path.rglob("*")) if "__pycache__" not in path.parts] == before


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("data.answer_key=solution", 'data.answer_key is "solution", but the columns are "question", "answer"'),
        ("reward.function=rewards.py:always", "ValueError: no sandbox ("),
        ("reward.function=rewards.py:when_right", "ZeroDivisionError"),
        ("trainer.workers=12 trainer.parallel.tp=3 trainer.parallel.ep=2", "tp=3 should divide the policy's 32 att"),
        ("trainer.workers=12 trainer.parallel.ep=6", "trainer.parallel.ep=6 should divide the policy's 128 experts"),
        ("trainer.workers=200 trainer.parallel.pp=50", "has 48 layers, too few for 50 stages"),
        ("--gpu-gib 8", "on each GPU, which has 7.9"),
        ("--gpu-gib=80GB", "--gpu-gib: invalid float value"),
        ("rollout.tp=3", "rollout.tp=3 should divide the model's 32 attention heads"),
        ("rollout.max_new_tokens=41000", "but Qwen/Qwen3-30B-A3B reads 40960 in all"),
        ("rollout.cache_tokens=1000", "rollout.cache_tokens=1000 is less than"),
        ("rollout.engine=torch", "rollout.tp has no effect on the torch engine"),
        ("model.dtype=float32", "trainer.megatron.fp8 needs model.dtype=bfloat16"),
        ("chat.template_args.effort=low", "chat.template_args.effort has no effect"),
        ("model.path=Qwen/Qwen3-30B-A3C", "Cannot load the model Qwen/Qwen3-30B-A3C"),
        ("data.subset=mian", "did not load from the Hub"),
        ("run.dir=.", "is not a run's folder"),
        ("run.dir=rewards.py/run", "rewards.py is a file"),
        ("model.lora.rank=16", "adapters on experts and routers need rollout.engine=torch"),
        ("model.lora.rank=1024", "vLLM takes at most 512"),
        ("trainer.megatron.args.fp8_recipe=delayed", "fp8_recipe should be one of"),
        ("trainer.megatron.train_mtp=true", "train_mtp: Qwen/Qwen3-30B-A3B has no"),
    ],
)
@pytest.mark.megatron
def test_a_fault_that_only_the_full_size_run_would_meet_is_named_before_anything_starts(rehearse, given, named):
    status, said = rehearse(LARGE, *given.split())
    assert status == 2 and named in said and "Rehearsing" not in said


def test_a_reward_that_fails_on_one_unusual_row_is_named_with_that_row(rehearse, own):
    status, said = rehearse(own, "reward.function=rewards.py:for_one_source")
    assert status == 2 and "train.jsonl row 78" in said and "rewards.py line 9" in said


def test_a_reward_that_fails_on_sampled_text_fails_the_rehearsal_unless_failures_have_a_score(rehearse, own):
    status, said = rehearse(own, "reward.function=rewards.py:on_gibberish")
    assert status == 2 and "KeyError" in said and "set reward.on_error" in said
    assert rehearse(own, "reward.function=rewards.py:on_gibberish", "reward.on_error=0")[0] == 0


def test_a_reward_that_can_be_gamed_fails_the_rehearsal_once_the_rest_has_run(rehearse, own):
    status, said = rehearse(own, "reward.function=rewards.py:contains")
    assert status == 1 and "step 3/3" in said and "FAULT: all answers listed" in said
    assert said.endswith("The reward can be gamed. The rest of the rehearsal passed.\n")


def test_a_rehearsal_that_never_updates_does_not_pass(rehearse, own):
    status, said = rehearse(own, "algorithm.advantage=rewards.py:no_advantage")
    assert status == 1 and "No step had a gradient" in said and "checkpoint" not in said.replace("checkpointing", "")


def test_what_suits_only_the_real_size_does_not_fail_the_rehearsal(rehearse, own, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "test.jsonl", [{"prompt": "a" * n, "answer": "1"} for n in [99] * 6 + [1]])
    settings = ["reward.function=rewards.py:never", "model.lora.target_modules=[layers.27.self_attn.q_proj]"]
    settings += ["cluster.address=head:6379", "rollout.transport=cpu", "data.max_prompt_tokens=20"]
    status, said = rehearse(own, *settings, f"eval.datasets=[{{name: e, path: {held_out}}}]")
    assert status == 0, said


def test_a_resume_is_checked_against_the_real_folder_and_its_rollouts_can_be_rehearsed(rehearse, train, tmp_path):
    rows = [{"prompt": "ab", "answer": "1"}, {"prompt": "ba", "answer": "2"}]
    data = tiny.write_jsonl(tmp_path / "mine.jsonl", rows)
    settings = {"data.train": data, "trainer.steps": 2, "rollout.save": True, "rollout.engine": "torch"}
    real = train(**settings, **{"reward.function": "rewards.py:exact", "reward.noise": 0.5})
    config, before = real / "config.yaml", {path: path.stat().st_mtime_ns for path in real.rglob("*")}
    status, said = rehearse(config, f"run.dir={real}", "trainer.steps=9")
    assert status == 0 and f"Loading {real / 'checkpoints/step_2'}" in said, said
    narrow = "algorithm.mask.geometric=[0.99999,1.00001]"
    status, said = rehearse(config, f"rollout.load={real / 'rollouts'}", "trainer.steps=null", narrow)
    assert status == 0 and "- algorithm.mask and algorithm.tis_level" in said, said
    tiny.write_jsonl(tmp_path / "mine.jsonl", rows[::-1])
    status, said = rehearse(config, f"run.dir={real}", "trainer.steps=9")
    assert status == 2 and "The training rows or" in said
    assert {path: path.stat().st_mtime_ns for path in real.rglob("*")} == before


def test_a_judge_is_never_contacted_and_a_reward_model_needs_no_weights(rehearse, own):
    scorer = AutoConfig.for_model("llama", architectures=["LlamaForSequenceClassification"], num_labels=1)
    scorer.save_pretrained("scorer")
    tiny.make_tokenizer().save_pretrained("scorer")
    with socket.create_server(("127.0.0.1", 0)) as server:
        judge = f"{{base_url: 'http://127.0.0.1:{server.getsockname()[1]}/v1', model: j}}"
        terms = f"reward.terms=[{{name: j, judge: {judge}}}, {{name: m, model: scorer, device: 'cuda:7'}}]"
        status, said = rehearse(own, "reward.function=null", terms)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert status == 0 and "was not contacted" in said and "scorer: a tiny random copy gave them" in said
    status, said = rehearse(own, "reward.function=null", terms.replace("model: j", "model: j, prompt: absent.txt"))
    assert status == 2 and "reward.terms[j].judge.prompt" in said
    AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"]).save_pretrained("scorer")
    status, said = rehearse(own, "reward.function=null", terms)
    assert status == 2 and "reward.terms[m].model: " in said and "scorer is a LlamaForCausalLM" in said


def test_a_recipe_with_a_teacher_tools_and_a_strict_filter_still_rehearses_its_update(rehearse, own):
    settings = ["distill={teacher: model, only: true}", "reward.function=null", "rollout.filter=rewards.py:keeps_none"]
    status, said = rehearse(own, *settings, "agent={tools: calculator, max_tokens: 3000, timeout_s: 0.001}")
    assert status == 0, said
    estimated, _, gaps = said.partition("Memory per GPU")[2].partition("Not exercised")
    assert "teacher" in estimated
    assert f"would take {64 * 8 * 3000 * 2**19 / 2**30:.1f} GiB" in " ".join(estimated.split())
    assert all(gap in gaps for gap in ["rollout.filter", "Calling the tools", "agent.timeout_s"])


def test_a_recipe_with_images_rehearses_offline(rehearse):
    recipe = ROOT / "examples/geo3k_qwen3_vl_4b.yaml"
    status, said = rehearse(recipe, "rollout.engine=torch", "trainer.workers=1")
    assert status == 0, said
    assert "<|vision_start|>" in said and "4.44 B" in said and "hiyouga/geometry3k, which did not" in said


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_model_that_sees_keeps_its_processor_and_its_sight_when_shrunk(tmp_path, family):
    real = tiny_vision.make_model(tmp_path / "real", family)
    small = tiny_vision.Oracle(make_model(real, tmp_path / "small", tiny=True, mean_answer_tokens=8))
    red, blue = ([tiny_vision.picture(colour)] for colour in ("red", "blue"))
    prompt = small.prompt("@a", red)
    assert prompt == tiny_vision.Oracle(real).prompt("@a", red)
    assert not torch.allclose(small.logits(prompt, red)[-1], small.logits(prompt, blue)[-1], atol=1e-3)


def shrunk(path, folder, *overrides):
    draft = RehearsalRecipe.of(load_config(path, overrides))
    stand_in_for_data(draft, folder, offline=True)
    stand_in_for_models(draft, folder, offline=True)
    check_layout(draft.config)
    plan_memory(draft.config, Workload(256, 256 + draft.config.rollout.max_new_tokens), gpu_gib=80)
    shrink(draft, folder)
    return load_config(draft.config), draft.gaps


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.megatron
def test_every_recipe_suits_its_real_model_and_an_80_gb_gpu_and_keeps_its_shape_when_shrunk(path, tmp_path, caplog):
    real, (small, _) = load_config(path), shrunk(path, tmp_path)
    assert float(re.search(r"It takes about (\S+) of", caplog.text)[1]) < 70 and "may run out" not in caplog.text
    assert [size > 1 for _, size in small.trainer.parallel] == [size > 1 for _, size in real.trainer.parallel]
    assert (small.trainer.workers > 1, small.rollout.tp > 1) == (real.trainer.workers > 1, real.rollout.tp > 1)
    assert (small.trainer.backend, small.rollout.engine) == (real.trainer.backend, "vllm")


@pytest.mark.parametrize(
    ("given", "workers", "shard_size"),
    [("", 2, None), ("fsdp.shard_size=8", 4, 2), ("fsdp.shard_size=1", 2, 1), ("parallel.cp=4", 4, None)],
)
def test_shrinking_keeps_the_kind_of_sharding(tmp_path, given, workers, shard_size):
    overrides = ["trainer.workers=64", "rollout.engine=torch", *([f"trainer.{given}"] if given else [])]
    trainer = shrunk(ROOT / "examples/gsm8k_grpo.yaml", tmp_path, *overrides)[0].trainer
    assert (trainer.workers, trainer.fsdp.shard_size) == (workers, shard_size)


@pytest.mark.parametrize(
    ("given", "expected"), [("3072, full_tokens: null", (12, None)), ("9, full_tokens: 10", (0, 1))]
)
def test_lengths_and_samples_shrink_in_step_with_the_answers(tmp_path, given, expected):
    overrides = [
        "rollout.engine=torch",
        "rollout.max_new_tokens=4096",
        f"reward.length_penalty={{free_tokens: {given}}}",
    ]
    overrides += ["eval.datasets=[{name: e, samples: 32, pass_at: [1, 8, 32], temperature: 1, max_new_tokens: 9000}]"]
    small = shrunk(ROOT / "examples/gsm8k_grpo.yaml", tmp_path, *overrides)[0]
    penalty, [dataset] = small.reward.length_penalty, small.eval.datasets
    assert (penalty.free_tokens, penalty.full_tokens) == expected
    assert (dataset.samples, dataset.pass_at, dataset.max_new_tokens) == (4, [1, 4], 16)


@pytest.mark.megatron
def test_each_setting_that_needs_a_gpu_is_reported_and_the_others_stay(tmp_path):
    args = "trainer.megatron.args={moe_grouped_gemm: true, fp8_recipe: tensorwise, overlap_grad_reduce: true}"
    small, gaps = shrunk(LARGE, tmp_path, args, "model.flash_attn=true", "cluster.address=head:6379")
    assert small.trainer.megatron.args == {"overlap_grad_reduce": True} and small.cluster.address is None
    names = ["rollout.fp8", "megatron.fp8", "deepep", "moe_grouped_gemm", "fp8_recipe", "flash_attn", "head:6379"]
    assert [name for name in names if name not in " ".join(gaps)] == []


@pytest.mark.parametrize(
    ("name", "billions"), list(zip(LISTED, [0.49, 0.6, 4.0, 4.0, 30.5, 9.4, 16.0, 7.6, 4.44, 0.6], strict=True))
)  # As their publishers give them; MiMo's without its draft layer.
def test_a_listed_shape_has_its_models_parameter_count(tmp_path, name, billions):
    model = skeleton(AutoConfig.from_pretrained(write_outline(name, tmp_path))).model
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize("kind", sorted({*tiny.FAMILIES, "gemma4_text", "mixtral", "phi3", "olmoe"} - {"moonlight"}))
def test_a_full_size_config_becomes_a_tiny_model_of_its_kind_whose_answers_end(tmp_path, kind):
    AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=tiny.END, pad_token_id=None).save_pretrained("real")
    tiny.make_tokenizer().save_pretrained("real")
    model = tiny.load_oracle(make_model("real", tmp_path / "small", tiny=True, mean_answer_tokens=8))
    assert model.config.model_type == kind and model.num_parameters() < 500_000
    ends = model(torch.randint(6, len(tiny.TOKENS), (4, 20))).logits.softmax(-1)[..., tiny.END]
    assert 0.04 < float(ends.detach().mean()) < 0.4


def test_reward_noise_is_seeded_has_its_deviation_and_spares_evaluation(train, base):
    settings = {"reward.function": f"{tiny.REWARDS}:constant", "reward.noise": 0.5, "rollout.save": True}
    settings |= {"rollout.group_size": 32, "eval.datasets": [{"name": "all", "path": base["data.train"]}]}
    first, again, other = train("first", **settings), train("again", **settings), train("other", **settings, seed=1)
    tiny.assert_same_run(first, again)
    rewards, others = (pyarrow.parquet.read_table(run / "rollouts")["reward"].to_pylist() for run in (first, other))
    assert len(set(rewards + others)) == 2 * len(rewards)
    assert (fmean(rewards), stdev(rewards)) == pytest.approx((1, 0.5), abs=0.1)
    last = tiny.read_metrics(first)[-1]
    assert last["eval/all/reward"] == last["reward/without_noise"] == 1


@pytest.mark.parametrize(("flags", "status", "outcome"), [([], 0, "skipped"), (["--require-gpus"], 1, "error")])
def test_without_a_gpu_a_scenario_says_why_it_does_not_run(flags, status, outcome):
    command = fork_server.python("import pytest; raise SystemExit(pytest.console_main())")
    command += ["tests/gpu/test_mimo.py", "-p", "no:cacheprovider", *flags]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == status and f"1 {outcome}" in result.stdout
    assert "needs 4 GPUs and found 0; --rehearse runs it on the CPU" in result.stdout
