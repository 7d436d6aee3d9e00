def hard_but_solved(rewards: list[float]) -> bool:
    """Keeps a group in which some responses are right, but at most half."""
    right = sum(reward >= 1 for reward in rewards)
    return 0 < right <= len(rewards) / 2
