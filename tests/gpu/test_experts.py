import checks
import pyarrow
import pyarrow.parquet
import torch
from scenarios import scenario

from rltrain.models.configs import read_config


def assert_experts_are_recorded(run):
    model, line = read_config(run.config.model.path, False), run.rollouts(1, first=1)[0]
    chosen, layers = torch.tensor(line["experts"]), model.num_hidden_layers - getattr(model, "first_k_dense_replace", 0)
    assert chosen.shape == (len(line["token_ids"]), layers, model.num_experts_per_tok)
    ordered = chosen[:-1].sort().values
    assert ordered.min() >= 0 and (ordered.diff() > 0).all(), "a token has no expert, or the same one twice"


def reroute(run, folder):
    """Its first step's rollouts, with each token sent to the experts of the one before."""
    table = pyarrow.parquet.read_table(run.folder / "rollouts/step_1.parquet").slice(
        0, 2 * run.config.rollout.group_size
    )
    shifted = [[chosen[-2], *chosen[:-2], chosen[-1]] for chosen in table["experts"].to_pylist()]
    index = table.schema.get_field_index("experts")
    folder.mkdir()
    column = pyarrow.array(shifted, table.schema.field(index).type)
    pyarrow.parquet.write_table(table.set_column(index, table.schema.field(index), column), folder / "step_1.parquet")
    return folder


@scenario("megatron", gpus=8, recipe="qwen3_30b_a3b", minutes=120)
def test_qwen3_30b_a3b(stage):
    stage.need_on_gpus("transformer_engine", "deep_ep")
    run = stage.train("run", {"trainer.steps": 3, "trainer.megatron.cpu_adam": True})
    checks.assert_megatron_kernels(stage, run)
    if stage.on_gpus("trainer.megatron.fp8: it needs a GPU"):
        assert "TransformerEngine's layers in FP8" in run.log
    if stage.on_gpus("trainer.megatron.deepep: it needs a GPU"):
        assert "sends tokens to its experts with DeepEP" in run.log
    assert_experts_are_recorded(run)
    checks.assert_export_is_the_trained_source(run)


@scenario("megatron", gpus=8, recipe="moonlight_16b_a3b", minutes=120)
def test_moonlight_with_replay(stage):
    stage.need_on_gpus("transformer_engine")
    run = stage.train("run", {"trainer.steps": 3})
    assert_experts_are_recorded(run)
    checks.assert_export_is_the_trained_source(run)
    run.discard("checkpoints", "model")
    gap, one_step = run.column("logprob_gap")[0], {"trainer.steps": 1, "check.on_breach": "warn"}
    wrong = {**one_step, "rollout.load": reroute(run, stage.folder / "rerouted-rollouts")}
    rerouted = stage.train("rerouted", wrong, in_rehearsal=one_step, evaluate=False, sound=False)
    assert rerouted.column("logprob_gap")[0] > max(3 * gap, 1e-3), "the trainer does not follow the record"
    rerouted.discard("checkpoints", "model")
    if stage.on_gpus("That replay narrows the gap: in float32, sampler and trainer route alike without it"):
        free = {**one_step, "rollout.load": run.folder / "rollouts", "rollout.routing_replay": False}
        assert gap < stage.train("free", free, evaluate=False).column("logprob_gap")[0]


@scenario("megatron", gpus=8, recipe="moonlight_16b_a3b", minutes=60)
def test_moonlight_without_replay(stage):
    stage.need_on_gpus("transformer_engine")
    run = stage.train("run", {"trainer.steps": 3, "rollout.routing_replay": False})
    checks.assert_megatron_kernels(stage, run)
    assert run.rollouts(1, first=1)[0].get("experts") is None
    checks.assert_export_is_the_trained_source(run)
