"""Top-k, top-p and min-p in runs, evaluations and sessions."""

import numpy as np
import pytest
import tiny
import torch
from own_loop import ADVANTAGES, PROMPTS, flat, gradients
from truncation_oracle import assert_drawn_as_by_transformers, masked_scores

import rltrain
from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.engines.torch import TorchEngine
from rltrain.runs import answers, rollout_files
from rltrain.tools.eval import evaluate
from rltrain.truncation import Truncation

AGENT = """
from openai import OpenAI

def converse(base_url, messages):
    client, messages = OpenAI(base_url=base_url, api_key="none"), list(messages)
    for _ in range(3):
        reply = client.chat.completions.create(model="policy", messages=messages, top_p=0.1).choices[0].message
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "a?"}]
"""


def saved_segments(run, step):
    return [s for t in rollout_files.read(run / f"rollouts/step_{step}.parquet") for s in t.segments]


@pytest.mark.parametrize("filters", [{"top_p": 0.8}, {"top_k": 4}], ids=str)
def test_a_run_starts_at_ratio_one_resumes_exactly_and_is_reproduced_from_its_rollouts(train, models, filters):
    settings = {"algorithm": {"kl.coef": 0.1, "minibatch_size": 1}, "rollout.temperature": 0.7, "optim.lr": 0.01}
    sampled = {**settings, "rollout.save": True, "rollout.on_policy": True}
    sampled |= {f"rollout.{name}": value for name, value in filters.items()}
    run = train(**sampled)
    rows, segments = tiny.read_metrics(run), saved_segments(run, 1)
    assert all(row["logprob_gap"] < 1e-5 and row["grad_norm"] > 0 for row in rows)
    assert rows[0]["kl"] < 1e-9 and rows[2]["kl"] > 1e-4
    oracle = tiny.load_oracle(models())
    for segment in segments:
        assert_drawn_as_by_transformers(oracle, segment, 0.7, Truncation(**filters))
    sizes = [len(segment.allowed_ids(at)) for segment in segments for at in segment.sampled_positions]
    assert rows[0]["sampling_mask/size"] == pytest.approx(np.mean(sizes))

    train("resumed", [lambda step: step == 1], **sampled)
    tiny.assert_same_run(train("resumed", **sampled), run)
    tiny.assert_same_run(train("replayed", **settings, **{"rollout.load": run / "rollouts"}), run)


def test_each_turn_keeps_its_masks_and_a_clients_top_p_changes_nothing(train, models, tmp_path, capsys):
    (tmp_path / "agent.py").write_text(AGENT)
    rollout = {"function": "agent.py:converse", "top_p": 0.8, "save": True}
    run = train(**{f"rollout.{k}": v for k, v in rollout.items()}, **{"agent.max_turns": 3, "trainer.steps": 1})
    [row], oracle = tiny.read_metrics(run), tiny.load_oracle(models())
    assert row["logprob_gap"] < 1e-5 and row["episode/turns"] > row["episode/segments"]
    for segment in saved_segments(run, 1):
        assert_drawn_as_by_transformers(oracle, segment, 1, Truncation(top_p=0.8))
    assert "set top_p, to no effect" in capsys.readouterr().err


def test_an_evaluation_set_takes_its_own_filters_then_evals_and_never_the_rollouts(train, base, monkeypatch):
    seen, generate = set(), TorchEngine.generate
    monkeypatch.setattr(TorchEngine, "generate", lambda self, r: seen.add(r.sampling) or generate(self, r))
    own = {"shared": {}, "own": {"top_k": -1, "top_p": 0.5}, "one": {"min_p": 1}, "greedy": {"temperature": 0}}
    sets = [{"name": name, "path": base["data.train"], "limit": 3, **changes} for name, changes in own.items()]
    evaluation = {"temperature": 0.9, "top_k": 20, "min_p": 0.05, "datasets": sets}
    run = train(eval=evaluation, **{"rollout.top_p": 0.7, "trainer.steps": 1})
    assert {(s.truncation, s.record_masks) for s in seen if s.truncates} == {
        (Truncation(top_p=0.7), True),
        (Truncation(20, 1.0, 0.05), False),
        (Truncation(0, 0.5, 0.05), False),
        (Truncation(20, 1.0, 1.0), False),
    }
    said = {name: [a.response for a in answers.read(run / "answers", 1) if a.dataset == name] for name in own}
    assert said["one"] == said["greedy"] != said["shared"]
    again = evaluate(run, overrides=["eval.top_k=1"]).rows
    assert [row["response"] for row in again if row["dataset"] == "shared"] == said["greedy"]
    with pytest.raises(InputError, match=r"Use eval\.top_p"):
        evaluate(run, overrides=["rollout.top_p=0.5"])


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"top_p": 0.9}, "eval.top_p has no effect without eval.datasets"),
        ({"min_p": 0.1, "datasets": [{"name": "a"}]}, "eval.min_p has no effect at eval.temperature=0"),
        ({"datasets": [{"name": "a", "top_k": 5}]}, "a: top_k has no effect at temperature 0"),
        ({"top_k": 9, "datasets": [{"name": "a", "top_k": 5, "temperature": 1}]}, "every set that samples has its own"),
        ({"top_p": 0}, "eval.top_p: should be greater than 0"),
        ({"top_k": 0.5}, "eval.top_k: should be a valid integer"),
    ],
)
def test_a_filter_that_would_have_no_effect_is_refused(base, evaluation, message):
    with pytest.raises(InputError, match=message):
        load_config({**base, "eval": evaluation})


def test_a_session_keeps_the_sampled_sets_when_the_weights_move_and_a_teacher_scores_all_tokens(models, tmp_path):
    settings = {"model.path": models(), "rollout": {"max_new_tokens": 6, "top_p": 0.8}, "optim.max_grad_norm": None}
    others = {"distill.teacher": models("qwen3"), "algorithm.kl.coef": 0.1}
    oracle, teacher = tiny.load_oracle(models()), tiny.load_oracle(models("qwen3"))
    with rltrain.Session(settings | others) as session:
        calls = [({}, Truncation(top_p=0.8)), ({"top_k": 9, "min_p": 0.3}, Truncation(9, 0.8, 0.3))]
        calls += [({"top_p": 1}, Truncation()), ({"top_k": 3, "top_p": 1}, Truncation(3))]
        trajectories = []
        for given, truncation in calls:
            for trajectory in flat(session.sample(PROMPTS, **given)):
                assert_drawn_as_by_transformers(oracle, trajectory.segments[0], 1, truncation, bool(truncation))
                trajectories.append(trajectory)
        session.forward_backward(trajectories, ADVANTAGES)
        metrics = session.optim_step(0.05)
        assert metrics["logprob_gap"] < 1e-5 and metrics["clip_fraction"] == 0
        pairs = zip(trajectories, ADVANTAGES, strict=True)
        torch.cat([-advantage * masked_scores(oracle, t)[0] for t, advantage in pairs]).mean().backward()
        tiny.assert_same_tensors(
            gradients(session, tmp_path / "saved"), {n: p.grad for n, p in oracle.named_parameters()}
        )

        moved = tiny.load_oracle(session.export(tmp_path / "model"))
        for role, model, scores in [
            ("policy", moved, masked_scores),
            ("reference", oracle, masked_scores),
            ("teacher", teacher, tiny.oracle_scores),
        ]:
            expected = torch.cat([scores(model, trajectory)[0] for trajectory in trajectories]).detach()
            np.testing.assert_allclose(np.concatenate(session.logprobs(trajectories, role)), expected, atol=1e-4)
        with pytest.raises(AssertionError):  # These weights would keep other tokens.
            assert_drawn_as_by_transformers(moved, trajectories[0].segments[0], 1, calls[0][1])


def test_a_session_names_a_bad_filter_and_a_token_that_was_written_over(models):
    with rltrain.Session({"model.path": models(), "rollout": {"max_new_tokens": 3, "top_k": 2}}) as session:
        for given in [{"top_p": 0}, {"top_p": 95}, {"top_k": 2.5}, {"top_k": True}, {"min_p": "0.1"}]:
            with pytest.raises(InputError, match=f"sample: {min(given)} should be"):
                session.sample(PROMPTS, **given)
        with pytest.raises(InputError, match="top_p would have no effect at temperature 0"):
            session.sample(PROMPTS, temperature=0, top_p=0.5)
        assert session.sample(PROMPTS, temperature=0)[0][0].segments[0].sampling_masks is None

        [[trajectory]] = session.sample(PROMPTS[:1])
        [segment] = trajectory.segments
        last = len(segment.token_ids) - 1
        segment.token_ids[last] = min({7, 8, 9} - set(segment.allowed_ids(last)))
        with pytest.raises(InputError, match=rf"set sampling_masks\[{last}\] to None"):
            session.forward_backward([trajectory], [1.0])
        segment.sampling_masks[last] = None
        expected = masked_scores(tiny.load_oracle(models()), trajectory)[0].detach()
        np.testing.assert_allclose(session.logprobs([trajectory])[0], expected, atol=1e-5)
