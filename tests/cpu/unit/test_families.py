"""Families whose attention or logits differ from Llama's, against eager transformers."""

import numpy as np
import pytest
import tiny
import torch
from torch_engine import generate, make_engine, requests
from weighted_loss import Weighted

from rltrain.models import masked_attention
from rltrain.models.attention import AttentionOptions, TreeLayout
from rltrain.models.head import LogitTransform
from rltrain.models.tree import build_tree
from rltrain.types import Sampling

CPU = torch.device("cpu")
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def scores_of(model, trajectories):
    return [tiny.oracle_scores(model, trajectory)[0] for trajectory in trajectories]


@pytest.mark.parametrize(
    ("family", "changes", "packed"),
    [
        *((family, {}, True) for family in ("cohere2", "phimoe", "qwen2_moe", "ministral3")),
        ("gemma4_text", GEMMA4_MOE, True),
        ("gemma2", {}, True),
        ("gpt_oss", {}, True),
        ("llama", {"sliding_window": 3}, True),  # Which Llama ignores.
        *((family, {}, False) for family in ("llama4_text", "minicpm3")),
    ],
)
def test_log_probs_and_gradients_equal_transformers_own_under_recomputation(models, tmp_path, family, changes, packed):
    path, trajectories = models(family, **changes), tiny.make_trajectories(1, groups=2, longest=20)
    scores = scores_of(oracle := tiny.load_oracle(path), trajectories)
    sum(0.01 * (i - 4.5) * logprobs.sum() for i, logprobs in enumerate(scores)).backward()

    backend = tiny.make_backend(path, tokens=40, optim={"max_grad_norm": None}, gradient_checkpointing="selective")
    assert (backend.network.packed, backend.network.chunked_head) == (packed, True)
    expected = torch.nn.utils.rnn.pad_sequence(scores, batch_first=True).detach()
    torch.testing.assert_close(backend.score(trajectories), expected, atol=2e-5, rtol=1e-5)
    actual = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(), 0.0), tmp_path)
    tiny.assert_same_tensors(actual, {name: parameter.grad for name, parameter in oracle.named_parameters()})


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "granite", "gpt_oss", "cohere2", "phimoe", "qwen2_moe"])
def test_greedy_tokens_equal_transformers_own_past_the_window(models, family):
    (engine, backend), oracle = make_engine(models(family)), tiny.load_oracle(models(family))
    assert backend.network.packed
    batch = requests(Sampling(12, temperature=0.0), samples=1)
    for request, completion in zip(batch, generate(engine, batch), strict=True):
        logits = oracle(torch.tensor([request.token_ids + completion.token_ids])).logits[0, -13:-1]
        assert completion.token_ids == logits.argmax(-1).tolist()


def test_llama_4_samples_from_a_padded_cache_as_it_trains_and_can_be_a_critic(models, caplog):
    (engine, _), oracle = make_engine(models("llama4_text")), tiny.load_oracle(models("llama4_text"))
    batch = requests(Sampling(12), samples=1)
    for request, completion in zip(batch, generate(engine, batch), strict=True):
        logits = oracle(torch.tensor([request.token_ids + completion.token_ids])).logits[0, -13:-1]
        expected = logits.log_softmax(-1)[range(12), completion.token_ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-5)
    assert "without the model's cache" not in caplog.text
    critic, trajectories = tiny.make_backend(models("llama4_text"), "critic"), tiny.make_trajectories(1, groups=1)
    assert tiny.step(critic, trajectories, Weighted(), 0.1).grad_norm > 0 and critic.score(trajectories).any()


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma4_text", {"final_logit_softcapping": None}),
        ("granite", {"logits_scaling": 1.0}),
        ("gpt_oss", None),
        *((family, {"sliding_window": 99}) for family in ("gemma2", "gemma4_text", "gpt_oss", "phimoe", "qwen2_moe")),
    ],
)
@torch.no_grad()
def test_a_tiny_model_shows_whether_its_cap_scale_sinks_or_window_are_there(models, family, without):
    model, trajectories = tiny.load_oracle(models(family)), tiny.make_trajectories(1, groups=1)
    other = tiny.load_oracle(models(family, **without or {}))
    other.load_state_dict(model.state_dict())
    for layer in () if without else other.model.layers:
        layer.self_attn.sinks.fill_(-100.0)
    assert (torch.cat(scores_of(model, trajectories)) - torch.cat(scores_of(other, trajectories))).abs().max() > 0.01


@pytest.mark.parametrize(
    ("after", "transform"),
    [
        (lambda logits: logits, LogitTransform()),
        (lambda logits: (logits / 30).tanh() * 15, LogitTransform(0.5, 15.0)),
        (lambda logits: logits.clamp(-30, 30), None),
        (lambda logits: logits.index_fill(-1, torch.tensor(9), -1e4), None),
    ],
)
def test_the_head_is_chunked_only_if_what_the_model_does_to_its_logits_is_a_scale_and_a_cap(
    models, monkeypatch, after, transform
):
    forward = (kind := type(tiny.load_oracle(models()))).forward

    def changed(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = after(output.logits)
        return output

    monkeypatch.setattr(kind, "forward", changed)
    backend, trajectories = tiny.make_backend(models()), tiny.make_trajectories(1, groups=1, size=1)
    network = backend.network
    assert (network.logit_transform if network.chunked_head else None, network.packed) == (transform, bool(transform))
    torch.testing.assert_close(backend.score(trajectories)[0], scores_of(tiny.load_oracle(models()), trajectories)[0])


@pytest.mark.parametrize("family", ["bloom", "mamba", "llama4_text"])
def test_without_packed_attention_the_model_s_head_makes_no_whole_logits(models, family):
    backend, widths = tiny.make_backend(models(family)), []
    backend.network.model.get_output_embeddings().register_forward_hook(lambda *call: widths.append(call[2].shape[1]))
    tiny.step(backend, tiny.make_trajectories(1, groups=1), Weighted(), 0.0)
    assert set(widths) == {1}


def dense_attention(tree, q, k, v, options):
    """From the definition, one sequence at a time."""
    k, v = (x[0].repeat_interleave(q.shape[1] // x.shape[1], dim=0) for x in (k, v))
    output = q.new_zeros(*q.shape[1:3], v.shape[-1])
    for path in tree.paths:
        scores = q[0][:, path] @ k[:, path].mT * options.scale
        scores = (scores / options.softcap).tanh() * options.softcap if options.softcap else scores
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        weights = scores.exp() * ((distance >= 0) & (distance < (options.window or len(path))))
        sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
        output[:, path] = weights / (weights.sum(-1, keepdim=True) + sinks) @ v[:, path]
    return output[None]


@pytest.mark.parametrize("first_query", [0, 150])
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize(("softcap", "has_sinks"), [(None, False), (1.5, False), (None, True), (1.5, True)])
def test_tree_attention_and_its_gradients_follow_the_definition(monkeypatch, softcap, has_sinks, window, first_query):
    monkeypatch.setitem(masked_attention.CHUNK_SCORES, "cpu", 2**15)
    tree = build_tree(
        [[0] * shared + [i + 1] * own for i, (shared, own) in enumerate([(150, 170), (150, 9), (90, 60)])]
    )
    torch.manual_seed(0)
    shapes = [(1, 4, len(tree.tokens), 8), (1, 2, len(tree.tokens), 8), (1, 2, len(tree.tokens), 6), (4,)]
    q, k, v, sinks = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    options = AttentionOptions(0.4, window, softcap, 3 * sinks if has_sinks else None)
    actual = TreeLayout(tree, CPU, first_query).attend(None, q[:, :, first_query:], k, v, options)
    expected, direction = dense_attention(tree, q, k, v, options)[:, :, first_query:], torch.randn_like(actual)
    results = [
        (output, *torch.autograd.grad(output, inputs[: 3 + has_sinks], direction, retain_graph=True))
        for output in (actual, expected)
    ]
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"softcap": 50.0}, {"sinks": torch.zeros(16, requires_grad=True)}], ids=["cap", "sinks"]
)
def test_no_scores_are_kept_for_the_backward_pass(options):
    tokens, kept = 1024, {}
    q, k, v = (torch.randn(1, heads, tokens, 8, requires_grad=True) for heads in (16, 2, 2))

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = TreeLayout(build_tree([np.zeros(tokens, int)]), CPU).attend(None, q, k, v, AttentionOptions(**options))
    causal_scores = 16 * tokens**2 // 2 * 4
    assert output.requires_grad and 0 < sum(kept.values()) < causal_scores / 4


def test_a_mask_s_rows_are_aligned_as_cuda_wants_them():
    mask = masked_attention.additive_mask(torch.ones(5, 13, dtype=torch.bool).tril(), torch.bfloat16)
    assert mask.stride() == (16, 1) and torch.equal(mask, torch.full_like(mask, -torch.inf).triu(1))
