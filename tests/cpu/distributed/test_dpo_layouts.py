"""DPO on FSDP's and on Megatron's workers, against the run in one process, which `test_dpo.py` compares with TRL."""

import pytest
import warm
from dpo_rows import preference_rows
from parity import EXACT, assert_same_training

import rltrain

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def on_megatron(name, layout):
    return pytest.param({"trainer.backend": "megatron", **layout}, id=name, marks=pytest.mark.megatron)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="fsdp"),
        on_megatron("megatron", {}),
        on_megatron("megatron-cp", {"trainer.parallel.cp": 2}),  # It packs no prefix tree.
    ],
)
def test_workers_have_the_losses_and_gradients_of_one_process(models, layout):
    """No pair fits in a micro-batch, and the last step has fewer pairs than there are workers."""
    data = {"train": preference_rows(9), "test": preference_rows(3, seed=1), "epochs": 1}
    settings = {"kind": "dpo", "model.path": models(), "data": data, "optim": EXACT["optim"], "run.save_every": 1}
    settings |= {"trainer.batch_size": 4, "algorithm.sft_coef": 0.5}
    with warm.off_cluster():
        alone = rltrain.train({**settings, "run.dir": "alone"})
    workers = {"trainer.workers": 2, "trainer.micro_batch_tokens": 4, "run.dir": "workers"}
    assert_same_training(rltrain.train(settings | workers | layout), alone, steps=(1, 2, 3))
