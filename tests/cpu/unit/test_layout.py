"""Who gets which device."""

import pytest

from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.distributed.layout import ProcessLayout, assign_devices


def layout(*overrides):
    return ProcessLayout.of(load_config({"model.path": "m", "env.id": "compare"}, overrides), on_gpus=True)


def test_by_default_engines_fill_the_workers_gpus():
    made = layout("trainer.workers=16", "rollout.tp=4")
    seating = assign_devices(made, {"a": 8, "b": 8, "c": 8}, "GPU", "here")
    assert made.devices == len(seating.nodes) == 16 and len(seating.engines) == 4
    assert sorted(index for seats in seating.engines.values() for index in seats) == sorted(seating.workers)
    assert [seating.nodes[index] for index in seating.workers] == ["a"] * 8 + ["b"] * 8


def test_asynchronous_engines_have_their_own_gpus_and_leave_whole_nodes_to_the_workers():
    groups = "rollout.engine_groups=[{name: s, replicas: 2}, {name: l, tp: 4}]"
    seating = assign_devices(
        layout("trainer.workers=8", "rollout.max_staleness=1", groups), {"a": 8, "b": 8}, "GPU", "here"
    )
    assert {seating.nodes[index] for index in seating.workers} == {"a"}
    taken = [*seating.workers, *(index for seats in seating.engines.values() for index in seats)]
    assert sorted(taken) == list(range(14)) and [len(seats) for seats in seating.engines.values()] == [1, 1, 4]


def test_a_frozen_group_never_shares():
    groups = "rollout.engine_groups=[{name: a, replicas: 2}, {name: b, frozen: true}]"
    made = layout("trainer.workers=4", groups, "eval.datasets=[{name: e, engine_group: b}]")
    seating = assign_devices(made, {"a": 8}, "GPU", "here")
    assert made.devices == 5 and seating.engines["b/0"][0] not in seating.workers


@pytest.mark.parametrize(
    ("overrides", "free", "message"),
    [
        (["trainer.workers=8"], [4, 2], r"needs 8 GPUs \(8 for workers and 8 for engines, colocated\).* 2 missing"),
        (["rollout.max_staleness=1"], [1], r"needs 2 GPUs.*has 1 free: 1 missing.*they can share"),
        (["trainer.workers=4", "rollout.tp=4"], [2, 2], "main/0 needs 4 GPUs on one node.*more than 2"),
    ],
)
def test_a_layout_that_does_not_fit_says_what_is_missing(overrides, free, message):
    with pytest.raises(InputError, match=message):
        assign_devices(layout(*overrides), dict(zip("ab", free, strict=False)), "GPU", "here")
