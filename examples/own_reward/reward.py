def brief_and_right(response: str, answer: str) -> dict[str, float]:
    """1 for the answer alone, and less for every other word. `right` is logged as `reward/right`."""
    right = answer.lower() in response.lower()
    return {"score": right / max(len(response.split()), 1), "right": right}
