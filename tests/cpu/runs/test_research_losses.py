"""Losses that ask for more than PPO's inputs and return metrics, against a plain loop on transformers' model."""

import re
import textwrap
from pathlib import Path

import pytest
import tiny
import torch
from parity import EXACT, assert_same_training
from safetensors.torch import load_file

import rltrain
from rltrain import InputError
from rltrain.algorithms.registry import ADVANTAGES, LOSSES
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.runs import rollout_files

ROOT = Path(__file__).parents[3]
STEPS = (1, 2)


@pytest.fixture
def replay(models, tmp_path, monkeypatch):
    """`replay(**settings)` takes two steps on saved trajectories, and returns the run's folder."""
    for registry in (ADVANTAGES, LOSSES):
        monkeypatch.setattr(registry, "functions", dict(registry.functions))
    for step in STEPS:
        trajectories = tiny.make_trajectories(step, agents=True)
        rollout_files.write(rollout_files.path_for(tmp_path / "saved", step), trajectories, None, 1.0)

    def run(name="run", **settings):
        return rltrain.train({**EXACT, "model.path": models(), "rollout.load": "saved", "run.dir": name, **settings})

    return run


def everything(logprobs, entropy, reference, sampler, teacher, token_ids, advantages, step, beta):
    """Every input moves the gradient."""
    weight = advantages + 0.1 * sampler - 0.05 * teacher + 0.3 * (token_ids % 3)
    return -weight * logprobs + beta * (logprobs - reference) ** 2 - step * entropy


@pytest.mark.parametrize(
    "trainer",
    [{}, {"micro_batch_tokens": 1}, pytest.param({"micro_batch_tokens": 40, "workers": 2}, marks=pytest.mark.ray)],
    ids=str,
)
def test_a_registered_loss_gets_each_input_and_its_metrics_are_means_over_tokens(replay, models, request, trainer):
    if "workers" in trainer:
        request.getfixturevalue("cluster")

    @rltrain.register_advantage("shifted")
    def shifted(rewards, by):
        return rewards.sum(1) - by

    @rltrain.register_loss("mine")
    def mine(logprobs, entropy, reference_logprobs, sampler_logprobs, teacher_logprobs, token_ids, step, **rest):
        advantages, mask, beta = rest["advantages"], rest["mask"], rest["beta"]
        others = reference_logprobs, sampler_logprobs, teacher_logprobs
        metrics = {"entropy": entropy, "mean": entropy[mask].mean(), "even": token_ids % 2 == 0, "grad_norm": step}
        return everything(logprobs, entropy, *others, token_ids, advantages, step, beta), metrics

    algorithm = {"loss": "mine", "loss_args": {"beta": 4.0}, "advantage": "shifted", "advantage_args": {"by": 0.25}}
    settings = {"algorithm": algorithm | {"tis_cap": None}, "distill": {"teacher": models("qwen2"), "coef": 0.5}}
    run = replay(**settings, trainer=trainer)

    model, reference, teacher = (tiny.load_oracle(path) for path in (models(), models(), models("qwen2")))
    adam = torch.optim.AdamW(model.parameters(), 0.02, betas=(0.0, 0.9), eps=0.01, weight_decay=0)
    for step, logged in zip(STEPS, tiny.read_metrics(run), strict=True):
        losses, entropies, ids = [], [], []
        for trajectory in tiny.make_trajectories(step, agents=True):
            logprobs, entropy = tiny.oracle_scores(model, trajectory)
            frozen, taught = (tiny.oracle_scores(other, trajectory)[0].detach() for other in (reference, teacher))
            advantages = trajectory.reward - 0.25 + 0.5 * (taught - logprobs.detach())
            sampler, own = torch.tensor(trajectory.sampled_logprobs), torch.tensor(trajectory.sampled_ids)
            losses.append(everything(logprobs, entropy, frozen, sampler, taught, own, advantages, step, 4.0))
            entropies.append(entropy.detach())
            ids.append(own)
        adam.zero_grad()
        (loss := torch.cat(losses).mean()).backward()
        entropy, even = float(torch.cat(entropies).mean()), float((torch.cat(ids) % 2 == 0).float().mean())
        expected = {"policy/entropy": entropy, "policy/mean": entropy, "policy/even": even, "policy/grad_norm": step}
        expected["grad_norm"] = float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        expected["loss/policy"] = loss.item()
        assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-3)
        assert "loss/kl" not in logged and "loss/entropy" not in logged
        adam.step()
    start = load_file(f"{models()}/model.safetensors")
    moved = [{name: end[name] - start[name] for name in start} for end in (tiny.read_weights(run), model.state_dict())]
    tiny.assert_same_tensors(*moved, tolerance=2e-3)


def test_an_advantage_that_asks_for_values_trains_a_critic_as_gae_does(replay):
    @rltrain.register_advantage("monte_carlo")
    def monte_carlo(rewards, values):
        returns = rewards.sum(1, keepdim=True).expand_as(values)
        return returns - values, returns

    mine = replay("mine", **{"algorithm.advantage": "monte_carlo", "critic.lr": 0.02})
    built_in = replay("built-in", **{"algorithm": {"advantage": "gae", "normalize": False}, "critic.lr": 0.02})
    assert_same_training(mine, built_in, steps=[2])
    assert all(row["critic/grad_norm"] > 0 for row in tiny.read_metrics(mine))
    rltrain.register_advantage("monte_carlo")(lambda rewards, values: rewards - values)
    with pytest.raises(InputError, match=r"should return \(advantages, returns\)"):
        replay(**{"algorithm.advantage": "monte_carlo"})


def test_a_run_of_a_registered_loss_is_evaluated_where_nothing_has_that_name(replay, base, capsys):
    rltrain.register_loss("mine")(lambda logprobs, reference_logprobs, beta: beta * (reference_logprobs - logprobs))
    run = replay(algorithm={"loss": "mine", "loss_args": {"beta": 0.5}})
    del LOSSES.functions["mine"]
    held_out = [f"data.test={base['data.train']}", f"reward.function={base['reward.function']}"]
    assert main(["eval", str(run), *held_out, "rollout.max_new_tokens=2"]) == main(["report", str(run)]) == 0
    assert main(["train", f"run.dir={run}"]) == 2
    assert "mine" in capsys.readouterr().err


def test_a_session_takes_a_registered_name_and_its_metrics_do_not_depend_on_the_calls(replay, models):
    @rltrain.register_loss("mine")
    def mine(logprobs, entropy, beta, teacher_logprobs=None):
        return -beta * logprobs, {"entropy": entropy}

    trajectories, model = tiny.make_trajectories(0), tiny.load_oracle(models())
    with rltrain.Session({**EXACT, "model.path": models(), "algorithm": {"loss_args.beta": 3, "tis_cap": None}}) as own:
        for part in (trajectories[:2], trajectories[2:]):
            own.forward_backward(part, loss="mine")
        metrics = own.optim_step()
    logprobs, entropy = map(torch.cat, zip(*(tiny.oracle_scores(model, t) for t in trajectories), strict=True))
    expected = -3 * logprobs.mean().item(), entropy.mean().item()
    assert (metrics["loss/policy"], metrics["policy/entropy"]) == pytest.approx(expected, rel=1e-4)


def test_a_metric_that_some_mini_batches_lack_is_the_mean_of_the_others(replay):
    calls = iter(range(100))
    rltrain.register_loss("mine")(lambda logprobs: (-logprobs, {"second": 7.0} if next(calls) % 3 == 1 else {}))
    run = replay(algorithm={"loss": "mine", "minibatch_size": 1})
    assert [row["policy/second"] for row in tiny.read_metrics(run)] == pytest.approx([7, 7])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: (x, {"sums": x.sum(1)}), r'metric "sums" should be one number or one per token, \[\d+, \d+\], not'),
        (lambda x: (x, {"word": "high"}), 'metric "word" should be a number or a tensor'),
        (lambda x: (x, {3: x}), "name of a metric should be a line of text"),
        (lambda x: (x, x), "metrics should be a dict"),
        (lambda x: {"loss": x}, "should return a tensor, or a tensor and a dict"),
        (lambda x: (x.mean(), {}), "should have the mask's shape"),
        (lambda x: (x.detach(), {}), "no gradient"),
    ],
)
def test_a_result_that_cannot_be_used_is_named(replay, result, message):
    rltrain.register_loss("mine")(lambda logprobs: result(logprobs))
    with pytest.raises(InputError, match=f"algorithm.loss: .*{message}"):
        replay(**{"algorithm.loss": "mine"})


def test_the_guides_example_trains_only_the_tokens_over_its_threshold(base, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    example, guide = Path("examples/guides/loss"), Path("docs/guides/add-a-loss/SKILL.md").read_text("utf-8")
    source, settings = (textwrap.dedent(block) for block in re.findall(r"```(?:python|yaml)\n(.*?) *```", guide, re.S))
    assert (example / "loss.py").read_text().endswith(source) and settings in (example / "config.yaml").read_text()

    def first_step(name, *changes):
        shrunk = [f"model.path={base['model.path']}", "trainer.steps=1", "rollout.max_new_tokens=4", "reward.noise=1"]
        config = load_config(example / "config.yaml", [*shrunk, f"run.dir={tmp_path / name}", *changes])
        return tiny.read_metrics(rltrain.train(config))[0]

    kept, dropped = first_step("kept"), first_step("dropped", "algorithm.loss_args.min_entropy=99")
    assert kept["policy/entropy"] == dropped["policy/entropy"] > 0.5
    assert kept["policy/kept"] > 0.9 and kept["grad_norm"] > 0
    assert dropped["policy/kept"] == dropped["grad_norm"] == 0
