"""Top-k, top-p and min-p by transformers' own warpers, and a plain masked softmax."""

import struct

import numpy as np
import tiny
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def warped(logits, temperature, truncation):
    """In the order of `generate`."""
    warpers = [TemperatureLogitsWarper(float(temperature))]
    warpers += [TopKLogitsWarper(truncation.top_k)] if truncation.top_k else []
    warpers += [TopPLogitsWarper(truncation.top_p)] if truncation.top_p < 1 else []
    for warper in [*warpers, MinPLogitsWarper(truncation.min_p)]:
        logits = warper(None, logits)
    return logits


@torch.no_grad()
def assert_drawn_as_by_transformers(model, segment, temperature, truncation, recorded=True):
    """The sampler's log-probs, and its masks if they were `recorded`."""
    at, ids = segment.sampled_positions, torch.tensor(segment.token_ids).long()
    logits = warped(model(ids[None]).logits[0, at - 1], temperature, truncation)
    np.testing.assert_allclose(segment.logprobs[at], logits.log_softmax(1)[range(len(at)), ids[at]], atol=1e-4)
    if recorded:
        assert [segment.allowed_ids(i).tolist() for i in at] == [
            row.isfinite().nonzero()[:, 0].tolist() for row in logits
        ]
    else:
        assert segment.sampling_masks is None


def masked_scores(model, trajectory, temperature=1.0):
    """As `tiny.oracle_scores`, with each softmax over the allowed tokens alone."""
    logprobs, entropies = [], []
    for segment in trajectory.segments:
        logits = model(torch.tensor(segment.token_ids)[None]).logits[0] / temperature
        for at in segment.sampled_positions:
            allowed = segment.allowed_ids(at)
            allowed = list(range(logits.shape[1])) if allowed is None else allowed.tolist()
            own = logits[at - 1, allowed].log_softmax(0)
            logprobs.append(own[allowed.index(segment.token_ids[at])])
            entropies.append(-(own.exp() * own).sum())
    return torch.stack(logprobs), torch.stack(entropies)


def mask_of(ids, as_bitmap=False):
    """As docs/runs.md describes."""
    if as_bitmap:
        return b"\1" + sum(1 << token for token in ids).to_bytes(max(ids) // 8 + 1, "little")
    return b"\0" + struct.pack(f"<{len(ids)}i", *sorted(ids))


def with_masks(trajectories, vocabulary=None):
    """Gives most tokens a random mask. So equal tokens after equal prefixes differ, and small masks miss a shard."""
    draw = np.random.default_rng(0)
    for segment in [segment for trajectory in trajectories for segment in trajectory.segments][1:]:
        segment.sampling_masks = [None] * len(segment.token_ids)
        for at in segment.sampled_positions:
            others = draw.choice(vocabulary or len(tiny.TOKENS), draw.choice([0, 1, 3, 20])).tolist()
            if draw.random() < 0.9:
                segment.sampling_masks[at] = mask_of({int(segment.token_ids[at]), *others}, draw.random() < 0.5)
    return trajectories
