"""The callbacks of `rltrain.train`."""

import numpy as np
import pytest
import tiny

import rltrain


def test_a_callback_sees_each_steps_row_and_cannot_change_it(base, train):
    seen = []
    callbacks = [lambda metrics: metrics.clear(), lambda metrics, step: seen.append({"step": step, **metrics}) or 1]
    folder = rltrain.train({**base, "run.dir": "watched"}, callbacks=callbacks)
    assert seen == tiny.read_metrics(folder, times=True) and len(seen) == 3
    tiny.assert_same_run(folder, train())


def test_a_callback_ends_the_run_with_an_evaluation_and_a_model_and_the_run_can_go_on(base, train):
    settings = {**base, "data.test": base["data.train"], "run.save_every": 0, "run.dir": "stopped"}
    folder = rltrain.train(settings, callbacks=[lambda step: np.int64(step) == 2])
    rows = tiny.read_metrics(folder)
    assert [(row["step"], "eval/test/reward" in row) for row in rows] == [(0, True), (1, False), (2, True)]
    early = tiny.read_weights(train("short", **{"trainer.steps": 2}))
    tiny.assert_same_tensors(tiny.read_weights(folder), early, 0)
    tiny.assert_same_tensors(tiny.read_weights(rltrain.train(settings)), tiny.read_weights(train()), 0)


def test_a_callback_ends_a_control_run():
    settings = {"env.id": "gymnasium:CartPole-v1", "rollout.steps_per_env": 8, "eval.episodes": 1}
    folder = rltrain.train(settings, callbacks=[lambda metrics: metrics["env_steps"] > 0])
    [row] = tiny.read_metrics(folder)
    assert row["eval/return"] > 0 and (folder / "model/policy.json").exists()


def test_a_callback_that_raises_is_shown_and_loses_no_step(base):
    with pytest.raises(rltrain.RunStoppedError, match=r'(?s)callbacks\[0\]: KeyError.*metrics\["rewrd"\].*step_1'):
        rltrain.train({**base, "run.save_every": 0}, callbacks=[lambda metrics: metrics["rewrd"]])


@pytest.mark.parametrize(("given", "message"), [([lambda logs: None], "by name: step, metrics"), (3, "list of")])
def test_a_callback_that_cannot_be_called_is_refused_at_the_start(base, given, message):
    with pytest.raises(rltrain.InputError, match=message):
        rltrain.train(base, callbacks=given)
