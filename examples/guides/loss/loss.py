from torch import Tensor


def uncertain_tokens(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, entropy: Tensor, clip: float, min_entropy: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's loss, on only those tokens at which the policy had a real choice."""
    ratio = (logprobs - old_logprobs).exp()
    gain = (ratio * advantages).minimum(ratio.clamp(1 - clip, 1 + clip) * advantages)
    kept = entropy >= min_entropy
    return -gain * kept, {"kept": kept, "entropy": entropy}
