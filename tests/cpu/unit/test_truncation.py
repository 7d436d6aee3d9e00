"""Top-k, top-p and min-p against transformers' warpers, and training on the kept tokens against a masked softmax."""

import pickle
from dataclasses import replace

import graph_stand_in
import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from torch_engine import PROMPTS, as_trajectory, generate, make_engine, requests
from truncation_oracle import assert_drawn_as_by_transformers, mask_of, masked_scores, warped, with_masks
from weighted_loss import Weighted

from rltrain import InputError, RunStoppedError, sampling_masks
from rltrain.engines.sampling import sample_as_requested
from rltrain.engines.truncation import truncate_
from rltrain.models import head
from rltrain.models.kernels.cpu.operators import LEAST_VOCABULARY
from rltrain.models.logit_masks import drawable_bitmaps, dropped_logits, pack_bits
from rltrain.runs import rollout_files
from rltrain.truncation import Truncation
from rltrain.types import Sampling, Segment, StopReason, Trajectory

FILTERS = [
    Truncation(5),
    Truncation(top_p=0.71),
    Truncation(min_p=0.3),
    Truncation(12, 0.83),
    Truncation(20, 0.91, 0.2),
]


def masks_of(logits):
    return sampling_masks.encode(drawable_bitmaps(logits).numpy())


@pytest.mark.parametrize("truncation", [*FILTERS, Truncation(10**6, 1e-9), Truncation(min_p=1.0)], ids=str)
def test_the_filters_keep_what_transformers_keeps_also_among_ties(truncation):
    torch.manual_seed(0)
    logits = torch.randn(60, 333) * torch.linspace(0, 6, 60)[:, None]
    logits[::7, 100:] = -torch.inf
    kept = truncate_(logits.clone(), 0.6, truncation)
    assert kept[1:].isfinite().equal(warped(logits, 0.6, truncation)[1:].isfinite())
    # transformers' sort does not say which of equal tokens top-p keeps, only how many.
    for tied in (logits, logits.bfloat16().float(), logits.round()):
        found, expected = truncate_(tied.clone(), 0.5, truncation) / 0.5, warped(tied, 0.5, truncation)
        edge = (found.sort().values != expected.sort().values).any(1)
        assert not edge[1:].any() and abs(found[0].isfinite().sum() - expected[0].isfinite().sum()) <= 1


def test_top_p_stops_at_the_token_that_reaches_it_exactly():
    kept = [truncate_(torch.zeros(1, 8), 1.0, Truncation(top_p=p))[0].isfinite() for p in (0.5, 0.5 + 1e-9)]
    assert [own.nonzero().flatten().tolist() for own in kept] == [[4, 5, 6, 7], [3, 4, 5, 6, 7]]


@pytest.mark.parametrize("vocabulary", [40, LEAST_VOCABULARY + 3])
def test_each_sequence_of_a_step_draws_from_its_own_truncated_distribution(vocabulary):
    """Evenly spaced draws give each token its share. The larger vocabulary takes the CPU's kernel."""
    logits, count = 4 * torch.randn(2, vocabulary, generator=torch.Generator().manual_seed(0)), 100
    kinds = [Sampling(1, 0.8, truncation=truncation, record_masks=True) for truncation in FILTERS[::2]]
    kinds += [Sampling(1, 1.3, truncation=FILTERS[3]), Sampling(1, 0.5, record_masks=True)]
    cases = [(row, kind, (i + 0.5) / count) for i in range(count) for row in (1, 0) for kind in kinds]
    tokens, logprobs, pending = sample_as_requested(logits, *zip(*cases, strict=True))
    masks = {sequence: mask for part in pending for sequence, mask in part.by_sequence().items()}
    for first, (row, kind, _) in enumerate(cases[: 2 * len(kinds)]):
        own = slice(first, None, 2 * len(kinds))
        expected = warped(logits, kind.temperature, kind.truncation)[row].log_softmax(0)
        torch.testing.assert_close(logprobs[own], expected[tokens[own]], atol=1e-4, rtol=0)
        assert (tokens[own].bincount(minlength=vocabulary) - count * expected.exp()).abs().max() <= 1
        assert (first in masks) == (kind in kinds[:3])
        if first in masks:
            assert sampling_masks.token_ids(masks[first]).tolist() == expected.isfinite().nonzero()[:, 0].tolist()


def test_a_mask_takes_four_bytes_a_token_and_at_most_a_bit_for_each_of_the_vocabulary():
    vocabulary, sizes = 151936, [1, 20, 4747, 4748, 140000, 151936]
    ranks = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))
    allowed = ranks < torch.tensor(sizes)[:, None]
    masks = masks_of(torch.where(allowed, 0.0, -torch.inf))
    assert [len(mask) - 1 for mask in masks] == [4, 80, 18988, 18992, 18992, 18992]
    assert list(map(sampling_masks.size, masks)) == sizes
    assert masks[1] == mask_of(allowed[1].nonzero()[:, 0].tolist())
    assert pack_bits(allowed).equal(drawable_bitmaps(torch.where(allowed, 0.0, -torch.inf)))
    padded = torch.nn.functional.pad(allowed, (0, 100))
    for start, stop in [(0, vocabulary), (50645, 101291), (vocabulary - 3, vocabulary + 100)]:
        dropped = dropped_logits([*masks, None], stop - start, torch.device("cpu"), start)
        assert dropped[:-1].equal(~padded[:, start:stop]) and not dropped[-1].any()


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "graphs"])
def test_the_sampler_keeps_transformers_tokens_and_the_trainer_scores_those(models, monkeypatch, family):
    """Gemma 2 caps its logits, and BLOOM decodes in static batches."""
    if family == "graphs":
        graph_stand_in.decode_as_on_a_gpu(monkeypatch)
    path = models("qwen3" if family == "graphs" else family)
    (engine, backend), oracle = make_engine(path, cache_tokens=200, temperature=0.6), tiny.load_oracle(path)
    batch = requests(Sampling(9, 0.6, frozenset({1, 6}), record_masks=True), samples=len(FILTERS))
    batch = [replace(r, sampling=replace(r.sampling, truncation=t)) for r, t in zip(batch, FILTERS * 3, strict=True)]
    trajectories = list(map(as_trajectory, batch, generate(engine, batch)))
    for request, trajectory, scores in zip(batch, trajectories, backend.score(trajectories), strict=True):
        assert_drawn_as_by_transformers(oracle, trajectory.segments[0], 0.6, request.sampling.truncation)
        np.testing.assert_allclose(scores[: trajectory.sampled_count], trajectory.sampled_logprobs, atol=1e-5)


def test_nothing_is_recorded_unless_a_request_truncates_and_asks_for_it(models):
    engine = make_engine(models())[0]
    greedy, whole = Sampling(5, 0.0), Sampling(5)
    for plain, changed in [
        (greedy, replace(greedy, truncation=FILTERS[4], record_masks=True)),
        (whole, replace(whole, record_masks=True)),
    ]:
        assert generate(engine, requests(changed)) == generate(engine, requests(plain))
    [unrecorded] = generate(engine, requests(replace(whole, truncation=FILTERS[0]), 1, PROMPTS[:1]))
    assert_drawn_as_by_transformers(tiny.load_oracle(models()), unrecorded.segment(PROMPTS[0]), 1, FILTERS[0], False)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_truncation_hides_no_broken_logit(models, broken):
    logits = torch.randn(1, 50)
    logits[0, 7] = broken
    samplings = [Sampling(1, truncation=truncation, record_masks=True) for truncation in FILTERS]
    assert sample_as_requested(logits, [0] * 5, samplings, [0.5] * 5)[1].isnan().all()
    engine, backend = make_engine(models())
    backend.network.model.model.norm.weight.data[0] = broken
    with pytest.raises(RunStoppedError, match="not finite"):
        generate(engine, requests(samplings[-1]))


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("kind", ["llama", "held prefixes", "gemma2", "bloom", "whole logits"])
def test_gradients_are_those_of_a_masked_softmax(models, tmp_path, monkeypatch, kind, with_entropy):
    """Of several chunks, the first are kept and the others made again."""
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * len(tiny.TOKENS))
    monkeypatch.setitem(head.KEPT_LOGITS, "cpu", 20 * len(tiny.TOKENS))
    path = models({"held prefixes": "llama", "whole logits": "bloom"}.get(kind, kind))
    tokens, longest = (60, 60) if kind == "held prefixes" else (None, 9)
    backend = tiny.make_backend(path, temperature=0.7, tokens=tokens, optim={"max_grad_norm": None})
    backend.network.chunked_head &= kind != "whole logits"
    trajectories = with_masks(tiny.make_trajectories(1, 2, 4, longest, agents=kind != "held prefixes"))
    oracle, results = tiny.load_oracle(path), []
    expected = [masked_scores(oracle, trajectory, 0.7) for trajectory in trajectories]
    sum(0.01 * (i - 4.5) * (own + with_entropy * entropy).sum() for i, (own, entropy) in enumerate(expected)).backward()

    def update():
        results.append(tiny.step(backend, trajectories, Weighted(with_entropy), 0.0))

    gradients = tiny.take_gradients(backend, update, tmp_path / "saved")
    tiny.assert_same_tensors(gradients, {name: parameter.grad for name, parameter in oracle.named_parameters()})
    for scores, (wanted, _) in zip(results[0].scores, expected, strict=True):
        torch.testing.assert_close(scores[: len(wanted)], wanted, atol=1e-5, rtol=0)


def test_a_forced_token_has_the_log_prob_0_and_no_gradient(models):
    segment = Segment.from_turn([0, 2], [7, 9], [0, 0], [0, 0], sampling_masks=[mask_of([7]), mask_of([9], True)])
    backend = tiny.make_backend(models(), temperature=0.7)
    result = tiny.step(backend, [Trajectory([segment], 1.0, StopReason.STOP, 0, 0)], Weighted(True), 0.0)
    assert result.scores.tolist() == [[0.0, 0.0]] and result.grad_norm == 0


def test_a_rollout_file_holds_the_masks_and_only_then_needs_a_newer_reader(tmp_path):
    trajectories, path = tiny.make_trajectories(0, agents=True), tmp_path / "step_1.parquet"
    plain = pickle.loads(pickle.dumps(trajectories))
    for saved, version in [(plain, b"1"), (with_masks(trajectories), b"2")]:
        rollout_files.write(path, saved, None, 1.0)
        assert rollout_files.read(path) == saved and rollout_files.read(path, with_masks=False) == plain
        assert pq.read_schema(path).metadata[b"format_version"] == version
    assert trajectories != plain


@pytest.mark.parametrize("mask", [mask_of([8]), mask_of([2], True), mask_of([9])[:-1], b"", b"\7\xff\xff"])
def test_a_rollout_file_is_refused_where_a_mask_is_damaged_or_lacks_its_token(tmp_path, mask):
    segment = Segment.from_turn([0], [7, 9], [0, 0], [0, 0], sampling_masks=[None, mask])
    rollout_files.write(path := tmp_path / "step_1.parquet", [Trajectory([segment], 1, StopReason.STOP, 0, 0)], None, 1)
    with pytest.raises(InputError, match=r"step_1\.parquet.*token 2 of row 0 is not in its own sampling mask"):
        rollout_files.read(path)
