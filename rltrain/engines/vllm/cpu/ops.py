"""The kernels that vLLM's standalone CPU runner looks up on `torch.ops._C`. One that is missing here raises there.

A step is a flat batch of tokens. Its i-th request owns tokens `starts[i]:starts[i + 1]`, and row `requests[i]` of the
per-request tables, such as `computed`, the number of tokens that are in the cache already.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from rltrain.engines.vllm.cpu.sampling import gumbel_sample

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def _locate(requests: Tensor, starts: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's request, and its position there."""
    batch_row = torch.repeat_interleave(starts.diff())
    owners = requests[batch_row]
    return owners, computed[owners] + torch.arange(len(owners)) - starts[batch_row]


def gather_block_table(blocks: Tensor, output: Tensor, requests: Tensor, counts: Tensor, padded_rows: int) -> None:
    output[: len(requests)] = blocks[requests] * (torch.arange(blocks.shape[1]) < counts[requests, None])
    output[len(requests) : padded_rows] = 0


def compute_slot_mapping(
    blocks: Tensor, slots: Tensor, requests: Tensor, starts: Tensor, positions: Tensor, size: int, used: bool, pad: int
) -> None:
    slots.fill_(pad)
    if used:
        owners = requests.repeat_interleave(starts.diff())
        at = positions[: len(owners)]
        slots[: len(owners)] = blocks[owners, at // size].long() * size + at % size


def prepare_prefill_inputs(
    inputs: Tensor, lookahead: Tensor, requests: Tensor, starts: Tensor, ids: Tensor, prefill: Tensor, computed: Tensor
) -> None:
    """Only speculative decoding reads `lookahead`, and the runner refuses that."""
    owners, at = _locate(requests, starts, computed)
    inputs[: len(at)] = ids[owners, at].where(at < prefill[owners], inputs[: len(at)])


def get_prompt_logprobs_token_ids(
    count: int, starts: Tensor, requests: Tensor, computed: Tensor, ids: Tensor
) -> Tensor:
    """The token after each token. The runner drops the entry of a prompt's last token, which has none."""
    owners, at = _locate(requests, starts, computed)
    return ids[owners, (at + 1).clamp(max=ids.shape[1] - 1)].long()


def prepare_pos_seq_lens(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    _, at = _locate(requests, starts, computed)
    positions[: len(at)] = at
    lengths.zero_()[: len(requests)] = computed[requests] + starts.diff()


def prepare_mrope_positions(
    positions: Tensor, known: Tensor, shift: Tensor, requests: Tensor, starts: Tensor, prefill: Tensor, computed: Tensor
) -> None:
    """A prompt's positions are `known` along each axis. Later tokens count on from there."""
    owners, at = _locate(requests, starts, computed)
    in_prompt = known.unflatten(0, (-1, len(positions)))[owners, :, at].T
    positions[:, : len(at)] = torch.where(at < prefill[owners], in_prompt, at + shift[owners])


def combine_sampled_and_draft_tokens(
    inputs: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    sampled_per_step: int,
) -> Tensor:
    """Feeds each decoding request its last token. Returns the tokens whose logits are needed."""
    if drafts.numel() or logit_count != len(requests) or sampled_per_step != 1:
        raise NotImplementedError("vLLM on a CPU samples one token per request and step.")
    last, decoding = starts[1:].long() - 1, lengths > prefill[requests]
    inputs[last[decoding]] = last_sampled[requests[decoding], 0].to(inputs.dtype)
    return last


def post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    ids: Tensor,
    totals: Tensor,
) -> None:
    """Records a step. A request in the middle of its prompt has sampled nothing."""
    if token_counts is not None or starts is None or sampled.shape[1] != 1:
        raise NotImplementedError("vLLM on a CPU has no token counts, pipeline stages or draft tokens.")
    computed[requests] += starts.diff() - rejected_counts
    owners, tokens = requests[sampled_counts > 0], sampled[sampled_counts > 0, 0]
    last_sampled[owners, 0] = tokens
    ids[owners, totals[owners]] = tokens.to(ids.dtype)
    totals[owners] += 1


def fused_moe(
    output: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    chosen: Tensor,
    already_weighted: bool,
    activation: str,
    instruction_set: str,
) -> None:
    """Sums the outputs of each token's `chosen` experts."""
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"vLLM on a CPU has no experts with the activation {activation}.")
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        both = linear(x[tokens], gate_up[expert], None if gate_up_bias is None else gate_up_bias[expert])
        gate, up = both.chunk(2, 1)
        y = linear(_ACTIVATIONS[activation](gate) * up, down[expert], None if down_bias is None else down_bias[expert])
        total.index_add_(0, tokens, y.float() if already_weighted else y.float() * weights[tokens, ranks, None])
    output.copy_(total)


KERNELS: dict[str, Callable[..., Any]] = {
    "gather_block_table_cpu": gather_block_table,
    "compute_slot_mapping_cpu": compute_slot_mapping,
    "prepare_prefill_inputs_cpu": prepare_prefill_inputs,
    "get_prompt_logprobs_token_ids_cpu": get_prompt_logprobs_token_ids,
    "prepare_pos_seq_lens_cpu": prepare_pos_seq_lens,
    "prepare_mrope_positions_cpu": prepare_mrope_positions,
    "combine_sampled_and_draft_tokens_cpu": combine_sampled_and_draft_tokens,
    "post_update_cpu": post_update,
    "gumbel_sample_cpu": gumbel_sample,
    "cpu_fused_moe": fused_moe,
    # GPT-2's activation looks this up even when it is told to use plain torch.
    "gelu_new": lambda output, x: output.copy_(gelu(x, approximate="tanh")),
}
