"""The torch engine's KV cache and scheduler: what is read, what is held, and that no result depends on either."""

import asyncio
import gc
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import tiny
import tiny_hybrids
import tiny_vision
import torch
from routing_oracle import own_experts
from torch_engine import PROMPTS, as_trajectory, count_tokens, generate, make_engine, requests

from rltrain import InputError
from rltrain.engines.capacity import Capacity
from rltrain.models.capabilities import watch_routers
from rltrain.models.decoding.cache_size import token_bytes
from rltrain.models.decoding.kv_cache import KVCache
from rltrain.models.decoding.paged_decoder import PREFILL_TOKENS
from rltrain.models.decoding.prefix_cache import PrefixCache
from rltrain.types import Request, Sampling

ENDS = frozenset({1, 6})


@pytest.fixture(scope="module")
def paths(models, tmp_path_factory):
    hybrid = tiny_hybrids.save_weights(tmp_path_factory.mktemp("hybrid"), "qwen3_next", vocab_size=len(tiny.TOKENS))
    tiny.make_tokenizer().save_pretrained(hybrid)
    return lambda family: hybrid if family == "qwen3_next" else models(family)


@pytest.fixture
def caches(monkeypatch):
    """Every `KVCache` that is made from now on."""
    made, init = [], KVCache.__init__
    monkeypatch.setattr(KVCache, "__init__", lambda self, *args: made.append(self) or init(self, *args))
    return made


def text(seed, length):
    return random.Random(seed).choices(range(6, len(tiny.TOKENS)), k=length)


def play(engine, episodes, turns, sampling, observation=5, dropped=0):
    """Each turn's request and completion. A turn drops the last `dropped` tokens, and adds an observation."""
    played = []

    async def episode(number):
        context = PROMPTS[number % len(PROMPTS)]
        for turn in range(turns):
            request = Request(context, sampling, number, seed=1000 * number + turn)
            completion = await engine.generate(request)
            played.append((request, completion))
            context = (context + completion.token_ids)[: -dropped or None] + text(request.seed, observation)

    async def together():
        await asyncio.gather(*map(episode, range(episodes)))

    asyncio.run(together())
    return sorted(played, key=lambda pair: pair[0].seed)


@torch.no_grad()
def assert_as_transformers(path, played):
    oracle = tiny.load_oracle(path)
    for request, completion in played:
        expected, _ = tiny.oracle_scores(oracle, as_trajectory(request, completion), request.sampling.temperature or 1)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_ten_times_the_turns_read_ten_times_the_tokens(paths, family):
    (engine, backend), counts = make_engine(paths(family)), []
    seen = count_tokens(backend)
    for turns in (3, 30):
        seen.clear()
        played = play(engine, 3, turns, Sampling(3))
        counts.append(sum(seen))
        last = [request.token_ids + completion.token_ids for request, completion in played[turns - 1 :: turns]]
        assert counts[-1] <= sum(len(tokens) - 1 for tokens in last)
    assert counts[1] < 11 * counts[0]
    assert [completion.cached for _, completion in played[1:3]] == [7 + 2, 7 + 3 + 5 + 2]
    assert_as_transformers(paths(family), played[::11])


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "deepseek_v3", "gemma2", "gemma4_text", "gpt_oss", "qwen3_next"]
)
def test_turns_read_in_chunks_from_a_cache_that_overflows_score_as_in_transformers(paths, family, monkeypatch, caches):
    monkeypatch.setitem(PREFILL_TOKENS, "cpu", 13)
    monkeypatch.setattr("rltrain.engines.continuous_batching._HEADROOM", 1)
    monkeypatch.setattr(Capacity, "of", lambda config, dtype, tokens, state: Capacity(tokens, 4, 6 if state else 4))
    engine, backend = make_engine(paths(family), cache_tokens=100)
    seen = count_tokens(backend)
    played = play(engine, 5, 3, Sampling(12, 1.0, ENDS), observation=11)
    assert max(seen) == 13 and caches[-1].size == 101 and len(caches[-1].table) <= 7
    assert caches[-1].held == 0 and any(completion.cached > 20 for _, completion in played)
    assert_as_transformers(paths(family), played)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
@pytest.mark.parametrize("chunk", [19, 1000])  # With 19, some pass ends where its prompt leaves the turn before.
def test_a_template_that_rewrites_each_response_does_not_have_the_turns_before_it_read_again(
    paths, family, chunk, monkeypatch
):
    monkeypatch.setitem(PREFILL_TOKENS, "cpu", chunk)
    engine, backend = make_engine(paths(family))
    seen = count_tokens(backend)
    played = play(engine, 4, 8, Sampling(3), observation=40, dropped=5)
    assert sum(seen) < 4 * 8 * 2 * 43 < sum(len(request.token_ids) for request, _ in played) * 2 / 3
    assert_as_transformers(paths(family), played)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "gemma4_text", "qwen3_next"])
def test_a_groups_prompt_is_stored_once_in_the_bytes_that_the_config_says(paths, family, caches):
    engine, backend = make_engine(paths(family))

    async def sample():
        await asyncio.gather(*map(engine.generate, requests(Sampling(4), samples=16, prompts=[text(0, 200)])))
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in set(caches[-1].layers.values()))

    stored, cache, network = asyncio.run(sample()), caches[-1], backend.network
    assert 200 < cache.limit - cache.free <= 200 + 16 * 3 and cache.size < 2 * (200 + 16 * 3)
    assert stored == cache.size * token_bytes(network.model.config, network.dtype)


def test_a_row_that_ends_is_replaced_while_the_others_go_on(models, monkeypatch):
    monkeypatch.setattr("rltrain.engines.capacity.MAX_SEQUENCES", 2)
    engine, backend = make_engine(models())
    seen = count_tokens(backend)
    batch = [Request(text(i, 3), Sampling(6 if i else 80), i, i) for i in range(9)]
    assert_as_transformers(models(), zip(batch, generate(engine, batch), strict=True))
    assert len(seen) == 80 + 7  # The long response's steps, and a prefill for each that had to wait.


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_rows_are_admitted_beyond_their_limits_and_preempted_without_a_trace(paths, family, monkeypatch, caches):
    monkeypatch.setattr("rltrain.engines.continuous_batching._HEADROOM", 2)
    monkeypatch.setattr(Capacity, "of", lambda config, dtype, tokens, state: Capacity(tokens, 6, 10))
    engine, backend = make_engine(paths(family))
    watch_routers(backend.network)
    batch = requests(Sampling(25, record_experts=True), samples=2)
    roomy, seen, engine.cache_tokens = generate(engine, batch), count_tokens(backend), 70
    for tight, expected in zip(generate(engine, batch), roomy, strict=True):
        assert (tight.token_ids, tight.experts.tolist()) == (expected.token_ids, expected.experts.tolist())
        assert tight.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert 6 in seen[1:5] and caches[-1].size == 71


def test_requests_with_different_settings_share_their_steps(models):
    engine, backend = make_engine(models())
    settings = [Sampling(9, 0.0), Sampling(7, 0.5), Sampling(9, 1.3, ENDS), Sampling(8, stop_strings=("a",))]
    batch = [Request(prompt, sampling, 0, seed) for seed, sampling in enumerate(settings) for prompt in PROMPTS]
    seen = count_tokens(backend)
    together = generate(engine, batch)
    assert len(seen) == 9
    assert [c.token_ids for c in together] == [generate(engine, [request])[0].token_ids for request in batch]
    assert_as_transformers(models(), zip(batch, together, strict=True))


def test_a_cache_hit_returns_the_experts_of_the_tokens_that_it_did_not_read(models):
    engine, backend = make_engine(models("qwen3_moe"))
    watch_routers(backend.network)
    oracle = tiny.load_oracle(models("qwen3_moe"))
    played = play(engine, 2, 3, Sampling(4, record_experts=True))
    for request, completion in played:
        expected = own_experts(oracle, request.token_ids + completion.token_ids[:-1])
        np.testing.assert_array_equal(np.sort(completion.experts), np.sort(expected))
    assert played[-1][1].cached > 10


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_prefix_is_reused_only_with_the_same_pictures(tmp_path, family, monkeypatch):
    monkeypatch.setitem(PREFILL_TOKENS, "cpu", 7)
    path = tiny_vision.make_model(tmp_path, family)
    (engine, _), oracle = make_engine(path), tiny_vision.Oracle(path)
    one, another, wide = tiny_vision.picture(1), tiny_vision.picture(2), tiny_vision.picture(3, 40, 20)
    first = oracle.prompt("a@b@", (wide, one))
    later = first + oracle.prompt("@c", (another,))
    turns = [(first, (wide, one)), (first, (wide, another)), (later, (wide, one, another)), (first, (wide, another))]
    sampling = Sampling(4, 1.0, frozenset({oracle.processor.image_token_id}))
    batch = [Request(ids, sampling, 0, seed, images=images) for seed, (ids, images) in enumerate(turns)]

    async def in_turn():
        return [await engine.generate(request) for request in batch]

    completions = asyncio.run(in_turn())
    for request, completion in zip(batch, completions, strict=True):
        expected = oracle.scores(as_trajectory(request, completion)).tolist()
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)
    hits = [completion.cached for completion in completions]
    assert 0 == hits[0] < hits[1] < hits[3] == len(first) - 1 < hits[2]
    with pytest.raises(InputError, match=r"its 0 image"):
        generate(engine, [replace(batch[0], images=())])


def perturb(*models):
    for model in models:
        model.model.layers[0].self_attn.k_proj.weight.data.mul_(3)


def test_nothing_is_left_of_a_rollout_for_the_next_weights_or_in_memory(models, caches, tmp_path):
    (engine, backend), oracle = make_engine(models()), tiny.load_oracle(models())
    batch = requests(Sampling(5), samples=2)
    gc.disable()
    try:
        generate(engine, batch)
        cache = weakref.ref(caches.pop())
        assert cache() is None
    finally:
        gc.enable()
    perturb(backend.network.model, oracle)
    oracle.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert generate(engine, batch) == generate(make_engine(str(tmp_path))[0], batch)


@pytest.mark.parametrize("how", ["pause", "version"])
def test_weights_that_change_under_a_running_loop_find_nothing_cached(models, how):
    (engine, backend), oracle = make_engine(models()), tiny.load_oracle(models())
    seen, request = count_tokens(backend), Request(PROMPTS[0], Sampling(20), 0, 0)

    async def across_an_update():
        running = asyncio.create_task(engine.generate(request))
        while len(seen) < 5:
            await asyncio.sleep(0)
        sampled = len(seen)
        if how == "pause":
            await engine.pause()
        else:
            engine.version = engine.version
        perturb(backend.network.model, oracle)
        return sampled, await running, await engine.generate(replace(request, seed=1))

    sampled, interrupted, later = asyncio.run(across_an_update())
    assert (len(interrupted.token_ids), interrupted.stop_reason) == (
        (sampled, None) if how == "pause" else (20, "length")
    )
    for completion, first in [(interrupted, sampled), (later, 0)]:
        expected = tiny.oracle_scores(oracle, as_trajectory(request, completion))[0].tolist()
        assert completion.logprobs[first:] == pytest.approx(expected[first:], abs=1e-4)


def test_a_step_that_runs_out_of_memory_frees_the_cache_and_spoils_no_later_request(models, caches):
    engine, backend = make_engine(models())
    batch, seen, pools = requests(Sampling(6), samples=2), count_tokens(backend), []

    def fail(*_):
        if len(seen) == 3:
            pools.extend(weakref.ref(layer.keys) for layer in caches[-1].layers.values())
            raise torch.OutOfMemoryError

    async def twice():
        with backend.network.model.model.layers[1].register_forward_pre_hook(fail):
            errors = await asyncio.gather(*map(engine.generate, batch), return_exceptions=True)
        assert {type(error) for error in errors} == {torch.OutOfMemoryError}
        assert [pool() for pool in pools] == [None, None]
        return await asyncio.gather(*map(engine.generate, batch))

    assert asyncio.run(twice()) == generate(engine, batch)


def test_no_slot_is_lost_or_shared_wrongly_as_rows_come_and_go_at_random():
    draw, cache = random.Random(0), KVCache(torch.device("cpu"), 40, 4)
    prefixes, rows, content, hits = PrefixCache(cache), {}, {}, 0
    for _ in range(1500):
        if len(rows) == 4 or (rows and draw.random() < 0.4):
            cache.close(row := draw.choice(list(rows)))
            del rows[row]
        keys = draw.choices([0, 1], [5, 1], k=draw.randint(1, 10))
        prefix = prefixes.match(np.array(keys[:-1])).slots
        rows[row := cache.open(prefix)], hits = keys, hits + len(prefix)
        prefixes.make_room(len(keys) - len(prefix))
        for end, slot in enumerate(cache.extend(row, len(keys) - len(prefix)), len(prefix) + 1):
            content[slot] = keys[:end]
        prefixes.insert(np.array(keys), cache.slots(row))
        for row, keys in rows.items():
            listed = cache.table[row, : len(keys)].tolist()
            assert [content[slot] for slot in listed] == [keys[: end + 1] for end in range(len(keys))]
        assert cache.held == len({slot for row in rows for slot in cache.slots(row)})
    for row in rows:
        cache.close(row)
    prefixes.make_room(40)
    assert (cache.free, cache.size, cache.free_rows) == (40, 41, 4) and hits > 4000
