"""A torch engine on a tiny model, and requests for it."""

import asyncio

import pytest
import tiny
import torch

from rltrain.engines.torch import TorchEngine
from rltrain.types import Request, Trajectory

PROMPTS = [[0, 2, 7, 8, 9, 1, 3], [0, 2, 7, 1, 3], [0, 2, 16, 17, 18, 19, 20, 21, 1, 3]]


def make_engine(path, cache_tokens=None, **settings):
    backend = tiny.make_backend(path, **settings)
    return TorchEngine(backend.network, tiny.make_tokenizer().decode, cache_tokens), backend


def requests(sampling, samples=6, prompts=PROMPTS):
    return [Request(p, sampling, g, seed=g * samples + i) for g, p in enumerate(prompts) for i in range(samples)]


def generate(engine, batch):
    async def together():
        return await asyncio.gather(*map(engine.generate, batch))

    return asyncio.run(together())


def as_trajectory(request, completion):
    segment = completion.segment(request.token_ids, request.images)
    return Trajectory([segment], 0.0, completion.stop_reason, request.group, 0)


def assert_sampled_from(oracle, batch, completions):
    for request, completion in zip(batch, completions, strict=True):
        with torch.no_grad():
            expected = tiny.oracle_scores(oracle, as_trajectory(request, completion))[0]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def count_tokens(backend):
    """A list to which each forward pass from now on adds how many tokens it read."""
    seen = []
    backend.network.model.get_input_embeddings().register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    return seen
