"""`kind: sft`. The oracles are TRL's `SFTTrainer`, and transformers' loss on labels that are made by hand."""

import json
import os
import signal
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
import yaml
from parity import EXACT, assert_saved_step_two, stored
from peft import AutoPeftModelForCausalLM
from reports import report
from sft_rows import conversations, mean_loss, summed_loss

import rltrain
from rltrain import InputError, RunInterruptedError, RunStoppedError
from rltrain.backends.fsdp import FsdpBackend
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.memory.estimate import assumed_gpus
from rltrain.memory.planner import MemoryPlanner
from rltrain.memory.refusal import refuse_what_cannot_fit
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import Workload
from rltrain.tools.eval import evaluate
from rltrain.tools.export import export
from rltrain.tools.rehearsal.catalogue import write_outline
from rltrain.types import Segment, StopReason, Trajectory

ROWS, HELD_OUT = conversations(10), conversations(5, seed=1)
MARKED = (
    "<s>{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
REWARD = {"reward.function": f"{tiny.REWARDS}:digits", "reward.workers": 1, "rollout.max_new_tokens": 4}


@pytest.fixture(scope="module")
def settings(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    files = {
        f"data.{name}": tiny.write_jsonl(folder / f"{name}.jsonl", rows)
        for name, rows in [("train", ROWS), ("test", HELD_OUT)]
    }
    return {"kind": "sft", "model.path": models(), "trainer.batch_size": 4, "optim.lr": 1e-2, "data.epochs": 2, **files}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    """Six steps, each evaluated and saved."""
    return rltrain.train({**settings, "eval.every": 1, "run.save_every": 1, "run.dir": tmp_path_factory.mktemp("run")})


@pytest.mark.parametrize("layout", ["messages", "prompt and completion"])
def test_the_losses_and_the_gradients_are_those_of_trls_trainer(models, tmp_path, layout):
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    model, rows, gradients = models("qwen2"), ROWS[:8], []
    if layout != "messages":
        rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]

    class KeepGradients(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients.append({f"{name}/exp_avg": tensor.grad.clone() for name, tensor in model.named_parameters()})

    config = trl.SFTConfig(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        assistant_only_loss=layout == "messages",
        num_train_epochs=1,
        learning_rate=0.02,
        adam_beta1=0.0,
        adam_beta2=0.9,
        adam_epsilon=0.01,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data, tokenizer = Dataset.from_list(rows), tiny.make_tokenizer(MARKED)  # Our template needs no marks.
    peer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[KeepGradients()])
    peer.train()

    own = {"model.path": model, "data": {"train": data, "shuffle": False, "epochs": 1}, "optim": EXACT["optim"]}
    own |= {"trainer": {"batch_size": 4, "micro_batch_tokens": 30}, "run": {"dir": "run", "save_every": 1}}
    run = rltrain.train({"kind": "sft", **own})
    for row, theirs, expected in zip(tiny.read_metrics(run), peer.state.log_history[:2], gradients, strict=True):
        assert (row["loss/sft"], row["lr"]) == pytest.approx((theirs["loss"], theirs["learning_rate"]), rel=1e-5)
        found = stored(run / f"checkpoints/step_{row['step']}/policy", "optimizer")
        tiny.assert_same_tensors({name: found[name] for name in expected}, expected)
    weights = tiny.read_weights(run)
    tiny.assert_same_tensors(weights, {name: peer.model.state_dict()[name] for name in weights}, 1e-5)


def test_the_held_out_loss_is_the_mean_over_the_sets_trained_tokens_and_nothing_is_sampled(settings, whole):
    before, *steps = tiny.read_metrics(whole)
    assert before["eval/test/loss"] == pytest.approx(mean_loss(tiny.load_oracle(settings["model.path"]), HELD_OUT))
    assert steps[-1]["eval/test/loss"] == pytest.approx(
        mean_loss(tiny.load_oracle(whole / "model"), HELD_OUT), rel=1e-5
    )
    assert steps[-1]["eval/test/loss"] < 0.8 * before["eval/test/loss"]
    assert [(row["samples"], row["epoch"]) for row in steps[:4]] == [(4, 0.4), (4, 0.8), (2, 1), (4, 1.4)]
    assert sum(row["tokens/trained"] for row in steps[:3]) == summed_loss(tiny.load_oracle(whole / "model"), ROWS)[1]
    sizes = {"samples", "epoch", "tokens/trained", "tokens/total"}
    assert steps[0].keys() == {"step", "loss/sft", "grad_norm", "lr", "eval/test/loss", *sizes}
    assert not any((whole / name).exists() for name in ("samples", "answers", "rollouts"))
    assert json.loads((whole / "run.json").read_text())["memory_plan"]["cache_tokens"] is None


@pytest.mark.posix
def test_a_run_that_a_signal_stopped_goes_on_exactly_from_its_folder_alone(settings, whole):
    def stop(step):
        if step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(RunInterruptedError, match="step 4"):
        rltrain.train({**settings, "eval.every": 1}, callbacks=[stop])
    [run] = Path("runs").iterdir()
    with pytest.raises(InputError, match=r"holds another run: its trainer\.batch_size is 4, not 5"):
        rltrain.train({**settings, "trainer.batch_size": 5, "run.dir": run})
    assert main(["train", f"run.dir={run}"]) == 0
    tiny.assert_same_run(run, whole)


def test_a_gradient_that_is_not_finite_saves_the_step_before_and_changed_responses_are_refused(
    settings, whole, monkeypatch
):
    def spoil(step):
        if step == 2:
            patch.setattr(FsdpBackend, "optim_step", lambda self, lr, scale: update(self, lr, float("nan")))

    update, data = FsdpBackend.optim_step, Path(tiny.write_jsonl(Path("rows.jsonl"), ROWS))
    own = {**settings, "data.train": data, "run.dir": "run"}
    with monkeypatch.context() as patch, pytest.raises(RunStoppedError, match=r"not finite.*step_2"):
        rltrain.train(own, callbacks=[spoil])
    assert_saved_step_two(Path("run"), whole)
    data.write_text(data.read_text().replace("0", "7"))
    with pytest.raises(InputError, match="training rows or their prompts have changed"):
        rltrain.train(own)


def test_the_checkpoint_with_the_lowest_held_out_loss_is_kept_and_overfitting_is_named(settings, capsys):
    own = {"data.train": ROWS[:2], "data.epochs": 12, "optim.schedule": "constant", "optim.lr": 2e-2}
    run = rltrain.train({**settings, **own, "run": {"dir": "run", "keep": 1, "save_every": 1}})
    best = min(tiny.read_metrics(run), key=lambda row: row["eval/test/loss"])["step"]
    assert 0 < best < 12 and {path.name for path in (run / "checkpoints").iterdir()} == {f"step_{best}", "step_12"}
    assert f"after step {best}, so the later steps overfitted" in capsys.readouterr().out


def test_a_reward_scores_responses_to_the_held_out_prompts_and_changes_no_update(settings, whole):
    prompts = tiny.write_jsonl(Path("prompts.jsonl"), [{"prompt": "ab"}, {"prompt": "c"}])
    run = rltrain.train({**settings, **REWARD, "eval.datasets": [{"name": "bare", "path": prompts}], "run.dir": "run"})
    torch.testing.assert_close(tiny.read_weights(run), tiny.read_weights(whole), rtol=0, atol=0)
    last, oracle, tokenizer = tiny.read_metrics(run)[-1], tiny.load_oracle(run / "model"), tiny.make_tokenizer()
    assert last["eval/test/loss"] == tiny.read_metrics(whole)[-1]["eval/test/loss"] and "eval/bare/loss" not in last
    answers = [json.loads(line) for line in (run / "answers/step_6.jsonl").read_text().splitlines()]
    for answer, row in zip(answers[2:], HELD_OUT, strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        greedy = oracle.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert answer["response"] == tokenizer.decode(greedy).removesuffix("<end>")
    assert last["eval/test/reward"] > 0
    again = evaluate(run).metrics
    assert again == pytest.approx({key: value for key, value in last.items() if key.startswith("eval/")}, rel=1e-5)


def test_responses_are_trained_and_evaluated_with_their_images(tmp_path):
    model, images = tiny_vision.make_model(tmp_path / "model"), [tiny_vision.picture(look) for look in (1, 2)]
    for digit, image in enumerate(images):
        Path(f"{digit}.png").write_bytes(image)
    rows = [{"prompt": "<image>a?", "completion": str(digit), "image": f"{digit}.png"} for digit in range(2)]
    file = tiny.write_jsonl(Path("rows.jsonl"), rows)
    run = rltrain.train({"kind": "sft", "model.path": model, "data": {"train": file, "test": file}, **REWARD})

    def loss(path):
        oracle, segments = tiny_vision.Oracle(path), []
        for digit, image in enumerate(images):
            ids = [tiny.TOKENS.index(str(digit)), tiny.END]
            segments.append(Segment.from_turn(oracle.prompt("@a?", [image]), ids, [0, 0], [0, 0], images=(image,)))
        return -oracle.scores(Trajectory(segments, None, StopReason.STOP, 0, 0)).mean().item()

    before, first, *_, last = tiny.read_metrics(run)
    assert [before["eval/test/loss"], first["loss/sft"]] == pytest.approx([loss(model)] * 2, abs=1e-4)
    assert last["eval/test/loss"] == pytest.approx(loss(run / "model"), abs=1e-4)
    assert last["eval/test/loss"] < before["eval/test/loss"] - 1e-3 and "eval/test/reward" in last


def test_the_other_commands_read_the_run(settings, whole, capsys):
    losses = [row["eval/test/loss"] for row in tiny.read_metrics(whole)]
    assert main(["eval", str(whole / "checkpoints/step_2")]) == 0
    assert main(["eval", settings["model.path"], "kind=sft", f"data.test={settings['data.test']}"]) == 0
    tables = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("test ")]
    assert [float(value) for _, _, value in tables] == pytest.approx([losses[2], losses[0]], abs=1e-4)
    exported = tiny.load_oracle(export(whole / "checkpoints/step_3", "third").path)
    assert mean_loss(exported, HELD_OUT) == pytest.approx(losses[3], rel=1e-5)
    [shown] = report(whole)
    scores = {score["name"]: [one["value"] for one in score["values"]] for score in shown["scores"]}
    assert list(scores) == ["eval/test/loss", "loss/sft"] and scores["eval/test/loss"] == [losses[0], losses[-1]]
    assert shown["verdict"] == ""


def test_reference_answers_have_no_loss_unless_the_run_trains_on_that_column(settings):
    rows = [{"prompt": "ab", "answer": "1"}, {"prompt": "c", "answer": "2"}]
    own = {**settings, **REWARD, "data.test": tiny.write_jsonl(Path("answers.jsonl"), rows), "data.epochs": 1}
    for name, train in [("answers", rows), ("conversations", ROWS[:2])]:
        last = tiny.read_metrics(rltrain.train({**own, "data.train": train, "run.dir": name}))[-1]
        assert "eval/test/reward" in last and ("eval/test/loss" in last) == (name == "answers")


@pytest.mark.parametrize("with_reward", [False, True])
def test_a_rehearsal_plans_an_engine_only_for_a_reward(settings, capsys, with_reward):
    Path("exact.py").write_text("def score(response, answer):\n    return response == answer\n")
    own = {**REWARD, "reward.function": "exact.py:score", "rollout.engine": "torch"} if with_reward else {}
    Path("sft.yaml").write_text(yaml.safe_dump(settings | own))
    assert main(["rehearse", "sft.yaml"]) == 0
    output = capsys.readouterr().out
    assert "The rehearsal passed" in output and ("Engines main" in output) == with_reward


def test_a_stage_starts_from_the_adapter_that_the_last_one_left(settings, train):
    first = rltrain.train({**settings, "model.lora.rank": 4, "run.dir": "first"})
    second = rltrain.train({**settings, "model.path": first / "model", "run.dir": "second"})
    before, *_, left = (row["eval/test/loss"] for row in tiny.read_metrics(first) if "eval/test/loss" in row)
    assert tiny.read_metrics(second)[0]["eval/test/loss"] == pytest.approx(left) and left < before - 0.01
    adapted = AutoPeftModelForCausalLM.from_pretrained(second / "model").eval()
    assert tiny.read_metrics(second)[-1]["eval/test/loss"] == pytest.approx(mean_loss(adapted, HELD_OUT), rel=1e-5)
    third = train("third", **{"model.path": second / "model", "optim.lr": 0, "trainer.steps": 1})
    torch.testing.assert_close(tiny.read_weights(third), tiny.read_weights(second), rtol=0, atol=0)


@pytest.mark.parametrize(("rank", "rate"), [(0, 8e-5), (16, 8e-4)])
def test_by_default_small_data_is_read_three_times_at_a_rate_that_decays(models, rank, rate):
    run = rltrain.train(
        {"kind": "sft", "model": {"path": models(), "lora.rank": rank}, "data.train": conversations(17)}
    )
    rows = tiny.read_metrics(run)
    assert [row["samples"] for row in rows] == [16, 1] * 3
    assert [row["lr"] for row in rows] == pytest.approx([rate * left / 6 for left in range(6, 0, -1)])


UNLESS_SCORED = "has no effect with kind=sft, unless a reward or an environment scores"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((one, f"{one.partition('=')[0]} has no effect with kind=sft.") for one in (
            "algorithm.kl.coef=0.1", "algorithm.loss=gspo", "algorithm.tis_cap=null", "algorithm.update_epochs=2",
            "rollout.group_size=2", "rollout.filter=varied", "rollout.only=true", "rollout.save=true",
            "rollout.max_staleness=1", "rollout.on_policy=true", "critic.lr=1", "distill.teacher=other",
            "reward.noise=1", "reward.length_penalty.free_tokens=2",
        )),
        *((one, f"{one.partition('=')[0]} {UNLESS_SCORED}") for one in (
            "rollout.max_new_tokens=3", "rollout.engine=torch", "eval.temperature=1", "agent.max_turns=2",
            "check.patience=1", "reward.workers=1", "data.answer_key=a", "cluster.share_devices=false",
        )),
        ("eval.datasets=[{name: test, max_new_tokens: 3}]", f"test: max_new_tokens {UNLESS_SCORED}"),
        ("eval.datasets=[{name: other}]", "other has no path"),
        ("rollout.prompts_per_step=2", "Set trainer.batch_size"),
        ("rollout.temperature=0.5", "which trains at 1"),
        ("rollout.load=somewhere", "name them as data.train"),
        ("data.test=null env.id=gsm8k", f"env.id {UNLESS_SCORED}"),
        ("data.train=null env.id=gsm8k", "data.train is not set. Name a file of rows with responses"),
        ("kind=language", "trainer.batch_size has no effect in RL"),
        ("kind=language trainer.batch_size=null algorithm.loss=cross_entropy", "set kind=sft"),
        ("kind=stf", "Use one of language, sft"),
    ],
)  # fmt: skip
def test_a_setting_that_the_kind_would_not_read_is_refused(settings, given, message):
    with pytest.raises(InputError) as refusal:
        load_config(settings, [given] if "{" in given else given.split())
    assert message in str(refusal.value)


def test_what_cannot_fit_is_told_to_limit_its_rows(tmp_path):
    config = load_config(
        {"kind": "sft", "model.path": write_outline("Qwen/Qwen3-0.6B", tmp_path / "m"), "data.train": "x"}
    )
    planner = MemoryPlanner(config, Workload(2**16, 2**20), assumed_gpus(config, 24), RunModels.of(config))
    with pytest.raises(InputError, match=r"It would fit with data\.max_tokens=\d+"):
        refuse_what_cannot_fit(planner)


def test_cross_entropy_in_a_session_has_no_ratio_whatever_sampled_the_tokens(models):
    optim = {"betas": [0, 0.9], "max_grad_norm": None}
    with rltrain.Session({"kind": "sft", "model.path": models(), "optim": optim}) as session:
        [[greedy]], written = session.sample(["ab"], temperature=0, max_new_tokens=5), session.tokenize(ROWS[:3])
        greedy.segments[0].logprobs -= 3  # An importance weight or the sampler check would show this.
        session.forward_backward([greedy], [0.5])
        session.forward_backward(written, loss="cross_entropy")
        metrics = session.optim_step()
        found = stored(session.save("saved") / "policy", "optimizer")
    oracle = tiny.load_oracle(models())
    total, count = summed_loss(oracle, ROWS[:3])
    loss = (total - 0.5 * tiny.oracle_scores(oracle, greedy)[0].sum()) / (count + greedy.sampled_count)
    loss.backward()
    assert (metrics["loss/policy"], metrics["lr"], metrics["logprob_gap"]) == (pytest.approx(loss.item()), 8e-5, None)
    expected = {f"{name}/exp_avg": tensor.grad for name, tensor in oracle.named_parameters()}
    tiny.assert_same_tensors({name: found[name] for name in expected}, expected)
