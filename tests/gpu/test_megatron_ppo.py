import checks
from scenarios import scenario
from stage import REWARDS

# A tiny model's reward would be noise around 0, which a new critic already predicts.
SOMETHING_TO_PREDICT = {"reward.function": f"{REWARDS}:always_one", "reward.noise": 0.1, "critic.lr": 3e-3}


@scenario("megatron", gpus=4, recipe="qwen3_4b_ppo", minutes=45)
def test_qwen3_4b_ppo(stage):
    stage.need_on_gpus("transformer_engine")
    settings = {"trainer.steps": 5, "optim.lr": 5e-6, "trainer.megatron.offload": True}
    run = stage.train("run", settings, in_rehearsal=SOMETHING_TO_PREDICT)
    checks.assert_megatron_kernels(stage, run, ["policy", "critic", "reference"])
    waits = run.config.critic.warmup_steps
    assert waits and run.column("grad_norm")[:waits] == [None] * waits, "the policy did not wait for the critic"
    checks.assert_critic_improves(run)
    checks.assert_kl_grows_from_zero(run)
    checks.assert_export_is_the_trained_source(run)


@scenario("megatron", gpus=4, recipe="qwen3_4b_ppo", minutes=45)
def test_qwen3_4b_critic_only(stage):
    stage.need_on_gpus("transformer_engine")
    run = stage.train("run", {"critic.only": True, "critic.warmup_steps": 0}, in_rehearsal=SOMETHING_TO_PREDICT)
    checks.assert_critic_improves(run)
    assert set(run.column("grad_norm")) == {None}
    assert not any(checks.export_changes(run).values()), "the policy has changed"
    assert any((run.folder / "critic").glob("*.safetensors"))
