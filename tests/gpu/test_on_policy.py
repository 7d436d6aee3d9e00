import checks
from scenarios import scenario


def assert_on_policy(run):
    assert run.dtype == "float32" and "On-policy mode" in run.log
    assert max(run.column("logprob_gap")) <= 1e-4
    assert set(run.column("staleness/max")) == set(run.column("clip_fraction")) == {0}
    checks.assert_export_is_the_trained_source(run)


@scenario("fsdp", gpus=4, recipe="qwen3_4b_on_policy", minutes=60)
def test_on_policy_on_shared_gpus(stage):
    run = stage.train("run")
    assert "colocated" in run.log
    assert_on_policy(run)


@scenario("fsdp", gpus=6, recipe="qwen3_4b_on_policy", minutes=60)
def test_on_policy_on_separate_gpus(stage):
    run = stage.train("run", {"cluster.share_devices": False, "rollout.replicas": 2, "rollout.top_p": 0.95})
    assert "colocated" not in run.log and min(run.column("sampling_mask/size")) > 1
    assert_on_policy(run)
