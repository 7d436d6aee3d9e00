"""What one GPU can show with no download, no Ray and no extra: the torch engine, FSDP's backend and random weights."""

import checks
import kernel_parity
import tiny
import torch
import yaml
from checks import COMPARABLE, VISIBLE_UPDATES, WITH_LORA
from scenarios import scenario
from stage import REWARDS
from torch_engine import assert_sampled_from, generate, requests

import rltrain
from rltrain.config.schema.model import ModelConfig
from rltrain.engines.torch import TorchEngine
from rltrain.models import softmax
from rltrain.models.capabilities import choose_forward
from rltrain.models.loading import load_network
from rltrain.types import Sampling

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


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_weights_reach_a_colocated_engine(stage):
    """A group that names its model gets a process of its own."""
    stage.configure("run", {**SMALL, **VISIBLE_UPDATES, "optim.lr": 3e-3}, weights="tiny", **OFFLINE)
    settings = yaml.safe_load((path := stage.folder / "run.yaml").read_text())
    settings["rollout"]["engine_groups"] = [{"name": "main", "model": settings["model"]["path"]}]
    path.write_text(yaml.safe_dump(settings))
    stage.on_gpus("CUDA IPC, and offloading to the host: weights went through shared memory")
    checks.assert_sampled_by_trained_weights(stage.finish("run"))


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_on_policy_on_one_gpu(stage):
    for dtype in ("float32", "bfloat16"):
        settings = {**SMALL, "rollout.on_policy": True, "model.dtype": dtype, "trainer.steps": 2}
        assert stage.train(dtype, settings, weights="tiny", evaluate=False).config.rollout.on_policy


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_training_kernels_equal_their_formulas(stage):
    torch.manual_seed(0)
    if not stage.on_gpus("Triton's kernels and flash attention: only the plain softmax ran"):
        return kernel_parity.check_softmax(softmax, "cpu", torch.float32)
    from rltrain.models.kernels import triton_softmax

    kernel_parity.check_flash_layout("cuda", torch.bfloat16, length=300)
    for dtype in (torch.float32, torch.bfloat16):
        kernel_parity.check_layers("cuda", dtype, tokens=9001)
        kernel_parity.check_softmax(triton_softmax, "cuda", dtype)


@scenario("one_gpu", gpus=1, recipe="gsm8k_grpo", minutes=8)
def test_decoding_kernels_and_graphs(stage, caplog):
    torch.manual_seed(0)
    device = "cuda" if stage.on_gpus("Triton's paged attention and sampling, and CUDA graphs") else "cpu"
    if device == "cuda":
        import decode_kernel_checks
        import delta_rule_parity

        from rltrain.models.kernels import triton_delta_rule

        decode_kernel_checks.check_all_on_a_gpu()
        for dtype in (torch.float32, torch.bfloat16):
            delta_rule_parity.check_step(triton_delta_rule.step, "cuda", dtype, key_dim=128, value_dim=128)
    # Dynamic RoPE reads the longest position on the host, which rules out graphs.
    batch, path = requests(Sampling(40, 1.0, frozenset({tiny.END}))), stage.folder / "model"
    for rope in ({"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}):
        tiny.make_model(path, rope_parameters={"rope_theta": 1e4, **rope})
        network = load_network(str(path), ModelConfig(), torch.device(device), torch.float32)
        choose_forward(network, ModelConfig(), "engine")
        engine, oracle = TorchEngine(network, str), tiny.load_oracle(path)
        for _ in range(2):
            assert_sampled_from(oracle, batch, generate(engine, batch))
            for weight in (*network.model.parameters(), *oracle.parameters()):
                weight.data = 1.1 * weight.data
        assert caplog.text.count("without CUDA graphs") == (device == "cuda" and rope["rope_type"] == "dynamic")


@scenario("one_gpu", gpus=1, recipe="control/ppo_cartpole", minutes=8)
def test_control_on_one_gpu(stage):
    device = "cuda" if stage.on_gpus("Control's networks and buffers on a GPU") else "cpu"
    for name, env, steps in [("ppo", "CartPole", 16_000), ("dqn", "CartPole", 2000), ("sac", "Pendulum", 1200)]:
        settings = {"env.id": f"gymnasium:{env}-v1", "algorithm.name": name, "trainer.total_env_steps": steps}
        rows = tiny.read_metrics(rltrain.train({**settings, "trainer.device": device, "run.dir": stage.folder / name}))
        assert any(value for row in rows for key, value in row.items() if key.startswith("loss/"))
        if name == "ppo":
            returns = [row["episode/return"] for row in rows if row.get("episode/return")]
            assert returns[-1] > 3 * returns[0]
