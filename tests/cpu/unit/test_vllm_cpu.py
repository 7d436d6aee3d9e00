"""The CPU platform's kernels against plain loops. They import no vLLM, so neither does this file."""

import math
import random
from itertools import accumulate

import pytest
import torch

from rltrain.engines.vllm.cpu import ops
from rltrain.engines.vllm.cpu.paged_attention import attend, plan_groups
from rltrain.engines.vllm.cpu.sampling import gumbel_sample


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("window", [None, 1, 5, 40])
@pytest.mark.parametrize(("key_heads", "dtype", "tolerance"), [(2, torch.float32, 1e-5), (4, torch.bfloat16, 3e-2)])
def test_attention_sees_a_requests_own_past_and_nothing_else(window, key_heads, dtype, tolerance):
    torch.manual_seed(0)
    # Cached and new tokens: decodes, too long for one group; whole prompts; later chunks of prompts.
    requests = [(900, 1), (0, 7), (3, 1), (16, 7), (0, 1), (1100, 1), (15, 1), (21, 19), (16, 1), (33, 2)]
    heads, size, block_size, scale = 4, 8, 16, 0.3
    starts = [0, *accumulate(new for _, new in requests)]
    free = random.Random(0).sample(range(1, 200), 199)
    blocks = torch.zeros(len(requests), 80, dtype=torch.int32)
    # Whatever a request must not read, including what has left its window, is NaN.
    cache = torch.full((200 * block_size, key_heads, 2 * size), math.nan, dtype=dtype)
    query = torch.randn(starts[-1], heads, size).to(dtype)

    expected = torch.empty(query.shape, dtype=torch.float64)
    for row, (cached, new) in enumerate(requests):
        pairs = torch.randn(cached + new, key_heads, 2 * size).to(dtype)
        for at in range(max(0, cached - window + 1) if window else 0, cached + new):
            blocks[row, at // block_size] = int(blocks[row, at // block_size]) or free.pop()
            cache[blocks[row, at // block_size] * block_size + at % block_size] = pairs[at]
        for token, at in enumerate(range(cached, cached + new), starts[row]):
            for head in range(heads):
                past = pairs[: at + 1, head * key_heads // heads].double()[-(window or at + 1) :]
                weights = (past[:, :size] @ query[token, head].double() * scale).softmax(0)
                expected[token, head] = weights @ past[:, size:]

    groups = plan_groups(ints(starts), ints([sum(request) for request in requests]), blocks, block_size, window)
    output = torch.full_like(query, math.nan)
    attend(query, cache, groups, scale, output)
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=tolerance)


def test_short_decodes_share_one_call_and_long_ones_are_split():
    def count_groups(length):
        return len(plan_groups(torch.arange(17), ints([length] * 16), torch.ones(16, 256, dtype=torch.int32), 16, None))

    assert (count_groups(70), count_groups(4000)) == (1, 16)


def test_steps_feed_every_token_once_at_its_position_and_slot():
    """Makes the runner's calls, in its order, through chunked prompts, a cached prefix and decoding."""
    draw, block_size = random.Random(0), 4
    texts = {3: [draw.randrange(1, 99) for _ in range(9)], 0: [7], 2: [draw.randrange(1, 99) for _ in range(14)]}
    done = {3: 0, 0: 0, 2: 8}
    ids, last = torch.zeros(5, 32, dtype=torch.int32), torch.zeros(5, 1, dtype=torch.int64)
    prefill, computed = ints([0] * 5), ints([0] * 5)
    for request, text in texts.items():
        ids[request, : len(text)], prefill[request], computed[request] = ints(text), len(text), done[request]
    totals, blocks = prefill.clone(), torch.randperm(40, dtype=torch.int32).view(5, 8)
    inputs, lengths, positions, slots = ints([0] * 16), ints([9] * 5), torch.arange(16), torch.arange(16)
    axes = torch.zeros(3, 17, dtype=torch.int64)
    known, shift = torch.randint(50, (5 * 3, 32), dtype=torch.int32), ints([-3, 0, 2, 5, 0])

    for _ in range(8):
        order = draw.sample(list(texts), draw.randint(2, 3))
        sizes = {request: min(draw.randint(1, 5), len(texts[request]) - done[request]) for request in order}
        fed = [(request, done[request] + i) for request in order for i in range(sizes[request])]
        requests, starts, count = torch.tensor(order), ints([0, *accumulate(sizes.values())]), len(order)

        ops.prepare_prefill_inputs(inputs, None, requests, starts, ids, prefill, computed)
        ops.prepare_pos_seq_lens(requests, starts, computed, positions, lengths)
        scored = ops.combine_sampled_and_draft_tokens(
            inputs, requests, last, starts, lengths[:count], prefill, last[:, :0], None, count, 1
        )
        ops.compute_slot_mapping(blocks, slots, requests, starts, positions, block_size, True, -1)
        ops.prepare_mrope_positions(axes, known, shift, requests, starts, prefill, computed)
        targets = ops.get_prompt_logprobs_token_ids(len(fed), starts, requests, computed, ids)

        for token, (request, at) in enumerate(fed):
            assert (inputs[token], positions[token]) == (texts[request][at], at)
            assert slots[token] == blocks[request, at // block_size] * block_size + at % block_size
            for axis in range(3):
                in_prompt = at < prefill[request]
                assert axes[axis, token] == (known[3 * request + axis, at] if in_prompt else at + shift[request])
            if at + 1 < prefill[request]:
                assert targets[token] == texts[request][at + 1]
        assert set(slots[len(fed) :].tolist()) == {-1}
        done |= {request: done[request] + sizes[request] for request in order}
        assert lengths.tolist() == [done[request] for request in order] + [0] * (5 - count)
        assert [fed[token] for token in scored] == [(request, done[request] - 1) for request in order]

        sampled = [draw.randrange(1, 99) for _ in order]
        kept = [done[request] == len(texts[request]) for request in order]
        tokens = torch.tensor(sampled)[:, None]
        ops.post_update(requests, computed, last, None, tokens, ints(kept), ints([0] * count), starts, ids, totals)
        for request, token, keep in zip(order, sampled, kept, strict=True):
            texts[request] += [token] * keep
        assert {request: ids[request, : totals[request]].tolist() for request in texts} == texts
    assert all(len(text) > prefill[request] + 1 for request, text in texts.items())


def test_block_table_drops_what_an_earlier_request_left():
    output = torch.full((4, 3), 9, dtype=torch.int32)
    ops.gather_block_table(ints([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), output, torch.tensor([2, 0]), ints([3, 3, 1]), 3)
    assert output.tolist() == [[7, 0, 0], [1, 2, 3], [0, 0, 0], [9, 9, 9]]


def sample(logits, seeds, positions, temperatures=None):
    seeds = torch.as_tensor(seeds)
    temperatures = torch.ones(len(seeds)) if temperatures is None else torch.tensor(temperatures)
    # The tables are in the reverse of the batch's order.
    requests, tables = torch.arange(len(seeds)).flip(0), (temperatures.flip(0), seeds.flip(0))
    return gumbel_sample(
        logits.expand(len(seeds), -1), requests, *tables, torch.as_tensor(positions), False, False, False
    )


@pytest.mark.parametrize("varied", ["low bits", "high bits", "position"])
def test_draws_follow_the_softmax_and_are_independent(varied):
    tokens, chances = [0, 7, 255, 256, 263, 1024, 1029], torch.tensor([0.3, 0.05, 0.1, 0.2, 0.15, 0.03, 0.17])
    logits = torch.full((1030,), -math.inf)
    logits[tokens] = chances.log() + 200
    steps = torch.arange(12000)
    seeds = {"low bits": steps, "high bits": steps << 49, "position": steps * 0 + 2**63 - 1}[varied]
    drawn = sample(logits, seeds, steps * (varied == "position"))

    pairs = torch.tensor([tokens.index(token) for token in drawn.tolist()]).view(-1, 2)
    counts = (pairs[:, 0] * 7 + pairs[:, 1]).bincount(minlength=49)
    expected = torch.outer(chances, chances).flatten() * len(pairs)
    assert ((counts - expected) ** 2 / expected).sum() < 85  # Chi-square with 48 degrees of freedom, at p = 0.001.


def test_draw_depends_on_neither_the_batch_nor_its_rounding():
    torch.manual_seed(0)
    logits, seeds, positions = torch.randn(64, 50_000), torch.randint(2**63 - 1, (64,)), torch.randint(99, (64,))
    together = sample(logits, seeds, positions).tolist()
    rounded = logits + 1e-5 * torch.randn_like(logits)
    assert [int(sample(rounded[i], seeds[i, None], positions[i, None])) for i in range(64)] == together
    assert len(set(together)) > 60


def test_neighbouring_seeds_do_not_replay_each_other_a_position_later():
    steps = torch.arange(200)
    assert len(set(sample(torch.zeros(5000), steps, 200 - steps).tolist())) > 180


def test_only_rows_at_temperature_zero_are_greedy():
    logits = torch.zeros(600)
    logits[[5, 6, 7, 300]] = torch.tensor([0.9, 0.9, 0.9, 1.0])
    drawn = sample(logits, range(40), [0] * 40, [0.0] * 20 + [0.6] * 20).tolist()
    assert set(drawn[:20]) == {300}
    assert len(set(drawn[20:])) > 15


@pytest.mark.parametrize(("biased", "already_weighted"), [(False, False), (True, False), (False, True)])
def test_each_token_gets_the_weighted_sum_of_its_experts(biased, already_weighted):
    torch.manual_seed(0)
    x, gate_up, down, weights = torch.randn(9, 6), torch.randn(5, 8, 6), torch.randn(5, 6, 4), torch.rand(9, 2)
    biases = torch.randn(5, 8) * biased, torch.randn(5, 6) * biased
    chosen = torch.rand(9, 4).topk(2).indices.int()
    expected, output = torch.zeros(9, 6), torch.full((9, 6), math.nan)
    for token in range(9):
        for expert, weight in zip(chosen[token], weights[token], strict=True):
            inner = gate_up[expert] @ x[token] + biases[0][expert]
            y = down[expert] @ (inner[:4] * inner[:4].sigmoid() * inner[4:]) + biases[1][expert]
            expected[token] += y if already_weighted else weight * y
    given = biases if biased else (None, None)
    ops.fused_moe(output, x, gate_up, down, *given, weights, chosen, already_weighted, "silu", "vec")
    torch.testing.assert_close(output, expected)


def test_kernels_refuse_what_they_do_not_implement():
    one = torch.ones(1, 1)
    with pytest.raises(NotImplementedError, match="swigluoai"):
        ops.fused_moe(one, one, one, one, None, None, one, one, False, "swigluoai", "vec")
    with pytest.raises(NotImplementedError, match="speculative"):
        gumbel_sample(one, one, one, one, one, False, True, False)
    with pytest.raises(NotImplementedError, match="one token"):
        ops.combine_sampled_and_draft_tokens(one, one, one, one, one, one, one, one, 1, 1)
    with pytest.raises(NotImplementedError, match="token counts"):
        ops.post_update(*[one] * 10)
