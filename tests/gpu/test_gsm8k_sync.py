import checks
import tiny
import torch
from checks import VISIBLE_UPDATES, WITH_LORA
from peft import PeftModel
from scenarios import scenario


@scenario("short", gpus=2, recipe="gsm8k_grpo")
def test_gsm8k_sync(stage):
    run = stage.train("run", {**VISIBLE_UPDATES, "trainer.workers": 2})
    assert "on a private Ray" in run.log and "colocated" in run.log
    assert set(run.column("staleness/max")) == {0}
    checks.assert_each_row_trained_once(run)
    checks.assert_sampled_by_trained_weights(run)
    checks.assert_kl_grows_from_zero(run)
    exported, last = tiny.load_oracle(run.folder / "model"), checks.oracle(run, run.steps[-1])
    torch.testing.assert_close(exported.state_dict(), last.state_dict(), rtol=0, atol=0)


@scenario("short", gpus=1, recipe="gsm8k_grpo_lora")
def test_lora_on_one_gpu_without_ray(stage):
    run = stage.train("run", {**VISIBLE_UPDATES, **WITH_LORA})
    assert "without Ray: 1 worker and the vllm engine" in run.log
    checks.assert_sampled_by_trained_weights(run)
    checks.assert_kl_grows_from_zero(run)
    exported = PeftModel.from_pretrained(tiny.load_oracle(run.config.model.path), run.folder / "model")
    line, last = run.rollouts(1)[0], checks.oracle(run, run.steps[-1])
    torch.testing.assert_close(checks.logprobs(exported, line), checks.logprobs(last, line), rtol=0, atol=1e-3)
