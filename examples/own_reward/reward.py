def brief_and_right(response: str, answer: str) -> dict[str, float]:
    """1 for naming the answer within eight words, and less for each word more. `right` is logged as `reward/right`."""
    right = answer.lower() in response.lower()
    return {"score": right * 8 / max(len(response.split()), 8), "right": right}
