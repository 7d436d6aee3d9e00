"""Checks of the Triton kernels for decoding against plain torch in fp64: on a GPU, or in Triton's interpreter."""

import torch
from triton.runtime import interpreter

from rltrain import sampling_masks
from rltrain.engines.truncation import truncate_
from rltrain.models.attention import AttentionOptions
from rltrain.models.kernels import triton_attention, triton_sampling
from rltrain.models.logit_masks import drawable_bitmaps, dropped_logits
from rltrain.truncation import Truncation

# Heads, key heads, key width, value width, window, cap, sinks.
LAYERS = [
    (4, 2, 128, 128, None, None, False),
    (6, 2, 64, 64, 37, 2.0, True),
    (2, 2, 192, 128, None, None, False),
    (20, 1, 24, 8, 300, None, True),
    (2, 1, 512, 512, None, 5.0, False),
]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def attention_in_fp64(q, keys, values, slots, options):
    slots = slots[-(options.window or len(slots)) :].long()
    k, v = (x[slots].double().repeat_interleave(len(q) // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("hd,nhd->hn", q.double(), k) * (options.scale or q.shape[1] ** -0.5)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.double()[:, None]], 1)
    return torch.einsum("hn,nhd->hd", scores.softmax(1)[:, : len(slots)], v)


def check_attention(device, dtype, layer, lengths, tuning=triton_attention.TUNING, unused_slots=0):
    """Rows lie scattered in a cache whose other slots hold NaN, and are written by the kernel."""
    heads, kv_heads, key_dim, value_dim, window, softcap, has_sinks = layer
    count, used = len(lengths), sum(lengths)

    def normal(*shape):
        return torch.randn(shape, device=device).to(dtype)

    size = 1 + unused_slots + used
    keys = torch.full((size, kv_heads, key_dim), torch.nan, device=device, dtype=dtype)
    values = torch.full((kv_heads, size, value_dim), torch.nan, device=device, dtype=dtype).transpose(0, 1)
    slots = 1 + unused_slots + torch.randperm(used, device=device)
    keys[slots], values[slots] = normal(used, kv_heads, key_dim), normal(used, kv_heads, value_dim)
    rows = torch.randperm(count + 2, device=device)[:count].int()
    table = torch.zeros(count + 2, max(lengths) + 3, device=device, dtype=torch.int32)
    own = slots.split(lengths)
    for row, length, row_slots in zip(rows, lengths, own, strict=True):
        table[row, :length] = row_slots
    last = torch.stack([row_slots[-1] for row_slots in own])
    k, v = normal(kv_heads, count, key_dim).transpose(0, 1), normal(count, kv_heads, 2 * value_dim)[..., value_dim:]
    triton_attention.write_cache(keys, values, last, k, v)
    assert keys[last].equal(k) and values[last].equal(v)

    q = normal(heads, count, key_dim).transpose(0, 1)
    options = AttentionOptions(0.3 if softcap else None, window, softcap, 3 * normal(heads) if has_sinks else None)
    inputs = q, keys, values, table, rows, rows.new_tensor(lengths), options, tuning
    output = triton_attention.paged_attention(*inputs)
    for query, row_slots, result in zip(q, own, output, strict=True):
        expected = attention_in_fp64(query, keys, values, row_slots, options)
        assert (result - expected).norm() / expected.norm() < TOLERANCES[dtype], (layer, len(row_slots))
    if device != "cpu":
        assert triton_attention.paged_attention(*inputs).equal(output)


def sample(logits, rows, temperatures, draws):
    tensors = (rows, torch.int32), (temperatures, torch.float32), (draws, torch.float64)
    return triton_sampling.sample(logits, *(torch.as_tensor(x, dtype=t, device=logits.device) for x, t in tensors))


def check_sampling(device, vocabulary, count):
    """Each token's stretch of the cumulative distribution holds its draw."""
    logits = 3 * torch.randn(3, vocabulary + 5, device=device)[:, :vocabulary]
    logits[1, : vocabulary // 2] = logits[1, -3:] = -torch.inf
    rows = torch.arange(count, device=device) % 3
    temperatures = torch.tensor([1.0, 0.6, 0.0, 1.7], device=device).repeat(count)[:count]
    draws = torch.rand(count, device=device, dtype=torch.float64)
    draws[1], draws[4] = 0.0, 1 - 2**-53
    tokens, logprobs = sample(logits, rows, temperatures, draws)

    greedy = temperatures == 0
    distribution = (logits[rows].double() / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(1)
    expected = distribution.gather(1, tokens[:, None])[:, 0]
    assert expected.isfinite().all()
    torch.testing.assert_close(logprobs.double(), expected, rtol=1e-6, atol=1e-5)
    ends = distribution.exp().cumsum(1).gather(1, tokens[:, None])[:, 0]
    assert ((ends - expected.exp() - 1e-6 <= draws) & (draws <= ends + 1e-6))[~greedy].all()
    assert tokens[greedy].equal(logits[rows].argmax(1)[greedy])


def check_truncation(device, vocabulary):
    """The device keeps the tokens that a CPU does, draws among them, and gets the same set back from their masks."""
    logits = (torch.randn(6, vocabulary) * torch.tensor([[0.0], [0.1], [1], [3], [6], [20]])).bfloat16().float()
    for truncation in (Truncation(20), Truncation(top_p=0.83), Truncation(50, 0.91, 0.01)):
        expected, kept = (truncate_(logits.to(place, copy=True), 0.7, truncation) for place in ("cpu", device))
        assert ((kept.cpu() != expected).sum(1) <= vocabulary // 10**5).all()  # Rounding, in a flat tail.
        tokens, logprobs = sample(kept, range(6), [0.7] * 6, [0.0, 0.2, 0.4, 0.6, 0.8, 1 - 2**-53])
        torch.testing.assert_close(logprobs, (kept / 0.7).log_softmax(1)[range(6), tokens], rtol=0, atol=1e-4)
        masks = sampling_masks.encode(drawable_bitmaps(kept).cpu().numpy())
        assert dropped_logits(masks, vocabulary - 3, kept.device, 3).equal(kept[:, 3:].isinf())


def check_rare_tokens(device):
    """Behind a token with nearly all the weight, shares of 1e-11 are still drawn: in its block and in another."""
    logits = torch.full((1, 5000), -torch.inf, device=device)
    logits[0, 7], logits[0, [8, 9, 4000, 4999]] = 0.0, -25.0
    share = torch.tensor(-25.0).double().exp().item()
    tokens, logprobs = sample(logits, [0] * 5, [1.0] * 5, [1 - share * n for n in (4.5, 3.5, 2.5, 1.5, 0.5)])
    assert tokens.tolist() == [7, 8, 9, 4000, 4999]
    torch.testing.assert_close(logprobs.cpu(), torch.tensor([0.0, -25, -25, -25, -25]))


def check_broken_logits(device):
    logits = torch.zeros(5, 2100, device=device)
    logits[0, 2090], logits[1, 3], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    for temperature in (1.0, 0.0):
        tokens, logprobs = sample(logits, range(5), [temperature] * 5, [0.5] * 5)
        assert logprobs.isnan().tolist() == [True, True, True, True, False]
        assert tokens.min() >= 0 and tokens.max() < 2100
    assert tokens[4] == 0


def check_all_on_a_gpu():
    for layer in LAYERS:
        for dtype in (torch.float32, torch.bfloat16):
            check_attention("cuda", dtype, layer, [1, 33, 150, 257, 3000])
    check_attention("cuda", torch.bfloat16, LAYERS[0], [700, 5], unused_slots=2**23)  # Offsets pass 32 bits.
    check_sampling("cuda", 151936, 512)
    check_sampling("cuda", 50, 64)
    check_truncation("cuda", 151936)
    check_rare_tokens("cuda")
    check_broken_logits("cuda")


def mend_the_interpreter():
    """Triton 3.6's takes a loop's bounds by `int()` of an array, which NumPy 2.5 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def check_all_in_the_interpreter():
    mend_the_interpreter()
    torch.manual_seed(0)
    tuning = triton_attention.Tuning(min_split_keys=32, max_splits=4)
    for layer in LAYERS:
        check_attention("cpu", torch.float32, layer, [1, 33, 150], tuning)
    check_attention("cpu", torch.float16, LAYERS[1], [70], triton_attention.Tuning(programs=1))
    check_sampling("cpu", 4500, 8)
    check_sampling("cpu", 50, 8)
    check_truncation("cpu", 2100)
    check_rare_tokens("cpu")
    check_broken_logits("cpu")


if __name__ == "__main__":
    check_all_in_the_interpreter()
