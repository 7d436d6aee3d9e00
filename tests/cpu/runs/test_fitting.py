"""A run or a session that is short of memory ends with the weights of one that is not."""

import gc
import json
import signal
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import warm
from failing_code import arrange, failing_loss
from long_prompts import make_groups
from parity import save_rollouts
from safetensors.torch import load_file
from weighted_loss import Weighted

import rltrain
from rltrain import RunInterruptedError, RunStoppedError
from rltrain.errors import WorkersOutOfMemoryError
from rltrain.trainer import Trainer

MIB = 2**20
# With this eps, an update is in proportion to the gradient, so a wrong gradient shows in the weights.
LINEAR = {"optim.eps": 0.1, "optim.lr": 0.1}


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_update(folder, expected, start):
    before = weights(start)
    actual, wanted = ({name: w - before[name] for name, w in weights(f).items()} for f in (folder, expected))
    tiny.assert_same_tensors(actual, wanted, tolerance=1e-3)


def plan_of(run):
    return json.loads((run / "run.json").read_text())["memory_plan"]


@pytest.fixture(scope="module")
def capped(base, models, tmp_path_factory):
    """Runs of a model with 25 MiB of weights, gradients and moments, and 350 MiB of activations for one prompt."""
    folder = tmp_path_factory.mktemp("capped")
    shape = {"hidden_size": 16, "intermediate_size": 4096, "num_hidden_layers": 8, "max_position_embeddings": 2048}
    rows = [{"prompt": letter * 700, "answer": "1"} for letter in "ab"]
    settings = base | LINEAR | {"model.path": models(**shape), "trainer.steps": 2, "rollout.prompts_per_step": 1}
    settings["data.train"] = tiny.write_jsonl(folder / "train.jsonl", rows)
    short = {"settings": settings, "room": 270 * MIB}
    held = {"model.gradient_checkpointing": False, "rollout.max_new_tokens": 1300}
    runs = [
        {"name": "uncapped", "settings": settings},
        {"name": "defeated", **short, "plans": False, "retries": False},
        {"name": "planned", **short, "retries": False},
        {"name": "retried", **short, "plans": False},
        {"name": "resumed", **short, "plans": False, "settings": settings | {"trainer.steps": 1}},
        {"name": "resumed", **short, "plans": False, "retries": False},
        {"name": "moved", "settings": settings | {"trainer.steps": 1}},
        {"name": "moved", **short, "retries": False},
        {"name": "refused", "settings": settings | held, "room": 450 * MIB},
    ]
    (folder / "runs.json").write_text(json.dumps(runs))
    script = "# preloaded: torch\nimport capped_runs\ncapped_runs.train_each('runs.json')"
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, timeout=300)
    return folder, settings["model.path"], lambda name: (folder / f"{name}.log").read_text()


@pytest.mark.rlimit
@pytest.mark.parametrize("name", ["planned", "retried", "moved"])
def test_under_a_real_limit_a_run_that_would_have_died_has_the_uncapped_weights(capped, name):
    folder, start, said = capped
    assert "RunStoppedError: The device ran out of memory" in said("defeated")
    assert not plan_of(folder / "uncapped")["recomputation"] and plan_of(folder / name)["recomputation"]
    assert ("is done again with" in said(name)) == (name == "retried"), said(name)
    assert_same_update(folder / name / "model", folder / "uncapped/model", start)


@pytest.mark.rlimit
def test_a_resumed_run_keeps_its_reduction_and_is_exact(capped):
    folder, _, said = capped
    assert "as the run had it" in said("resumed")
    tiny.assert_same_run(folder / "resumed", folder / "retried")


@pytest.mark.rlimit
def test_what_cannot_fit_is_refused_before_a_model_loads(capped):
    folder, _, said = capped
    assert "InputError" in said("refused") and "model.gradient_checkpointing unset" in said("refused")
    assert "Running on" not in said("refused") and not (folder / "refused/metrics.jsonl").exists()


def exhaust():
    torch.empty(2**60, dtype=torch.uint8)


class Wall:
    """Has the allocator fail in the backward pass of more tokens than `most`, once the last layer has its gradient."""

    def __init__(self, session, most=10**9, forward=False):
        self.most, self.hits, self._forward = most, 0, forward
        session.policy.network.model.get_input_embeddings().register_forward_hook(self._watch)

    def _watch(self, module, inputs, output):
        if inputs[0].numel() > self.most:
            self.hits += 1
            exhaust() if self._forward else output.register_hook(lambda _: exhaust())


def sampled_by(session, seed, **shape):
    """Ragged trajectories with the model's own log-probs, so that no importance weight scales their loss."""
    trajectories = tiny.make_trajectories(seed, agents=True, **shape)
    oracle = tiny.load_oracle(session.config.model.path)
    for trajectory in trajectories:
        for segment in trajectory.segments:
            alone = replace(trajectory, segments=[segment])
            segment.logprobs[segment.loss_mask] = tiny.oracle_scores(oracle, alone)[0].detach()
    return trajectories


def oracle_gradient(path, calls):
    """Of the mean over all the calls' tokens of `factor` x the log-prob + `bonus` x the entropy."""
    model = tiny.load_oracle(path)
    tokens = sum(t.sampled_count for trajectories, *_ in calls for t in trajectories)
    for trajectories, factor, bonus in calls:
        for trajectory in trajectories:
            logprobs, entropy = tiny.oracle_scores(model, trajectory)
            ((factor * logprobs + bonus * entropy).sum() / tokens).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def session_gradient(session, folder):
    session.optim_step()
    return first_moments(session.save(folder))


def first_moments(checkpoint):
    """After one step, they are a tenth of its gradient."""
    state = load_file(checkpoint / "policy/optimizer.safetensors")
    return {key.removesuffix("/exp_avg"): value * 10 for key, value in state.items() if key.endswith("/exp_avg")}


@pytest.fixture
def session(models):
    with rltrain.Session({"model.path": models(), "optim.max_grad_norm": None}) as opened:
        yield opened


def test_a_backward_pass_that_dies_half_way_loses_no_earlier_call_even_if_its_loss_has_changed(session, tmp_path):
    calls = [(sampled_by(session, seed), seed - 1.5, 0.3 * seed) for seed in range(3)]
    wall, now = Wall(session), {}

    def loss(logprobs, entropy):
        return now["factor"] * logprobs + now["bonus"] * entropy

    for number, (trajectories, factor, bonus) in enumerate(calls):
        now.update(factor=factor, bonus=bonus)
        wall.most = 45 if number == 2 else wall.most
        session.forward_backward(trajectories, loss=loss)
    assert wall.hits > 1
    expected = oracle_gradient(session.config.model.path, calls)
    tiny.assert_same_tensors(session_gradient(session, tmp_path / "saved"), expected)

    with rltrain.Session(session.config) as later:
        later.load(tmp_path / "saved")
        wall = Wall(later, most=45)
        later.forward_backward(calls[0][0], loss=loss)
        assert not wall.hits


def test_a_scoring_pass_is_done_again_and_leaves_the_gradient_alone(session, tmp_path):
    trajectories, oracle = sampled_by(session, 0), tiny.load_oracle(session.config.model.path)
    session.forward_backward(trajectories, loss=lambda logprobs: logprobs)
    wall = Wall(session, most=30, forward=True)
    for found, trajectory in zip(session.logprobs(trajectories), trajectories, strict=True):
        assert found == pytest.approx(tiny.oracle_scores(oracle, trajectory)[0].tolist(), abs=1e-4)
    assert wall.hits
    expected = oracle_gradient(session.config.model.path, [(trajectories, 1, 0)])
    tiny.assert_same_tensors(session_gradient(session, tmp_path / "saved"), expected)


def test_a_pass_that_fits_in_no_pieces_leaves_the_plan_and_the_session_as_they_were(session, tmp_path):
    trajectories, plan, wall = sampled_by(session, 0), session.fitter.plan, Wall(session, most=0)
    with pytest.raises(RunStoppedError, match=r"ran out of memory\. Lower rollout\.max_new_tokens"):
        session.forward_backward(trajectories, loss=lambda logprobs: 5 * logprobs)
    assert session.fitter.plan == plan
    wall.most = 10**9
    session.forward_backward(trajectories, loss=lambda logprobs: logprobs)
    expected = oracle_gradient(session.config.model.path, [(trajectories, 1, 0)])
    tiny.assert_same_tensors(session_gradient(session, tmp_path / "saved"), expected)


def test_beside_a_long_prompt_micro_batches_come_down_to_one_response(session):
    trajectories, most = make_groups(prompts=[200], size=8, agents=False), 12

    def wall(module, inputs, output):
        if most < inputs[0].numel() != 202:  # That is the held prompt.
            exhaust()

    session.policy.network.model.get_input_embeddings().register_forward_hook(wall)
    scores = session.policy.forward_backward(trajectories, Weighted()).scores
    oracle = tiny.load_oracle(session.config.model.path)
    for found, trajectory in zip(scores, trajectories, strict=True):
        torch.testing.assert_close(found[: trajectory.sampled_count], tiny.oracle_scores(oracle, trajectory)[0])


def test_sampling_goes_on_with_a_smaller_cache(session):
    def sample():
        groups = session.sample([f"abc {number}" for number in range(6)], n=4, max_new_tokens=8, seed=1)
        return [trajectory.sampled_ids.tolist() for group in groups for trajectory in group]

    expected, wall = sample(), Wall(session, most=20, forward=True)
    assert sample() == expected and wall.hits


def test_a_model_is_freed_when_its_session_closes_and_before_the_next_one_plans(models):
    def opened():
        session = rltrain.Session({"model.path": models(), "model.gradient_checkpointing": True})
        return session, [weakref.ref(weight) for weight in session.policy.network.model.parameters()]

    gc.disable()
    try:
        dropped = opened()[1]
        session, closed = opened()
        assert all(weight() is None for weight in dropped)
        session.close()
        assert all(weight() is None for weight in closed)
    finally:
        gc.enable()


def test_a_signal_stops_a_run_whose_workers_then_run_out_of_memory(base, models, tmp_path, monkeypatch):
    update, steps = Trainer.update, []

    def failing(trainer, batch, step):
        steps.append(step)
        if steps == [1, 2]:
            signal.raise_signal(signal.SIGTERM)
            raise WorkersOutOfMemoryError("A worker ran out of memory.")
        return update(trainer, batch, step)

    monkeypatch.setattr(Trainer, "update", failing)
    with pytest.raises(RunInterruptedError, match=r"after step 1\. The run received SIGTERM"):
        rltrain.train(base | {"model.path": models(), "trainer.steps": 3, "run.dir": tmp_path / "run"})
    assert steps == [1, 2] and (tmp_path / "run/checkpoints/step_1").is_dir()


@pytest.mark.ray
def test_workers_that_run_out_of_memory_are_replaced_and_do_the_step_again(models, tmp_path, capsys):
    settings = {"model.path": models(), "rollout.load": str(save_rollouts(tmp_path / "saved")), **LINEAR}
    settings |= {"check.on_breach": "warn"}
    (whole := tmp_path / "whole").mkdir()
    expected = rltrain.train(settings | {"algorithm.loss": f"{arrange(whole)}:loss", "run.dir": whole / "run"})
    run = rltrain.train(settings | failing_loss(tmp_path, "memory once") | {"trainer.workers": 2})
    said = capsys.readouterr()
    assert "new workers do the step again" in said.out + said.err and "Resuming from step 2" in said.out
    assert plan_of(run)["micro_batch_tokens"] < plan_of(expected)["micro_batch_tokens"]
    assert_same_update(run / "model", expected / "model", models())


@pytest.mark.ray
def test_workers_plan_again_for_a_longer_sequence_than_their_session_expected(cluster, models, tmp_path, monkeypatch):
    path = models(max_position_embeddings=4096)
    settings = {"model.path": path, "optim.max_grad_norm": None, "trainer.workers": 2, "rollout.max_new_tokens": 4}
    with rltrain.Session(settings) as session:
        assert not session.fitter.plan.recomputation
        monkeypatch.setattr("rltrain.memory.planner._SMALL_ACTIVATIONS", 0)  # So that a new plan is another.
        trajectories = sampled_by(session, 0, groups=2, size=1, longest=900)
        session.forward_backward(trajectories, loss=lambda logprobs: logprobs)
        assert session.fitter.plan.recomputation
        session.optim_step()
        session.save(tmp_path / "sharded")
    with warm.off_cluster(), rltrain.Session(settings | {"trainer.workers": 1}) as whole:
        whole.load(tmp_path / "sharded")
        found = first_moments(whole.save(tmp_path / "whole"))
    tiny.assert_same_tensors(found, oracle_gradient(path, [(trajectories, 1, 0)]))
