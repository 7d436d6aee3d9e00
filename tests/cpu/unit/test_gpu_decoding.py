"""Decoding as on a GPU: Triton's kernels in its interpreter, and CUDA graphs by a stand-in."""

import asyncio
import gc
import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from unittest.mock import MagicMock

import graph_stand_in
import pytest
import tiny
import tiny_vision
import torch
from torch_engine import PROMPTS, assert_sampled_from, generate, make_engine, requests

from rltrain import RunStoppedError
from rltrain.engines.sequence import NextTokens
from rltrain.engines.torch import TorchEngine
from rltrain.models.decoding.cuda_graphs import GraphPool, device_waits, padded_size
from rltrain.models.decoding.paged_decoder import PagedDecoder
from rltrain.types import Request, Sampling

BATCH = requests(Sampling(14, 1.0, frozenset({1, 6})), samples=4)


@pytest.fixture
def pool(monkeypatch):
    return graph_stand_in.decode_as_on_a_gpu(monkeypatch)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux")
def test_tritons_attention_and_sampling_equal_their_formulas():
    """In another process, since Triton decides at import whether to interpret."""
    command = [sys.executable, tiny.SUPPORT / "decode_kernel_checks.py"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("family", "cache_tokens"),
    [("qwen3", None), ("qwen3", 60), ("gpt2", None), ("gemma4_text", None), ("qwen3_5", None)],
)
def test_graphs_and_early_steps_change_no_token(models, monkeypatch, family, cache_tokens):
    """Rows end, wait and are preempted, the batch changes its padded size, and the cache moves as it grows."""
    path = models(family)
    engine, backend = make_engine(path, cache_tokens)
    expected = generate(engine, BATCH)
    pool = graph_stand_in.decode_as_on_a_gpu(monkeypatch)
    completions = generate(TorchEngine(backend.network, str, cache_tokens), BATCH)
    assert [c.token_ids for c in completions] == [c.token_ids for c in expected]
    assert_sampled_from(tiny.load_oracle(path), BATCH, completions)
    assert pool.replays > pool.captures > 1


def test_a_step_is_launched_before_the_host_reads_the_tokens_for_it(models, pool, monkeypatch):
    engine, order = make_engine(models())[0], []
    for owner, name in [(PagedDecoder, "decode"), (NextTokens, "append")]:
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, own=own: order.append(own.__name__) or own(*args))
    generate(engine, requests(Sampling(4)))
    assert order == ["append", "decode", "decode", "append", "decode", "append", "append"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_the_next_turn_goes_on_from_a_response_whose_last_token_was_read_early(models, pool, family):
    path = models(family)
    engine, sampling = make_engine(path)[0], Sampling(30, 1.0, frozenset(range(4)))

    async def episode(first):
        response = (await engine.generate(first)).token_ids
        second = Request([*first.token_ids, *response, 2, 9, 3], sampling, first.group, first.seed + 99)
        return second, await engine.generate(second)

    async def episodes():
        return await asyncio.gather(*map(episode, requests(sampling, samples=2)))

    batch, completions = zip(*asyncio.run(episodes()), strict=True)
    assert_sampled_from(tiny.load_oracle(path), batch, completions)
    assert min(len(request.token_ids) - done.cached for request, done in zip(batch, completions, strict=True)) == 3


def test_a_response_may_end_in_the_placeholder_of_an_image(tmp_path, pool):
    engine, backend = make_engine(str(tiny_vision.make_model(tmp_path)))
    vision, picture = backend.network.vision_encoder.vision, tiny_vision.picture(0)
    start, end = tiny_vision.make_tokenizer("qwen3_vl").convert_tokens_to_ids(["<|vision_start|>", "<|vision_end|>"])
    prompt = [0, start, *[vision.placeholder_id] * vision.length(picture), end, 3]
    sampling = Sampling(20, 3.0, vision.reserved_ids)
    completions = generate(engine, [Request(prompt, sampling, 0, seed, images=(picture,)) for seed in range(8)])
    assert any(1 < len(c.token_ids) < 20 and c.token_ids[-1] == vision.placeholder_id for c in completions)


@torch.no_grad()
def test_a_graph_sees_weights_that_change_and_is_captured_again_for_weights_that_move(models, pool):
    engine, backend = make_engine(models())
    graphed, plain = PagedDecoder(backend.network, graphs=engine._graphs), PagedDecoder(backend.network)
    for decoder in (graphed, plain):
        decoder.cache.reserve(100, 8, 20)
        decoder.start(PROMPTS)

    def captures_after_a_step():
        torch.testing.assert_close(*(decoder.advance([0, 1, 2], [7, 8, 9]) for decoder in (graphed, plain)))
        return pool.captures

    weight = backend.network.model.model.layers[0].mlp.down_proj.weight
    assert [captures_after_a_step() for _ in range(3)] == [0, 1, 1]
    weight.mul_(3)
    assert captures_after_a_step() == 1
    weight.data = -weight.data
    assert captures_after_a_step() == 2


def test_no_graph_keeps_the_cache_from_the_trainer(models, pool, monkeypatch):
    pools, write = [], graph_stand_in.KERNELS.write
    monkeypatch.setitem(
        vars(graph_stand_in.KERNELS),
        "write",
        lambda keys, *rest: pools.append(weakref.ref(keys.untyped_storage())) or write(keys, *rest),
    )
    engine = make_engine(models())[0]
    gc.disable()
    try:
        generate(engine, BATCH)
        assert pool.replays and not any(storage() for storage in pools)
    finally:
        gc.enable()


@pytest.mark.parametrize("cause", ["waits for the GPU", "cannot be captured. RuntimeError: not permitted"])
def test_a_model_that_cannot_be_captured_says_so_once_and_samples_without(models, pool, monkeypatch, caplog, cause):
    def refuse(forward, inputs):
        raise RuntimeError("not permitted")

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0} if "waits" in cause else None
    path = tiny.make_model("model", **{"rope_parameters": rope} if rope else {})
    monkeypatch.setattr(pool, "capture", refuse)
    engine = make_engine(str(path))[0]
    for _ in range(2):
        assert_sampled_from(tiny.load_oracle(path), BATCH, generate(engine, BATCH))
    [line] = [line for line in caplog.messages if "CUDA graphs" in line]
    assert cause in line


def test_another_threads_wait_for_the_gpu_is_not_taken_for_the_models(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    wait = partial(warnings.warn_explicit, "called a synchronizing CUDA operation", UserWarning)
    with device_waits() as places, ThreadPoolExecutor(1) as thread:
        thread.submit(wait, "tool.py", 1).result()
        wait("models/rope.py", 2)
        warnings.warn("Another matter", stacklevel=1)
    assert places == ["rope.py:2"]


def test_a_capture_that_runs_out_of_memory_is_ended_and_tried_again_once_the_allocator_is_emptied(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    cuda.stream().__exit__.return_value = False
    forward = MagicMock(side_effect=[torch.OutOfMemoryError(), "output"])
    assert GraphPool("cuda").capture(forward, "inputs")[1] == "output"
    calls = [name.rpartition(".")[2] for name, *_ in cuda.mock_calls if "capture" in name or "cache" in name]
    assert calls == ["capture_begin", "capture_end", "empty_cache", "capture_begin", "capture_end"]
    assert gc.isenabled()


def test_broken_logits_stop_the_run_though_their_tokens_were_launched(models, pool):
    engine, backend = make_engine(models())
    backend.network.model.get_input_embeddings().weight.data[10:16] = torch.nan
    with pytest.raises(RunStoppedError, match="not finite"):
        generate(engine, requests(Sampling(12), prompts=PROMPTS[:2]))


def test_every_batch_has_one_of_few_padded_sizes():
    assert all(rows <= padded_size(rows) < rows + 64 for rows in range(1, 513))
    assert len(set(map(padded_size, range(1, 513)))) == 11
