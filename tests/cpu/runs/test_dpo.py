"""`kind: dpo`. The oracles are TRL's `DPOTrainer`, and transformers' forward pass on tokens that are made by hand."""

import json
import math
import os
import re
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from dpo_rows import oracle_logprobs, oracle_metrics, preference_rows
from own_loop import gradients
from parity import EXACT, assert_same_training, stored
from peft import AutoPeftModelForCausalLM

import rltrain
from rltrain import InputError, RunInterruptedError
from rltrain.backends.fsdp import FsdpBackend, FsdpScorer
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.memory.estimate import assumed_gpus
from rltrain.memory.fitter import Fitter
from rltrain.memory.terms import Workload
from rltrain.models.network import Network
from rltrain.tools.rehearsal.catalogue import write_outline
from rltrain.types import Segment, StopReason, Trajectory

ROOT = Path(__file__).parents[3]
ROWS, HELD_OUT = preference_rows(10), preference_rows(5, seed=1)
TRL_NAMES = {"accuracy": "accuracies", "margin": "margins", "chosen_reward": "chosen", "rejected_reward": "rejected"}


@pytest.fixture(scope="module")
def settings(models, tmp_path_factory):
    folder, sets = tmp_path_factory.mktemp("dpo"), [("train", ROWS), ("test", HELD_OUT)]
    data = {name: tiny.write_jsonl(folder / f"{name}.jsonl", rows) for name, rows in sets}
    own = {"optim": EXACT["optim"] | {"schedule": "constant"}, "trainer.batch_size": 4, "trainer.steps": 6}
    return {"kind": "dpo", "model.path": models(), "data": data, "eval.every": 1, "run.save_every": 1, **own}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    """Six steps, which read the rows more than twice."""
    return rltrain.train({**settings, "run.dir": tmp_path_factory.mktemp("run")})


@pytest.fixture
def scored(monkeypatch):
    """The size of each batch of pairs that a model scores without a gradient."""
    sizes, score = [], FsdpBackend.score
    monkeypatch.setattr(FsdpBackend, "score", lambda self, pairs: sizes.append(len(pairs)) or score(self, pairs))
    return sizes


def held_out(row):
    return {key.removeprefix("eval/test/"): value for key, value in row.items() if key.startswith("eval/test/")}


@pytest.mark.parametrize(
    ("algorithm", "theirs", "micro_batch"),
    [
        ({}, {}, 2),
        ({"loss": "ipo", "beta": 0.7}, {"loss_type": ["ipo"], "beta": 0.7}, 2),
        ({"sft_coef": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}, 4),
        ({"sft_coef": 1, "aggregation": "sequence_mean"}, {"loss_type": ["sigmoid", "sft"]}, 1),
    ],
    ids=["dpo", "ipo", "sft term", "sft term by response"],
)
def test_the_losses_and_the_gradients_are_those_of_trls_trainer(models, tmp_path, algorithm, theirs, micro_batch):
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    model, data, expected = models("qwen3"), Dataset.from_list(ROWS[:8]), []

    class KeepGradients(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            expected.append({f"{name}/exp_avg": tensor.grad.clone() for name, tensor in model.named_parameters()})

    batches = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 4 // micro_batch}
    batches |= {"train_sampling_strategy": "sequential", "max_steps": 3}
    optim = {"learning_rate": 0.02, "adam_beta1": 0.0, "adam_beta2": 0.9, "adam_epsilon": 0.01, "max_grad_norm": 0}
    logs = {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    config = trl.DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, **batches | optim | logs | theirs)
    tokenizer, callbacks = tiny.make_tokenizer(), [KeepGradients()]
    peer = trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=callbacks)
    peer.train()

    own = {"model.path": model, "data": {"train": data, "shuffle": False}, "optim": EXACT["optim"]}
    own |= {"trainer": {"batch_size": 4, "micro_batch_tokens": 40, "steps": 3}, "run": {"dir": "run", "save_every": 1}}
    run = rltrain.train({"kind": "dpo", "algorithm": algorithm, **own})
    for row, logged, wanted in zip(tiny.read_metrics(run), peer.state.log_history[:3], expected, strict=True):
        loss = row["loss/dpo"] + algorithm.get("sft_coef", 0) * row.get("loss/sft", 0)
        assert loss == pytest.approx(logged["loss"], rel=1e-4)
        for name, their_name in TRL_NAMES.items() if row["step"] > 1 else ():  # At first, rounding breaks the ties.
            assert row[f"dpo/{name}"] == pytest.approx(logged[f"rewards/{their_name}"], abs=1e-4)
        found = stored(run / f"checkpoints/step_{row['step']}/policy", "optimizer")
        tiny.assert_same_tensors({name: found[name] for name in wanted}, wanted, 3e-4)
    assert abs(row["dpo/margin"]) > 0.01


def test_held_out_pairs_are_measured_against_the_model_as_the_run_began(settings, whole):
    before, first, *_, last = tiny.read_metrics(whole)
    assert held_out(before) == pytest.approx({"loss": math.log(2), **dict.fromkeys(TRL_NAMES, 0)})
    assert first["loss/dpo"] == pytest.approx(math.log(2)) and first["grad_norm"] > 0
    expected = oracle_metrics(tiny.load_oracle(whole / "model"), tiny.load_oracle(settings["model.path"]), HELD_OUT)
    assert held_out(last) == pytest.approx(expected, rel=1e-4) and expected["loss"] < 0.6


def test_the_reference_scores_a_pair_once_with_no_second_model_and_a_prompt_is_read_once(settings, scored, monkeypatch):
    read, packed = [], Network.packed_hidden
    monkeypatch.setattr(FsdpScorer, "frozen", lambda *args, **named: pytest.fail("A second model was loaded."))

    def counting(self, tokens, *args):
        read.append(len(tokens) * torch.is_grad_enabled())
        return packed(self, tokens, *args)

    monkeypatch.setattr(Network, "packed_hidden", counting)
    rltrain.train({**settings, "eval.every": 0})
    assert sum(scored) == len(ROWS) + 2 * len(HELD_OUT)  # The policy scores the held-out ones at the end.

    read.clear()
    row = {"prompt": "a" * 50, "chosen": "123", "rejected": "45678"}
    rltrain.train({**settings, "data": {"train": [row]}, "eval.every": 0, "trainer.steps": 1, "run.dir": "one"})
    assert sum(read) == 4 + 50 + 3 + 5  # The template adds four to the prompt, and no end token is read.


@pytest.mark.parametrize("stored_logprobs", ["kept", "lost", "damaged"])
def test_a_run_goes_on_exactly_and_scores_only_what_it_lacks(settings, whole, scored, stored_logprobs):
    run = rltrain.train({**settings, "trainer.steps": 1, "run.dir": "run"})
    assert scored[0] == 4 and sum(scored) == 4 + 2 * len(HELD_OUT)
    file = run / "reference_logprobs.npz"
    if stored_logprobs == "lost":
        file.unlink()
    elif stored_logprobs == "damaged":
        file.write_bytes(file.read_bytes()[:200] + b"?" + file.read_bytes()[201:])
    scored.clear()
    rltrain.train({**settings, "run.dir": run})
    tiny.assert_same_run(run, whole)
    assert sum(scored) - 5 * len(HELD_OUT) == (6 if stored_logprobs == "kept" else 15)


@pytest.mark.posix
def test_a_signal_keeps_what_the_reference_has_scored(settings, whole, scored, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunInterruptedError):
        score = FsdpBackend.score
        patch.setattr(FsdpBackend, "score", lambda *args: os.kill(os.getpid(), signal.SIGTERM) or score(*args))
        rltrain.train({**settings, "run.dir": "run"})
    assert scored == [4]
    tiny.assert_same_run(rltrain.train({**settings, "run.dir": "run"}), whole)
    assert sum(scored) == len(ROWS) + 7 * len(HELD_OUT)


def test_no_run_mixes_the_log_probs_of_two_references(settings, whole):
    own = {**settings, "model.path": shutil.copytree(settings["model.path"], Path("start").absolute())}
    for name, steps in [("all scored", 3), ("some scored", 1), ("unsaved", 3)]:
        rltrain.train({**own, "trainer.steps": steps, "run.dir": name})
    for part in ("checkpoints", "model"):
        shutil.rmtree(f"unsaved/{part}")
    shutil.copy(whole / "model/model.safetensors", "start")

    tiny.assert_same_run(rltrain.train({**own, "run.dir": "all scored"}), whole)
    with pytest.raises(InputError, match=r"start has changed since this run began.*run\.resume=.*step_1"):
        rltrain.train({**own, "run.dir": "some scored"})
    _, first, *_ = tiny.read_metrics(rltrain.train({**own, "run.dir": "unsaved"}))
    assert first["loss/dpo"] == pytest.approx(math.log(2))


def test_the_reference_is_the_base_under_a_new_adapter_and_else_the_adapter_as_it_began(settings):
    reference, start = tiny.load_oracle(settings["model.path"]), {"model.lora.rank": 2}
    for name in ("new", "continued"):
        run = rltrain.train({**settings, **start, "trainer.steps": 2, "run.dir": name})
        model = AutoPeftModelForCausalLM.from_pretrained(run / "model").eval()
        expected = oracle_metrics(model, reference, HELD_OUT)
        assert held_out(tiny.read_metrics(run)[-1]) == pytest.approx(expected, abs=1e-5) and expected["margin"] > 1e-3
        reference, start = model, {"model.path": run / "model"}


def test_both_responses_are_scored_with_their_image(tmp_path):
    model, rows, images = tiny_vision.make_model(tmp_path / "model"), [], [tiny_vision.picture(look) for look in (1, 2)]
    for digit, image in enumerate(images):
        Path(f"{digit}.png").write_bytes(image)
        rows.append({"prompt": "<image>a?", "chosen": str(digit), "rejected": str(1 - digit), "image": f"{digit}.png"})
    data = {"train": tiny.write_jsonl(Path("rows.jsonl"), rows), "epochs": 1}
    run = rltrain.train({"kind": "dpo", "model.path": model, "data": data})

    oracle, expected = tiny_vision.Oracle(model), []
    for row, image in zip(rows, images, strict=True):
        prompt = oracle.prompt("@a?", [image])
        for side in ("chosen", "rejected"):
            ids = [*oracle.processor.tokenizer.encode(row[side], add_special_tokens=False), tiny.END]
            segment = Segment.from_turn(prompt, ids, [0, 0], [0, 0], images=(image,))
            expected.append(oracle.scores(Trajectory([segment], None, StopReason.STOP, 0, 0)).sum().item())
    with np.load(run / "reference_logprobs.npz") as file:
        [found] = (file[name] for name in file if name != "model")
    assert found.flatten() == pytest.approx(expected, abs=1e-4) and abs(expected[0] - expected[3]) > 1e-3
    assert tiny.read_metrics(run)[-1]["grad_norm"] > 0


@pytest.mark.parametrize("forward", ["tuned", "plain"])
def test_a_step_that_runs_out_of_memory_is_split_between_pairs(settings, whole, monkeypatch, forward):
    logprobs, sizes = Network.logprobs, set()

    def one_pair_fits(self, segments, *args):
        if torch.is_grad_enabled():
            sizes.add(len(segments))
            if len(segments) > 2:
                raise torch.OutOfMemoryError("out of memory")
        return logprobs(self, segments, *args)

    monkeypatch.setattr(Network, "logprobs", one_pair_fits)
    assert_same_training(rltrain.train({**settings, "model.forward": forward}), whole, tolerance=1e-4)
    assert min(sizes) == 2 < max(sizes)


def test_the_memory_plan_is_for_both_responses(tmp_path, settings, monkeypatch):
    made, make = [], Fitter.__init__
    monkeypatch.setattr(Fitter, "__init__", lambda *args: made.append(args[2]) or make(*args))
    row = {"prompt": "a" * 20, "chosen": "1" * 300, "rejected": "2" * 200}
    rltrain.train({**settings, "data": {"train": [*ROWS, row]}, "eval.every": 0, "trainer.steps": 1})
    assert (made[0].length, made[0].tree_tokens, made[0].segments) == (325, 524, 2)

    config = load_config(
        {**settings, "model.path": write_outline("Qwen/Qwen3-4B", tmp_path / "4b"), "model.lora.rank": 8}
    )
    fitter = Fitter(config, Workload(100, 8100), assumed_gpus(config, 80))
    sides = [Segment.from_turn([1] * 100, [token] * 8000, [0] * 8000, [0] * 8000) for token in (2, 3)]
    fitter.expect([Trajectory(sides[:1], None, StopReason.STOP, 0, 0)])
    assert not fitter.plan.recomputation
    fitter.expect([Trajectory(sides, None, StopReason.STOP, 0, 0)])
    assert fitter.plan.recomputation


def test_a_reward_scores_the_held_out_prompts_and_its_accuracy_is_not_lost(settings, whole):
    reward = {"reward.function": lambda response: {"score": 1.0, "accuracy": 0.25}, "rollout.max_new_tokens": 2}
    run = rltrain.train({**settings, **reward, "reward.workers": 1, "trainer.steps": 1})
    found, expected = held_out(tiny.read_metrics(run)[1]), held_out(tiny.read_metrics(whole)[1])
    assert found.items() >= (expected | {"reward": 1.0, "own_accuracy": 0.25}).items()


def test_it_is_rehearsed_and_reported(settings, whole, capsys):
    Path("dpo.yaml").write_text(json.dumps({**settings, "algorithm.loss": "ipo"}))
    assert main(["rehearse", "dpo.yaml"]) == main(["report", str(whole)]) == 0
    assert re.search(r"loss .* accuracy .* margin .*The rehearsal passed", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algorithm.loss": "ppo"}, "should be dpo or ipo with kind=dpo, not 'ppo'"),
        ({"algorithm.beta": 0}, "algorithm.beta"),
        ({"algorithm.kl.coef": 0.1}, "algorithm.kl.coef has no effect with kind=dpo"),
        ({"algorithm.aggregation": "sequence_mean"}, "no effect with kind=dpo, unless algorithm.sft_coef"),
        ({"algorithm": {"aggregation": "fixed_length", "sft_coef": 1}}, "token_mean or sequence_mean"),
        ({"trainer": {"backend": "megatron", "megatron": {"train_mtp": True}}}, "rejected responses too"),
        ({"kind": "sft", "algorithm.beta": 0.2}, "algorithm.beta has no effect with kind=sft"),
    ],
)
def test_a_setting_that_dpo_would_not_read_is_refused(settings, given, message):
    with pytest.raises(InputError, match=message):
        load_config({**settings, **given})


@pytest.mark.parametrize("given", [{"algorithm.beta": 0.04}, {"algorithm.sft_coef": 1}, {"algorithm.loss": "ipo"}])
def test_rl_refuses_the_settings_of_dpo(train, given):
    with pytest.raises(InputError, match="kind=dpo"):
        train(**given)


def test_a_sessions_calls_add_up_to_the_mean_over_all_pairs(models, tmp_path):
    oracle, reference = tiny.load_oracle(models()), -20 * torch.rand(len(ROWS), 2, generator=torch.manual_seed(0))
    logprobs = oracle_logprobs(oracle, ROWS)
    chosen, rejected = 0.3 * (logprobs - reference).T
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
    loss.backward()

    with rltrain.Session({"model.path": models(), "algorithm.beta": 0.3, "optim.max_grad_norm": None}) as session:
        pairs = session.tokenize_pairs(ROWS)
        np.testing.assert_allclose(session.pair_logprobs(pairs), logprobs.detach(), atol=1e-4)
        for part in (slice(0, 3), slice(3, 3), slice(3, None)):
            session.forward_backward_pairs(pairs[part], reference[part].tolist())
            for arguments, message in [
                ((pairs[0], reference[:2]), r"pairs\[0\] should be two trajectories"),
                ((ROWS, reference), "tokenize_pairs"),
                ((pairs, reference[:3]), "two numbers for each of the 10 pairs"),
                ((pairs[:1], [[0, math.nan]]), r"reference_logprobs\[0\] is not finite"),
            ]:
                with pytest.raises(InputError, match=message):
                    session.forward_backward_pairs(*arguments)
        with pytest.raises(InputError, match="cannot add to the same optim_step"):
            session.forward_backward(pairs[0], loss="cross_entropy")
        metrics = session.optim_step()
        assert metrics["loss/dpo"] == pytest.approx(loss.item(), rel=1e-5)
        assert metrics["dpo/accuracy"] == pytest.approx((chosen > rejected).float().mean().item())
        expected = {name: parameter.grad for name, parameter in oracle.named_parameters()}
        tiny.assert_same_tensors(gradients(session, tmp_path / "saved"), expected)


def test_the_loop_in_the_docs_makes_the_updates_of_a_run(models):
    _, with_train, with_session = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/dpo.md").read_text("utf-8"), re.S)[:3]
    code = with_train.partition("folder = ")[0].replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(models()))
    exec(code, script := {})
    script["settings"] |= {"optim": EXACT["optim"] | {"schedule": "constant"}, "algorithm.sft_coef": 0.5}
    script["rows"] = preference_rows(20)
    exec(with_session, script)
    run = rltrain.train(script["settings"] | {"data": {"train": script["rows"], "shuffle": False, "epochs": 1}})
    tiny.assert_same_tensors(tiny.load_oracle("preferred").state_dict(), tiny.read_weights(run), 1e-5)
    assert tiny.read_metrics(run)[-1]["dpo/margin"] > 0.01

    with rltrain.Session(script["settings"]) as session:
        pairs = session.tokenize_pairs(ROWS[:1])
        session.forward_backward_pairs(pairs, [[0, 0]])
        with pytest.raises(InputError, match="all its pairs in one call"):
            session.forward_backward_pairs(pairs, [[0, 0]])


def test_each_stage_of_the_example_starts_from_the_last_and_none_sees_a_held_out_question(models):
    Path("examples").mkdir()
    example = shutil.copytree(ROOT / "examples/pipeline", Path("examples/pipeline"))
    runpy.run_path(str(example / "make_data.py"))["write"](data := Path("data/pipeline"))
    prompts = [json.loads(line)["prompt"] for file in data.iterdir() for line in file.read_text().splitlines()]
    assert len({frozenset(re.findall(r"\d+", prompt)) for prompt in prompts}) == len(prompts) > 400
    (data / "test.jsonl").write_text("".join((data / "test.jsonl").read_text().splitlines(True)[:4]))

    start, rewards = [f"model.path={models()}"], []
    for stage in ("sft", "dpo", "rl"):
        shorter = ["data.epochs=null", "trainer.steps=1", "reward.workers=1", *start]
        before, after = tiny.read_metrics(rltrain.train(load_config(example / f"{stage}.yaml", shorter)))
        assert stage == "rl" or after["grad_norm"] > 0
        rewards, start = [*rewards, before["eval/test/reward"]], []
    assert rewards == [0, 0, 0]  # The tiny tokenizer has no brackets.
    assert "runs/pipeline/dpo/model" in Path("runs/pipeline/rl/config.yaml").read_text()
