"""A decode step of linear attention against its formula in float64. As a script, it runs Triton's interpreter."""

import torch
from torch.nn.functional import silu

from rltrain.models.linear_attention.layer import DeltaRuleInputs, RecurrentState


def check_step(step, device, dtype, key_heads=2, heads=4, key_dim=12, value_dim=40):
    """Two steps of two rows, in a pool whose other slots must stay as they are."""
    torch.manual_seed(0)
    widths, slots = [key_heads * key_dim] * 2 + [heads * value_dim], [3, 1]
    conv, matrix = torch.randn(4, 3, sum(widths)).double(), torch.randn(4, heads, key_dim, value_dim).double()
    states = RecurrentState(conv.to(device, torch.float32), matrix.to(device, torch.float32))
    weight = torch.randn(sum(widths), 4).to(dtype)
    for _ in range(2):
        qkv, log_decay, beta = torch.randn(2, sum(widths)).to(dtype), -torch.rand(2, heads), torch.rand(2, heads)
        given = (x.to(device) for x in (qkv, weight, log_decay, beta.to(dtype)))
        found = step(DeltaRuleInputs(*given, key_heads, key_dim), states, torch.tensor(slots, device=device).int())
        wanted = torch.zeros(found.shape).double()
        for row, slot in enumerate(slots):
            window = torch.cat([conv[slot], qkv[row, None].double()])
            conv[slot] = window[1:]
            queries, keys, values = silu((window * weight.T).sum(0)).split(widths)
            for head, v in enumerate(values.chunk(heads)):
                q, k = (x.chunk(key_heads)[head * key_heads // heads] for x in (queries, keys))
                q, k, decayed = q / q.norm(), k / k.norm(), matrix[slot, head] * log_decay[row, head].exp()
                matrix[slot, head] = decayed + beta[row, head] * k.outer(v - k @ decayed)
                wanted[row, head] = q @ matrix[slot, head] / key_dim**0.5
        for ours, exact in zip((found, *states), (wanted, conv, matrix), strict=True):
            error = (ours.cpu().double() - exact).norm() / exact.norm()
            assert error < (1e-5 if dtype == torch.float32 else 1e-2), error


if __name__ == "__main__":
    from rltrain.models.kernels import triton_delta_rule

    check_step(triton_delta_rule.step, "cpu", torch.float32)
