"""SFT on FSDP's and on Megatron's workers, against the run in one process, which `test_sft.py` compares with TRL."""

import pytest
import tiny
import warm
from parity import EXACT, assert_same_training
from sft_rows import conversations

import rltrain

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

MEGATRON = {"trainer.backend": "megatron", "trainer.parallel.tp": 2}


@pytest.fixture
def sft(models, tmp_path):
    """The last of its three steps has fewer rows than there are workers."""
    data = {"train": conversations(9), "test": conversations(3, seed=1), "epochs": 1}
    settings = {"kind": "sft", "model.path": models(), "data": data, "optim": EXACT["optim"], "run.save_every": 1}
    return lambda name, **more: rltrain.train({**settings, "trainer.batch_size": 4, "run.dir": tmp_path / name, **more})


@pytest.mark.parametrize(
    "layout", [pytest.param({}, id="fsdp"), pytest.param(MEGATRON, id="megatron", marks=pytest.mark.megatron)]
)
def test_workers_have_the_losses_and_gradients_of_one_process(sft, layout):
    with warm.off_cluster():
        alone = sft("alone")
    assert_same_training(sft("workers", **layout, **{"trainer.workers": 2}), alone, steps=(1, 2, 3))


def test_an_engine_in_another_process_is_given_the_weights_for_each_evaluation(sft):
    reward = {"reward.function": f"{tiny.REWARDS}:digits", "reward.workers": 1, "rollout.max_new_tokens": 4}
    before, *between, after = tiny.read_metrics(sft("run", **reward, **{"trainer.workers": 2}))
    assert max(before["probe_gap"], after["probe_gap"]) < 1e-4 and not any("probe_gap" in row for row in between)
    assert after["eval/test/unscored"] == 0 and after["eval/test/loss"] < before["eval/test/loss"]
