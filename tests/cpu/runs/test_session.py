"""A loop of one's own on `rltrain.Session`, in one process."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from own_loop import ADVANTAGES, PROMPTS, flat, gradients, oracle_gradients
from safetensors.torch import load_file

import rltrain
from rltrain import InputError, RunStoppedError
from rltrain.cli import main
from rltrain.engines.torch import TorchEngine


@pytest.fixture
def open_session(models):
    opened = []

    def start(**changes):
        settings = {"model.path": models(), "optim.lr": 1e-2, "optim.max_grad_norm": None, "rollout.max_new_tokens": 6}
        opened.append(rltrain.Session(settings | changes))
        return opened[-1]

    yield start
    for session in opened:
        session.close()


def take_step(session):
    trajectories = flat(session.sample(PROMPTS, n=4))
    session.forward_backward(trajectories, ADVANTAGES)
    return trajectories, session.optim_step()


def test_samples_have_their_text_and_the_log_probs_of_transformers(open_session, models):
    session = open_session()
    groups = session.sample(["abc", [{"role": "system", "content": "a"}, {"role": "user", "content": "1"}]], n=3)
    assert [[(t.row, t.group) for t in group] for group in groups] == [[(0, 0)] * 3, [(1, 1)] * 3]
    trajectories, oracle = flat(groups), tiny.load_oracle(models())
    for trajectory, scored in zip(trajectories, session.logprobs(trajectories), strict=True):
        expected = tiny.oracle_scores(oracle, trajectory)[0].detach()
        np.testing.assert_allclose(scored, expected, atol=1e-5)
        np.testing.assert_allclose(trajectory.sampled_logprobs, expected, atol=1e-5)
        assert trajectory.response == session.tokenizer.decode(trajectory.sampled_ids).removesuffix("<end>")
    text = session.tokenizer.decode(groups[1][0].segments[0].token_ids)
    assert text.startswith("<s><system>a<end><user>1<end><assistant>")


def test_each_call_draws_anew_unless_it_has_a_seed(open_session):
    session = open_session()
    first, second, seeded, again = (session.sample(PROMPTS, n=4, seed=seed) for seed in (None, None, 5, np.int64(5)))
    assert first != second and seeded == again
    assert open_session().sample(PROMPTS, n=4) == first


def test_the_gradient_is_that_of_the_mean_over_sampled_tokens(open_session, models, tmp_path):
    session = open_session()
    trajectories = flat(session.sample(PROMPTS, n=4))
    advantages = [
        np.linspace(-1, a, t.sampled_count) if a > 0 else a for a, t in zip(ADVANTAGES, trajectories, strict=True)
    ]
    session.forward_backward(trajectories, advantages)
    metrics, expected = session.optim_step(), oracle_gradients(models(), trajectories, advantages)
    tiny.assert_same_tensors(gradients(session, tmp_path), expected)
    assert metrics["grad_norm"] == pytest.approx(
        float(torch.cat([g.flatten() for g in expected.values()]).norm()), 1e-4
    )
    assert metrics["logprob_gap"] < 1e-5 and metrics["lr"] == 1e-2


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "fixed_length"])
def test_splitting_a_minibatch_over_calls_changes_no_gradient_and_no_metric(open_session, tmp_path, aggregation):
    settings = {"algorithm": {"aggregation": aggregation, "entropy_coef": 0.1 * (aggregation == "sequence_mean")}}
    whole, split = open_session(**settings), open_session(**settings)
    (_, expected), trajectories = take_step(whole), flat(split.sample(PROMPTS, n=4))
    for part in (slice(0, 1), slice(1, 1), slice(1, 9), slice(9, None)):
        split.forward_backward(trajectories[part], ADVANTAGES[part])
        split.sample(PROMPTS), split.logprobs(trajectories)
    assert split.optim_step() == pytest.approx(expected, rel=1e-4, abs=1e-6)
    tiny.assert_same_tensors(gradients(split, tmp_path / "split"), gradients(whole, tmp_path / "whole"))


def test_a_second_epoch_is_clipped_against_the_weights_that_sampled(open_session):
    session = open_session()
    trajectories, first = take_step(session)
    ratios = [
        np.exp(now - t.sampled_logprobs) for now, t in zip(session.logprobs(trajectories), trajectories, strict=True)
    ]
    losses = [-np.minimum(r * a, r.clip(0.8, 1.2) * a) for r, a in zip(ratios, ADVANTAGES, strict=True)]
    session.forward_backward(trajectories, ADVANTAGES)
    second = session.optim_step()
    assert second["loss/policy"] == pytest.approx(np.concatenate(losses).mean(), rel=1e-4)
    assert first["clip_fraction"] == 0 < second["clip_fraction"] and second["logprob_gap"] is None


def test_a_loss_of_ones_own_gets_its_arguments_by_name_and_needs_no_advantages(open_session):
    session = open_session()
    written = rltrain.Trajectory([rltrain.Segment.from_turn([0, 7], [8, 9], [0, 0], [-1, -1])], None, "stop", 0, 0)
    [before] = session.logprobs([written])
    session.forward_backward(
        [written], loss=lambda scale, logprobs: (-scale * logprobs, {"p": logprobs}), loss_args={"scale": 2}
    )
    metrics = session.optim_step()
    assert (metrics["loss/policy"], metrics["policy/p"]) == pytest.approx((-2 * before.mean(), before.mean()))
    assert session.logprobs([written])[0].mean() > before.mean()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_loaded_session_goes_on_as_the_saved_one_and_its_export_is_the_model(open_session, tmp_path, rank):
    settings = {"model.lora.rank": rank, "optim.schedule": "linear", "trainer.steps": 4, "algorithm.kl.coef": 0.1}
    first, second, folder = open_session(**settings), open_session(**settings), tmp_path / "both"
    folder.mkdir(), (folder / "notes.txt").write_text("mine")
    for _ in range(2):
        take_step(first)
        first.save(folder), first.export(folder)
    second.load(folder)
    assert second.step == 2 and (folder / "notes.txt").read_text() == "mine"
    (trajectories, metrics), resumed = take_step(first), take_step(second)
    assert (trajectories, metrics) == resumed and metrics["lr"] == 5e-3
    expected = tiny.oracle_scores(tiny.load_oracle(first.export(tmp_path / "model")), trajectories[0])[0].detach()
    np.testing.assert_allclose(second.logprobs(trajectories)[0], expected, atol=1e-4)

    first.load(folder)
    assert take_step(first)[1] == pytest.approx(metrics)
    assert main(["export", str(folder), "--to", "again"]) == 0
    [name] = [path.name for path in folder.glob("*model.safetensors")]
    torch.testing.assert_close(load_file(tmp_path / "again" / name), load_file(folder / name))


def test_loading_the_start_forgets_the_moments_and_a_refused_load_leaves_no_gradient(open_session, tmp_path):
    session = open_session()
    session.save("start")
    trajectories, expected = take_step(session)[0], gradients(session, tmp_path / "first")
    session.load("start")
    session.forward_backward(trajectories, [5.0] * len(trajectories))
    with pytest.raises(InputError, match="another model"):
        session.load(open_session(**{"model.lora.rank": 2}).save("other"))
    take_step(session)
    tiny.assert_same_tensors(gradients(session, tmp_path / "second"), expected)


def test_an_export_spares_the_users_files(open_session, tmp_path):
    session = open_session(**{"model.lora.rank": 2})
    for name in ("README.md", "config.json"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=r"config\.json that is no export's"):
        session.export(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "config.json"]
    (tmp_path / "config.json").unlink()
    assert (session.export(tmp_path) / "README.md").read_text() == "mine"


def test_a_mask_edited_by_hand_trains_given_tokens_on_policy(open_session, models, tmp_path):
    session = open_session()
    trajectories = flat(session.sample(PROMPTS, n=4))
    segments = [trajectory.segments[0] for trajectory in trajectories]
    for segment in segments:
        segment.loss_mask = [0, 0, 1, 1, *map(int, segment.loss_mask[4:])]
    with pytest.raises(ValueError, match="only 0 and 1"):
        segments[0].loss_mask = segments[0].loss_mask / 2
    whole = [np.linspace(-1, 2, len(segment.token_ids)) for segment in segments]
    with torch.no_grad():
        session.forward_backward(trajectories, whole)
    assert session.optim_step()["logprob_gap"] < 1e-5
    expected = oracle_gradients(models(), trajectories, [a[s.loss_mask] for a, s in zip(whole, segments, strict=True)])
    tiny.assert_same_tensors(gradients(session, tmp_path), expected)


def test_another_sessions_trajectories_are_off_policy_and_sessions_close_in_any_order(open_session, models):
    session, other = (open_session(**{"model.path": models(f), "rollout.on_policy": True}) for f in ("llama", "qwen2"))
    trajectories = flat(other.sample(PROMPTS, n=4))
    drift = np.concatenate(session.logprobs(trajectories)) - np.concatenate([t.sampled_logprobs for t in trajectories])
    session.forward_backward(trajectories, loss=lambda logprobs, old_logprobs: logprobs - old_logprobs)
    metrics = session.optim_step()
    assert metrics["loss/policy"] == pytest.approx(drift.mean(), rel=1e-4) and metrics["logprob_gap"] is None
    session.close()
    assert torch.are_deterministic_algorithms_enabled()
    other.close()
    assert not torch.are_deterministic_algorithms_enabled()


def test_threads_may_sample_at_once(open_session):
    session = open_session()
    with ThreadPoolExecutor(3) as threads:
        sampled = list(threads.map(lambda seed: session.sample(PROMPTS, n=4, seed=seed), range(3)))
    assert sampled == [session.sample(PROMPTS, n=4, seed=seed) for seed in range(3)]


def test_a_session_opens_a_runs_settings_and_its_checkpoint(train, caplog):
    folder = train()
    with rltrain.Session(folder / "config.yaml") as session:
        session.load(folder / "checkpoints/step_3")
        torch.testing.assert_close(load_file(session.export("model") / "model.safetensors"), tiny.read_weights(folder))
        with pytest.raises(InputError, match="checkpoints/step_N"):
            session.load(folder)
        with pytest.raises(InputError, match=r"config\.yaml that is no checkpoint's"):
            session.save(folder)
        with pytest.raises(InputError, match="the model that this session started from"):
            session.export(session.config.model.path)
    with pytest.raises(InputError, match="closed"):
        session.sample(PROMPTS)


def test_the_sampler_check_stops_a_loop_before_its_update(open_session, monkeypatch):
    generate = TorchEngine.generate

    async def skewed(self, request):
        done = await generate(self, request)
        return replace(done, logprobs=[value - 0.1 for value in done.logprobs])

    monkeypatch.setattr(TorchEngine, "generate", skewed)
    session = open_session(**{"check.patience": 2})
    take_step(session)
    with pytest.raises(RunStoppedError, match=r"sampler check failed at step 2: logprob_gap is 0\.1,"):
        take_step(session)
    assert session.step == 1


def test_a_loss_that_fails_or_hangs_is_named_and_leaves_no_gradient_behind(open_session, models, tmp_path):
    session = open_session(**{"algorithm.timeout_s": 0.3})
    trajectories = flat(session.sample(PROMPTS, n=4))
    for loss, kind, message in [
        (lambda logprobs: logprobs * {}["scale"], InputError, r'(?s)KeyError.*test_session\.py.*\["scale"\]'),
        (lambda logprobs: time.sleep(30), RunStoppedError, "algorithm.timeout_s"),
        (lambda logprobs: logprobs / 0, RunStoppedError, "not finite"),
    ]:
        session.forward_backward(trajectories, [5.0] * len(trajectories))
        with pytest.raises(kind, match=message):
            session.forward_backward(trajectories, loss=loss), session.optim_step()
    session.forward_backward(trajectories, ADVANTAGES)
    session.optim_step()
    tiny.assert_same_tensors(gradients(session, tmp_path), oracle_gradients(models(), trajectories, ADVANTAGES))


def test_ctrl_c_lets_a_call_finish_unless_it_comes_twice_and_drops_the_gradient(open_session, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    session, finished = open_session(), []
    trajectories = flat(session.sample(PROMPTS))

    def loss(logprobs, presses):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT), time.sleep(0.15)
        finished.append(presses)
        return logprobs

    for presses in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            session.forward_backward(trajectories, loss=loss, loss_args={"presses": presses})
        with pytest.raises(InputError, match="no gradient to apply"):
            session.optim_step()
    assert finished == [1]


def test_bad_input_is_named_and_changes_nothing(open_session):
    session = open_session()
    groups = session.sample(PROMPTS, n=4)
    some, cold = groups[0], flat(session.sample(["a"], temperature=0))
    for call, message in [
        (lambda: session.sample("abc"), r"write \[prompt\]"),
        (lambda: session.sample([{"role": "user", "content": "a"}]), r"prompts\[0\].*write \[messages\]"),
        (lambda: session.sample(pd.DataFrame({"prompt": ["a"]})), "one column of a table"),
        (lambda: session.forward_backward(some, dict(enumerate([1, 2, 3, 4]))), "should be a list"),
        (lambda: session.sample(["a", 3]), r"prompts\[1\]"),
        (lambda: session.sample(["a"], n=0), "n should be"),
        (lambda: session.sample(["a"], temperature=-1), "temperature should be"),
        (lambda: session.sample(["a"], max_new_tokens=5000), "room for 4096"),
        (lambda: session.forward_backward(groups, [1, 2, 3]), "Flatten the groups"),
        (lambda: session.forward_backward(some), "needs advantages"),
        (lambda: session.forward_backward(some, [1]), "1 entries for 4"),
        (lambda: session.forward_backward(some, [1, 2, 3, [1] * 9]), r"advantages\[3\].*9 numbers"),
        (lambda: session.forward_backward(some, [1, None, 3, 4]), r"advantages\[1\].*None"),
        (lambda: session.forward_backward(some, torch.zeros(4) / 0), r"advantages\[0\] is not finite"),
        (lambda: session.forward_backward(some, [1] * 4, loss="ppoo"), "Did you mean ppo"),
        (lambda: session.forward_backward(cold, [1]), "sampled at temperature 0,"),
        (lambda: session.logprobs(some, "reference"), "no reference"),
        (lambda: session.optim_step(), "Call forward_backward first"),
        (lambda: open_session(**{"optim.schedule": "cosine"}), "need trainer.steps"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    session.forward_backward([], [])
    assert session.optim_step()["grad_norm"] == 0
    np.testing.assert_allclose(session.logprobs(some)[0], some[0].sampled_logprobs, atol=1e-5)


def test_settings_that_only_a_run_acts_on_are_named(open_session, base, capsys):
    open_session(**base, **{"algorithm.advantage": "gae"})
    assert "no effect: algorithm.advantage, data.train, reward, rollout.group_size," in capsys.readouterr().err


def test_conversations_become_trajectories_whose_cross_entropy_is_that_of_transformers(open_session, models):
    session, model = open_session(), tiny.load_oracle(models())
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "a1b2", strict=True)]
    whole, last = session.tokenize([turns, {"prompt": turns[:3], "completion": "2"}])
    [(chosen, rejected)] = session.tokenize_pairs([{"prompt": turns[:3], "chosen": "2", "rejected": "3"}])
    assert last.segments == chosen.segments and (last.row, rejected.response) == (1, "3")

    ids = torch.tensor([session.tokenizer.apply_chat_template(turns)["input_ids"]])
    labels = torch.full_like(ids, -100)
    labels[0, [5, 6, 11, 12]] = ids[0, [5, 6, 11, 12]]
    expected = model(ids, labels=labels).loss
    expected.backward()
    assert -session.logprobs([whole])[0].mean() == pytest.approx(expected.item(), rel=1e-5)
    session.forward_backward([whole], loss=lambda logprobs: -logprobs)
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert session.optim_step()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)

    with pytest.raises(InputError, match=r"rows\[1\]: it has no assistant turn"):
        session.tokenize([turns, turns[:1]])
    with pytest.raises(InputError, match=r"write \[messages\]"):
        session.tokenize(turns)
