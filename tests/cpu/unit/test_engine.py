"""The Engine contract."""

import asyncio

import pytest
import tiny
import torch
from torch_engine import PROMPTS, as_trajectory, count_tokens, generate, make_engine, requests

from rltrain import RunStoppedError
from rltrain.models.capabilities import watch_routers
from rltrain.models.loading import inspect_model
from rltrain.types import Request, Sampling, StopReason
from rltrain.weight_sync.transfer import SharedTensors


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize(("family", "forward"), [*((family, "auto") for family in tiny.FAMILIES), ("gpt2", "plain")])
def test_sampler_trainer_and_transformers_score_one_distribution(models, family, forward, temperature):
    engine, backend = make_engine(models(family), forward=forward, temperature=temperature)
    batch = requests(Sampling(12, temperature, frozenset({1, 6, 7})))
    trajectories = list(map(as_trajectory, batch, generate(engine, batch)))
    oracle = tiny.load_oracle(models(family))
    for trajectory, trained in zip(trajectories, backend.score(trajectories), strict=True):
        sampled = torch.tensor(trajectory.sampled_logprobs)
        torch.testing.assert_close(sampled, tiny.oracle_scores(oracle, trajectory, temperature)[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(sampled, trained[: len(sampled)], atol=1e-4, rtol=0)
    assert len({trajectory.sampled_count for trajectory in trajectories}) > 1


def test_a_cache_that_cannot_be_reordered_is_done_without(models, monkeypatch, caplog):
    monkeypatch.setattr("transformers.DynamicCache.reorder_cache", None)
    batch = requests(Sampling(5, 1.0, frozenset({1})))
    uncached = generate(make_engine(models(), forward="plain")[0], batch)
    assert "without the model's cache" in caplog.text
    assert [c.token_ids for c in uncached] == [c.token_ids for c in generate(make_engine(models())[0], batch)]


def test_llama_4_counts_no_padding_towards_its_attention_temperature(tmp_path, caplog):
    path = tiny.make_model(tmp_path, "llama4_text", no_rope_layers=[1, 0], floor_scale=14)
    batch, oracle = requests(Sampling(20), samples=2), tiny.load_oracle(path)
    for trajectory in map(as_trajectory, batch, generate(make_engine(path)[0], batch)):
        expected = tiny.oracle_scores(oracle, trajectory)[0].tolist()
        assert trajectory.sampled_logprobs == pytest.approx(expected, abs=1e-5)
    assert "without the model's cache" not in caplog.text


def test_tokens_are_drawn_with_the_probabilities_that_are_reported(models):
    engine, _ = make_engine(models())
    completions = generate(engine, requests(Sampling(1, 0.6), samples=8000, prompts=PROMPTS[:1]))
    counts = torch.bincount(torch.tensor([c.token_ids[0] for c in completions]), minlength=len(tiny.TOKENS))
    expected = 8000 * (tiny.load_oracle(models())(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.6).softmax(-1)
    assert ((counts - expected) ** 2 / expected).sum() < 57  # Chi-squared with 28 degrees of freedom, at p = 0.001.


def test_temperature_zero_is_transformers_greedy_search(models):
    batch, oracle = requests(Sampling(10, 0.0, frozenset({tiny.END})), samples=2), tiny.load_oracle(models())
    for request, completion in zip(batch, generate(make_engine(models())[0], batch), strict=True):
        expected = oracle.generate(torch.tensor([request.token_ids]), max_new_tokens=10, do_sample=False)
        assert request.token_ids + completion.token_ids == expected[0].tolist()


def test_a_completion_depends_on_its_seed_and_not_on_its_company(models):
    batch = [*requests(Sampling(8, 1.0, frozenset({1}))), Request(PROMPTS[0], Sampling(3, 0.5), 3, seed=99)]
    together = generate(make_engine(models())[0], batch)
    assert generate(make_engine(models())[0], batch[::-1]) == together[::-1]
    for cache_tokens in (1, 70):
        apart = generate(make_engine(models(), cache_tokens)[0], batch)
        assert [c.token_ids for c in apart] == [c.token_ids for c in together]
    assert len({tuple(c.token_ids) for c in together[:6]}) == 6


@pytest.mark.parametrize("stop_ids", [{1, 16}, {7, 8, 9, 10, 11}])
def test_any_stop_id_finishes_an_answer_even_at_the_limit_and_is_kept(models, stop_ids):
    completions = generate(make_engine(models())[0], requests(Sampling(2, 1.0, frozenset(stop_ids)), samples=200))
    for completion in completions:
        *body, last = completion.token_ids
        assert not stop_ids & set(body)
        assert completion.stop_reason == (StopReason.STOP if last in stop_ids else StopReason.LENGTH)
        assert last in stop_ids or len(body) == 1
    assert {c.token_ids[1] for c in completions if c.token_ids[1:] and c.stop_reason == "stop"} == stop_ids


def test_stop_ids_are_gathered_from_the_tokenizer_and_both_configs(tmp_path):
    tiny.make_model(tmp_path, eos_token_id=[16, 17])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 18}')
    assert inspect_model(str(tmp_path), False).stop_ids == {tiny.END, 16, 17, 18}


def test_a_rare_end_token_has_ratio_one_and_a_cut_answer_gains_none(models):
    engine, backend = make_engine(models(), temperature=0.5)
    batch = requests(Sampling(3, 0.5, frozenset({tiny.END})), samples=300)
    trajectories = list(map(as_trajectory, batch, generate(engine, batch)))
    ends = []
    for trajectory, scores in zip(trajectories, backend.score(trajectories), strict=True):
        assert (tiny.END in trajectory.sampled_ids) == (trajectory.stop_reason == "stop")
        if trajectory.stop_reason == "stop":
            ends.append((trajectory.sampled_logprobs[-1], float(scores[trajectory.sampled_count - 1])))
    sampler, trainer = torch.tensor(ends).T
    assert sampler.exp().min() < 0.02
    torch.testing.assert_close((trainer - sampler).exp(), torch.ones(len(ends)), atol=1e-5, rtol=0)


def test_a_stop_string_ends_an_answer_at_its_first_appearance_across_tokens(models):
    engine, decode = make_engine(models())[0], tiny.make_tokenizer().decode
    free = generate(engine, requests(Sampling(20)))
    stop = decode(free[0].token_ids[4:6])
    for whole, stopped in zip(free, generate(engine, requests(Sampling(20, stop_strings=(stop,)))), strict=True):
        before, found, _ = decode(whole.token_ids).partition(stop)
        assert (decode(stopped.token_ids), stopped.stop_reason) == (before + found, "stop" if found else "length")


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_prompt_is_scored_at_temperature_one_and_answered_as_usual(models, family, tokens):
    (engine, backend), oracle, prompts = make_engine(models(family)), tiny.load_oracle(models(family)), [*PROMPTS, [0]]
    unscored = generate(engine, requests(Sampling(tokens, 0.5), 2, prompts))
    seen, batch = count_tokens(backend), requests(Sampling(tokens, 0.5, score_prompt=True), 2, prompts)
    for request, completion, plain in zip(batch, generate(engine, batch), unscored, strict=True):
        ids = torch.tensor(request.token_ids)
        expected = oracle(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert completion.prompt_logprobs == pytest.approx([0.0, *expected.tolist()], abs=1e-4)
        assert (completion.token_ids, plain.prompt_logprobs) == (plain.token_ids, None)
        assert completion.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert (len(seen) == 1) == (tokens == 1)


def test_each_distinct_prefix_is_computed_once_and_finished_rows_leave(models):
    engine, backend = make_engine(models())
    seen, batch = count_tokens(backend), requests(Sampling(10, 0.7, frozenset({1, 6, 7, 8})), samples=16)
    texts = [r.token_ids + c.token_ids[:-1] for r, c in zip(batch, generate(engine, batch), strict=True)]
    assert sum(seen) == len({tuple(text[:n]) for text in texts for n in range(1, len(text) + 1)})
    assert len(seen) <= 10


def test_cancelling_a_request_stops_its_work_and_spares_the_others(models):
    engine, backend = make_engine(models())
    kept, dropped = Request(PROMPTS[0], Sampling(30), 0, 0), Request(PROMPTS[1], Sampling(30), 1, 1)
    seen = count_tokens(backend)

    async def cancel_one():
        tasks = [asyncio.create_task(engine.generate(request)) for request in (kept, dropped)]
        while len(seen) < 3:
            await asyncio.sleep(0)
        tasks[1].cancel()
        return await tasks[0]

    completion = asyncio.run(cancel_one())
    assert seen[1] == 2 and seen[10:] == [1] * 20
    assert completion.token_ids == generate(engine, [kept])[0].token_ids


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_late_requests_join_a_long_answer_and_change_no_token(models, family):
    engine, backend = make_engine(models(family))
    seen, long = count_tokens(backend), Request(PROMPTS[0], Sampling(60), 0, 0)
    late = [Request(prompt, Sampling(3 + i), 1, i) for i, prompt in enumerate(PROMPTS)]

    async def staggered():
        running = asyncio.create_task(engine.generate(long))
        while len(seen) < 10:
            await asyncio.sleep(0)
        answers = await asyncio.gather(*map(engine.generate, late))
        assert len(seen) < 25
        return [await running, *answers]

    completions = asyncio.run(staggered())
    assert len(seen) <= 61  # Reading the late prompts may be a pass of its own.
    for request, completion in zip([long, *late], completions, strict=True):
        [alone] = generate(engine, [request])
        assert completion.token_ids == alone.token_ids
        assert completion.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_experts_stay_with_their_tokens_when_a_response_moves_to_another_batch(models):
    engine, backend = make_engine(models("qwen3_moe"))
    watch_routers(backend.network)
    seen, batch = count_tokens(backend), requests(Sampling(20, record_experts=True), samples=1)

    async def after(steps, request):
        while len(seen) < steps:
            await asyncio.sleep(0)
        return await engine.generate(request)

    async def staggered():
        return await asyncio.gather(*map(after, [0, 4, 10], batch))

    completions = asyncio.run(staggered())
    assert len(seen) < 40
    for completion, together in zip(completions, generate(engine, batch), strict=True):
        assert completion.experts.tolist() == together.experts.tolist()


def test_tokens_carry_the_synced_version_and_foreign_weights_are_refused(models):
    engine, backend = make_engine(models())
    SharedTensors(backend.send_weights, engine)(7, None)
    assert generate(engine, requests(Sampling(2), samples=1))[0].versions == [7, 7]
    with pytest.raises(RunStoppedError, match="sampler check failed"):
        SharedTensors(tiny.make_backend(models()).send_weights, engine)(8, None)


def test_broken_weights_fail_every_request_and_hang_none(models):
    engine, backend = make_engine(models())
    backend.network.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunStoppedError, match="not finite"):
        generate(engine, requests(Sampling(2)))
