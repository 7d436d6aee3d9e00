"""A tiny model, built on the spot, learns to answer each prompt with its own digit."""

import pytest
import tiny

RECIPES = {
    "ppo with a critic": {
        "algorithm.advantage": "gae",
        "algorithm.gae_lambda": 0.95,
        "algorithm.update_epochs": 2,
        "critic.lr": 2e-3,
        "critic.warmup_steps": 2,
        "optim.lr": 2e-3,
    },
    # A frozen random head cannot make a token certain at temperature 1.
    "grpo with lora": {"model.lora.rank": 8, "optim.lr": 2e-3, "rollout.temperature": 0.4},
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tiny_model_learns_a_task_that_no_constant_answer_solves(train, tmp_path, recipe):
    settings = {**tiny.digits_task(tmp_path), "trainer.steps": 50, **RECIPES[recipe]}
    enough = tiny.once_learnt(**{"critic/value": 0.7} if "critic" in recipe else {})
    before, *steps = tiny.read_metrics(train(callbacks=enough, **settings))
    assert before["eval/all/reward"] <= 0.25 and steps[0]["reward/mean"] < 0.15
    assert steps[-1]["eval/all/reward"] == 1
    assert sum(row["reward/mean"] for row in steps[-5:]) / 5 > 0.8
    if "critic" in recipe:
        assert steps[-1]["critic/value"] > 0.7
