"""What one GPU can show with no download, no Ray and no extra: the torch engine, FSDP's backend and random weights."""

import checks
from checks import COMPARABLE, VISIBLE_UPDATES, WITH_LORA
from scenarios import scenario
from stage import REWARDS

SMALL = {"rollout.engine": "torch", "rollout.prompts_per_step": 8, "rollout.max_new_tokens": 32}
OFFLINE = {"evaluate": False, "in_rehearsal": {"model.dtype": "bfloat16"}}


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_bf16_at_a_real_size(stage):
    settings = {**SMALL, **VISIBLE_UPDATES, "trainer.steps": 2, "optim.lr": 1e-4}
    run = stage.train("run", settings, weights="random", **OFFLINE)
    assert run.dtype == "bfloat16" and "Packed attention: on" in run.log
    checks.assert_sampled_by_trained_weights(run)
    checks.assert_kl_grows_from_zero(run)


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo_lora", minutes=8)
def test_lora_at_a_real_size(stage):
    settings = {**SMALL, **VISIBLE_UPDATES, **WITH_LORA, "model.gradient_checkpointing": True}
    checks.assert_sampled_by_trained_weights(stage.train("run", settings, weights="random", **OFFLINE))


@scenario("one_gpu", gpus=1, recipe="gsm8k_ppo", minutes=8)
def test_gradients_are_the_cpus(stage):
    settings = {
        **SMALL,
        **COMPARABLE,
        "model.dtype": "float32",
        "algorithm.minibatch_size": 4,
        "critic.warmup_steps": 0,
    }
    gpu = stage.train("gpu", settings, weights="tiny", evaluate=False)
    stage.on_gpus("The GPU's side of the comparison: both sides ran on the CPU")
    settings |= {"trainer.device": "cpu", "rollout.load": gpu.folder / "rollouts"}
    cpu = stage.train("cpu", settings, weights="tiny", evaluate=False)
    assert [checks.gradient_fault(gpu, cpu, role) for role in ("policy", "critic")] == [None, None]


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_a_mixture_of_experts_learns_in_bf16(stage):
    task = {"reward.function": f"{REWARDS}:letters", "reward.noise": 0.01, "optim.lr": 1e-2, "model.dtype": "bfloat16"}
    settings = {**SMALL, **task, "model.path": "Qwen/Qwen3-30B-A3B", "rollout.routing_replay": True}
    settings |= {"trainer.steps": 30, "rollout.max_new_tokens": 8}
    checks.assert_reward_rises(stage.train("run", settings, weights="tiny", evaluate=False, in_rehearsal=task), by=0.2)


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_resume_on_one_gpu(stage):
    settings = {**SMALL, "optim.lr": 1e-3, "run.save_in_background": True, "trainer.steps": 12}
    checks.assert_resumes_like_an_unbroken_run(stage, settings, weights="tiny", **OFFLINE)
