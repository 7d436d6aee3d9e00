import checks
from checks import VISIBLE_UPDATES, WITH_LORA
from scenarios import scenario


def assert_samples_ahead(run):
    assert "colocated" not in run.log
    assert max(run.column("staleness/max")) == 1, "no batch was sampled ahead, or one was too old"
    assert max(run.column("probe_gap")) <= 2 * checks.gap_limit(run)
    checks.assert_each_row_trained_once(run)
    checks.assert_sampled_by_trained_weights(run)


@scenario("short", gpus=4, recipe="gsm8k_async")
def test_gsm8k_async(stage):
    assert_samples_ahead(stage.train("run", VISIBLE_UPDATES))


@scenario("short", gpus=2, recipe="gsm8k_async")
def test_lora_async(stage):
    run = stage.train("run", {**VISIBLE_UPDATES, **WITH_LORA, "trainer.workers": 1, "rollout.replicas": 1})
    assert_samples_ahead(run)
    assert all(".lora_" in name for name in run.weights(run.steps[-1]))
