def correct(response: str, answer: str) -> float:
    """1 for the right number in square brackets, and nothing else."""
    return float(response == answer)
