"""Qwen3.5 and Qwen3-Next with packed attention, against eager transformers on one whole sequence at a time."""

import asyncio
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import pairwise

import delta_rule_parity
import numpy as np
import peft
import pytest
import tiny
import torch
from long_prompts import BUDGET, count_tokens, distinct_prefixes, make_groups
from tiny_hybrids import FAMILIES
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_engine import generate, make_engine, requests
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule
from weighted_loss import Weighted

from rltrain.models.attention import TreeLayout, UnsupportedAttentionError
from rltrain.models.decoding.state_pool import StatePool, step
from rltrain.models.linear_attention import delta_rule
from rltrain.models.linear_attention.recurrence import START, resumed
from rltrain.models.tree import build_tree
from rltrain.types import Request, Sampling

CPU = torch.device("cpu")


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def oracle_backward(oracle, trajectories):
    """Leaves the gradient of `Weighted` in the oracle, and returns the log-probs."""
    scores = [tiny.oracle_scores(oracle, trajectory)[0] for trajectory in trajectories]
    sum(0.01 * (row - 4.5) * own.sum() for row, own in enumerate(scores)).backward()
    return torch.nn.utils.rnn.pad_sequence(scores, batch_first=True).detach()


def assert_as_oracle(backend, oracle, trajectories):
    """Returns how many tokens the model read."""
    assert backend.network.packed
    counts = count_tokens(backend.network.model)
    scores = backend.forward_backward(trajectories, Weighted()).scores
    torch.testing.assert_close(scores, oracle_backward(oracle, trajectories), atol=5e-5, rtol=1e-5)
    tiny.assert_same_tensors(gradients(backend.network.model), gradients(oracle))
    return sum(counts)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_forks_at_each_branch_so_that_no_prefix_is_read_twice(models, family):
    # With two tokens to choose from, sequences branch closer together than the convolution reaches.
    trajectories = tiny.make_trajectories(0, vocabulary=2, agents=True)
    read = assert_as_oracle(tiny.make_backend(models(family)), tiny.load_oracle(models(family)), trajectories)
    assert read == distinct_prefixes(trajectories)


def test_the_state_is_carried_along_a_sequence_of_many_chunks(models):
    path, trajectories = models("qwen3_5"), make_groups(prompts=[600], size=2, agents=False)
    assert_as_oracle(tiny.make_backend(path, tokens=1000), tiny.load_oracle(path), trajectories)


@pytest.mark.parametrize(("family", "recomputed"), list(zip(FAMILIES, [False, True, "selective"], strict=True)))
def test_a_prompt_s_state_is_held_across_micro_batches(models, family, recomputed):
    backend = tiny.make_backend(models(family), tokens=BUDGET, gradient_checkpointing=recomputed)
    trajectories = make_groups(prompts=(70, 45))
    read = assert_as_oracle(backend, tiny.load_oracle(models(family)), trajectories)
    assert read < 0.6 * sum(trajectory.segments[0].context_length for trajectory in trajectories)


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen3_5", "all-linear"), ("qwen3_5", ["in_proj_a"]), ("qwen3_next", ["in_proj_qkvz"])]
)
def test_an_adapter_on_linear_attention_gets_peft_s_gradient(models, family, targets):
    lora = {"rank": 4, "target_modules": [] if targets == "all-linear" else targets}
    backend = tiny.make_backend(models(family), tokens=BUDGET, lora=lora, gradient_checkpointing=True)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    oracle = peft.get_peft_model(tiny.load_oracle(models(family)), config).get_base_model()
    backend.network.model.load_state_dict(oracle.state_dict())
    assert_as_oracle(backend, oracle, make_groups(prompts=[45]))


def test_in_bf16_the_gradient_is_as_close_to_fp32_s_as_transformers_own(models, tmp_path):
    path, trajectories = models("qwen3_5"), make_groups(prompts=[45])
    exact, rounded = tiny.load_oracle(path), AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    for oracle in (exact, rounded):
        oracle_backward(oracle, trajectories)
    backend = tiny.make_backend(path, tokens=BUDGET, dtype=torch.bfloat16, optim={"max_grad_norm": None})
    ours = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(), 0.0), tmp_path)

    def error(found):
        return torch.cat([(found[name] - wanted).flatten() for name, wanted in gradients(exact).items()]).norm()

    assert backend.network.packed
    assert error(ours) < 1.5 * error(gradients(rounded))


def like_fla(q, k, v, g, beta, *, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
    """flash-linear-attention's call, whose kernels need a GPU, answered a token at a time."""
    assert cu_seqlens.equal(cu_seqlens_cpu) and (len(q), len(initial_state)) == (1, len(cu_seqlens) - 1)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    results = [
        torch_recurrent_gated_delta_rule(*(x[:, a:b] for x in (q, k, v, g, beta)), initial_state=state[None], **options)
        for state, (a, b) in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True)
    ]
    return torch.cat([output for output, _ in results], dim=1), torch.cat([state for _, state in results])


def test_flash_linear_attention_is_given_each_round_of_branches_as_one_batch(models, monkeypatch):
    monkeypatch.setattr(delta_rule, "fla_kernel", lambda device: like_fla)
    monkeypatch.setattr(delta_rule, "_torch_kernel", None)
    path = models("qwen3_5")
    assert_as_oracle(tiny.make_backend(path), tiny.load_oracle(path), tiny.make_trajectories(1, vocabulary=3))


def test_a_gpu_without_flash_linear_attention_is_warned_once_and_a_cpu_never(monkeypatch, caplog, request):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    request.addfinalizer(delta_rule._fla_kernel.cache_clear)
    delta_rule._fla_kernel.cache_clear()
    warnings = []
    for device in ("cpu", "cuda", "cuda"):
        assert delta_rule.fla_kernel(torch.device(device)) is None
        warnings.append(
            sum(r.levelno == logging.WARNING and "linear-attention extra" in r.message for r in caplog.records)
        )
    assert warnings == [0, 1, 1]


def test_packed_tokens_without_their_order_are_refused(models):
    network, tree = tiny.make_backend(models("qwen3_5")).network, build_tree([[2, 3], [2, 4]])
    with pytest.raises(UnsupportedAttentionError, match="linear attention"):
        network.packed_hidden(*map(network.tensor, (tree.tokens, tree.positions)), TreeLayout(tree, network.device))


def assert_oracle_s_logprobs(oracle, prompt, completion):
    tokens = completion.token_ids
    logprobs = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert completion.logprobs == pytest.approx(logprobs[range(len(tokens)), tokens].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_are_those_of_transformers(models, family):
    (engine, backend), oracle = make_engine(models(family)), tiny.load_oracle(models(family))
    assert backend.network.packed
    batch = requests(Sampling(12, 1.0, frozenset({1, 6, 7})), samples=3)
    for request, completion in zip(batch, generate(engine, batch), strict=True):
        assert_oracle_s_logprobs(oracle, request.token_ids, completion)
    greedy = requests(Sampling(10, 0.0, frozenset({tiny.END})), samples=1)
    for request, completion in zip(greedy, generate(engine, greedy), strict=True):
        expected = oracle.generate(torch.tensor([request.token_ids]), max_new_tokens=10, do_sample=False)
        assert request.token_ids + completion.token_ids == expected[0].tolist()


def test_the_next_turn_goes_on_from_the_state_at_the_end_of_a_response(models):
    (engine, _), oracle = make_engine(models("qwen3_5")), tiny.load_oracle(models("qwen3_5"))

    async def converse():
        context, read = [0, 2, 7, 8], 0
        for turn in range(3):
            reply = await engine.generate(Request(context, Sampling(6), 0, seed=turn))
            assert_oracle_s_logprobs(oracle, context, reply)
            assert reply.cached == read
            read, context = len(context) + 5, [*context, *reply.token_ids, 1, 2, 9, 3]

    asyncio.run(converse())


@torch.no_grad()
def test_in_bf16_the_state_keeps_changes_that_bf16_would_round_away(models):
    layer = tiny.make_backend(models("qwen3_5"), dtype=torch.bfloat16).network.recurrent_layers[0]
    layer.A_log.fill_(-8)  # A decay of about 1 in 2,000 for each token, where bf16 resolves 1 in 256.
    first, silence = torch.randn(1, 4, 32, dtype=torch.bfloat16), torch.zeros(1, 1, 32, dtype=torch.bfloat16)
    pool = StatePool([layer], 2, CPU)
    layer(torch.cat([first, *[silence] * 3], 1), rltrain_recurrence=pool.reading(np.arange(START, 6), {6: 0}))
    before = pool._states[layer].matrix[0].clone()
    layer(silence, rltrain_recurrence=pool.reading(np.array([resumed(0)]), {0: 1}))
    layer(silence, rltrain_recurrence=pool.stepping(torch.tensor([1])))
    decay = torch.exp(-np.exp(-8) * torch.nn.functional.softplus(layer.dt_bias.float()))
    torch.testing.assert_close(pool._states[layer].matrix[1], before * decay[:, None, None] ** 2, rtol=1e-5, atol=0)


@torch.no_grad()
def test_a_step_of_decoding_reads_no_value_from_its_tensors(models):
    """So a CUDA graph can capture it. Fake tensors have no values."""
    layer = tiny.make_backend(models("qwen3_next")).network.recurrent_layers[0]
    with FakeTensorMode(allow_non_fake_inputs=True):
        recurrence = StatePool([layer], 4, CPU).stepping(torch.empty(3, dtype=torch.int32))
        assert layer(torch.empty(1, 3, 32), rltrain_recurrence=recurrence).shape == (1, 3, 32)


def test_a_step_of_decoding_follows_the_formula():
    delta_rule_parity.check_step(step, "cpu", torch.float32)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux")
def test_triton_s_step_of_decoding_follows_the_formula():
    """In another process, since Triton decides at import whether to interpret."""
    command = [sys.executable, delta_rule_parity.__file__]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
