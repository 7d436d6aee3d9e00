"""Pure tensor functions.

Per-token tensors are [trajectories, tokens]. `mask` is true at the tokens that the policy sampled; whatever the other
entries hold has no effect.
"""
